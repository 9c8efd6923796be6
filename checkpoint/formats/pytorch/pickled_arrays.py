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
from checkpoint.formats.tree import Budget, Tagged, TreeTraits
from checkpoint.support.phrases import is_text
from checkpoint.tensor import dtypes
from checkpoint.tensor.tag import ARRAY, BYTES, TEXT, TEXT_OBJECTS
from checkpoint.values.other_arrays import content_of, dtype_data, dtype_from
from checkpoint.values.tensor_tags import tag_of_scalar

_MAKER = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|scalar|_frombuffer)")
_PLAIN_ARRAYS = ("numpy.ndarray", "numpy.memmap")
_MAX_FIELDS = 1000
_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[SU][0-9]{1,7}|O[48]")


def raw_bytes(data: Any) -> bytes:
    """Bytes from Python 2 have been read as text."""
    if isinstance(data, str):
        return data.encode(errors="surrogateescape")
    if not isinstance(data, bytes | bytearray):
        raise ValueError(f"expected bytes, found a {type(data).__name__}")
    return bytes(data)


def array_of(
    name: str, call: Call, value: Callable[[Any], Any], budget: Budget, traits: TreeTraits
) -> Any:
    """Return None if the call makes no array, or one of a type that no tensor has."""
    arguments = call.arguments or ()
    if name == "jax._src.array._reconstruct_array":  # It has the parts of numpy's own call.
        inner = arguments[0](*arguments[1])
        inner.state = arguments[2]
        return value(inner)
    if name == "numpy.dtype" and (dtype := _dtype_of(call)) is not None:
        return Tagged(name, dtype_data(dtype))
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
        objects = object_array(data, len(data)).reshape(shape)
        if (kinds := set(map(type, data))) == {bytes}:
            return in_memory(objects, ARRAY)
        if kinds == {str} and all(map(is_text, data)):
            encoded = object_array([item.encode() for item in data], len(data))
            return in_memory(encoded.reshape(shape), TEXT_OBJECTS)
        nested = objects.tolist()
        if isinstance(nested, list):
            traits.of(nested)["objects"] = list(shape)
        return nested
    if dtype.kind in "mMV" and not dtypes.from_numpy(dtype):
        return _other_array(
            raw_bytes(data), dtype, None if maker[1] == "scalar" else shape, is_fortran
        )
    if not dtype.itemsize:  # Only an empty scalar has no width.
        return in_memory(np.array(b"", object), tag_of_scalar(dtype))
    array = np.frombuffer(raw_bytes(data), np.uint8).view(dtype)
    array = array.reshape(shape, order="F" if is_fortran is True or is_fortran == 1 else "C")
    if (
        dtype.kind == "U"
        and (array.reshape(-1, order="A").view(dtype.byteorder + "u4") > 0x10FFFF).any()
    ):
        raise ValueError("an array of text has characters that do not exist")
    if dtype.kind in "SU":
        stored = object_array(string_items(array), array.size).reshape(shape)
    else:
        stored = array if dtype.isnative else array.astype(dtype.newbyteorder("="))
    if maker[1] == "scalar":
        return in_memory(stored, tag_of_scalar(dtype))
    leaf = in_memory(stored, TEXT if dtype.kind == "U" else ARRAY)
    if dtype.kind in "SU":
        traits.of(leaf)["dtype"] = dtype.str
    if np.isfortran(array):
        traits.of(leaf)["order"] = "F"
    if maker[1] == "_reconstruct" and (cls := arguments[0].name) not in _PLAIN_ARRAYS:
        traits.of(leaf)["class"] = cls
    return leaf


def _other_array(data: bytes, dtype: np.dtype[Any], shape: Any, is_fortran: Any) -> Tagged:
    array = np.frombuffer(data, dtype).reshape(shape or (), order="F" if is_fortran else "C")
    content = in_memory(content_of(array), BYTES)
    return Tagged("ndarray", dtype_data(dtype), shape if shape is None else list(shape), content)


def _record_dtype(names: Any, fields: Any, size: Any) -> np.dtype[Any] | None:
    """Only fields of one element each, with no gaps and no records among them, are known."""
    held = [fields[name][0] for name in names]
    if len(held) > _MAX_FIELDS or any(str(each.arguments[0])[0] in "VO" for each in held):
        return None
    kinds = list(map(_dtype_of, held))
    if any(kind is None for kind in kinds):
        return None
    dtype = np.dtype(list(zip(names, kinds, strict=True)))
    offsets = [each[1] for each in (dtype.fields or {}).values()]
    return dtype if (offsets, dtype.itemsize) == ([fields[n][1] for n in names], size) else None


def _dtype_of(described: Any) -> np.dtype[Any] | None:
    code = described.arguments[0]
    if code in ("M8", "m8"):
        unit, count = described.state[8][1][:2]
        unit = (unit.arguments or ())[0] if isinstance(unit, Call) else raw_bytes(unit).decode()
        step = "" if unit == "generic" else f"[{count:d}{unit:.2}]"
        return dtype_from(f"{'>' if described.state[1] == '>' else '<'}{code}{step}")
    if isinstance(code, str) and code.startswith("V") and described.state[3]:
        return _record_dtype(*described.state[3:6])
    if isinstance(code, Call):
        found = dtypes.BY_NAME.get(code.name.removeprefix("ml_dtypes."))
        return found.dtype if found and found.size else None
    if not _CODE.fullmatch(code):
        return None
    if code[0] == "O":
        return np.dtype(object)
    return np.dtype(f"{'>' if described.state[1] == '>' else '<'}{code}")
