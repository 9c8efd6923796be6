"""Finding NaN and infinity by their bits. numpy's own test is slow for the narrow floats."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint.tensor.dtypes import DType

# It takes little-endian bytes of whole elements, and tells whether all of those are finite.
Test = Callable[[Any], bool]
_FOLD = 1 << 13  # Bytes.


@functools.cache
def finite_test(dtype: DType) -> Test | None:
    """Return None for a type that has neither NaN nor infinity."""
    if not (dtype.is_floating or dtype.is_complex):
        return None
    real = np.dtype(f"f{dtype.size // 2}") if dtype.is_complex else dtype.dtype
    signed, unsigned = (np.dtype(f"<{kind}{real.itemsize}") for kind in "iu")
    sign = 1 << (8 * real.itemsize - 1)
    with np.errstate(all="ignore"):
        specials = np.array([np.inf, np.nan]).astype(real)
        if np.isfinite(specials).all():
            return None
    least = min(int(bits) % sign for bits in specials.view(f"u{real.itemsize}"))
    if not least:  # These types have one NaN, in the place of negative zero.
        return lambda data: bool(np.frombuffer(data, signed).min(initial=0) > -sign)

    def exact(data: Any) -> bool:
        # Apart from the sign, all that is not finite has larger bits than any number. The signed
        # maximum finds it among the positive elements, and the unsigned one among the negative.
        return bool(
            np.frombuffer(data, signed).max(initial=0) < least
            and np.frombuffer(data, unsigned).max(initial=0) < sign + least
        )

    def test(data: Any) -> bool:
        # A tensor may lie at any offset of a file, and numpy is much slower where that is odd.
        is_slow = len(data) > _FOLD and not np.frombuffer(data, signed).flags.aligned
        return (is_slow and exact(_folded(data))) or exact(data)

    return test


def _folded(data: Any) -> Any:
    """Return a few elements that have every bit which any element has.

    If those are finite then all are. That settles it for numbers under 2, as most weights are.
    """
    octets = np.frombuffer(data, np.uint8)
    rows, rest = np.split(octets, [octets.size - octets.size % _FOLD])
    return np.concatenate([np.bitwise_or.reduce(rows.reshape(-1, _FOLD)), rest])
