"""`Trackable`: an object whose attributes are the edges of an object graph."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from trackable import first_values
from trackable.first_values import FirstValues, Mark, first_value, new_record, record_of
from trackable.watchers import Watchers

T = TypeVar("T")

# Bookkeeping lives in the instance dict, so that copies and pickles carry it along. An edge that
# is not an attribute is stored there too, which keeps all edges in the order they were made.
_PRIVATE = "_trackable:"
_EDGE = _PRIVATE + "edge:"
_UNTRACKED = _PRIVATE + "untracked"
_WATCHERS = _PRIVATE + "watchers"

# On an `__init__`: whether it notes the first values, or else each first assignment does.
_IS_KNOWN = "_trackable_notes_first_values"

_PLACEHOLDERS = (type(None), int, float, str, bytes)


class Untracked:
    """What `untracked` returns. Assigning it to an attribute of a `Trackable` unwraps it."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


def untracked(value: T) -> T:
    """Mark a value so that the attribute it is assigned to is neither saved nor restored."""
    return cast(T, Untracked(value))


class Trackable:
    """Base class for objects that hold state. Subclasses need not call `super().__init__()`."""

    if not TYPE_CHECKING:  # Type checkers would accept any attribute on a class with __setattr__.

        def __new__(cls, *args, **kwargs):
            # Only now is the class complete: a decorator such as `dataclass` adds `__init__` late.
            if cls.__init__ is not object.__init__ and not hasattr(cls.__init__, _IS_KNOWN):
                cls.__init__ = _noting_first_values(cls)
            if (new := super().__new__) is not object.__new__:
                return new(cls, *args, **kwargs)
            if (args or kwargs) and cls.__init__ is object.__init__:
                raise TypeError(f"{cls.__name__}() takes no arguments")
            return new(cls)

        def __getstate__(self):
            return _with_record(self, super().__getstate__())

        def __setstate__(self, state):
            _take_state(self, state, getattr(super(), "__setstate__", None))

        def __setattr__(self, name, value):
            _assign(self, name, value, super().__setattr__)

        def __delattr__(self, name):
            super().__delattr__(name)
            if name in self.__dict__.get(_UNTRACKED, ()):
                self.__dict__[_UNTRACKED] -= {name}

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """Return the attributes that may become edges, in order. The walk skips plain values."""
        held = self.__dict__
        children = _slot_values(self)
        if not children and _PRIVATE not in "".join(held):  # So it is with most objects.
            return held.copy()
        for name, value in held.items():
            if not name.startswith(_PRIVATE):
                children[name] = value
            elif name.startswith(_EDGE):
                children[name.removeprefix(_EDGE)] = value
        for name in held.get(_UNTRACKED, ()):
            if _EDGE + name in held:
                children[name] = held[_EDGE + name]
            else:
                children.pop(name, None)
        return children

    def _track_trackable(self, trackable: T, name: str, overwrite: bool = False) -> T:
        """Add an edge that need not be an attribute, and return `trackable`."""
        held = self.__dict__
        current = held.get(_EDGE + name)
        if current is None and name not in held.get(_UNTRACKED, ()):
            current = held.get(name)
        if not (overwrite or current is trackable or isinstance(current, _PLACEHOLDERS)):
            raise ValueError(
                f"{type(self).__name__} already has a child named {name!r}; "
                "pass overwrite=True to replace it"
            )
        if held.get(_WATCHERS):
            trackable = held[_WATCHERS].notify(self, name, trackable)
        held[_EDGE + name] = trackable
        return trackable

    def _hands_over(self, name: str) -> bool:
        """Tell whether the child `name` is saved even if it is plain data that never changed."""
        return False

    def _serialize_to_tensors(self) -> Mapping[str, Any]:
        """Override to save the object's own values: arrays, `SaveSpec`s or dicts of slices."""
        return {}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> object:
        """Override to restore the values of `_serialize_to_tensors`, given as numpy arrays."""
        raise TypeError(f"{type(self).__name__} does not define _restore_from_tensors")

    def _gather_saveables_for_checkpoint(self) -> Mapping[str, Any]:
        """The legacy hook: map names to factories that take `name=` and give a `SaveableObject`."""
        return {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, member in vars(cls).items():
            # A cached property stores its value without __setattr__, so no watcher would see it.
            if isinstance(member, functools.cached_property):
                member.func = _then_notify(member.func, name)

    def __post_init__(self, *init_vars: object) -> None:
        # A frozen dataclass sets its fields without calling __setattr__.
        _unwrap_untracked(self)

    @classmethod
    def __attrs_init_subclass__(cls) -> None:
        # The methods that attrs generates know only the declared fields and bypass __setattr__.
        own = vars(cls)
        generated = {}
        if "__init__" in own:
            generated["__init__"] = _then_unwrap(own["__init__"])
        if own.get("__attrs_own_setattr__"):
            generated["__setattr__"] = _through_assign(own["__setattr__"])
        if getattr(own.get("__getstate__"), "__module__", "").startswith("attr."):
            generated |= {"__getstate__": _get_state, "__setstate__": _set_state}
        for name, method in generated.items():
            setattr(cls, name, method)


def no_constructor(init: T) -> T:
    """Mark an `__init__` that leaves it to later assignments to give attributes their values."""
    setattr(init, _IS_KNOWN, False)
    return init


def mark_restored(owner: Trackable, name: str) -> None:
    """Keep an attribute state, so that later saves have it even if it does not change again."""
    record = record_of(owner)
    record = new_record(owner, Mark.UNKNOWN) if record is None else record
    first = Mark.UNKNOWN if record.is_open else record[name]
    if not isinstance(first, first_values.Restored):
        record[name] = first_values.Restored(first)


def watchers_of(owner: Trackable) -> Watchers:
    """Return the callbacks that see each child as it is attached to `owner`."""
    watchers: Watchers | None = owner.__dict__.get(_WATCHERS)
    if watchers is None or watchers.owner_id != id(owner):
        watchers = owner.__dict__[_WATCHERS] = Watchers(id(owner))
    return watchers


def stored_child(owner: Trackable, name: str) -> object:
    """Return the value stored for an edge, or None if `_trackable_children` computes it."""
    held = owner.__dict__
    return held.get(_EDGE + name, held[name] if name in held else _slot_values(owner).get(name))


def untracked_children(owner: Trackable) -> dict[str, Any]:
    """Return the attributes that were assigned as `untracked`."""
    return {name: stored_child(owner, name) for name in owner.__dict__.get(_UNTRACKED, ())}


def replace_child(owner: Trackable, name: str, value: object) -> None:
    """Point an existing edge at `value`, even on a frozen class, without notifying watchers."""
    held = owner.__dict__
    if value is Mark.ABSENT:
        held.pop(_EDGE + name, None)
        with contextlib.suppress(AttributeError):
            object.__delattr__(owner, name)
    elif _EDGE + name in held:
        if held.get(name) is held[_EDGE + name]:
            held[name] = value
        held[_EDGE + name] = value
    else:
        object.__setattr__(owner, name, value)


def _assign(owner: Trackable, name: str, value: Any, store: Callable[[str, Any], None]) -> None:
    held = owner.__dict__
    if type(value) is Untracked:
        store(name, value.value)
        held[_UNTRACKED] = held.get(_UNTRACKED, frozenset()) | {name}
        return
    if name in held.get(_UNTRACKED, ()):
        # Storing the same object again keeps the attribute untracked. That happens in `self.x += 1`
        # on an array, and when a copy fills in its `__slots__`. So does plain data, for a counter.
        old = getattr(owner, name, value)
        if old is value or (not owner._hands_over(name) and _stays_plain(old, value)):
            store(name, value)
            return
        held[_UNTRACKED] -= {name}
    if isinstance(value, np.generic) and type(held.get(name)) is np.ndarray:
        value = np.array(value)  # Arithmetic on a 0-d array gives a scalar, which is not saved.
    if held.get(_WATCHERS):
        value = held[_WATCHERS].notify(owner, name, value)
    if not getattr(type(owner).__init__, _IS_KNOWN, False):
        _note_first_assignment(owner, name, value)
    was_placeholder = name in held and isinstance(held[name], _PLACEHOLDERS)
    store(name, value)
    if _EDGE + name in held:
        held[_EDGE + name] = value
    elif was_placeholder and not isinstance(value, _PLACEHOLDERS) and name in held:
        held[name] = held.pop(name)  # As in TensorFlow, `self.w = None` reserves no position.


def _stays_plain(old: Any, new: Any) -> bool:
    is_emptied = isinstance(new, list | dict) and not new and type(new) is type(old)
    return first_values.is_plain(first_value(old if is_emptied and old else new))


def _noting_first_values(cls: Any) -> Callable[..., None]:
    own = vars(cls).get("__init__")

    @functools.wraps(cls.__init__)
    def wrapper(self: Trackable, /, *args: Any, **kwargs: Any) -> None:
        init = own.__get__(self) if own else super(cls, self).__init__
        if (record := record_of(self)) is not None and record.is_open:  # A subclass has called us.
            init(*args, **kwargs)
            return
        record = new_record(self)
        record.is_open = True
        try:
            init(*args, **kwargs)
        finally:
            del record.is_open
        for name, value in Trackable._trackable_children(self).items():
            _note(record, self, name, value)

    setattr(wrapper, _IS_KNOWN, True)
    return wrapper


def _note_first_assignment(owner: Trackable, name: str, value: Any) -> None:
    if name not in owner.__dict__ and not hasattr(type(owner), name):
        record = record_of(owner)
        _note(new_record(owner) if record is None else record, owner, name, value)


def _note(record: FirstValues, owner: Trackable, name: str, value: Any) -> None:
    if not (name in record or owner._hands_over(name)):
        record[name] = Mark.OTHER if isinstance(value, Trackable) else first_value(value)


def _with_record(owner: Trackable, state: Any) -> Any:
    """Add the first values to what `__getstate__` gave: an instance dict, or that and the slots."""
    if (record := record_of(owner)) is None:
        return state
    if type(state) is tuple and len(state) == 2:
        return _with_record(owner, state[0]), state[1]
    if state is None or type(state) is dict:
        return {**(state or {}), first_values.KEY: copy.copy(record)}
    return state


def _take_state(owner: Trackable, state: Any, inherited: Callable[[Any], None] | None) -> None:
    """Do what pickle would, and then move the first values out of the instance dict."""
    if inherited:
        inherited(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        owner.__dict__.update(attributes or {})
        for name, value in slots.items():
            setattr(owner, name, value)
    _adopt_record(owner)


def _adopt_record(owner: Trackable) -> None:
    if (record := owner.__dict__.pop(first_values.KEY, None)) is not None:
        new_record(owner, record.default).update(record)


def _slot_values(owner: Any) -> dict[str, Any]:
    names = _slots(owner.__class__)
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)} if names else {}


