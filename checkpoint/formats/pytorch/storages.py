"""Which storages a torch file gets. Tensors that overlapped in memory share one again."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

import numpy as np

from checkpoint.formats.pytorch.file_types import FileTensor
from checkpoint.tensor import regions, tensors
from checkpoint.tensor.expansion import ALWAYS_AFFORDABLE
from checkpoint.tensor.tensors import CHUNK, Array, Lazy


def assign_storages(given: Sequence[FileTensor], is_live: bool) -> list[Array | Lazy]:
    """Tell each tensor where it lies, and return the storages' elements."""
    blocks: dict[object, list[_View]] = collections.defaultdict(list)
    for tensor in given:
        if view := _view_of(tensor):
            blocks[view.block, tensor.type_name, tensor.tag.device].append(view)
    storages: list[Array | Lazy] = []
    shared: set[FileTensor] = set()
    for group in (group for views in blocks.values() for group in _overlapping(views)):
        storage = _storage_of(group)
        # A recipe may have changed one view and not another.
        if storage is not None and (is_live or len(group) == 1 or _agree(storage, group)):
            for view in group:
                tensor = view.tensor
                tensor.storage, tensor.storage_size = len(storages), math.prod(storage.shape or ())
                tensor.start, tensor.strides = view.start - group[0].start, view.strides
                shared.add(tensor)
            storages.append(storage)
    for tensor in given:
        if tensor not in shared:
            tensor.storage = len(storages)
            storages.append(tensor.value)
    return storages


class _View:
    """Where a tensor lay in its block, in elements."""

    def __init__(self, tensor: FileTensor, block: int, start: int, strides: list[int]) -> None:
        self.tensor, self.block, self.start, self.strides = tensor, block, start, strides
        steps = zip(tensor.shape, strides, strict=True)
        self.stop = start + sum((size - 1) * stride for size, stride in steps) + 1
        self.axes = sorted(range(len(strides)), key=lambda axis: -strides[axis])

    @property
    def is_dense(self) -> bool:
        """Tell whether its axes can be put in an order in which it has no gap or repeat."""
        expected = 1
        for axis in reversed(self.axes):
            if self.tensor.shape[axis] > 1 and self.strides[axis] != expected:
                return False
            expected *= self.tensor.shape[axis]
        return True

    def load(self) -> Array:
        return np.asarray(tensors.load(self.tensor.value, self.tensor.key or "a tensor"))

    def inside(self, storage: Array, origin: int) -> Array:
        strides = [stride * storage.itemsize for stride in self.strides]
        offset = (self.start - origin) * storage.itemsize
        return np.ndarray(self.tensor.shape, storage.dtype, storage.view(np.uint8), offset, strides)


def _view_of(tensor: FileTensor) -> _View | None:
    place, size = tensor.place, tensor.dtype.size
    if place is None or place.flags or len(place.strides) != len(tensor.shape):
        return None
    numbers = [place.offset, *place.strides]
    if not all(type(n) is int and 0 <= n < 1 << 60 and not n % size for n in numbers):
        return None
    # One that repeats its elements is written out, because a reader must bound what they expand to.
    if not (all(tensor.shape) and all(place.strides)):
        return None
    return _View(tensor, place.block, place.offset // size, [n // size for n in place.strides])


def _overlapping(views: list[_View]) -> list[list[_View]]:
    groups: list[list[_View]] = []
    stop = 0
    for view in sorted(views, key=lambda each: each.start):
        if view.start >= stop:
            groups.append([])
        groups[-1].append(view)
        stop = max(stop, view.stop)
    return groups


def _base_of(group: list[_View]) -> _View | None:
    """One of the views is usually the tensor that the others were taken from."""
    span = group[0].start, max(view.stop for view in group)
    return next((view for view in group if (view.start, view.stop) == span and view.is_dense), None)


def _storage_of(group: list[_View]) -> Array | Lazy | None:
    """Return the memory that the views span, or None if they are better written apart."""
    start, stop, dtype = group[0].start, max(view.stop for view in group), group[0].tensor.dtype
    if base := _base_of(group):
        return _transposed(base)
    stored = sum(tensors.size_of(view.tensor.value) for view in group)
    if len(group) == 1 or dtype.nbytes((stop - start,)) > max(ALWAYS_AFFORDABLE, 2 * stored):
        return None
    return Lazy(functools.partial(_gathered, group, stop - start), dtype, (stop - start,))


def _transposed(view: _View) -> Array | Lazy:
    if not isinstance(view.tensor.value, Lazy):
        return view.load().transpose(view.axes)
    shape = tuple(view.tensor.shape[axis] for axis in view.axes)
    return Lazy(lambda: view.load().transpose(view.axes), view.tensor.dtype, shape)


def _gathered(group: list[_View], size: int) -> Array:
    storage = np.zeros(size, group[0].tensor.dtype.dtype)
    for view in group:
        view.inside(storage, group[0].start)[...] = view.load()
    return storage


def _agree(storage: Array | Lazy, group: list[_View]) -> bool:
    flat = np.ascontiguousarray(tensors.load(storage, "a storage")).reshape(-1)

    def is_there(view: _View) -> bool:
        there, own = view.inside(flat, group[0].start), view.load()
        slabs = map(regions.index_of, regions.slabs(own.shape, CHUNK))
        return all(there[index].tobytes() == own[index].tobytes() for index in slabs)

    base = _base_of(group)
    return all(is_there(view) for view in group if view is not base)
