"""`HeldSource`: tensors that are about to be written, as a checkpoint that can be read."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from checkpoint.formats.bundle.elements import object_array, string_items
from checkpoint.formats.leaves import Leaf
from checkpoint.formats.source import Source
from checkpoint.storage import Storage
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array, Lazy


class HeldSource(Source):
    is_native = True

    def __init__(self, storage: Storage, path: str, held: Mapping[str, Array | Lazy]) -> None:
        super().__init__(storage, path)
        self.held = held
        self.leaves = {
            key: Leaf(*tensors.layout_of(tensor), functools.partial(_load, key, tensor))
            for key, tensor in held.items()
        }

    def read(self, key: str, box: Box | None = None) -> Array:
        return self.leaves[key].load(box or regions.whole(self.leaves[key].shape))

    def lazy(self, key: str) -> Array | Lazy:
        return self.held[key]


def _load(key: str, tensor: Array | Lazy, box: Box) -> Array:
    array = np.asarray(tensors.load(tensor, key))
    if tensors.dtype_of(tensor) is dtypes.STRING:  # A file gives bytes, whatever was saved.
        array = object_array(string_items(array), array.size).reshape(array.shape)
    return np.asarray(array[regions.index_of(box)])
