"""From a document back to Python data, in the types of the live value."""

from __future__ import annotations

import base64
import collections
import contextlib
import copy
import enum
import functools
import json
import operator
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from checkpoint.errors import Misfit, past_the_stack
from checkpoint.protocol.registry import adapter_of_tag
from checkpoint.support.phrases import is_spellable_integer
from checkpoint.tensor import dtypes
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array
from checkpoint.values.config_types import Atom, atom_of_tag, record_of
from checkpoint.values.document import (
    ATTRIBUTE,
    FACTORIES,
    MAPPINGS,
    METADATA,
    NUMBERS,
    SEQUENCES,
    TEXT_KEYS,
    VERSION,
)
from checkpoint.values.other_arrays import array_from
from checkpoint.values.refill import tuple_of
from checkpoint.values.tensor_tags import rebuilt
from checkpoint.values.traits import Traits, Unloadable
from trackable.watchers import unwrap

_SEQUENCE_TYPES = (list, tuple, collections.deque)
_OF_NUMBERS: dict[str, Any] = {"complex": complex, "range": range}
# A document that has no other keys than these means the same whatever the live value is.
_SELF_CONTAINED = {"version", "value", "int", "float", "bytes", "bytearray"}
_SELF_CONTAINED |= {*SEQUENCES, *MAPPINGS, *_OF_NUMBERS, "namedtuple", "deque", "defaultdict"}

_INVALID = (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error)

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

    def member(self, enum_name: str, name: str, value: Any) -> Any:
        """Stand for a member of an enum that no live value has."""
        return value

    def container(self, built: Any) -> Any:
        """Have the last word on a container that is neither a list nor a record."""
        return built

    def told_apart(self, keys: Iterable[Any], path: Path) -> list[Any]:
        """Stand for the keys of a dict, some of which are alike without their classes."""
        raise Unloadable(
            f"the dict at {_spelled(path) or 'its top'} has keys that only their own classes can "
            "tell apart. Exclude it to read the rest"
        )

    def with_traits(self, value: Any, traits: Traits) -> Any:
        """Give the value that was just made what `save` recorded of it."""
        return value

    def finish(self) -> None:
        """Hear that all values have been made."""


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
    except RecursionError:
        raise past_the_stack() from None
    except _INVALID as error:
        raise ValueError(f"its Python value is invalid: {error!s:.200}") from None
    return Decoded(value, decoder.missing, decoder.unused)


def decode_inline(encoded: Any, types: Types = FOR_A_RESTORE) -> Any:
    """Decode what has its tensors in the JSON itself. Raises ValueError if it is invalid."""
    try:
        return _Decoder({}, None, types, False).decode(encoded, None, ())
    except RecursionError:
        raise past_the_stack() from None
    except _INVALID as error:
        raise ValueError(f"a Python value is invalid: {error!s:.200}") from None


def decode_metadata(
    stored: Mapping[str, Mapping[str, Any]], types: Types = FOR_A_RESTORE
) -> dict[str, dict[str, Any]]:
    def value_of(item: Any) -> Any:
        if not isinstance(item, dict | list):
            return item
        if isinstance(item, dict) and list(item) == [ATTRIBUTE]:
            return decode_inline(item[ATTRIBUTE], types)
        return copy.deepcopy(item)

    return collections.OrderedDict(
        (path, {name: value_of(item) for name, item in entry.items()})
        for path, entry in stored.items()
    )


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
        if tag == "traits":
            return self._types.with_traits(self.decode(content[0], like, path), dict(content[1]))
        if tag == "inline":
            return self._types.tensor(Tag.parse(content[0]), self._inlined(*content[1:]), like)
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

    def _inlined(self, dtype_name: str, shape: Any, content: Any) -> Array:
        dtype, held = dtypes.BY_NAME[dtype_name], self.decode(content, None, ())
        if not dtype.size:
            return np.array([bytes.__bytes__(item) for item in held], object).reshape(shape)
        return np.frombuffer(held, dtype.dtype).reshape(shape).copy()

    def _container(self, tag: str, content: Any, like: Any, path: Path) -> Any:
        if tag == "ndarray":
            # Its bytes must not become a framework's tensor.
            is_objects = isinstance(content[2], list)
            decoder = self if is_objects else _Decoder(self._attributes, None, FOR_A_RESTORE, False)
            return array_from(content[0], content[1], decoder.decode(content[2], None, path))
        if tag == "state_dict":
            state_dict = collections.OrderedDict(self._pairs(content[1], like, path))
            vars(state_dict)[METADATA] = decode_metadata(content[0], self._types)
            return state_dict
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
        if NUMBERS.issuperset(map(type, items)):
            return list(items)
        likes = dict(enumerate(like)) if isinstance(like, _SEQUENCE_TYPES) else {}
        return [
            self.decode(item, likes.get(i), (*path, i)) if isinstance(item, list | dict) else item
            for i, item in enumerate(items)
        ]

    def _pairs(self, pairs: Any, like: Any, path: Path) -> dict[Any, Any]:
        likes = like if isinstance(like, dict) else {}
        numbers = {
            str(key): key for key in likes if is_spellable_integer(key) and str(key) not in likes
        }
        found = {}
        given = self._keys([encoded_key for encoded_key, _ in pairs], path)
        is_all_text = self._has_text_keys and all(type(key) is str for key in given)
        for key, (_, item) in zip(given, pairs, strict=True):
            key = numbers.get(key, key) if is_all_text else key
            found[key] = self.decode(item, likes.get(key), (*path, key))
        return found

    def _keys(self, encoded: list[Any], path: Path) -> list[Any]:
        """Keys get their real types if simpler ones would make two alike, or could be no keys."""
        for types in self._types, FOR_A_RESTORE:
            decoder = self
            if types is not self._types:
                decoder = _Decoder(self._attributes, None, types, False)
            with contextlib.suppress(ImportError):
                keys = [decoder.decode(key, None, path) for key in encoded]
                with contextlib.suppress(TypeError):
                    if len(set(keys)) == len(keys):
                        return keys
        return self._types.told_apart((self.decode(key, None, path) for key in encoded), path)

    def _record(self, name: str, pairs: Any, like: Any, path: Path) -> Any:
        # A pickle's names have their modules, and its enums are calls with the member's value.
        if not (record_of(type(like)) or isinstance(like, enum.Enum) or hasattr(like, "_fields")):
            like = self._examples.get(name.rpartition(".")[2], like)
        record = record_of(type(like))
        if type(like).__name__ == name.rpartition(".")[2] and hasattr(like, "_fields"):
            # A pickle makes a named tuple by a call with its items.
            given = self._pairs(pairs, {"args": like}, path)
            if given.keys() <= {"args"} and len(items := given.get("args", ())) == len(like):
                return tuple_of(type(like), items)
            raise Misfit(f"expected a {type(like).__name__} of {len(like)} items, found another")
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
            return self._types.member(enum_name, name, value)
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
