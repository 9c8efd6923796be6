"""numpy's .npy files: a header and one array. An array of objects is a pickle, read as data."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import numpy as np

from checkpoint.formats.bundle.elements import object_array, string_items
from checkpoint.formats.common import diagnosis
from checkpoint.formats.common.npy_header import MAGIC, read_header
from checkpoint.formats.common.streams import Window, blaming, stream_of
from checkpoint.formats.format import Format
from checkpoint.formats.leaves import Block, Leaf, View, checked_shape
from checkpoint.formats.source import Source
from checkpoint.formats.tree import Budget, hold_tree
from checkpoint.storage import ReadFile, Storage
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array


class Npy(Source):
    description = "npy"

    def __init__(self, storage: Storage, path: str) -> None:
        super().__init__(storage, path)
        file = self.open_file(path)
        stream = stream_of(file, storage)
        with blaming(path, "its array"):
            shape, is_fortran, stored = read_header(stream, file.size)
            shape, start = checked_shape(shape), stream.tell()
            if stored.hasobject:
                self._hold_pickle(Window(file, start, file.size - start))
                return
            block = Block(file, start, math.prod(shape) * stored.itemsize)
            leaf = array_leaf(block, stored, shape, is_fortran)
            if leaf is None:
                raise diagnosis.unread(path, f"an .npy array of {stored!s:.200}", "Use numpy.load")
            hold_tree(self, leaf, Budget())

    def _hold_pickle(self, file: ReadFile) -> None:
        from checkpoint.formats.pytorch.layouts import TorchReader

        reader = TorchReader(self.storage)
        tree = reader.tree(file)
        hold_tree(self, tree, reader.budget, has_text_keys=False, traits=reader.traits)
        self.pickled_names = reader.traits.names


def array_leaf(block: Block, stored: np.dtype[Any], shape: Shape, is_fortran: bool) -> Leaf | None:
    """Return the array whose values are in `block`, or None if no tensor has its type."""

    def strings(box: Box) -> Array:
        flat = np.frombuffer(block.read(0, block.size), stored)
        array = flat.reshape(shape, order="F" if is_fortran else "C")
        items = object_array(string_items(array), array.size).reshape(shape)
        return np.asarray(items[regions.index_of(box)])

    if stored.kind in "SU" and stored.itemsize:
        return Leaf(dtypes.STRING, shape, strings)
    dtype = dtypes.from_numpy(stored)
    if dtype is None or not dtype.size or dtype.size != stored.itemsize:
        return None
    strides = list(itertools.accumulate((1, *shape), operator.mul))[:-1] if is_fortran else None
    return View(block, dtype, shape, 0, strides, big_endian=stored.str.startswith(">"))


FORMAT = Format(
    lambda candidate: candidate.head.startswith(MAGIC),
    lambda candidate: Npy(candidate.storage, candidate.path),
)
