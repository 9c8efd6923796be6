"""The folders of torch.distributed.checkpoint.

`.metadata` is a pickle that says where each chunk of each tensor, and each other value, lies in
the ranks' data files. Every one of those is a whole small file of `torch.save`.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.common.streams import Window, blaming
from checkpoint.formats.common.weight_map import plain_file_name
from checkpoint.formats.format import Format
from checkpoint.formats.leaves import (
    Block,
    Chunked,
    Leaf,
    checked_shape,
    unreadable_leaf,
)
from checkpoint.formats.pytorch.layouts import TorchReader
from checkpoint.formats.pytorch.pickled_tensors import torch_dtype
from checkpoint.formats.source import Source
from checkpoint.formats.tree import hold_tree, nested
from checkpoint.storage import ReadFile, Storage, pathnames
from checkpoint.tensor import regions
from checkpoint.tensor.expansion import ALWAYS_AFFORDABLE

_METADATA = ".metadata"


class DistributedFolder(Source):
    description = "torch.distributed.checkpoint"
    has_checksums = True

    def __init__(self, storage: Storage, path: str) -> None:
        super().__init__(storage, path)
        self._reader = TorchReader(storage)
        self._data_files: dict[str, ReadFile] = {}
        file = self.open_file(pathnames.join(path, _METADATA))
        metadata = self._reader.tree(file)
        with blaming(file.path, "the metadata"):
            fields = metadata.fields
            # By name and by the position at which a chunk begins.
            self._places = {
                (index.fields["fqn"], _sizes(index.fields.get("offset"))): place.fields
                for index, place in fields["storage_data"].items()
            }
            for name in {plain_file_name(each["relative_path"]) for each in self._places.values()}:
                self._data_files[name] = self.open_file(pathnames.join(path, name))
            paths = fields.get("planner_data") or {}
            values = [
                (paths.get(name, (name,)), self._value(name, entry.fields))
                for name, entry in fields["state_dict_metadata"].items()
            ]
            tree = nested(values, self._reader.budget)
            _restore_integer_keys(tree, 0)
            hold_tree(self, tree, self._reader.budget)

    def _value(self, name: str, entry: dict[str, Any]) -> Any:
        if "chunks" not in entry:
            return self._stored(self._places[name, None])
        properties = entry["properties"].fields
        dtype_name = (
            properties["dtype"] if "dtype" in properties else properties["state"][0]
        ).content[0]
        dtype, tag = torch_dtype(dtype_name)
        shape, chunks = checked_shape(_sizes(entry["size"]) or ()), []
        assert dtype is not None
        self._reader.budget.spend(len(entry["chunks"]))
        for chunk in entry["chunks"]:
            starts, sizes = (_sizes(chunk.fields[each]) or () for each in ("offsets", "sizes"))
            box = tuple((start, start + size) for start, size in zip(starts, sizes, strict=True))
            if regions.volume(box):
                place = self._places[name, starts]
                if not regions.within(box, shape):
                    raise ValueError(f"a chunk of {name!r} lies outside its shape {shape}")
                if place.get("transform_descriptors"):
                    return self._stored(place)
                chunks.append((box, functools.cache(functools.partial(self._chunk, name, place))))
        if dtype.nbytes(shape) > ALWAYS_AFFORDABLE + sum(f.size for f in self._data_files.values()):
            return unreadable_leaf(
                dtype_name, f"the data files are too small for the shape {shape}"
            )
        leaf = Chunked(dtype, shape, chunks)
        leaf.tag = tag
        return leaf

    def _stored(self, place: dict[str, Any]) -> Any:
        if place.get("transform_descriptors"):
            return unreadable_leaf("transformed", "it went through an extension, such as zstd")
        block = Block(self._data_files[place["relative_path"]], place["offset"], place["length"])
        if block.read(0, min(block.size, 2)) not in (b"PK", b"\x80\x02"):
            raise CorruptCheckpointError(
                f"{block.file.path}: expected what torch.save writes at byte {block.offset:,}. It "
                "is damaged, or was written with SerializationFormat.SAFETENSORS"
            )
        return self._reader.tree(Window(block.file, block.offset, block.size))

    def _chunk(self, name: str, place: dict[str, Any]) -> Leaf:
        with blaming(self.path, repr(name)):
            leaf = self._stored(place)
            if not isinstance(leaf, Leaf):
                raise ValueError("one of its chunks is no tensor")
            return leaf


def _sizes(size: Any) -> tuple[int, ...] | None:
    return None if size is None else checked_shape(getattr(size, "content", [size])[0])


def _restore_integer_keys(tree: Any, depth: int) -> None:
    """Saving turned every key into text, and an optimizer or scheduler would not know "0" for 0."""
    if isinstance(tree, dict) and "param_groups" in tree:
        # An empty dict leaves no trace in the file.
        state = tree.setdefault("state", {})
        if isinstance(state, dict) and all(str(key).isdecimal() for key in state):
            tree["state"] = {int(key): each for key, each in state.items()}
    elif type(tree) in (dict, list) and depth < 4:
        if (
            isinstance(tree, dict)
            and "last_epoch" in tree
            and isinstance(tree.get("milestones"), dict)
        ):
            steps = tree["milestones"].items()
            tree["milestones"] = collections.Counter({int(step): count for step, count in steps})
        for each in tree.values() if isinstance(tree, dict) else tree:
            _restore_integer_keys(each, depth + 1)


FORMAT = Format(
    lambda candidate: candidate.holds(_METADATA),
    lambda candidate: DistributedFolder(candidate.storage, candidate.path),
    markers=(_METADATA,),
)
