"""numpy's arrays and scalars as a pickle has them."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint.formats.bundle.elements import object_array, string_items
from checkpoint.formats.leaves import Leaf, checked_shape, in_memory
from checkpoint.formats.pytorch.unpickler import Call
from checkpoint.formats.tree import Budget, SavedObject, Tagged, TreeTraits
from checkpoint.support.phrases import is_text
from checkpoint.tensor import dtypes
from checkpoint.tensor.tag import ARRAY, BYTES, TEXT, TEXT_OBJECTS, Tag
from checkpoint.tensor.tensors import Array
from checkpoint.values.other_arrays import content_of, dtype_data, dtype_from
from checkpoint.values.tensor_tags import tag_of_scalar

_MAKER = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|scalar|_frombuffer)")
_PLAIN_ARRAYS = ("numpy.ndarray", "numpy.memmap")
_STRING_DTYPES = ("._convert_to_stringdtype_kwargs", ".StringDType")
_KEY_KINDS = ("threefry2x32", "rbg", "unsafe_rbg")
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
    if name.startswith("jax.") and name.endswith(".PRNGKeyArray"):
        return _random_key(call, value)
    if name == "numpy.ma.core._mareconstruct":
        return _masked_array(call, value)
    if name == "numpy.dtype" and (dtype := _dtype_of(call)) is not None:
        return Tagged(name, dtype_data(_packed(dtype)))
    if not (maker := _MAKER.fullmatch(name)):
        return None
    axes = None
    if maker[1] == "_reconstruct":
        *_, sizes, described, is_fortran, data = call.state[:5]
        if len(call.state) > 5:  # It is a masked array.
            return None
    elif maker[1] == "scalar":
        (described, data), sizes, is_fortran = arguments, (), False
    else:
        data, described, sizes, order = arguments[:4]
        is_fortran = order == "F"
        if order == "K":  # The sizes are those of its axes as they are stored, in another order.
            axes = checked_shape(arguments[4])
    if (dtype := _dtype_of(described)) is None:
        return None
    shape, data = checked_shape(sizes), value(data)
    budget.spend(0, len(data))
    if dtype.kind == "T":
        if all(type(item) is str and is_text(item) for item in data):
            budget.spend(len(data), sum(map(len, data)))
            encoded = object_array([item.encode() for item in data], len(data))
            traits.of(leaf := in_memory(encoded.reshape(shape), TEXT))["dtype"] = "T"
            return leaf
        dtype = np.dtype(object)  # Some are missing, and no tensor of strings can say so.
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
        return _other_array(_laid_out(data, dtype, shape, is_fortran, axes), maker[1] == "scalar")
    if not dtype.itemsize:  # Only an empty scalar has no width.
        return in_memory(np.array(b"", object), tag_of_scalar(dtype))
    array = _laid_out(data, dtype, shape, is_fortran, axes)
    if dtype.kind == "U" and (array.ravel("K").view(dtype.byteorder + "u4") > 0x10FFFF).any():
        raise ValueError("an array of text has characters that do not exist")
    if dtype.kind in "SU":
        stored = object_array(string_items(array), array.size).reshape(array.shape)
    else:
        stored = array if dtype.isnative else array.astype(dtype.newbyteorder("="))
    if maker[1] == "scalar":
        return in_memory(stored, tag_of_scalar(dtype))
    leaf = in_memory(stored, TEXT if dtype.kind == "U" else ARRAY)
    if dtype.kind in "SU":
        traits.of(leaf)["dtype"] = dtype.str
    if array.flags.fnc:
        traits.of(leaf)["order"] = "F"
    if maker[1] == "_reconstruct" and (cls := arguments[0].name) not in _PLAIN_ARRAYS:
        traits.of(leaf)["class"] = cls
    return leaf


def _random_key(call: Call, value: Callable[[Any], Any]) -> Leaf | None:
    """Return a typed key of JAX as we would have saved it: its data, with the kind in the tag."""
    state = call.state if isinstance(call.state, dict) else {}
    settings = getattr(state.get("_impl"), "arguments", None) or ()
    kind = next((each for each in _KEY_KINDS if settings[-2:-1] == (each,)), None)
    if kind is None or not isinstance(data := value(state.get("_base_array")), Leaf):
        return None
    key = copy.copy(data)
    key.tag = Tag("jax", (kind,))
    return key


def _masked_array(call: Call, value: Callable[[Any], Any]) -> SavedObject | None:
    """No value of ours has a mask, so it becomes a record of what `MaskedArray` is made from."""
    if len(call.state) != 7 or str(call.state[2].arguments[0]).startswith("V"):
        return None
    _, shape, dtype, is_fortran, data, mask, fill_value = call.state
    truth = Call("numpy.dtype", ("b1",))
    truth.state = 3, "|"
    fields = {}
    for field, described, content in ("data", dtype, data), ("mask", truth, mask):
        part = Call("numpy._core.multiarray._reconstruct", (Call("numpy.ndarray"),))
        part.state = 1, shape, described, is_fortran, content
        fields[field] = value(part)
    return SavedObject("numpy.ma.MaskedArray", fields | {"fill_value": value(fill_value)})


def _laid_out(data: Any, dtype: np.dtype[Any], shape: Any, is_fortran: Any, axes: Any) -> Array:
    flat = np.frombuffer(raw_bytes(data), dtype)
    array = flat.reshape(shape, order="F" if is_fortran is True or is_fortran == 1 else "C")
    return array if axes is None else array.transpose(axes)


def _other_array(array: Array, is_scalar: bool) -> Tagged:
    array = array.astype(_packed(array.dtype), copy=False)
    content = in_memory(content_of(array), BYTES)
    shape = None if is_scalar else list(array.shape)
    return Tagged("ndarray", dtype_data(array.dtype), shape, content)


def _packed(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a record's dtype without the gaps between its fields, which have no saved form."""
    fields = [(name, _packed(dtype[name].base), dtype[name].shape) for name in dtype.names or ()]
    return np.dtype(fields) if fields else dtype


