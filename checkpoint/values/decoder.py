"""From a document back to Python data, in the types of the live value."""

from __future__ import annotations

import base64
import collections
import enum
import functools
import json
import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from checkpoint.errors import Misfit
from checkpoint.protocol.registry import adapter_of_tag
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array
from checkpoint.values.config_types import Atom, atom_of_tag, record_of
from checkpoint.values.document import ATTRIBUTE, FACTORIES, MAPPINGS, SEQUENCES, TEXT_KEYS, VERSION
from checkpoint.values.tensor_tags import rebuilt
from trackable.watchers import unwrap

_SEQUENCE_TYPES = (list, tuple, collections.deque)
_OF_NUMBERS: dict[str, Any] = {"complex": complex, "range": range}
# A document that has no other keys than these means the same whatever the live value is.
_SELF_CONTAINED = {"version", "value", "int", "float", "bytes", "bytearray"}
_SELF_CONTAINED |= {*SEQUENCES, *MAPPINGS, *_OF_NUMBERS, "namedtuple", "deque", "defaultdict"}

Path = tuple[Any, ...]


class Decoded(NamedTuple):
    value: Any
    missing: list[str]  # The fields of live records that were not saved, by relative path.
    unused: list[str]  # The saved fields that live records have no place for.


class Types:
    """What saved values become. These rules are a restore's; `load` and `convert` have others."""

    def tensor(self, tag: Tag, array: Array, like: Any) -> Any:
        return rebuilt(tag, array, like)

    def composite(self, tag: Tag, parts: dict[str, Any], like: Any) -> Any:
        """Make a tensor of the parts that `Adapter.parts` gave."""
        adapter = adapter_of_tag(tag)
        try:
            return adapter.from_parts(str(tag), parts, like)
        except Exception as error:
            raise Misfit(str(error)) from error

    def atom(self, atom: Atom, data: Any, like: Any) -> Any:
        return atom.from_data(data, like)

    def record(self, name: str, fields: dict[Any, Any]) -> Any:
        """Stand for an object whose class no live value has."""
        return fields

    def member(self, enum_name: str, value: Any) -> Any:
        """Stand for a member of an enum that no live value has."""
        return value

    def container(self, built: Any) -> Any:
        """Have the last word on a container that is neither a list nor a record."""
        return built


FOR_A_RESTORE = Types()


def from_scalar(array: Array, like: Any) -> Any:
    """Return a variable's saved value as what takes the place of the plain value `like`."""
    if array.ndim or isinstance(like, np.generic):
        return array[()]
    value = array.item()
    if isinstance(value, bytes) and value == value.decode(errors="replace").encode():
        return value.decode()
    return value


def decode(
    attributes: Mapping[str, Array], live: Callable[[], Any], types: Types = FOR_A_RESTORE
) -> Decoded:
    """Return the state in `attributes`. Raises ValueError if they are not what `encode` gives.

    `live` gives the value that the state will replace, and is called only if that has a say.
    Raises `Misfit` if the document is valid, but the type of that value cannot take it.
    """
    tags: set[str] = set()

    def noting_tags(encoded: dict[str, Any]) -> dict[str, Any]:
        tags.update(encoded)
        return encoded

    try:
        document = json.loads(attributes[ATTRIBUTE].item(), object_hook=noting_tags)
        if document["version"] not in range(1, VERSION + 1):
            raise ValueError(
                f"expected version 1 to {VERSION}, found {document['version']!r:.20}; "
                "a newer release may read it"
            )
        like = None if tags <= _SELF_CONTAINED else live()
        decoder = _Decoder(attributes, like, types, TEXT_KEYS in document)
        value = decoder.decode(document["value"], like, ())
    except (
        *(ValueError, TypeError, LookupError, AttributeError),
        *(OverflowError, RecursionError, struct.error),
    ) as error:
        raise ValueError(f"its Python value is invalid: {error!s:.200}") from None
    return Decoded(value, decoder.missing, decoder.unused)


