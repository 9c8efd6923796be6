"""Plain Python data as tensors, with its types intact. docs/formats.md specifies the encoding."""

from __future__ import annotations

import base64
import collections
import enum
import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from checkpoint.errors import UnsavableError
from checkpoint.graph.live.adapter import TensorAdapter
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.config_types import atom_of, record_of
from checkpoint.graph.live.negotiation import Composite
from checkpoint.graph.live.stored_tensor import stored_tensor
from checkpoint.graph.live.tensor_tags import tag_of
from checkpoint.support.phrases import is_text
from checkpoint.tensor import tensors
from checkpoint.tensor.tensors import Array, Tensor
from trackable.watchers import unwrap

ATTRIBUTE = "PYTHON_VALUE"  # The JSON. Tensor number i in it is the attribute PYTHON_VALUE_i.
VERSION = 2  # A document that needs nothing new says 1, so that the first release reads it.
MAX_DEPTH = 100

SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, type] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
_TAGS = {kind: tag for tag, kind in (SEQUENCES | MAPPINGS).items()}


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


def factory_name(mapping: collections.defaultdict[Any, Any]) -> str | None:
    return next((name for name, kind in FACTORIES.items() if mapping.default_factory is kind), None)


def encode(state: Any, label: str) -> dict[str, Tensor]:
    """Return the attributes that hold `state`."""
    encoder = _Encoder(label)
    value = encoder.encode(state, ())
    document = {"version": encoder.version, "value": value}
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    return {ATTRIBUTE: np.array(text.encode(), object), **encoder.tensors}


class _Encoder:
    def __init__(self, label: str) -> None:
        self._label = label
        self._lister = Lister()
        self.tensors: dict[str, Tensor] = {}
        self.version = 1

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
            return {"defaultdict": [factory_name(value), self._pairs(value, path)]}
        if kind in (set, frozenset):  # Sorted, so that equal state gives equal files.
            return {_TAGS[kind]: sorted(self._items(value, path), key=repr)}
        if encoded := self._configuration(value, path):
            self.version = VERSION
            return encoded
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"namedtuple": [kind.__name__, list(value._fields), self._items(value, path)]}
        if isinstance(value, tuple):
            return {"tuple": self._items(value, path)}
        if kind in _TAGS:
            return {_TAGS[kind]: self._pairs(value, path)}
        return self._tensor(value, path)

    def _configuration(self, value: Any, path: tuple[Any, ...]) -> dict[str, Any] | None:
        kind = type(value)
        if isinstance(value, enum.Enum):
            # A member whose value is no plain data is still known by its name.
            is_plain = self._lister.is_plain((value.value,))
            held = self.encode(value.value, (*path, "value")) if is_plain else value.name
            return {"enum": [kind.__name__, value.name, held]}
        if atom := atom_of(kind):
            return {atom.tag: self._items([atom.to_data(value)], path)}
        adapter = self._lister.adapter_of(kind)
        if isinstance(adapter, Composite) and (found := adapter.parts(value)):
            return {"parts": [found[0], self._pairs(found[1], path)]}
        if (record := record_of(kind)) and not isinstance(adapter, TensorAdapter):
            return {"record": [kind.__name__, self._pairs(record.fields(value), path)]}
        return None

    def _items(self, items: Any, path: tuple[Any, ...]) -> list[Any]:
        return [self.encode(item, (*path, i)) for i, item in enumerate(items)]

    def _pairs(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> list[Any]:
        return [[self.encode(each, (*path, pair[0])) for each in pair] for pair in mapping.items()]

    def _tensor(self, value: Any, path: tuple[Any, ...]) -> Any:
        label = self._label + "".join(f"[{step!r}]" for step in path)
        adapter = self._lister.adapter_of(type(value))
        if isinstance(value, np.generic):
            tag = "scalar"
        elif isinstance(adapter, TensorAdapter):
            tag, value = tag_of(value, adapter), stored_tensor(value, adapter, label)
            self.version = VERSION if tag.startswith("torch:") else self.version
        else:
            raise UnsavableError(
                f"{label}: {type(value).__name__} cannot be saved: expected plain data or a tensor"
            )
        number = len(self.tensors)
        self.tensors[f"{ATTRIBUTE}_{number}"] = tensors.as_tensor(value, label)
        return {tag: number}
