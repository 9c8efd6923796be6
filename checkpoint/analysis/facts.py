"""`TensorFact`: what is known of a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from types import EllipsisType
from typing import Any

import numpy as np

from checkpoint.errors import MismatchError, UsageError
from checkpoint.tensor import dtypes, tensors
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array

Dims = tuple[int | None, ...]


class FactConflict(MismatchError):
    """Two facts about one tensor cannot both hold."""


class TensorFact:
    """A dtype, a shape and a value, each of which may be unknown.

    In `shape`, None is a dimension of unknown size, and a final `...` stands for any further ones.
    """

    __slots__ = ("dims", "dtype", "open", "value")
    dtype: DType | None
    dims: Dims
    open: bool
    value: Array | None

    def __init__(
        self,
        dtype: Any = None,
        shape: Iterable[int | EllipsisType | None] | None = None,
        value: Any = None,
    ) -> None:
        self.dtype = dtype if dtype is None or type(dtype) is DType else dtypes.find_dtype(dtype)
        if self.dtype is None and dtype is not None:
            raise UsageError(f"there is no dtype {dtype!r}")
        dims: tuple[Any, ...] = (...,) if shape is None else tuple(shape)
        self.open = bool(dims) and dims[-1] is ...
        self.dims = dims[: len(dims) - self.open]
        if any(s is ... or (s is not None and s < 0) for s in dims[: len(self.dims)]):
            raise UsageError(f"expected sizes, None and a final ..., found the shape {dims}")
        self.value = None
        if value is not None:
            array = tensors.as_array(value, "a fact's value")
            known = unify(self, TensorFact(tensors.dtype_of(array), array.shape))
            self.dtype, self.dims, self.open, self.value = known.dtype, known.dims, False, array

    @property
    def shape(self) -> tuple[int | EllipsisType | None, ...]:
        """The known dimensions, followed by `...` if there may be more."""
        return (*self.dims, ...) if self.open else self.dims

    @property
    def known_shape(self) -> Shape | None:
        """The shape, if its rank and every size are known."""
        return None if self.open or None in self.dims else self.dims  # type: ignore[return-value]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TensorFact)
            and self.dtype is other.dtype
            and (self.dims, self.open) == (other.dims, other.open)
            and _same_value(self.value, other.value)
        )

    def __hash__(self) -> int:
        return hash((self.dtype, self.dims, self.open))

    def __repr__(self) -> str:
        sizes = ", ".join({None: "?", ...: "..."}.get(size) or str(size) for size in self.shape)  # type: ignore[arg-type]
        value = "" if self.value is None else " = " + np.array2string(self.value, threshold=6)
        return f"{self.dtype or '?'}[{sizes}]{value}"


UNKNOWN = TensorFact()


def _same_value(first: Array | None, second: Array | None) -> bool:
    if first is second or first is None or second is None:
        return first is second
    if first.dtype.kind in "OSUT":
        return bool(first.tolist() == second.tolist())
    return first.tobytes() == second.astype(first.dtype, copy=False).tobytes()


def unify(first: TensorFact, second: TensorFact) -> TensorFact:
    """Return all that the two facts say together, or raise `FactConflict`."""
    if second is UNKNOWN or first == second:
        return first
    shorter, longer = sorted((first, second), key=lambda fact: len(fact.dims))
    pairs = list(itertools.zip_longest(first.dims, second.dims))
    if (
        (first.dtype and second.dtype and first.dtype is not second.dtype)
        or (not shorter.open and len(shorter.dims) < len(longer.dims))
        or any(a != b and a is not None and b is not None for a, b in pairs)
        or not (
            first.value is None or second.value is None or _same_value(first.value, second.value)
        )
    ):
        raise FactConflict(f"{first} conflicts with {second}")
    merged = TensorFact(first.dtype or second.dtype, [b if a is None else a for a, b in pairs])
    merged.open = first.open and second.open
    merged.value = second.value if first.value is None else first.value
    return merged