@functools.lru_cache(maxsize=4096)
def _slots(cls: type) -> tuple[str, ...]:
    """Return the `__slots__` of `cls` in the order declared, base classes first."""
    names = []
    for base in reversed(cls.__mro__):
        own = vars(base)
        members = [n for n, member in own.items() if type(member) is types.MemberDescriptorType]
        declared = [n for n in own.get("__slots__", ()) if n in members]
        names += [*declared, *(members if "__slots__" in own else ())]
    return tuple(dict.fromkeys(names))


def _unwrap_untracked(owner: Trackable) -> None:
    for name, value in Trackable._trackable_children(owner).items():
        if type(value) is Untracked:
            _assign(owner, name, value, functools.partial(object.__setattr__, owner))


def _then_unwrap(init: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(init)
    def wrapper(self: Trackable, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        _unwrap_untracked(self)

    return wrapper


def _then_notify(compute: Callable[[Any], Any], name: str) -> Callable[[Any], Any]:
    @functools.wraps(compute)
    def wrapper(self: Trackable) -> Any:
        value = compute(self)
        watchers = self.__dict__.get(_WATCHERS)
        return watchers.notify(self, name, value) if watchers else value

    return wrapper


def _through_assign(store: Callable[..., None]) -> Callable[..., Any]:
    def wrapper(self: Trackable, name: str, value: Any) -> None:
        _assign(self, name, value, functools.partial(store, self))

    return wrapper


def _get_state(owner: Trackable) -> Any:
    return _with_record(owner, _slot_values(owner) | owner.__dict__)


def _set_state(owner: Trackable, state: dict[str, Any]) -> None:
    for name, value in state.items():
        object.__setattr__(owner, name, value)
    _adopt_record(owner)
