"""Encoding a table whose keys are those of the last one, as in one save after another.

The place of every byte follows from the keys and the lengths of the values. While those are the
same, the last table only needs its values and its blocks' checksums replaced.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from checkpoint.formats.bundle.table import Block, encode_table, trailer_of
from checkpoint.tensor.tensors import Array

# With fewer records it gains nothing. With more, the process would hold on to too much memory.
_WORTH_KEEPING = range(100, 500_000)


class _Layout(NamedTuple):
    keys: list[bytes]  # As they were given.
    lengths: list[int]
    order: list[int]  # The keys' places, by ascending key.
    table: bytes
    blocks: list[Block]
    is_value: list[Array]  # Which bytes of the table are values, once that has been needed.


_last: list[_Layout] = []


def encode_unsorted(keys: list[bytes], values: list[bytes]) -> bytes:
    lengths = list(map(len, values))
    for layout in _last[:1]:
        if layout.keys == keys and layout.lengths == lengths:
            return _refilled(layout, b"".join(map(values.__getitem__, layout.order)))
    order, blocks = sorted(range(len(keys)), key=keys.__getitem__), list[Block]()
    records = zip(map(keys.__getitem__, order), map(values.__getitem__, order), strict=True)
    table = b"".join(encode_table(records, blocks))
    if len(keys) in _WORTH_KEEPING:
        _last[:] = [_Layout(keys, lengths, order, table, blocks, [])]
    return table


def _refilled(layout: _Layout, values: bytes) -> bytes:
    if not layout.is_value:
        layout.is_value.append(_value_mask(layout))
    table = np.frombuffer(layout.table, np.uint8).copy()
    table[layout.is_value[0]] = np.frombuffer(values, np.uint8)
    for offset, size, _ in layout.blocks:
        trailer = trailer_of(table[offset : offset + size].data)
        table.data[offset + size : offset + size + len(trailer)] = trailer
    return table.tobytes()


def _value_mask(layout: _Layout) -> Array:
    """A record ends in its value."""
    ends = np.concatenate([block.offset + np.cumsum(block.record_sizes) for block in layout.blocks])
    steps = np.zeros(len(layout.table), np.int8)
    np.add.at(steps, ends - np.array(layout.lengths)[layout.order], 1)
    np.add.at(steps, ends, -1)
    return np.cumsum(steps, dtype=np.int8).view(bool)
