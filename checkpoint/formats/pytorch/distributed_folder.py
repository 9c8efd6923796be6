"""The folders of torch.distributed.checkpoint.

`.metadata` is a pickle that says where each chunk of each tensor, and each other value, lies in
the ranks' data files. Every one of those is a whole small file of `torch.save`. A save without
collectives has such a pickle for each rank instead, `__0.metadata` and so on.
"""

from __future__ import annotations

import collections
import functools
import itertools
import re
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple, NoReturn

from checkpoint.distributed.process_groups import running_group
from checkpoint.errors import CheckpointNotFoundError, CorruptCheckpointError, MismatchError
from checkpoint.formats.common.streams import Window, blaming
from checkpoint.formats.common.weight_map import plain_file_name
from checkpoint.formats.format import Candidate, Format
from checkpoint.formats.leaves import (
    Block,
    Chunked,
    Leaf,
    View,
    checked_shape,
    damaged_leaf,
    unreadable_leaf,
)
from checkpoint.formats.pytorch.layouts import TorchReader
from checkpoint.formats.pytorch.pickled_tensors import torch_dtype
from checkpoint.formats.source import Source
from checkpoint.formats.tree import hold_tree, nested
from checkpoint.storage import ReadFile, Storage, pathnames
from checkpoint.tensor import regions
from checkpoint.tensor.expansion import ALWAYS_AFFORDABLE
from checkpoint.tensor.regions import Box, Shape

_METADATA = ".metadata"
_OF_A_RANK = re.compile(r"__([0-9]{1,9})(\.metadata|_[0-9]+\.distcp)")

Place = dict[str, Any]  # The data file, and the bytes in it.


class _Entry(NamedTuple):
    """What one file of metadata says of a value."""

    layout: tuple[str, Shape] | None  # The name of the dtype and the shape, if it is a tensor.
    places: dict[Box, Place]


class DistributedFolder(Source):
    description = "torch.distributed.checkpoint"
    has_checksums = True

    def __init__(self, storage: Storage, path: str) -> None:
        """`path` is the folder, or the metadata of the rank whose own values are wanted."""
        super().__init__(storage, path)
        self._reader = TorchReader(storage)
        self._data_files: dict[str, ReadFile] = {}
        self._folder, files, own = _metadata_files(storage, path)
        self._paths: dict[str, Any] = {}
        self._own_names: set[str] = set()
        entries: dict[str, list[_Entry]] = collections.defaultdict(list)
        for name in sorted(files, key=lambda each: each != own):
            for key, entry in self._entries(pathnames.join(self._folder, name)).items():
                entries[key].append(entry)
            if name == own:
                self._own_names = set(entries)
        self._data_size = sum(file.size for file in self._data_files.values())
        with blaming(pathnames.join(self._folder, files[0]), "the metadata"):
            values = [
                (self._paths.get(name, (name,)), self._value(name, each))
                for name, each in entries.items()
            ]
            tree = nested(values, self._reader.budget)
            _restore_integer_keys(tree, 0)
            hold_tree(self, tree, self._reader.budget)

    def _entries(self, path: str) -> dict[str, _Entry]:
        metadata = self._reader.tree(self.open_file(path))
        with blaming(path, "the metadata"):
            fields = metadata.fields
            # By name and by the position at which a chunk begins.
            places = {
                (index.fields["fqn"], _sizes(index.fields.get("offset"))): place.fields
                for index, place in fields["storage_data"].items()
            }
            for name in {plain_file_name(each["relative_path"]) for each in places.values()}:
                if name not in self._data_files:
                    self._data_files[name] = self.open_file(pathnames.join(self._folder, name))
            self._paths |= fields.get("planner_data") or {}
            return {
                name: self._entry(name, entry.fields, places)
                for name, entry in fields["state_dict_metadata"].items()
            }

    def _entry(self, name: str, entry: dict[str, Any], places: dict[Any, Place]) -> _Entry:
        if "chunks" not in entry:
            return _Entry(None, {(): places[name, None]})
        properties = entry["properties"].fields
        dtype_name = (
            properties["dtype"] if "dtype" in properties else properties["state"][0]
        ).content[0]
        shape, found = checked_shape(_sizes(entry["size"]) or ()), {}
        self._reader.budget.spend(len(entry["chunks"]))
        for chunk in entry["chunks"]:
            starts, sizes = (_sizes(chunk.fields[each]) or () for each in ("offsets", "sizes"))
            box = tuple((start, start + size) for start, size in zip(starts, sizes, strict=True))
            if regions.volume(box):
                found[box] = places[name, starts]
                if not regions.within(box, shape):
                    raise ValueError(f"a chunk of {name!r} lies outside its shape {shape}")
        return _Entry((dtype_name, shape), found)

    def _value(self, name: str, entries: list[_Entry]) -> Any:
        """Without collectives, each rank saves a copy of what is not split among them."""
        layout, is_own = entries[0].layout, name in self._own_names
        if not is_own and any(each.layout != layout for each in entries):
            return _Undecided()
        copies: dict[Box, list[Place]] = collections.defaultdict(list)
        for entry in entries:
            for box, place in entry.places.items() if entry.layout == layout else ():
                if not (is_own and box in copies):
                    copies[box].append(place)
        for place in itertools.chain(*copies.values()):
            if place.get("transform_descriptors"):
                return self._stored(place)
        if layout is None:
            blocks = list(map(self._block, copies[()]))
            is_alike = len(blocks) == 1 or len({each.read(0, each.size) for each in blocks}) == 1
            return self._stored(copies[()][0]) if is_alike else _Undecided()
        dtype_name, shape = layout
        dtype, tag = torch_dtype(dtype_name)
        assert dtype is not None
        if dtype.nbytes(shape) > ALWAYS_AFFORDABLE + self._data_size:
            return damaged_leaf(dtype_name, f"the data files are too small for the shape {shape}")
        chunks = [
            (box, functools.cache(functools.partial(self._chunk, name, places)))
            for box, places in copies.items()
        ]
        leaf = Chunked(dtype, shape, chunks)
        leaf.tag = tag
        return leaf

    def _block(self, place: Place) -> Block:
        return Block(self._data_files[place["relative_path"]], place["offset"], place["length"])

    def _stored(self, place: Place) -> Any:
        if place.get("transform_descriptors"):
            return unreadable_leaf("transformed", "it went through an extension, such as zstd")
        block = self._block(place)
        if block.read(0, min(block.size, 2)) not in (b"PK", b"\x80\x02"):
            raise CorruptCheckpointError(
                f"{block.file.path}: expected what torch.save writes at byte {block.offset:,}. It "
                "is damaged, or was written with SerializationFormat.SAFETENSORS"
            )
        return self._reader.tree(Window(block.file, block.offset, block.size))

    def _chunk(self, name: str, copies: list[Place]) -> Leaf:
        with blaming(self.path, repr(name)):
            leaves = list(map(self._stored, copies))
            if not isinstance(first := leaves[0], Leaf):
                raise ValueError("one of its chunks is no tensor")
            if len(leaves) > 1 and len(set(map(_fingerprint, leaves))) > 1:
                raise _undecided(self.path, name)
            return first


