"""numpy's arrays and scalars as a pickle has them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint.formats.bundle.elements import object_array, string_items
from checkpoint.formats.leaves import checked_shape, in_memory
from checkpoint.formats.pytorch.unpickler import Call
from checkpoint.formats.tree import Budget
from checkpoint.tensor import dtypes
from checkpoint.tensor.tag import ARRAY, SCALAR, TEXT

_MAKER = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|scalar|_frombuffer)")
_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[SU][1-9][0-9]{0,6}|O[48]")


def raw_bytes(data: Any) -> bytes:
    """Bytes from Python 2 have been read as text."""
    if isinstance(data, str):
        return data.encode(errors="surrogateescape")
    if not isinstance(data, bytes | bytearray):
        raise ValueError(f"expected bytes, found a {type(data).__name__}")
    return bytes(data)


def array_of(name: str, call: Call, value: Callable[[Any], Any], budget: Budget) -> Any:
    """Return None if the call makes no array, or one of a type that no tensor has."""
    arguments = call.arguments or ()
    if name == "jax._src.array._reconstruct_array":  # It has the parts of numpy's own call.
        inner = arguments[0](*arguments[1])
        inner.state = arguments[2]
        return value(inner)
    if not (maker := _MAKER.fullmatch(name)):
        return None
    if maker[1] == "_reconstruct":
        *_, sizes, described, is_fortran, data = call.state[:5]
        if len(call.state) > 5:  # It is a masked array.
            return None
    elif maker[1] == "scalar":
        (described, data), sizes, is_fortran = arguments, (), False
    else:
        data, described, sizes, order = arguments[:4]
        is_fortran = order == "F"
        if len(arguments) > 4:  # Its axes are stored in another order.
            return None
    if (dtype := _dtype_of(described)) is None:
        return None
    shape, data = checked_shape(sizes), value(data)
    budget.spend(0, len(data))
    if dtype.hasobject:
        budget.spend(len(data) + math.prod(size or 1 for size in shape))
        return object_array(data, len(data)).reshape(shape).tolist()
    array = np.frombuffer(raw_bytes(data), np.uint8).view(dtype)
    array = array.reshape(shape, order="F" if is_fortran is True or is_fortran == 1 else "C")
    if (
        dtype.kind == "U"
        and (array.reshape(-1, order="A").view(dtype.byteorder + "u4") > 0x10FFFF).any()
    ):
        raise ValueError("an array of text has characters that do not exist")
    if dtype.kind in "SU":
        if maker[1] == "scalar":
            return array.item()
        strings = object_array(string_items(array), array.size).reshape(shape)
        return in_memory(strings, TEXT if dtype.kind == "U" else ARRAY)
    native = array if dtype.isnative else array.astype(dtype.newbyteorder("="))
    return in_memory(native, SCALAR if maker[1] == "scalar" else ARRAY)


def _dtype_of(described: Any) -> np.dtype[Any] | None:
    code = described.arguments[0]
    if isinstance(code, Call):
        found = dtypes.BY_NAME.get(code.name.removeprefix("ml_dtypes."))
        return found.dtype if found and found.size else None
    if not _CODE.fullmatch(code):
        return None
    if code[0] == "O":
        return np.dtype(object)
    return np.dtype(f"{'>' if described.state[1] == '>' else '<'}{code}")