class _Decoder:
    def __init__(
        self, attributes: Mapping[str, Array], live: Any, types: Types, has_text_keys: bool
    ) -> None:
        self._attributes, self._live, self._types = attributes, live, types
        self._has_text_keys = has_text_keys
        self.missing: list[str] = []
        self.unused: list[str] = []

    def decode(self, encoded: Any, like: Any, path: Path) -> Any:
        if isinstance(encoded, list):
            return self._items(encoded, like, path)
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
            array = self._attributes[f"{ATTRIBUTE}_{content}"]
            return self._types.tensor(Tag.parse(tag), array, like)
        if tag == "record":
            return self._record(content[0], content[1], like, path)
        if tag == "enum":
            return self._member(content[0], content[1], self.decode(content[2], None, path), like)
        if tag == "parts":
            parts = self._pairs(content[1], None, path)
            return self._types.composite(Tag.parse(content[0]), parts, like)
        if tag not in _SELF_CONTAINED and (atom := atom_of_tag(tag)):
            return self._types.atom(atom, self.decode(content[0], None, path), like)
        return self._types.container(self._container(tag, content, like, path))

    def _container(self, tag: str, content: Any, like: Any, path: Path) -> Any:
        if tag in SEQUENCES:
            return SEQUENCES[tag](self._items(content, like, path))
        if tag in MAPPINGS:
            return MAPPINGS[tag](self._pairs(content, like, path))
        if tag == "namedtuple":
            return named_tuple(content[0], tuple(content[1]), self._items(content[2], like, path))
        if tag == "deque":
            return collections.deque(self._items(content[1], like, path), content[0])
        if tag == "defaultdict":
            pairs = self._pairs(content[1], like, path)
            return collections.defaultdict(FACTORIES.get(content[0]), pairs)
        return _OF_NUMBERS[tag](*self._items(content, None, path))

    def _items(self, items: Any, like: Any, path: Path) -> list[Any]:
        likes = dict(enumerate(like)) if isinstance(like, _SEQUENCE_TYPES) else {}
        return [
            self.decode(item, likes.get(i), (*path, i)) if isinstance(item, list | dict) else item
            for i, item in enumerate(items)
        ]

    def _pairs(self, pairs: Any, like: Any, path: Path) -> dict[Any, Any]:
        likes = like if isinstance(like, dict) else {}
        numbers = {str(key): key for key in likes if type(key) is int and str(key) not in likes}
        found = {}
        given = [self.decode(encoded_key, None, path) for encoded_key, _ in pairs]
        is_all_text = self._has_text_keys and all(type(key) is str for key in given)
        for key, (_, item) in zip(given, pairs, strict=True):
            key = numbers.get(key, key) if is_all_text else key
            found[key] = self.decode(item, likes.get(key), (*path, key))
        return found

    def _record(self, name: str, pairs: Any, like: Any, path: Path) -> Any:
        # A pickle's names have their modules, and its enums are calls with the member's value.
        if not (record_of(type(like)) or isinstance(like, enum.Enum)):
            like = self._examples.get(name.rpartition(".")[2], like)
        record = record_of(type(like))
        ours = record.fields(like) if record else like
        theirs = self._pairs(pairs, ours, path)
        if isinstance(like, enum.Enum) and list(theirs) == ["args"]:
            return self._member(name, repr(theirs["args"][0]), theirs["args"][0], like)
        if record is None:
            return self._types.record(name, theirs)
        self.missing += (_spelled((*path, n)) for n in ours if n not in theirs)
        if not record.takes_new_fields:
            self.unused += (_spelled((*path, n)) for n in theirs if n not in ours)
            theirs = {n: value for n, value in theirs.items() if n in ours}
        try:
            return record.with_fields(like, theirs)
        except Exception as error:
            raise Misfit(str(error)) from error

    def _member(self, enum_name: str, name: str, value: Any, like: Any) -> Any:
        like = like if isinstance(like, enum.Enum) else self._examples.get(enum_name)
        if not isinstance(like, enum.Enum):
            return self._types.member(enum_name, value)
        try:
            members = type(like).__members__
            return members[name] if name in members else type(like)(value)
        except ValueError:
            raise Misfit(f"{type(like).__name__} has no member {name}") from None

    @functools.cached_property
    def _examples(self) -> dict[str, Any]:
        """By class name, the records and enums anywhere in the live value, as for a longer list."""
        found: dict[str, Any] = {}
        seen, queue = {id(self._live)}, [self._live]
        for item in map(unwrap, queue):
            record = record_of(type(item))
            if record or isinstance(item, enum.Enum):
                found.setdefault(type(item).__name__, item)
            held = record.fields(item) if record else item
            if isinstance(held, (dict, set, frozenset, *_SEQUENCE_TYPES)):
                inside = [*held, *(held.values() if isinstance(held, dict) else ())]
                queue += (each for each in inside if id(each) not in seen)
                seen.update(map(id, inside))
        return found


def _spelled(path: Path) -> str:
    return "/".join(filter(None, map(str, path)))


@functools.lru_cache(maxsize=256)
def _tuple_type(name: str, fields: tuple[str, ...]) -> type:
    """Return a tuple type with these fields. Importing the original could run a file's code."""
    if not all(field.isidentifier() and not field.startswith("_") for field in fields):
        raise ValueError(f"invalid field names {fields}")
    members: dict[str, Any] = {f: property(operator.itemgetter(i)) for i, f in enumerate(fields)}
    members["_fields"] = fields
    members["_asdict"] = lambda self: dict(zip(fields, self, strict=False))
    members["__reduce__"] = lambda self: (named_tuple, (name, fields, tuple(self)))
    return type(name, (tuple,), members)


def named_tuple(name: str, fields: tuple[str, ...], values: Any) -> Any:
    return _tuple_type(name, fields)(values)