class _Undecided(Leaf):
    """Stands for a value of which the ranks had different copies."""

    def __init__(self) -> None:
        listed = unreadable_leaf(f"differs by rank: name a __N{_METADATA}", "")
        super().__init__(listed.dtype, (), None)

    def stored_parts(self, box: Box | None, path: str, key: str) -> NoReturn:
        raise _undecided(path, key)


def _undecided(path: str, key: str) -> MismatchError:
    return MismatchError(
        f"{path}: the ranks that saved {key!r} each had their own. To take one rank's, name its "
        f"file in that folder, such as __0{_METADATA}"
    )


def _fingerprint(view: View) -> tuple[Any, ...]:
    """Return what tells two copies apart. Their checksums spare reading them."""
    block = view.block
    crc = zlib.crc32(block.read(0, block.size)) if block.crc is None else block.crc
    return view.start, view.strides, view.adjustments, block.size, crc


def _metadata_files(storage: Storage, path: str) -> tuple[str, list[str], str | None]:
    """Return the folder, its files of metadata, and that of the rank whose copies count."""
    folder, own = path, None
    if _is_metadata_of_a_rank(path):
        folder, own = pathnames.dirname(path) or ".", pathnames.basename(path)
    elif storage.is_file(pathnames.join(folder, _METADATA)):
        return folder, [_METADATA], None
    files = _of_each_rank(folder, storage.names_in(folder))
    # As in torch, each rank of a job of the same size gets back what it saved.
    if not own and (group := running_group()) and group.size == len(files):
        own = files[group.rank]
    return folder, files, own


def _of_each_rank(folder: str, names: Collection[str]) -> list[str]:
    last = max((int(m[1]) for m in map(_OF_A_RANK.fullmatch, names) if m), default=0)
    files, present = [], set(names)
    for rank in range(last + 1):
        files.append(f"__{rank}{_METADATA}")
        if files[-1] not in present:
            raise CheckpointNotFoundError(
                f"{folder} lacks {files[-1]}: that rank has not finished its save, or its files "
                "were not copied here"
            )
    return files


def _checkpoint_in(_: Storage, folder: str, names: Collection[str]) -> str | None:
    is_save = any(map(_is_metadata_of_a_rank, names)) and _of_each_rank(folder, names)
    return folder if is_save else None


def _is_metadata_of_a_rank(path: str) -> bool:
    return path.endswith(_METADATA) and bool(_OF_A_RANK.fullmatch(pathnames.basename(path)))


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


def _recognizes(candidate: Candidate) -> bool:
    if candidate.head:
        return _is_metadata_of_a_rank(candidate.path)
    return candidate.holds(_METADATA) or any(map(_is_metadata_of_a_rank, candidate.names))


FORMAT = Format(
    _recognizes,
    lambda candidate: DistributedFolder(candidate.storage, candidate.path),
    markers=(_METADATA,),
    checkpoint_in=_checkpoint_in,
)
