"""Plain Python data as a JSON document and tensors. docs/formats.md specifies the encoding."""

from __future__ import annotations

import abc
import base64
import collections
import contextlib
import copy
import json
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from checkpoint.errors import OverLimit, UnsavableError, over_limit
from checkpoint.support.phrases import is_text
from checkpoint.tensor import tensors
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array
from checkpoint.values.traits import Traits

ATTRIBUTE = "PYTHON_VALUE"  # The JSON. Tensor number i in it is the attribute PYTHON_VALUE_i.
VERSION = 2
TEXT_KEYS = "text_keys"  # Marks a document from a format that stores every key as text.
MAX_DEPTH = 100
METADATA = "_metadata"  # The attribute in which a state dict has the versions of its modules.
MAX_INLINE = 1 << 20  # The bytes of a tensor that is written into the JSON itself.

NUMBERS = frozenset({bool, int, float})
SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, type] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
FACTORIES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(int, float, str, list, dict, set, bool, bytes, complex, tuple, frozenset),
        *(collections.OrderedDict, collections.Counter, collections.deque),
    )
}
# Each comes before its own bases.
CONTAINERS: tuple[type, ...] = (
    *(collections.OrderedDict, collections.Counter, collections.defaultdict, dict),
    *(list, tuple, collections.deque, set, frozenset),
)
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
    metadata = getattr(state_dict, "__dict__", {}).get(METADATA)
    entries = metadata.items() if isinstance(metadata, Mapping) else ()
    return {str(path): dict(entry) for path, entry in entries if isinstance(entry, Mapping)}


def is_usual_metadata(metadata: Any) -> bool:
    """Tell whether it is nothing but versions and the like, as most modules write them."""
    entries = metadata.values() if type(metadata) is collections.OrderedDict else ()
    return (
        bool(entries)
        and all(type(entry) is dict for entry in entries)
        and all(type(key) is str for keys in (metadata, *entries) for key in keys)
        and all(type(item) in (bool, int, str) for entry in entries for item in entry.values())
    )


def stored_metadata(
    metadata: Mapping[str, Mapping[str, Any]], encode: Callable[[Any], Any]
) -> dict[str, dict[str, Any]]:
    """Return metadata as a form has it. `encode` is for the values that JSON would change."""
    stored: dict[str, dict[str, Any]] = {}
    for path, entry in metadata.items():
        stored[path] = {}
        for name, value in entry.items():
            try:
                is_json = value is None or type(value) in (bool, int, str) or _is_finite(value)
                stored[path][str(name)] = value if is_json else {ATTRIBUTE: encode(value)}
            except UnsavableError:
                # `save` has refused this already. A module's own save must not fail over a note.
                continue
    return stored


def _is_finite(value: Any) -> bool:
    return type(value) is float and math.isfinite(value)


def _are_json_numbers(items: Any) -> bool:
    try:  # A NaN or an infinity fails the comparison too.
        return NUMBERS.issuperset(map(type, items)) and sum(map(abs, items)) < 2**53
    except OverflowError:
        return False


def too_deep() -> OverLimit:
    return over_limit("its data", None, MAX_DEPTH, "levels of nesting")


def _without_traits(encoded: dict[str, Any]) -> Any:
    return encoded["traits"][0] if list(encoded) == ["traits"] else encoded


def outer_items(document: Array) -> list[tuple[Any, Any]]:
    """Return the still encoded items of a mapping or record, or else the value with no name."""
    value = json.loads(document.item(), object_hook=_without_traits)["value"]
    for tag, content in value.items() if isinstance(value, dict) else ():
        if tag in MAPPINGS or tag in ("record", "defaultdict", "state_dict"):
            return [(name, item) for name, item in (content if tag in MAPPINGS else content[1])]
    return [("", value)]


def in_current_version(document: Array) -> Array:
    """Return the document as it would be written now. Version 2 only added tags to version 1."""
    old, text = b'{"version":1,', document.item()
    if isinstance(text, bytes) and b'{"traits":' in text:  # They are no part of the value.
        with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
            bare = json.loads(text, object_hook=_without_traits)
            return np.array(json.dumps(bare, separators=(",", ":")).encode(), object)
    is_old = isinstance(text, bytes) and text.startswith(old)
    return np.array(b'{"version":%d,' % VERSION + text[len(old) :], object) if is_old else document


