"""Plain Python data as a JSON document and tensors. docs/formats.md specifies the encoding."""

from __future__ import annotations

import abc
import base64
import collections
import contextlib
import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from checkpoint.errors import UnsavableError
from checkpoint.support.phrases import is_text
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array

ATTRIBUTE = "PYTHON_VALUE"  # The JSON. Tensor number i in it is the attribute PYTHON_VALUE_i.
VERSION = 2
TEXT_KEYS = "text_keys"  # Marks a document from a format that stores every key as text.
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


def factory_name(mapping: collections.defaultdict[Any, Any]) -> str | None:
    return next((name for name, kind in FACTORIES.items() if mapping.default_factory is kind), None)


def metadata_of(state_dict: Any) -> dict[str, dict[str, Any]]:
    """Return the entries of a state dict's `_metadata` that JSON can hold."""
    found = {}
    for path, entry in getattr(state_dict, "_metadata", {}).items():
        with contextlib.suppress(TypeError, ValueError):
            found[str(path)] = json.loads(json.dumps(dict(entry)))
    return found


def outer_items(document: Array) -> list[tuple[Any, Any]]:
    """Return the still encoded items of a mapping or record, or else the value with no name."""
    value = json.loads(document.item())["value"]
    for tag, content in value.items() if isinstance(value, dict) else ():
        if tag in MAPPINGS or tag in ("record", "defaultdict"):
            return [(name, item) for name, item in (content if tag in MAPPINGS else content[1])]
    return [("", value)]


def in_current_version(document: Array) -> Array:
    """Return the document as it would be written now. Version 2 only added tags to version 1."""
    old, text = b'{"version":1,', document.item()
    is_old = isinstance(text, bytes) and text.startswith(old)
    return np.array(b'{"version":%d,' % VERSION + text[len(old) :], object) if is_old else document


class Encoder(abc.ABC):
    """Knows the built-in types. A subclass knows the tensors and records of live or saved data."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.tensors: dict[str, Any] = {}  # By attribute.

    @abc.abstractmethod
    def configuration(self, value: Any, path: tuple[Any, ...]) -> dict[str, Any] | None:
        """Encode an enum, an atom, a record or a tensor of parts. None: it is none of those."""

    @abc.abstractmethod
    def other(self, value: Any, path: tuple[Any, ...]) -> Any:
        """Encode what is left, which should be a tensor."""

    def document(self, state: Any, has_text_keys: bool = False) -> Array:
        document = {"version": VERSION, "value": self.encode(state, ())}
        document |= {TEXT_KEYS: True} if has_text_keys else {}
        text = json.dumps(document, separators=(",", ":"), allow_nan=False)
        return np.array(text.encode(), object)

    def attach(self, tag: Tag, tensor: Any) -> dict[str, int]:
        number = len(self.tensors)
        self.tensors[f"{ATTRIBUTE}_{number}"] = tensor
        return {str(tag): number}

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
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
                f"{self.label}: plain data contains itself or is nested over {MAX_DEPTH} deep"
            )
        if kind is list:
            return self.items(value, path)
        if kind is complex:
            return {"complex": self.items((value.real, value.imag), path)}
        if kind is range:
            return {"range": self.items((value.start, value.stop, value.step), path)}
        if kind is collections.deque:
            return {"deque": [value.maxlen, self.items(value, path)]}
        if kind is collections.defaultdict:
            return {"defaultdict": [factory_name(value), self.pairs(value, path)]}
        if kind in (set, frozenset):  # Sorted, so that equal state gives equal files.
            return {_TAGS[kind]: sorted(self.items(value, path), key=repr)}
        if encoded := self.configuration(value, path):
            return encoded
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"namedtuple": [kind.__name__, list(value._fields), self.items(value, path)]}
        if isinstance(value, tuple):
            return {"tuple": self.items(value, path)}
        if kind in _TAGS:
            return {_TAGS[kind]: self.pairs(value, path)}
        return self.other(value, path)

    def items(self, items: Any, path: tuple[Any, ...]) -> list[Any]:
        return [self.encode(item, (*path, i)) for i, item in enumerate(items)]

    def pairs(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> list[Any]:
        return [[self.encode(each, (*path, pair[0])) for each in pair] for pair in mapping.items()]
