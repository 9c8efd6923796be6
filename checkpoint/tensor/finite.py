"""Finding NaN and infinity by their bits. numpy's own test is slow for the narrow floats."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint.tensor.dtypes import DType

# It takes little-endian bytes of whole elements, and tells whether all of those are finite.
Test = Callable[[Any], bool]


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
    # Apart from the sign, all that is not finite has larger bits than any number. The signed
    # maximum finds it among the positive elements, and the unsigned one among the negative.
    return lambda data: bool(
        np.frombuffer(data, signed).max(initial=0) < least
        and np.frombuffer(data, unsigned).max(initial=0) < sign + least
    )
