"""numpy's values that no tensor can hold: dates, records and arrays of objects."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Array, Variant

_CODE = re.compile(r"[<>|](b1|[iufcSU][0-9]{1,9}|[mM]8(\[[0-9]{0,9}[a-zA-Z]{1,2}\])?)|\|O")


def is_other_array(value: Any) -> bool:
    if not isinstance(value, np.ndarray | np.generic) or hasattr(value, "mask"):
        return False
    if value.dtype != object:
        return value.dtype.kind in "mMV" and dtypes.from_numpy(value.dtype) is None
    kinds = set(map(type, value.flat))
    return not any(all(issubclass(k, base) for k in kinds) for base in (str, bytes, Variant))


def dtype_data(dtype: np.dtype[Any]) -> Any:
    """Return a dtype's code or, for a record, the name, dtype and shape of each field."""
    data: Any = dtype.str
    if dtype.names:
        data = [
            [name, dtype_data(dtype[name].base), list(dtype[name].shape)] for name in dtype.names
        ]
    elif (known := dtypes.from_numpy(dtype)) and known.size and dtype.type.__module__ != "numpy":
        data = known.name
    try:
        if dtype_from(data) == dtype:
            return data
    except ValueError:
        pass
    raise TypeError(f"the dtype {dtype} has no saved form")


def dtype_from(data: Any) -> np.dtype[Any]:
    if isinstance(data, list):
        dtype = np.dtype([(name, dtype_from(held), tuple(shape)) for name, held, shape in data])
        if not dtype.hasobject:
            return dtype
    elif data in dtypes.BY_NAME:
        return dtypes.BY_NAME[data].dtype
    elif _CODE.fullmatch(data):
        found: np.dtype[Any] = np.dtype(data)
        return found
    raise ValueError(f"{data!r:.60} is no dtype")


def content_of(value: Any) -> Any:
    """Return the objects of an array as a list, or else its bytes as an array."""
    flat = np.asarray(value).reshape(-1)
    return flat.tolist() if flat.dtype == object else np.ascontiguousarray(flat).view(np.uint8)


def array_from(data: Any, shape: list[int] | None, content: Any) -> Any:
    """Undo `content_of`. Without a shape, the value is a scalar."""
    dtype = dtype_from(data)
    flat: Array
    if dtype.hasobject:
        flat = np.fromiter(content, object, len(content))
    else:
        flat = np.frombuffer(np.asarray(content), dtype).copy()
    return flat.reshape(())[()] if shape is None else flat.reshape(shape)
