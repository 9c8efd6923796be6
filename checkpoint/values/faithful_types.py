"""The types of `load` itself, which gives each value its traits back."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import pathlib
import re
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from checkpoint.errors import OverLimit
from checkpoint.protocol.registry import adapter_of_tag
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array
from checkpoint.values.config_types import time_zone
from checkpoint.values.decoder import decode_inline
from checkpoint.values.document import CONTAINERS
from checkpoint.values.loaded_types import LoadedTypes, SavedRecord
from checkpoint.values.refill import fields_of
from checkpoint.values.traits import (
    KeepsTraits,
    Place,
    Traits,
    Unloadable,
    defined_class,
    is_in_c_order,
    not_defined,
)
from checkpoint.values.unstored_memory import View, memory_for, padding_excess, touching

_DTYPE = re.compile(r"T|[<>|][SUiufc][0-9]{1,9}")
_KEYS = (enum.Enum, tuple, str)


class FaithfulTypes(LoadedTypes):
    def __init__(
        self,
        framework: str | None,
        has_own_types: bool,
        tags: Iterable[Tag],
        map_location: Any,
        are_mapped: bool = False,
    ) -> None:
        super().__init__(framework, has_own_types, tags)
        self._map_location, self._are_mapped = map_location, are_mapped
        self._has_classes = self._keeps_own or framework not in (None, "numpy")
        self._class = functools.cache(defined_class)
        # The tensor that was made last, which is the one that traits may follow, and its source.
        self._last: tuple[Any, Tag, Array | None] | None = None
        self._first: dict[int, tuple[Any, Array | None]] = {}
        self._views: dict[tuple[KeepsTraits, int], list[View]] = collections.defaultdict(list)

    def tensor(self, tag: Tag, array: Array, like: Any) -> Any:
        is_moved = self._map_location is not None
        tensor = super().tensor(tag.without_device() if is_moved else tag, array, like)
        if is_moved and not isinstance(tensor, np.ndarray | np.generic):
            adapter = adapter_of_tag(Tag(self._framework or tag.family))
            if isinstance(adapter, KeepsTraits):
                adapter.move(tensor, tag.device or "cpu", self._map_location)
        self._last = tensor, tag, array
        return tensor

    def composite(self, tag: Tag, parts: dict[str, Any], like: Any) -> Any:
        self._last = super().composite(tag, parts, like), tag, None
        return self._last[0]

    def record(self, name: str, fields: dict[Any, Any]) -> Any:
        """A pickle has a tuple, an empty container or an enum's member as a call of its class."""
        arguments = fields.get("args", ())
        is_call = self._has_classes and "." in name and fields.keys() <= {"args"}
        made = self._called(name, arguments) if is_call and type(arguments) is tuple else None
        return super().record(name, fields) if made is None else made

    def _called(self, name: str, arguments: tuple[Any, ...]) -> Any:
        if not arguments:
            base = next((kind for kind in (dict, list, tuple) if self._class(name, kind)), None)
            if base is tuple and not hasattr(self._class(name, tuple), "_make"):
                return None
            return base and self._container(base(), {"class": name})
        if cls := self._class(name, tuple):
            is_named = hasattr(cls, "_make")
            items = arguments if is_named else arguments[0]
            fits = len(items) == len(fields_of(cls)) if is_named else type(items) is tuple
            return _tuple_of(cls, items) if fits else None
        members = getattr(self._class(name, enum.Enum), "__members__", {}).values()
        is_simple = len(arguments) == 1 and not hasattr(arguments[0], "shape")
        return next((each for each in members if is_simple and each.value == arguments[0]), None)

    def with_traits(self, value: Any, traits: Traits) -> Any:
        _, tag, array = self._last if self._last and self._last[0] is value else (None, None, None)
        first, its_array = self._first.get(traits.get("same", -1), (None, None))
        if first is not None and _are_equal(array, its_array):  # A recipe may have changed one.
            return first
        if "parts_of" in traits:
            if self._is_wanted(traits["parts_of"]):
                raise Unloadable(
                    f"it is a {traits['class']:.100}, and only a live one can say how to build "
                    "it. Give like=, or framework='numpy' for its parts"
                )
        elif isinstance(value, np.ndarray):
            value = value if tag and self._is_other(tag) else self._array(value, traits)
        elif tag:
            value = self._tensor(value, tag, traits)
        elif "member" in traits:
            cls = self._has_classes and self._class(traits["class"], enum.Enum)
            value = cls.__members__.get(traits["member"], value) if cls else value
        elif "objects" in traits and self._has_classes:
            value = _object_array(value, traits["objects"])
        elif isinstance(value, CONTAINERS) or (
            isinstance(value, SavedRecord) and "class" in traits
        ):
            value = self._container(value, traits)
        else:
            value = _atom(value, traits)
        if "same" in traits:
            self._first[traits["same"]] = value, array
        return value

    def _is_other(self, tag: Tag) -> bool:
        """Tell whether a numpy array only stands for a framework's tensor."""
        return tag.family not in ("array", "text", "scalar")

    def _give_attributes(self, value: Any, traits: Traits) -> None:
        if "lost" in traits:
            raise Unloadable(f"{traits['lost']:.150}. Give framework='numpy' for the bare values")
        if "attributes" in traits:
            vars(value).update(decode_inline(traits["attributes"], self))

    def _subclass(self, base: type, traits: Traits) -> Any:
        if "class" not in traits or not self._has_classes:
            return None
        cls = self._class(traits["class"], base)
        if cls is None and not traits.get("optional"):
            raise not_defined(traits["class"])
        return cls

    def _array(self, array: Array, traits: Traits) -> Any:
        if _DTYPE.fullmatch(traits.get("dtype", "")):
            array = _in_dtype(array, np.dtype(traits["dtype"]))
        if traits.get("order") == "F" and array.ndim:
            array = np.asfortranarray(array)
        if cls := self._subclass(np.ndarray, traits):
            if cls.__reduce__ is not np.ndarray.__reduce__:  # `save` refuses such a class.
                raise not_defined(traits["class"])
            array = array.view(cls)
            self._give_attributes(array, traits)
        return array

    def _tensor(self, tensor: Any, tag: Tag, traits: Traits) -> Any:
        if self._is_other(tag) and self._is_wanted(tag.family):
            adapter = adapter_of_tag(tag)
            if isinstance(adapter, KeepsTraits) and not isinstance(tensor, SavedRecord):
                if "class" in traits:
                    tensor = adapter.with_class(tensor, traits["class"])
                self._give_attributes(tensor, traits)
                if "view" in traits:
                    place = Place(*traits["view"])
                    self._views[adapter, place.block].append((tensor, place))
        return tensor

    def _container(self, value: Any, traits: Traits) -> Any:
        if isinstance(value, SavedRecord):  # A pickle's dict that has its items as attributes too.
            return self._container(vars(value), traits) if self._subclass(dict, traits) else value
        if "keys" in traits and self._has_classes:
            self._rekey(value, decode_inline(traits["keys"], self))
        plain = next(kind for kind in CONTAINERS if isinstance(value, kind))
        if (cls := self._subclass(plain, traits)) is None:
            if type(value) is collections.OrderedDict or ("lost" in traits and self._has_classes):
                self._give_attributes(value, traits)
            return value
        # A pickle does not say which kind of dict its class derives from.
        base: Any = next(kind for kind in CONTAINERS if issubclass(cls, kind))
        if base is tuple:
            made = _tuple_of(cls, value) if fields_of(cls) == fields_of(value) else None
            return value if made is None else made
        # Only the methods of the built-in base run.
        new = base.__new__(cls, value) if base is frozenset else base.__new__(cls)
        if base is collections.deque:
            base.__init__(new, value, value.maxlen)
        elif base in (list, set):
            base.__init__(new, value)
        elif base is collections.defaultdict:
            base.__init__(new, getattr(value, "default_factory", None))
        for key, item in value.items() if isinstance(value, dict) else ():
            base.__setitem__(new, key, item)
        if (mirrors := traits.get("mirrors", ())) is True:
            object.__setattr__(new, "__dict__", new)
        elif held := _mirrored(value, mirrors) | getattr(value, "__dict__", {}):
            vars(new).update(held)
        return new

    def _rekey(self, mapping: dict[Any, Any], objects: dict[str, Any]) -> None:
        """Put the keys that this program has classes for in the place of their texts."""
        known = {text: key for text, key in objects.items() if isinstance(key, _KEYS)}
        with contextlib.suppress(TypeError):  # A tuple may hold what has no hash here.
            pairs = {known.get(key, key): item for key, item in mapping.items()}
            if len(pairs) == len(mapping):
                mapping.clear()
                mapping.update(pairs)

    def finish(self) -> None:
        for (adapter, _), views in self._views.items():
            # Views of a mapped file are not copied merely to lie side by side again.
            for group in touching(views, self._are_mapped):
                try:
                    _share(adapter, group)
                except OverLimit as error:
                    raise OverLimit(f"{error}. Give like=, or framework='numpy'") from None


