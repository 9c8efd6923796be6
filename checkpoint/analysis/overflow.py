"""Naming the tensor whose values a cast cannot hold."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import numpy as np

from checkpoint.errors import MismatchError

# The tensor's name for errors. An operation does not know it, so the analyser sets it here.
_subject = contextvars.ContextVar("subject", default="a tensor")


@contextlib.contextmanager
def computing(name: str) -> Iterator[None]:
    token = _subject.set(name)
    try:
        yield
    finally:
        _subject.reset(token)


def overflow_error(count: int, dtype: np.dtype[Any]) -> MismatchError:
    return MismatchError(
        f"{_subject.get()}: the cast to {dtype} would ruin {count:,} of its values, which are out "
        "of that type's range; choose a wider type"
    )
