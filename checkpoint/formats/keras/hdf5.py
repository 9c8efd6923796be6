"""The groups and datasets of an HDF5 file. Nothing that leads out of the file is followed."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from checkpoint.errors import over_limit
from checkpoint.formats.bundle.elements import object_array, string_items
from checkpoint.formats.leaves import (
    Block,
    Leaf,
    View,
    checked_shape,
    unreadable_leaf,
)
from checkpoint.formats.tree import Budget
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.expansion import ALWAYS_AFFORDABLE, MAX_DEFLATE_RATIO
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array
from checkpoint.values.document import MAX_DEPTH, too_deep

# deflate, shuffle, fletcher32 and lzf. For another filter, HDF5 would look for a plugin to load.
_FILTERS = {1, 2, 3, 32000}
_STRING_CLASS = 3
# Keras cuts a long list of names into attributes with numbers.
_NAMES = re.compile(r"(name|layer_names|weight_names|model_config|training_config)([0-9]*)")


class Group(dict[str, "Group | Leaf"]):
    """The members by name, and those attributes that hold names or a configuration."""

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = {}


def read_groups(h5py: Any, file: Any, block: Block, budget: Budget) -> Group:
    top, seen = Group(), {file["/"].id}
    queue = [(file, top, 0)]
    for theirs, ours, depth in queue:
        ours.names = _names_in(theirs.attrs)
        for name in theirs:
            budget.spend(1, len(name))
            holder, steps = ours, name.split("\\")  # Keras 2 on Windows wrote paths as names.
            if depth + len(steps) > MAX_DEPTH:
                raise too_deep()
            for step in steps[:-1]:
                holder = _subgroup(holder, step)
            if not isinstance(theirs.get(name, getlink=True), h5py.HardLink):
                holder[steps[-1]] = unreadable_leaf("link", "it is a link, which is not followed")
            elif isinstance(member := theirs[name], h5py.Dataset):
                holder[steps[-1]] = _leaf(member, block)
            elif isinstance(member, h5py.Group) and member.id not in seen:
                seen.add(member.id)
                queue.append((member, _subgroup(holder, steps[-1]), depth + len(steps)))
    return top


def merge(top: Group, shard: Group) -> None:
    """Add a shard's members to those of the shards before."""
    queue = [(top, shard)]
    for ours, theirs in queue:
        ours.names = theirs.names | ours.names
        for name, member in theirs.items():
            if (first := ours.setdefault(name, member)) is member:
                continue
            if not (isinstance(first, Group) and isinstance(member, Group)):
                raise ValueError(f"two shards have the dataset {name!r} of one group")
            queue.append((first, member))


def has_group(top: Group, path: str) -> bool:
    member: Group | Leaf | None = top
    for step in filter(None, re.split(r"[/\\]", path)):
        member = member.get(step) if isinstance(member, Group) else None
    return member is not None


def _subgroup(group: Group, name: str) -> Group:
    found = group.setdefault(name, Group())
    if not isinstance(found, Group):
        raise ValueError(f"{name!r} is both a group and a dataset")
    return found


def _names_in(attributes: Any) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    matches = filter(None, map(_NAMES.fullmatch, attributes))
    for match in sorted(matches, key=lambda each: int(each[2] or 0)):
        found.setdefault(match[1], []).extend(_texts(attributes, match[0]))
    return found


def _texts(attributes: Any, name: str) -> list[str]:
    """The HDF5 library crashes when it converts some damaged types, so only strings are read."""
    if name not in attributes or attributes.get_id(name).get_type().get_class() != _STRING_CLASS:
        return []
    items = np.asarray(attributes[name]).reshape(-1).tolist()
    return [each.decode() if isinstance(each, bytes) else str(each) for each in items]


def _leaf(dataset: Any, block: Block) -> Leaf:
    settings = dataset.id.get_create_plist()
    if dataset.is_virtual or settings.get_external_count():
        return unreadable_leaf("external", "its data is in other files, which are not opened")
    filters = {settings.get_filter(number)[0] for number in range(settings.get_nfilters())}
    if not filters <= _FILTERS:
        return unreadable_leaf("filtered", f"it needs the HDF5 filter {max(filters - _FILTERS)}")
    stored = dataset.dtype
    dtype = dtypes.from_numpy(stored) if stored.kind in "biufcS" else None
    if stored.kind == "V" and not stored.names:  # Keras 3 names such a type in an attribute.
        dtype = dtypes.BY_NAME.get("".join(_texts(dataset.attrs, "dtype")) or "bfloat16")
        dtype = dtype if dtype and dtype.size == stored.itemsize else None
    if dtype is None or dataset.shape is None:
        return unreadable_leaf(str(stored), f"it holds {stored}, not numbers")
    shape, offset = checked_shape(dataset.shape), dataset.id.get_offset()
    if offset is not None and dtype.size and dataset.id.get_type().get_size() == dtype.size:
        return View(block, dtype, shape, offset, big_endian=stored.byteorder == ">")
    size = stored.itemsize * max(math.prod(shape), math.prod(dataset.chunks or ()))
    limit = ALWAYS_AFFORDABLE + MAX_DEFLATE_RATIO * min(dataset.id.get_storage_size(), block.size)
    if size > limit:
        return unreadable_leaf(dtype.name, over_limit(f"the shape {shape}", size, limit, "bytes"))

    def load(box: Box) -> Array:
        array = np.asarray(dataset[regions.index_of(box)])
        if not dtype.size:
            return object_array(string_items(array), array.size).reshape(array.shape)
        return array.view(dtype.dtype) if stored.kind == "V" else array

    leaf = Leaf(dtype, shape, load)
    leaf.file = block.file
    return leaf
