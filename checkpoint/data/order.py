"""Shuffled orders that take no memory and never change between releases or numpy versions."""

from __future__ import annotations

import functools
import hashlib
import struct

_MASK = 2**64 - 1


def shuffled(position: int, size: int, *seeds: int) -> int:
    """Return where `position` goes in the permutation of range(size) that `seeds` choose.

    A Feistel network permutes the next power of four; it is applied until it lands within `size`.
    """
    half = max((size - 1).bit_length() + 1 >> 1, 3)  # Tiny networks reach too few permutations.
    low = (1 << half) - 1
    while True:
        left, right = position >> half, position & low
        for key in _round_keys(seeds):
            mixed = (right ^ key) * 0xBF58476D1CE4E5B9 & _MASK
            mixed = (mixed ^ mixed >> 29) * 0x94D049BB133111EB & _MASK
            left, right = right, left ^ mixed >> 64 - half
        position = left << half | right
        if position < size:
            return position


@functools.lru_cache(maxsize=256)
def _round_keys(seeds: tuple[int, ...]) -> tuple[int, ...]:
    return struct.unpack("<6Q", hashlib.blake2b(repr(seeds).encode(), digest_size=48).digest())
