"""CRC-32C, masked as TensorFlow stores it, and joined across pieces."""

from __future__ import annotations

import functools

from crc32c import crc32c

__all__ = ["crc32c", "join", "mask"]

_POLYNOMIAL = 0x82F63B78
_ZEROS = memoryview(bytes(1 << 18))
_ONE = 1 << 31  # Polynomials over GF(2) are held bit-reversed: the top bit is x^0.


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def join(first: int, second: int, second_size: int) -> int:
    """Return the CRC of two pieces in a row: the first's times x^(8 * size), plus the second's."""
    if not first:
        return second
    # Running over zeros multiplies too. That leaves few powers to compute, and they are cached.
    rest = second_size % len(_ZEROS)
    first = crc32c(_ZEROS[:rest], first ^ 0xFFFFFFFF, 0) ^ 0xFFFFFFFF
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