def _base_of(value: Any) -> type:
    bases = (kind for kind in CONTAINERS if isinstance(value, kind) and kind is not tuple)
    return next(bases, type(value))


class Encoder(abc.ABC):
    """Knows the built-in types. A subclass knows the tensors and records of live or saved data."""

    def __init__(self, label: str, traits: Mapping[int, Traits], is_inline: bool = False) -> None:
        """`traits` are by `id`. With `is_inline`, even tensors go into the JSON."""
        self.label, self.traits, self.is_inline = label, traits, is_inline
        self.tensors: dict[str, Any] = {}  # By attribute.

    @abc.abstractmethod
    def configuration(self, value: Any, path: tuple[Any, ...]) -> dict[str, Any] | None:
        """Encode an enum, an atom, a record or a tensor of parts. None: it is none of those."""

    @abc.abstractmethod
    def other(self, value: Any, path: tuple[Any, ...]) -> Any:
        """Encode what is left, which should be a tensor."""

    def too_deep(self) -> Exception:
        return UnsavableError(
            f"{self.label}: plain data contains itself or is nested over {MAX_DEPTH} deep"
        )

    def document(self, state: Any, has_text_keys: bool = False) -> Array:
        document = {"version": VERSION, "value": self.encode(state, ())}
        document |= {TEXT_KEYS: True} if has_text_keys else {}
        text = json.dumps(document, separators=(",", ":"), allow_nan=False)
        return np.array(text.encode(), object)

    def attach(self, tag: Tag, tensor: Any) -> dict[str, Any]:
        if self.is_inline:
            return self._inlined(tag, tensor)
        number = len(self.tensors)
        self.tensors[f"{ATTRIBUTE}_{number}"] = tensor
        return {str(tag): number}

    def _inlined(self, tag: Tag, tensor: Any) -> dict[str, Any]:
        dtype = None if isinstance(tensor, tensors.Sliced) else tensors.dtype_of(tensor)
        if dtype is None or tensor.shape is None or dtype.nbytes(tensor.shape) > MAX_INLINE:
            raise UnsavableError(
                f"{self.label}: a tensor there may have {MAX_INLINE:,} bytes; save it as an item"
            )
        array = tensors.load(tensor, self.label)
        assert array is not None
        if dtype.size:
            content = self.encode(tensors.stored_bytes(array).tobytes(), ())
        else:
            strings = array.reshape(-1).tolist()
            content = self.items([s.encode() if isinstance(s, str) else s for s in strings], ())
        return {"inline": [str(tag), dtype.name, list(array.shape), content]}

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) <= 2**53 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if not (traits := self.traits.get(id(value))):
            return self._encode(value, kind, path)
        # The traits of a subclass have its name, so it is encoded as its built-in base.
        kind = _base_of(value) if "class" in traits else kind
        return {"traits": [self._encode(value, kind, path), traits]}

    def _encode(self, value: Any, kind: type, path: tuple[Any, ...]) -> Any:
        if kind in (bytes, bytearray):
            return {kind.__name__: base64.b64encode(value).decode()}
        if len(path) >= MAX_DEPTH:
            raise self.too_deep()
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
        if kind is collections.OrderedDict and (metadata := metadata_of(value)):
            return {"state_dict": [self.metadata(metadata), self.pairs(value, path)]}
        if kind in _TAGS:
            return {_TAGS[kind]: self.pairs(value, path)}
        return self.other(value, path)

    def metadata(self, metadata: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        inner = copy.copy(self)
        inner.is_inline, inner.traits = True, {}
        return stored_metadata(metadata, lambda value: inner.encode(value, ()))

    def items(self, items: Any, path: tuple[Any, ...]) -> list[Any]:
        if _are_json_numbers(items):
            return self.numbers(items)
        return [self.encode(item, (*path, i)) for i, item in enumerate(items)]

    def numbers(self, items: Any) -> list[Any]:
        """Encode numbers that JSON holds as they are. Most of a large document is such lists."""
        return list(items)

    def pairs(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> list[Any]:
        return [[self.encode(each, (*path, pair[0])) for each in pair] for pair in mapping.items()]
