"""Deciding which tensors, and which slices of them, go into which data file."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from checkpoint.errors import UsageError
from checkpoint.formats.bundle.elements import string_items
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.regions import Extents, Shape
from checkpoint.tensor.tensors import Array, Lazy, Sliced, Tensor

# The dtypes that TensorFlow can reassemble from slices. We slice others only if the caller does.
_JOINABLE = {
    *("float32", "float64", "bfloat16", "complex64", "complex128", "bool", "uint8"),
    *("int8", "int16", "int32", "int64", "int4", "uint4", "qint8", "quint8", "qint32"),
}
_MAX_JOINABLE_RANK = 8


class Part(NamedTuple):
    """The place of a slice in its tensor."""

    shape: Shape
    extents: Extents


Item = tuple[str, Array | Lazy, Part | None]


def tensorflow_can_join(dtype: dtypes.DType, shape: Shape) -> bool:
    return dtype.name in _JOINABLE and len(shape) <= _MAX_JOINABLE_RANK


def flatten(named: Mapping[str, Tensor], keep_full_slices: bool = False) -> list[Item]:
    items: list[Item] = []
    if "" in named:
        raise UsageError("a tensor needs a name, but one has the empty string")
    for name, tensor in named.items():
        if not isinstance(tensor, Sliced):
            items.append((name, tensor, None))
            continue
        if tensor.replicas is not None:
            raise UsageError(
                f"{name} is spread over processes, so it needs a Checkpoint to save it"
            )
        for extents, value in tensor.parts:
            full = regions.box_of(extents, tensor.shape) == regions.whole(tensor.shape)
            part = None if full and not keep_full_slices else Part(tensor.shape, extents)
            items.append((name, value, part))
    return items


def split_into_shards(items: list[Item], limit: int | None) -> list[list[Item]]:
    """Fill shards of at most `limit` bytes in order. What cannot be cut gets a shard to itself."""
    if limit is None:
        return [items]
    shards: list[list[Item]] = [[]]
    used = 0
    for name, value, part in items:
        sized = _with_known_size(name, value)
        if sized is None:
            continue
        for item, size in _cut(name, *sized, part, limit):
            if used + size > limit and used and size:
                shards.append([])
                used = 0
            shards[-1].append(item)
            used += size
    return shards


def _with_known_size(name: str, value: Array | Lazy) -> tuple[Array | Lazy, int] | None:
    dtype = tensors.dtype_of(value)
    if dtype and dtype.size and value.shape is not None:
        return value, dtype.nbytes(value.shape)
    array = tensors.load(value, name)
    if array is None:
        return None
    dtype = dtype or tensors.dtype_of(array)
    size = array.nbytes
    if dtype is dtypes.STRING:
        size = 4 + sum(len(item) + len(item).bit_length() // 7 + 1 for item in string_items(array))
    elif dtype is dtypes.VARIANT:
        size = sum(len(variant.serialized) + 9 for variant in array.reshape(-1))
    if isinstance(value, Lazy):
        return Lazy(lambda: array, dtype, array.shape), size
    return array, size


def _cut(
    name: str, value: Array | Lazy, size: int, part: Part | None, limit: int
) -> list[tuple[Item, int]]:
    dtype, shape = tensors.dtype_of(value), value.shape
    assert dtype is not None and shape is not None
    if size <= max(limit, dtype.size) or not tensorflow_can_join(dtype, shape):
        return [((name, value, part), size)]
    full_shape = part.shape if part else shape
    origin = regions.box_of(part.extents, full_shape) if part else regions.whole(shape)
    boxes = list(regions.slabs(shape, max(limit // dtype.size, 1)))
    loaded: list[Array | None] = []

    def take(box: regions.Box) -> object:
        # A lazy tensor is computed for its first slice and dropped after its last.
        if not loaded:
            loaded.append(tensors.load(value, name))
        return np.asarray(loaded.pop() if box is boxes[-1] else loaded[0])[regions.index_of(box)]

    cuts: list[tuple[Item, int]] = []
    for box in boxes:
        extents = tuple((o + a, b - a) for (a, b), (o, _) in zip(box, origin, strict=True))
        piece = Lazy(functools.partial(take, box), dtype, regions.shape_of(box))
        cuts.append(((name, piece, Part(full_shape, extents)), regions.volume(box) * dtype.size))
    return cuts
