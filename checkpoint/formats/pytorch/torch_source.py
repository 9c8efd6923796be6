"""`TorchSource`: one file of `torch.save`, or the shards that a JSON index names."""

from __future__ import annotations

import collections
import contextlib
from typing import Any

from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.common.streams import blaming
from checkpoint.formats.common.weight_map import joined_shards
from checkpoint.formats.pytorch.layouts import TorchReader
from checkpoint.formats.source import Source
from checkpoint.formats.tree import hold_tree
from checkpoint.storage import Storage
from checkpoint.support.collector import collector_paused


class TorchSource(Source):
    description = "torch"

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
                tree = reader.tree(self.open_file(path))
            with blaming(path, "its pickle"):
                hold_tree(self, tree, reader.budget, has_text_keys=False, traits=reader.traits)
        self.has_checksums = reader.has_checksums
