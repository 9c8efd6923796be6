"""Equinox's files: the leaves of a tree as `.npy` arrays, one after another and without names.

A line of JSON may stand in front, with the settings from which the tree is built.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from typing import IO, Any

import numpy as np

from checkpoint.errors import CorruptCheckpointError, TooLargeError
from checkpoint.formats.common.npy_header import MAGIC, read_header
from checkpoint.formats.common.streams import blaming, stream_of
from checkpoint.formats.format import Candidate, Format
from checkpoint.formats.leaves import Block, Leaf, checked_shape, unreadable_leaf
from checkpoint.formats.npy import array_leaf
from checkpoint.formats.source import Source
from checkpoint.formats.tree import Budget, hold_tree
from checkpoint.graph.saved.dialect import HEADER, LEAVES
from checkpoint.storage import ReadFile, Storage
from checkpoint.tensor import dtypes

_SUFFIX = ".eqx"
_MAX_LINE = 1 << 24
_JSON_STARTS = (b"{", b"[")


class EquinoxFile(Source):
    description = "Equinox"

    def __init__(self, storage: Storage, path: str) -> None:
        super().__init__(storage, path)
        file = self.open_file(path)
        stream = stream_of(file, storage)
        tree: dict[str, Any] = {}
        if stream.peek(1).startswith(_JSON_STARTS):
            with blaming(path, "its line of JSON"):
                tree[HEADER] = json.loads(stream.readline(_MAX_LINE))
        for number in itertools.count():
            if stream.tell() == file.size:
                break
            with blaming(path, f"its array {number}"):
                tree[str(number)] = _next_leaf(file, stream)
        with blaming(path, "its line of JSON"):
            hold_tree(self, tree, Budget(file.size))
        assert self.tree_graph is not None
        self.tree_graph.dialect = LEAVES


def _next_leaf(file: ReadFile, stream: IO[bytes]) -> Leaf:
    shape, is_fortran, stored = read_header(stream, file.size - stream.tell())
    shape = checked_shape(shape)
    if stored.hasobject:  # It is a pickle, whose size nothing states.
        stream.seek(file.size)
        return unreadable_leaf("npy", "it holds Python objects, which hide the arrays after it")
    block = Block(file, stream.tell(), math.prod(shape) * stored.itemsize)
    stream.seek(block.offset + block.size)
    # numpy has no name for bfloat16, and JAX takes any two raw bytes for it.
    dtype = dtypes.BY_NAME["bfloat16"].dtype if stored == np.dtype("V2") else stored
    leaf = array_leaf(block, dtype, shape, is_fortran)
    return leaf or unreadable_leaf("npy", f"it holds {stored}, not numbers or strings")


def _recognizes(candidate: Candidate) -> bool:
    """An array follows the line of JSON, or the first array. One alone is an `.npy` file."""
    head = candidate.head
    if not head.startswith((MAGIC, *_JSON_STARTS)):
        return False
    if head.startswith(MAGIC) and candidate.path.lower().endswith(_SUFFIX):
        return True
    with contextlib.closing(candidate.storage.open(candidate.path, fetch_whole=0)) as file:
        stream = stream_of(file, candidate.storage)
        if not head.startswith(MAGIC):
            stream.readline(_MAX_LINE)
        else:
            try:
                with blaming(candidate.path, "its first array"):
                    _next_leaf(file, stream)
            except (CorruptCheckpointError, TooLargeError):
                return False
        following = stream.read(len(MAGIC))
        return bool(following) and MAGIC.startswith(following)


FORMAT = Format(
    _recognizes,
    lambda candidate: EquinoxFile(candidate.storage, candidate.path),
    usual_suffixes=(_SUFFIX,),
)