def _tuple_of(cls: Any, items: tuple[Any, ...]) -> Any:
    """Return None if only the Python code of the class could make one."""
    is_built_in = isinstance(cls.__new__, types.BuiltinFunctionType)
    with contextlib.suppress(TypeError):
        return (cls.__new__ if is_built_in else tuple.__new__)(cls, items)
    return None


def _mirrored(container: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: container.get(name) if isinstance(container, dict) else None for name in names}


def _are_equal(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None:
        return one is other
    content: Any = np.ndarray.tolist if one.dtype.hasobject else np.ndarray.tobytes
    return (one.dtype, one.shape, content(one)) == (other.dtype, other.shape, content(other))


def _in_dtype(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return the array as it is if it no longer fits, as after a recipe."""
    if dtype.kind not in "SUT":
        return array.astype(dtype) if dtype.newbyteorder("=") == array.dtype else array
    if array.dtype.kind in "OU" and not padding_excess(array, dtype):
        converted = array.astype(dtype)
        return converted if converted.tolist() == array.tolist() else array
    return array


def _object_array(nested: Any, shape: list[int]) -> Array:
    items = [nested]
    for _ in shape:
        items = [item for row in items for item in row]
    return np.fromiter(items, object, len(items)).reshape(shape)


def _atom(value: Any, traits: Traits) -> Any:
    if "pure" in traits and isinstance(value, pathlib.Path):
        return pathlib.PurePosixPath(value)
    if "zone" in traits and (zone := time_zone(traits["zone"])):  # Else the instant is still right.
        return value.astimezone(zone)
    return value


def _share(adapter: KeepsTraits, views: Sequence[View]) -> None:
    first, place = views[0]
    if len(views) == 1 and not place.flags and is_in_c_order(first, place.strides):
        return
    if memory := memory_for(views):
        adapter.share_memory(*memory)
