"""The names that safetensors has for dtypes."""

from __future__ import annotations

import math

from checkpoint.formats.source import Info
from checkpoint.tensor import dtypes
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Shape

_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _NAMES.items()}
# TensorFlow lacks these, or does not pack them. They are read as bytes, along the last axis.
PACKED = {
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F4": ("float4_e2m1fn_x2", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
}
PACKED_CODES = {name: (code, bits) for code, (name, bits) in PACKED.items()}


def layout_of(code: str, shape: Shape) -> Info | None:
    if code in _NAMES:
        return Info(dtypes.BY_NAME[_NAMES[code]], shape)
    row_bits = math.prod(shape[-1:]) * PACKED[code][1] if code in PACKED else 1
    if row_bits % 8:
        return None
    return Info(dtypes.BY_NAME["uint8"], (*shape[:-1], row_bits // 8) if shape else ())


def entry_of(dtype: DType, shape: Shape, bit_type: str | None) -> tuple[str, Shape] | None:
    """Return the code and the shape for a header, or None if the format lacks this type."""
    if bit_type is None:
        return (_CODES[dtype.name], shape) if dtype.name in _CODES else None
    code, bits = PACKED_CODES.get(bit_type, ("", 0))
    if code and (shape or bits == 8) and math.prod(shape[-1:]) * 8 % bits == 0:
        return code, (*shape[:-1], shape[-1] * 8 // bits) if shape else ()
    return None
