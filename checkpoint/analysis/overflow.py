"""Noticing the values that a cast cannot hold, and naming their tensor."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import numpy as np

from checkpoint.errors import warn
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Array

# The tensor's name for warnings. An operation does not know it, so the analyser sets it here.
_subject = contextvars.ContextVar("subject", default="a tensor")


@contextlib.contextmanager
def computing(name: str) -> Iterator[None]:
    token = _subject.set(name)
    try:
        yield
    finally:
        _subject.reset(token)


def count_overflows(values: Array, cast: Array) -> int:
    """Count the values that the cast made infinite or NaN, or changed by more than rounding."""
    import ml_dtypes

    kind = dtypes.from_numpy(cast.dtype)
    if not (kind and values.size and (kind.is_floating or kind.is_integer)):
        return 0
    limits: Any = (ml_dtypes.finfo if kind.is_floating else ml_dtypes.iinfo)(cast.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        if values.dtype.kind not in "iuf" or values.dtype.itemsize == 1:
            values = values.astype(np.float32)  # numpy compares the narrow types slowly.
        if kind.is_integer:  # A cast to integers cuts the fraction off.
            fits = (values > limits.min - 1) & (values < limits.max + 1)
            return int(np.count_nonzero(~fits))
        top = np.float64(limits.max)
        if -top <= values.min() and values.max() <= top:
            return 0
        # A number a little over the largest rounds down to it. Some types clamp all larger ones.
        beyond = np.abs(values) > top * (1 + np.float64(limits.eps) / 2)
        return int(np.count_nonzero(np.isfinite(values) & (beyond | ~np.isfinite(cast))))


def report_overflow(count: int, dtype: np.dtype[Any]) -> None:
    warn(
        f"{_subject.get()}: the cast to {dtype} ruins {count:,} of its values, which are out of "
        "that type's range; choose a wider type"
    )
