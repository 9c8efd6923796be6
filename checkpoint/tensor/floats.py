"""What a cast between types can lose: values out of range, and the scale of quantized floats."""

from __future__ import annotations

from typing import Any

import numpy as np

from checkpoint.tensor import dtypes
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.tensors import Array


def largest(dtype: DType) -> float:
    import ml_dtypes

    limits: Any = ml_dtypes.finfo
    return float(limits(dtype.dtype).max)


def is_within(values: Array, dtype: DType) -> bool:
    """Tell quickly that all values are finite and no larger than a float type's largest."""
    values, top = _comparable(values), largest(dtype)
    return not values.size or (-top <= float(values.min()) and float(values.max()) <= top)


def _comparable(values: Array) -> Array:
    """numpy compares the narrow types slowly."""
    is_slow = values.dtype.kind not in "iuf" or values.dtype.itemsize == 1
    return values.astype(np.float32) if is_slow else values


def count_overflows(values: Array, cast: Array) -> int:
    """Count the values that the cast made infinite or NaN, or changed by more than rounding."""
    import ml_dtypes

    kind = dtypes.from_numpy(cast.dtype)
    if not (kind and values.size and (kind.is_floating or kind.is_integer)):
        return 0
    limits: Any = (ml_dtypes.finfo if kind.is_floating else ml_dtypes.iinfo)(cast.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        values = _comparable(values)
        if kind.is_integer:  # A cast to integers cuts the fraction off.
            fits = (values > limits.min - 1) & (values < limits.max + 1)
            return int(np.count_nonzero(~fits))
        if is_within(values, kind):
            return 0
        # A number a little over the largest rounds down to it. Some types clamp all larger ones.
        beyond = np.abs(values) > np.float64(limits.max) * (1 + np.float64(limits.eps) / 2)
        return int(np.count_nonzero(np.isfinite(values) & (beyond | ~np.isfinite(cast))))


def is_quantized_float(dtype: DType) -> bool:
    """Floats of one byte are usually stored divided by a scale, which is a tensor beside them."""
    return dtype.is_floating and dtype.size == 1


def is_widening_quantized(old: DType, new: DType) -> bool:
    return is_quantized_float(old) and new.size > 1


def names_a_scale(name: str) -> bool:
    """No format marks a scale. The name only ever leads to a refusal, or to keeping the values."""
    return "scale" in name.lower()


def scale_is_lost(old: DType, new: DType, scale: str) -> str:
    return (
        f"expected {new}, found {old} beside {scale}, which may be its scale. A cast would not "
        "apply that; keep the type, or drop that tensor with a recipe if it is no scale"
    )
