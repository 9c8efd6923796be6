"""CRC-32C, masked as TensorFlow stores it, and joined across pieces."""

from __future__ import annotations

import functools

from crc32c import crc32c

__all__ = ["crc32c", "join", "mask"]

_POLYNOMIAL = 0x82F63B78
_ONE = 1 << 31  # Polynomials over GF(2) are held bit-reversed: the top bit is x^0.


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def join(first: int, second: int, second_size: int) -> int:
    """Return the CRC of two pieces in a row: the first's times x^(8 * size), plus the second's."""
    return _multiply(first, _x_to_the(8 * second_size)) ^ second if first else second


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ _POLYNOMIAL if b & 1 else b >> 1
    return product


@functools.lru_cache(maxsize=4096)
def _x_to_the(power: int) -> int:
    if power < 2:
        return _ONE >> power
    half = _x_to_the(power // 2)
    return _multiply(_multiply(half, half), _ONE >> power % 2)
