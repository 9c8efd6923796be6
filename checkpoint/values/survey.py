"""Finding the traits of what `save` is given, and refusing what `load` could not give back."""

from __future__ import annotations

import collections
import datetime
import enum
import itertools
import pathlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from checkpoint.errors import OverLimit, UnsavableError
from checkpoint.support.phrases import is_spellable_integer, is_text, some_of
from checkpoint.values.config_types import atom_of, record_of
from checkpoint.values.document import CONTAINERS, FACTORIES, MAX_DEPTH, METADATA, is_usual_metadata
from checkpoint.values.encoder import Classifier, inline
from checkpoint.values.other_arrays import is_other_array
from checkpoint.values.traits import KeepsTraits, Place, Survey, Traits, class_name, is_in_c_order
from checkpoint.values.unstored_memory import View, memory_for, padding_excess, touching
from trackable.watchers import unwrap

_NO_TRAITS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
Path = tuple[Any, ...]


def survey(value: Any, classifier: Classifier) -> Survey:
    surveyor = _Surveyor(classifier)
    surveyor.visit(value, ())
    surveyor.note_views()
    packages = packages_of(surveyor.seen.values())
    return Survey(dict(surveyor.traits), frozenset(surveyor.whole), packages)


def packages_of(objects: Iterable[Any]) -> frozenset[str]:
    classes = {base for kind in set(map(type, objects)) for base in kind.__mro__}
    return frozenset(str(cls.__module__).partition(".")[0] for cls in classes)