def _record_dtype(names: Any, fields: Any, size: Any, room: list[int]) -> np.dtype[Any] | None:
    """`room` has how many more fields there may be, in this record and in those around it."""
    room[0] -= len(names)
    formats = []
    for name in names if room[0] >= 0 else ():
        held, shape = fields[name][0], ()
        if str(held.arguments[0]).startswith("V") and held.state[2]:  # The field is an array.
            held, shape = held.state[2]
        if (kind := _dtype_of(held, room)) is None or kind.hasobject or not kind.itemsize:
            return None
        formats.append(np.dtype((kind, checked_shape(shape))))
    if not formats or not 0 < sum(each.itemsize for each in formats) <= size:
        return None
    offsets = [fields[name][1] for name in names]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


def _dtype_of(described: Any, room: list[int] | None = None) -> np.dtype[Any] | None:
    if described.name.endswith(_STRING_DTYPES):
        return np.dtype("T" if hasattr(np.dtypes, "StringDType") else object)
    if described.name != "numpy.dtype":  # Another package's type.
        return None
    code = described.arguments[0]
    if code in ("M8", "m8"):
        unit, count = described.state[8][1][:2]
        unit = (unit.arguments or ())[0] if isinstance(unit, Call) else raw_bytes(unit).decode()
        step = "" if unit == "generic" else f"[{count:d}{unit:.2}]"
        return dtype_from(f"{'>' if described.state[1] == '>' else '<'}{code}{step}")
    if isinstance(code, str) and code.startswith("V") and described.state[3]:
        names, fields, size = described.state[3:6]
        return _record_dtype(names, fields, size, room or [_MAX_FIELDS])
    if isinstance(code, Call):
        found = dtypes.BY_NAME.get(code.name.removeprefix("ml_dtypes."))
        return found.dtype if found and found.size else None
    if not _CODE.fullmatch(code):
        return None
    if code[0] == "O":
        return np.dtype(object)
    return np.dtype(f"{'>' if described.state[1] == '>' else '<'}{code}")
