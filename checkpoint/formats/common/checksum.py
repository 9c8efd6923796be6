"""Checksums that can be joined across pieces: TensorFlow's masked CRC-32C, and zip's CRC-32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

__all__ = [
    "CRC32C",
    "MASKED",
    "UNCHECKED",
    "Scheme",
    "crc32c",
    "join",
    "mask",
    "masked",
    "zip_scheme",
]

_POLYNOMIAL = 0x82F63B78
_MASK_DELTA = 0xA282EAD8
_ZEROS = memoryview(bytes(1 << 18))
_ONE = 1 << 31  # Polynomials over GF(2) are held bit-reversed: the top bit is x^0.


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def masked(crcs: list[int]) -> list[int]:
    """Return `mask` of each."""
    numbers = np.array(crcs, np.uint32)
    result: list[int] = ((numbers >> 15 | numbers << 17) + np.uint32(_MASK_DELTA)).tolist()
    return result


def join(first: int, second: int, second_size: int) -> int:
    """Return the CRC of two pieces in a row: the first's times x^(8 * size), plus the second's."""
    if not first:
        return second
    # Feeding zeros to the CRC also multiplies it. Doing so for the remainder leaves few distinct
    # powers to compute, and they are cached.
    rest = second_size % len(_ZEROS)
    first = crc32c(_ZEROS[:rest], first ^ 0xFFFFFFFF, gil_release_mode=0) ^ 0xFFFFFFFF
    return _multiply(first, _x_to_the(8 * (second_size - rest))) ^ second


def _multiply(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = a << 1 & 0xFFFFFFFF
        b = b >> 1 ^ _POLYNOMIAL if b & 1 else b >> 1
    return product


@functools.lru_cache(maxsize=4096)
def _x_to_the(power: int) -> int:
    if power < 2:
        return _ONE >> power
    lowest = power & -power
    part = lowest if lowest < power else power // 2
    return _multiply(_x_to_the(part), _x_to_the(power - part))


class Scheme(NamedTuple):
    update: Callable[[Any, int], int]  # Takes more bytes, and the checksum so far.
    join: Callable[[int, int, int], int]
    as_stored: Callable[[int], int] = int


CRC32C = Scheme(crc32c, join)
MASKED = Scheme(crc32c, join, mask)
UNCHECKED = Scheme(lambda *_: 0, lambda *_: 0)


@functools.cache
def zip_scheme() -> Scheme:
    from zlib_ng import zlib_ng  # Four times as fast as zlib, and it can combine CRCs.

    return Scheme(zlib_ng.crc32, zlib_ng.crc32_combine)