class _Surveyor:
    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self.traits: dict[int, Traits] = collections.defaultdict(dict)
        self.whole: set[int] = set()
        self._numbers = itertools.count()
        self.seen: dict[int, Any] = {}
        self._repeated_tuples: set[int] = set()
        self._above: set[int] = set()
        # The tensors in each, with their adapters and whether they are ordinary.
        self._blocks: dict[object, list[tuple[Any, KeepsTraits, bool]]] = collections.defaultdict(
            list
        )

    def visit(self, value: Any, path: Path) -> None:
        if type(value) in _NO_TRAITS:
            return
        value = unwrap(value)
        try:
            if id(value) in self._above or len(path) > MAX_DEPTH:
                raise TypeError(f"it contains itself or is nested over {MAX_DEPTH} deep")
            if id(value) in self.seen:
                self._note_repeat(value)
                return
            self.seen[id(value)] = value
            self._above.add(id(value))
            if found := self._traits_of(value, path):
                self.traits[id(value)] |= found
            self._above.remove(id(value))
        except UnsavableError:
            raise
        except TypeError as error:
            raise UnsavableError(f"{_label(path)}: {error}") from None

    def _note_repeat(self, value: Any) -> None:
        if self._can_change(value):
            self.traits[id(value)].setdefault("same", next(self._numbers))
        elif isinstance(value, tuple) and id(value) not in self._repeated_tuples:
            self._repeated_tuples.add(id(value))
            for item in value:
                self._note_repeat(unwrap(item))

    def _can_change(self, value: Any) -> bool:
        kind = type(value)
        is_tensor = isinstance(self._classifier.adapter_of(kind), KeepsTraits)
        is_mutable = isinstance(value, dict | list | set | collections.deque | bytearray)
        return is_tensor or is_mutable or isinstance(value, np.ndarray) or bool(record_of(kind))

    def _traits_of(self, value: Any, path: Path) -> Traits:
        kind = type(value)
        if kind is dict or kind is list:
            return self._of_container(value, path)
        adapter = self._classifier.adapter_of(kind)
        if isinstance(adapter, KeepsTraits):
            return self._of_tensor(value, adapter)
        if isinstance(value, np.ndarray):
            return self._of_array(value, path)
        if adapter is not None:
            return {}
        if isinstance(value, enum.Enum):
            return {"class": class_name(kind), "member": value.name, "optional": True}
        if atom_of(kind):
            return _of_atom(value)
        if record := record_of(kind):
            for name, item in record.fields(value).items():
                self.visit(item, (*path, name))
        elif isinstance(value, CONTAINERS):
            return self._of_container(value, path)
        return {}

    def _of_tensor(self, tensor: Any, adapter: KeepsTraits) -> Traits:
        is_ordinary = adapter.is_ordinary(tensor)
        traits = {} if is_ordinary else adapter.class_traits(tensor)
        if block := adapter.block(tensor):
            self._blocks[block].append((tensor, adapter, is_ordinary))
        if is_ordinary:
            return traits
        if adapter.is_made_of_parts(tensor):
            self.whole.add(id(tensor))
        return traits | self._attributes(adapter.attributes(tensor))

    def _attributes(self, attributes: dict[str, Any]) -> Traits:
        if not attributes:
            return {}
        try:
            # They are a document of their own, in which numbers of blocks would mean nothing.
            inner = _Surveyor(self._classifier)
            inner._above = set(self._above)
            inner.visit(attributes, ())
            for traits in inner.traits.values():
                traits.pop("same", None)
            return {"attributes": inline(attributes, self._classifier, inner.traits)}
        except UnsavableError as error:
            raise TypeError(f"its attributes cannot be saved: {error}") from None

    def _of_array(self, array: Any, path: Path) -> Traits:
        traits: Traits = {}
        if type(array) not in (np.ndarray, np.memmap) and not hasattr(array, "mask"):
            kind: Any = type(array)
            if kind.__reduce__ is not np.ndarray.__reduce__:
                raise TypeError(f"a {type(array).__name__} has state besides its elements")
            traits["class"] = class_name(type(array))
            traits |= self._attributes(getattr(array, "__dict__", {}))
        if is_other_array(array):
            self.whole.add(id(array))
            for place, item in enumerate(array.flat if array.dtype == object else ()):
                self.visit(item, (*path, place))
        elif array.dtype.kind in "SUT" or not array.dtype.isnative:
            if array.dtype.kind in "SU" and (excess := padding_excess(array, array.dtype)):
                raise excess.unsavable(_label(path), "Save it in a narrower dtype, or as objects")
            traits["dtype"] = "T" if array.dtype.kind == "T" else array.dtype.str
        return traits | ({"order": "F"} if array.flags.fnc else {})

    def _of_container(self, value: Any, path: Path) -> Traits:
        kind, is_dict = type(value), isinstance(value, dict)
        for name, item in value.items() if is_dict else enumerate(value):
            if type(item) not in _NO_TRAITS:
                self.visit(item, (*path, name))
        traits = self._of_keys(value, path) if is_dict else {}
        if kind is dict or kind is list:
            return traits
        if kind not in CONTAINERS:
            traits["class"] = class_name(kind)
            if hasattr(kind, "_fields"):  # It has a stand-in.
                traits["optional"] = True
            if isinstance(value, set | frozenset):
                self.whole.add(id(value))
        factory = value.default_factory if isinstance(value, collections.defaultdict) else None
        if factory not in (None, *FACTORIES.values()):
            raise TypeError(
                f"expected a built-in type as its factory, found {factory!r:.60}; save dict(...)"
            )
        return traits | self._of_attributes_of_container(value)

    def _of_keys(self, mapping: dict[Any, Any], path: Path) -> Traits:
        odd = [key for key in mapping if type(key) is not str or not is_text(key)]
        if not odd:
            return {}
        odd = [key for key in odd if not is_spellable_integer(key) or str(key) in mapping]
        for key in odd:
            self.visit(key, path)
        if odd and all(isinstance(key, str) and is_text(key) for key in odd):
            # Such as the members of a `StrEnum`. Their texts name nodes, which a restore needs.
            keys = {str.__str__(key): key for key in odd}
            try:
                return {"keys": inline(keys, self._classifier, self.traits)}
            except UnsavableError:
                raise TypeError(f"a key of type {type(odd[0]).__name__} cannot be saved") from None
        # An object with state of its own needs a node, so the walk refuses its key.
        if odd and not self._classifier.has_objects(mapping):
            self.whole.add(id(mapping))
        return {}

    def _of_attributes_of_container(self, value: Any) -> Traits:
        attributes = getattr(value, "__dict__", {})
        if attributes is value:
            return {"mirrors": True}
        others = dict(attributes)
        if isinstance(value, collections.OrderedDict) and is_usual_metadata(others.get(METADATA)):
            del others[METADATA]  # It is saved with every state dict.
        if type(value) in CONTAINERS:
            return self._attributes(others)
        # A subclass may act on its attributes, so a file must not choose them.
        items = dict(dict.items(value)) if isinstance(value, dict) else {}
        if lost := [name for name, held in others.items() if items.get(name) is not held]:
            raise TypeError(
                f"a {type(value).__name__} would lose its attribute {lost[0]!r}. Save its items "
                "in a built-in container, or use a Checkpoint"
            )
        return {"mirrors": list(others)} if others else {}

    def note_views(self) -> None:
        for number, views in enumerate(self._blocks.values()):
            placed = []
            for tensor, adapter, is_ordinary in views:
                if len(views) == 1 and is_ordinary:
                    continue
                _, offset, strides, flags = adapter.place(tensor)
                if len(views) > 1 or flags or not is_in_c_order(tensor, strides):
                    self.traits[id(tensor)]["view"] = [number, offset, list(strides), list(flags)]
                    placed.append((tensor, Place(*self.traits[id(tensor)]["view"])))
            if len(placed) > 1:
                _check_views(placed)


def _check_views(views: list[View]) -> None:
    try:
        for are_mapped in False, True:
            for group in touching(views, are_mapped):
                if len(group) > 1:
                    memory_for(group)
    except OverLimit as error:
        shapes = some_of([str(tuple(tensor.shape)) for tensor, _ in views])
        advice = f"Save copies of the views of shapes {shapes}, or their base too"
        raise error.unsavable("the value", advice) from None


def _label(path: Path) -> str:
    return "/".join(map(str, path[:10])) or "(root)"


def _of_atom(value: Any) -> Traits:
    if isinstance(value, pathlib.PurePath) and not isinstance(value, pathlib.Path):
        return {"pure": True}
    if zone := getattr(getattr(value, "tzinfo", None), "key", None):
        return {"zone": zone} if isinstance(value, datetime.datetime) else {}
    return {}
