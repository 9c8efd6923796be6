"""Adapters for `trackable`'s classes, numpy arrays, containers and plain values."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from checkpoint.graph.live.adapter import (
    Adapter,
    Kind,
    OptimizerAdapter,
    StateAdapter,
    TensorAdapter,
)
from checkpoint.tensor import dtypes
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array
from trackable import Optimizer, PythonState, Trackable, Variable
from trackable.base import replace_child
from trackable.optimizer import slot_name, slot_table
from trackable.variable import memory_of, variable_over
from trackable.watchers import unwrap

# What becomes of plain values in a container: configuration, state, or left out with a warning.
Mode = Literal["ignore", "keep", "warn"]


class TrackableAdapter(Adapter):
    def __init__(self, kind: Kind = Kind.NONE) -> None:
        self.value_kind = kind

    def children(self, obj: Trackable) -> Mapping[Any, Any]:
        return obj._trackable_children()

    def hands_over(self, obj: Any, name: str) -> bool:
        """Tell whether the child `name` is saved even if it is a plain value."""
        return False

    def with_children(self, obj: Trackable, replacements: Mapping[str, Any]) -> Any:
        for name, child in replacements.items():
            replace_child(obj, name, child)
        children = obj._trackable_children()
        for name, child in replacements.items():
            if unwrap(children.get(name)) is not unwrap(child):
                raise TypeError(f"its child {name!r} is immutable, and no attribute has that name")
        return obj


class TrackableContainerAdapter(TrackableAdapter):
    """For a subclass of both `Trackable` and a container."""

    def children(self, obj: Any) -> Mapping[Any, Any]:
        attributes = super().children(obj)
        # A set is never a node, but as a child it is searched for hidden state.
        if isinstance(obj, set | frozenset):
            return {"items": set(obj), **attributes}
        return {**dict(obj if isinstance(obj, dict) else enumerate(obj)), **attributes}

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        attributes = super().children(obj)
        items = {name: child for name, child in replacements.items() if name not in attributes}
        (DICTS if isinstance(obj, dict) else LISTS)["ignore"].with_children(obj, items)
        return super().with_children(obj, {n: c for n, c in replacements.items() if n not in items})


class SlotsAdapter(TrackableAdapter, OptimizerAdapter):
    def slots(self, obj: Optimizer) -> Iterable[tuple[Any, str, Any]]:
        table = slot_table(obj)
        names = obj.get_slot_names()
        return [(var, name, slot) for name in names for var, slot in table.get(name, {}).values()]

    def get_slot(self, obj: Optimizer, variable: Any, name: str) -> Any:
        return slot_table(obj).get(name, {}).get(id(variable), (None, None))[1]

    def new_slot(
        self, obj: Any, variable: Any, name: str, dtype: np.dtype[Any], shape: Shape
    ) -> Any:
        return variable_over(np.empty(shape, dtype), slot_name(variable, name), trainable=False)

    def set_slot(self, obj: Optimizer, variable: Any, name: str, slot: Any) -> None:
        slot_table(obj).put(variable, name, slot)


class VariableAdapter(TrackableAdapter, TensorAdapter):
    def value(self, obj: Variable) -> Array:
        return memory_of(obj)

    def memory(self, obj: Variable) -> Array:
        return memory_of(obj)

    def with_value(self, obj: Variable, value: Array) -> Any:
        return obj.assign(value)

    def variable_name(self, obj: Variable) -> str:
        return obj.name


class ArrayAdapter(TensorAdapter):
    def __init__(self, immutable: bool) -> None:
        self.immutable = immutable

    def value(self, obj: Array) -> Array:
        return obj

    def memory(self, obj: Array) -> Array | None:
        fixed_width = dtypes.from_numpy(obj.dtype) is not dtypes.STRING
        return np.asarray(obj) if fixed_width and not self.immutable else None

    def with_value(self, obj: Array, value: Array) -> Any:
        if value.dtype == object:
            value = strings_like(obj, value)
        if self.immutable:
            value.flags.writeable = False
            return value
        obj[...] = value
        return obj


def strings_like(like: Array, strings: Array) -> Array:
    """Convert an array of bytes objects to the kind of strings that `like` holds."""
    items = strings.reshape(-1).tolist()
    if like.dtype.kind in "UT" or (like.size and isinstance(like.flat[0], str)):
        items = [item if isinstance(item, str) else item.decode() for item in items]
    converted = np.array(items, like.dtype)
    if converted.tolist() != items:
        raise ValueError(f"the saved strings do not fit dtype {like.dtype}")
    return converted.reshape(strings.shape)


class ContainerAdapter(Adapter):
    def __init__(self, mode: Mode) -> None:
        self.keeps_plain_values = mode == "keep"
        self.warns_of_plain_values = mode == "warn"


class ListAdapter(ContainerAdapter):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        return dict(enumerate(obj))

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        for name, child in replacements.items():
            obj[int(name)] = child
        return obj


class DictAdapter(ContainerAdapter):
    def children(self, obj: Mapping[Any, Any]) -> Mapping[Any, Any]:
        return obj

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        for name, child in replacements.items():
            obj[name if name in obj else int(name)] = child
        return obj


class TupleAdapter(ContainerAdapter):
    immutable = True

    def children(self, obj: Any) -> Mapping[Any, Any]:
        by_position = {} if self.keeps_plain_values and _fields(obj) else dict(enumerate(obj))
        return dict(zip(_fields(obj), obj, strict=False)) | by_position

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        items, fields = list(obj), _fields(obj)
        for name, child in replacements.items():
            items[fields.index(name) if name in fields else int(name)] = child
        return tuple.__new__(type(obj), items)


def _fields(obj: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(getattr(obj, "_fields", ()))


class PlainAdapter(StateAdapter):
    """For plain data itself. A list, dict or set is refilled, so that aliases see the change."""

    def __init__(self, immutable: bool) -> None:
        self.immutable = immutable
        self.has_identity = not immutable

    def state(self, obj: Any) -> Any:
        return obj

    def with_state(self, obj: Any, state: Any) -> Any:
        return state if self is PLAIN_SLOT else _refilled(obj, state, set())


def _refilled(live: Any, saved: Any, used: set[int]) -> Any:
    """Return `saved`, made of the containers, arrays and record types of `live` that fit."""
    live = unwrap(live)
    if id(live) in used:
        return saved
    if isinstance(saved, tuple) and isinstance(live, tuple):
        items = [_refilled(old, new, used) for old, new in zip(live, saved, strict=False)]
        kind = type(live) if _fields(live) == _fields(saved) else type(saved)
        return tuple.__new__(kind, [*items, *saved[len(items) :]])
    if type(live) is not type(saved):
        return saved
    if isinstance(saved, np.ndarray):
        if (live.dtype, live.shape) != (saved.dtype, saved.shape) or not live.flags.writeable:
            return saved
        live[...] = saved
    elif isinstance(saved, dict):
        used.add(id(live))
        pairs = {key: _refilled(live.get(key), item, used) for key, item in saved.items()}
        live.clear()
        live.update(pairs)
    elif isinstance(saved, set):
        live.clear()
        live.update(saved)
    elif type(saved) is list or (type(saved) is collections.deque and live.maxlen == saved.maxlen):
        used.add(id(live))
        olds = itertools.chain(live, itertools.repeat(None))
        items = [_refilled(old, new, used) for new, old in zip(saved, olds, strict=False)]
        live.clear()
        live.extend(items)
    else:
        return saved
    used.add(id(live))
    return live


class Refusal(Adapter):
    """Stands for something that must be saved and cannot be. The error needs its path."""

    value_kind = Kind.REFUSED
    has_identity = False

    def __init__(self, reason: str) -> None:
        self.reason = reason


_MODES: tuple[Mode, ...] = ("ignore", "keep", "warn")
LISTS = {mode: ListAdapter(mode) for mode in _MODES}
DICTS = {mode: DictAdapter(mode) for mode in _MODES}
TUPLES = {mode: TupleAdapter(mode) for mode in _MODES}
TRACKABLE = TrackableAdapter()
HOOKED = TrackableAdapter(Kind.HOOKS)
VARIABLE = VariableAdapter(Kind.TENSOR)
ARRAY = ArrayAdapter(immutable=False)
READ_ONLY_ARRAY = ArrayAdapter(immutable=True)
PLAIN_VALUE = PlainAdapter(immutable=True)
PLAIN_CONTAINER = PlainAdapter(immutable=False)
PLAIN_SLOT = PlainAdapter(immutable=True)


def container_adapter(container: Any, mode: Mode) -> ContainerAdapter:
    if isinstance(container, tuple):
        return TUPLES[mode]
    return DICTS[mode] if isinstance(container, dict) else LISTS[mode]


def trackable_adapter(cls: type[Trackable]) -> Adapter:
    hooks = ("_serialize_to_tensors", "_gather_saveables_for_checkpoint")
    kind = Kind.NONE
    if issubclass(cls, PythonState):
        kind = Kind.PYTHON_STATE
    elif any(getattr(cls, hook) is not getattr(Trackable, hook) for hook in hooks):
        kind = Kind.HOOKS
    elif issubclass(cls, Variable):
        return VARIABLE
    if issubclass(cls, Optimizer):
        return SlotsAdapter(kind)
    if issubclass(cls, list | dict | tuple | set | frozenset | collections.deque):
        return TrackableContainerAdapter(kind)
    return TRACKABLE if kind is Kind.NONE else TrackableAdapter(kind)
