"""`TorchSource`: one file of `torch.save`, or the shards that a JSON index names."""

from __future__ import annotations

import collections
import contextlib
import operator
import re
from typing import Any

from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.common import diagnosis, notes
from checkpoint.formats.common.archive import Archive
from checkpoint.formats.common.streams import blaming
from checkpoint.formats.common.weight_map import joined_shards
from checkpoint.formats.leaves import View, checked_shape
from checkpoint.formats.pytorch.layouts import (
    CONSTANTS,
    NOTES_NAME,
    PICKLE_NAME,
    TorchReader,
    pickle_member,
)
from checkpoint.formats.source import Source
from checkpoint.formats.tree import hold_tree
from checkpoint.storage import Storage
from checkpoint.support.collector import collector_paused
from checkpoint.support.phrases import some_of
from checkpoint.tensor import dtypes

# The example that a module was traced with is no part of it, and nor are the user's extra files.
_STORAGE = re.compile(r"[^/]*/(?!traced_inputs/|extra/)[^/]+/[0-9]+(\.storage)?")


class TorchSource(Source):
    description = "torch"
    package = "torch"

    def __init__(self, storage: Storage, path: str, is_index: bool) -> None:
        super().__init__(storage, path)
        reader = TorchReader(storage)

        def state_dict(shard: str) -> dict[str, Any]:
            tree = reader.tree(self.open_file(shard))
            if not isinstance(tree, dict):
                raise CorruptCheckpointError(f"{shard}: expected a state dict, found other data")
            return tree

        with collector_paused() if storage.tuning.cheap_to_open else contextlib.nullcontext():
            if is_index:
                tree = collections.OrderedDict(joined_shards(storage, path, state_dict))
            else:
                archive = reader.archive(file := self.open_file(path))
                if archive and self._take_notes(archive):
                    return
                tree = reader.tree(file, archive)
            with blaming(path, "its pickle"):
                if isinstance(tree, dict) and {"buffer_names", "ds_version"} <= tree.keys():
                    from checkpoint.formats.pytorch.zero_weights import fill_placeholders

                    fill_placeholders(self, reader, tree)
                beside, traits = {CONSTANTS: reader.constants}, reader.traits
                hold_tree(
                    self, tree, reader.budget, has_text_keys=False, traits=traits, beside=beside
                )
        self.has_checksums, self.pickled_names = reader.has_checksums, reader.traits.names
        if not is_index and archive:
            self._check_not_empty(archive, reader.named_storages)

    def _check_not_empty(self, archive: Archive, named: set[str]) -> None:
        """Other writers use torch's zip too, and keep their tensors behind pickles of their own."""
        if any(isinstance(leaf, View) for leaf in self.leaves.values()):
            return
        others = [
            name
            for name, member in archive.members.items()
            if member.file_size and name not in named and _STORAGE.fullmatch(name)
        ]
        if others:
            what = f"a torch archive with tensors outside its {PICKLE_NAME} ({some_of(others)})"
            raise diagnosis.unread(self.path, what)

    def _take_notes(self, archive: Archive) -> bool:
        """A file of ours is read by its notes alone. They know more than the pickle can say."""
        folder = (pickle_member(archive.members) or "").removesuffix(PICKLE_NAME)
        if (name := folder + NOTES_NAME) not in archive.members:
            return False
        with blaming(self.path, "its notes"):
            our_notes = notes.decode(archive.read(name, notes.MAX_SIZE), self.path)
            if not notes.fit(our_notes, archive.zip, name, self.path):
                return False
            archive.block(folder + PICKLE_NAME).check("its pickle")  # torch would not notice.
            for key, (dtype_name, shape, member, start, strides) in our_notes["tensors"].items():
                dtype, block = dtypes.BY_NAME[dtype_name], archive.block(folder + member)
                steps = strides and [checked_shape([step])[0] for step in strides]
                offset = operator.index(start) * dtype.size
                self.leaves[key] = View(block, dtype, checked_shape(shape), offset, steps)
        notes.join(self, our_notes)
        self.has_checksums, self.is_converted = True, not our_notes.get("live")
        return True
