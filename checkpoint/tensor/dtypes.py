"""TensorFlow's element types and their numpy counterparts."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np


class DType:
    """A stored element type. It equals its name and its numpy dtype, and `np.dtype` accepts it."""

    def __init__(self, number: int, name: str, size: int, numpy_name: str | None = None) -> None:
        self.as_datatype_enum = number
        self.name = name
        self.size = size  # Bytes per element; 0 when elements vary in length.
        self._numpy_name = numpy_name or name

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        if self._numpy_name not in np.sctypeDict:
            import ml_dtypes

            scalar_type: type = getattr(ml_dtypes, self._numpy_name)
            return np.dtype(scalar_type)
        return np.dtype(self._numpy_name)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return self.size * math.prod(shape)

    @property
    def as_numpy_dtype(self) -> type:
        return object if self.size == 0 else self.dtype.type

    @property
    def is_floating(self) -> bool:
        return "float" in self.name

    @property
    def is_complex(self) -> bool:
        return "complex" in self.name

    @property
    def is_quantized(self) -> bool:
        return self.name.startswith("q")

    @property
    def is_integer(self) -> bool:
        return self.name.startswith(("int", "uint"))

    def __eq__(self, other: object) -> bool:
        return self is other or (not isinstance(other, DType) and self is find_dtype(other))

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return by_number, (self.as_datatype_enum,)

    def __repr__(self) -> str:
        return self.name


FLOAT32 = DType(1, "float32", 4)
STRING = DType(7, "string", 0, "object")
BOOL = DType(10, "bool", 1)
VARIANT = DType(21, "variant", 0, "object")

# Types narrower than a byte take a whole one, as they do in ml_dtypes.
ALL = (
    FLOAT32,
    DType(2, "float64", 8),
    DType(3, "int32", 4),
    DType(4, "uint8", 1),
    DType(5, "int16", 2),
    DType(6, "int8", 1),
    STRING,
    DType(8, "complex64", 8),
    DType(9, "int64", 8),
    BOOL,
    DType(11, "qint8", 1, "int8"),
    DType(12, "quint8", 1, "uint8"),
    DType(13, "qint32", 4, "int32"),
    DType(14, "bfloat16", 2),
    DType(15, "qint16", 2, "int16"),
    DType(16, "quint16", 2, "uint16"),
    DType(17, "uint16", 2),
    DType(18, "complex128", 16),
    DType(19, "float16", 2),
    VARIANT,
    DType(22, "uint32", 4),
    DType(23, "uint64", 8),
    DType(24, "float8_e5m2", 1),
    DType(25, "float8_e4m3fn", 1),
    DType(26, "float8_e4m3fnuz", 1),
    DType(27, "float8_e4m3b11fnuz", 1),
    DType(28, "float8_e5m2fnuz", 1),
    DType(29, "int4", 1),
    DType(30, "uint4", 1),
    DType(31, "int2", 1),
    DType(32, "uint2", 1),
    DType(33, "float4_e2m1fn", 1),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_NUMBER = {dtype.as_datatype_enum: dtype for dtype in ALL}


def by_number(number: int) -> DType:
    """Return the type with TensorFlow's enum `number`, or a placeholder that cannot be read."""
    return BY_NUMBER.get(number) or DType(number, f"unknown({number})", 0, "object")


@functools.lru_cache(maxsize=256)
def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    if dtype.kind in "OSUT":
        return STRING
    if dtype.names:  # TensorFlow spells a quantized type as a record, [("qint8", "i1")].
        found = BY_NAME.get(dtype.names[0])
        fits = found and found.is_quantized and dtype == [(found.name, found.dtype)]
        return found if fits else None
    return BY_NAME.get(dtype.name)


@functools.lru_cache(maxsize=256)
def stored_as_is(dtype: np.dtype[Any]) -> DType | None:
    """Return the stored type, if arrays of `dtype` have the same bytes in memory as in a file."""
    found = from_numpy(dtype)
    is_same = found and found.size and dtype.isnative and dtype == found.dtype.newbyteorder("<")
    return found if is_same else None


def find_dtype(value: Any) -> DType | None:
    """Return the type that a name, a numpy dtype or a TensorFlow dtype stands for."""
    if isinstance(value, str) and value in BY_NAME:
        return BY_NAME[value]
    if hasattr(value, "as_datatype_enum"):
        return BY_NUMBER.get(value.as_datatype_enum)
    try:
        return None if value is None else from_numpy(np.dtype(value))
    except (TypeError, ValueError):
        return None
