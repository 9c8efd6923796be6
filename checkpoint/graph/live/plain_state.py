"""Plain Python data as tensors, with its types intact. docs/formats.md specifies the encoding."""

from __future__ import annotations

import base64
import collections
import functools
import json
import math
import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from checkpoint.errors import UnsavableError
from checkpoint.graph.live.adapter import TensorAdapter
from checkpoint.graph.live.adapter_registry import adapter_of_tag
from checkpoint.graph.live.builtin import strings_like
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.stored_tensor import stored_tensor
from checkpoint.support.phrases import is_text
from checkpoint.tensor import tensors
from checkpoint.tensor.tensors import Array, Tensor
from trackable.watchers import unwrap

ATTRIBUTE = "PYTHON_VALUE"  # The JSON. Tensor number i in it is the attribute PYTHON_VALUE_i.
VERSION = 1
MAX_DEPTH = 100

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_DEFAULTS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}

# How to rebuild each kind of numpy value. Other tags belong to adapters.
_NUMPY_MAKERS: dict[str, Callable[[Array], Any]] = {
    "array": lambda array: array,
    "scalar": lambda array: array[()],
    "text": lambda array: strings_like(np.empty(0, str), array),
}


def as_scalar(value: Any) -> Array | None:
    """Return the scalar tensor that holds `value` exactly, so that TensorFlow can restore it."""
    if type(value) in (bool, float) or (type(value) is int and -(2**63) <= value < 2**63):
        return np.array(value, np.int64 if type(value) is int else type(value))
    if type(value) is str and is_text(value):
        return np.array(value.encode(), object)
    return None


def from_scalar(array: Array, like: Any) -> Any:
    """Return a variable's saved value as what takes the place of the plain value `like`."""
    if array.ndim or isinstance(like, np.generic):
        return array[()]
    value = array.item()
    if isinstance(value, bytes) and value == value.decode(errors="replace").encode():
        return value.decode()
    return value


def encode(state: Any, label: str) -> dict[str, Tensor]:
    """Return the attributes that hold `state`."""
    encoder = _Encoder(label)
    document = {"version": VERSION, "value": encoder.encode(state, ())}
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    return {ATTRIBUTE: np.array(text.encode(), object), **encoder.tensors}


class _Encoder:
    def __init__(self, label: str) -> None:
        self._label = label
        self._lister = Lister()
        self.tensors: dict[str, Tensor] = {}

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        value = unwrap(value)
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) <= 2**53 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if kind in (bytes, bytearray):
            return {kind.__name__: base64.b64encode(value).decode()}
        if len(path) >= MAX_DEPTH:
            raise UnsavableError(
                f"{self._label}: plain data contains itself or is nested over {MAX_DEPTH} deep"
            )
        if kind is list:
            return self._items(value, path)
        if kind is complex:
            return {"complex": self._items((value.real, value.imag), path)}
        if kind is range:
            return {"range": self._items((value.start, value.stop, value.step), path)}
        if kind is collections.deque:
            return {"deque": [value.maxlen, self._items(value, path)]}
        if kind is collections.defaultdict:
            default = value.default_factory
            name = default.__name__ if default in _DEFAULTS.values() else None
            return {"defaultdict": [name, self._pairs(value, path)]}
        if kind in (set, frozenset):  # Sorted, so that equal state gives equal files.
            return {_TAGS[kind]: sorted(self._items(value, path), key=repr)}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"namedtuple": [kind.__name__, list(value._fields), self._items(value, path)]}
        if isinstance(value, tuple):
            return {"tuple": self._items(value, path)}
        if kind in _TAGS:
            return {_TAGS[kind]: self._pairs(value, path)}
        return self._tensor(value, path)

    def _items(self, items: Any, path: tuple[Any, ...]) -> list[Any]:
        return [self.encode(item, (*path, i)) for i, item in enumerate(items)]

    def _pairs(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> list[Any]:
        return [[self.encode(each, (*path, pair[0])) for each in pair] for pair in mapping.items()]

    def _tensor(self, value: Any, path: tuple[Any, ...]) -> Any:
        label = self._label + "".join(f"[{step!r}]" for step in path)
        adapter = self._lister.adapter_of(type(value))
        if isinstance(value, np.generic):
            tag = "scalar"
        elif isinstance(value, np.ndarray) and value.dtype.kind == "U":
            tag = "text"
        elif isinstance(adapter, TensorAdapter):
            tag, value = adapter.type_tag(value), stored_tensor(value, adapter, label)
        else:
            raise UnsavableError(
                f"{label}: {type(value).__name__} cannot be saved: expected plain data or a tensor"
            )
        number = len(self.tensors)
        self.tensors[f"{ATTRIBUTE}_{number}"] = tensors.as_tensor(value, label)
        return {tag: number}


def decode(attributes: Mapping[str, Array]) -> Any:
    """Return the state in `attributes`. Raises ValueError if they are not what `encode` gives."""
    try:
        document = json.loads(attributes[ATTRIBUTE].item())
        if document["version"] != VERSION:
            raise ValueError(
                f"expected version {VERSION}, found {document['version']!r:.20}; "
                "a newer release may read it"
            )
        return _decode(document["value"], attributes)
    except (
        *(ValueError, TypeError, LookupError, AttributeError),
        *(OverflowError, RecursionError, struct.error),
    ) as error:
        raise ValueError(f"its Python value is invalid: {error!s:.200}") from None


def _decode(encoded: Any, attributes: Mapping[str, Array]) -> Any:
    if isinstance(encoded, list):
        return [_decode(item, attributes) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    [(tag, content)] = encoded.items()
    if tag == "int":
        return int(content, 16)
    if tag == "float":
        return struct.unpack(">d", bytes.fromhex(content))[0]
    if tag in ("bytes", "bytearray"):
        data = base64.b64decode(content, validate=True)
        return data if tag == "bytes" else bytearray(data)
    if isinstance(content, int):
        array = attributes[f"{ATTRIBUTE}_{content}"]
        if tag in _NUMPY_MAKERS:
            return _NUMPY_MAKERS[tag](array)
        return adapter_of_tag(tag).rebuild(tag, array, None)
    items = _decode(list(content), attributes)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(items))
    if tag == "namedtuple":
        return _record(items[0], tuple(items[1]), items[2])
    if tag == "deque":
        return collections.deque(list(items[1]), items[0])
    if tag == "defaultdict":
        return collections.defaultdict(_DEFAULTS.get(items[0]), items[1])
    return {"complex": complex, "range": range}[tag](*items)


@functools.lru_cache(maxsize=256)
def _record_type(name: str, fields: tuple[str, ...]) -> type:
    """Return a tuple type with these fields. Importing the original could run a file's code."""
    if not all(field.isidentifier() and not field.startswith("_") for field in fields):
        raise ValueError(f"invalid field names {fields}")
    members: dict[str, Any] = {f: property(operator.itemgetter(i)) for i, f in enumerate(fields)}
    members["_fields"] = fields
    members["_asdict"] = lambda self: dict(zip(fields, self, strict=False))
    members["__reduce__"] = lambda self: (_record, (name, fields, tuple(self)))
    return type(name, (tuple,), members)


def _record(name: str, fields: tuple[str, ...], values: Any) -> Any:
    return _record_type(name, fields)(values)
