"""Adapters for `trackable`'s classes, numpy arrays, containers and plain values."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from checkpoint.protocol.adapter import (
    Adapter,
    Kind,
    OptimizerAdapter,
    StateAdapter,
    TensorAdapter,
)
from checkpoint.tensor import dtypes
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array
from checkpoint.values.config_types import Record, record_of
from checkpoint.values.refill import fields_of, refilled, tuple_of
from trackable import Optimizer, PythonState, Trackable, Variable
from trackable.base import replace_child
from trackable.first_values import Mark
from trackable.optimizer import slot_name, slot_table
from trackable.variable import memory_of, variable_over
from trackable.watchers import unwrap

# What the plain values in a container are: configuration, or state. A "mixed" one was handed over
# with `Trackable`s in it. It is saved as TensorFlow would save it, and its data besides.
Mode = Literal["ignore", "keep", "mixed"]


class TrackableAdapter(Adapter):
    is_trackable = True

    def __init__(self, kind: Kind = Kind.NONE) -> None:
        self.value_kind = kind

    def children(self, obj: Trackable) -> Mapping[Any, Any]:
        return obj._trackable_children()

    def with_children(self, obj: Trackable, replacements: Mapping[str, Any]) -> Any:
        for name, child in replacements.items():
            replace_child(obj, name, child)
        children = obj._trackable_children()
        for name, child in replacements.items():
            if unwrap(children.get(name, Mark.ABSENT)) is not unwrap(child):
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

    def slot_clearer(self, obj: Optimizer, variable: Any, name: str) -> Callable[[], None] | None:
        table = slot_table(obj)
        # One that has never been used is missing, as in TensorFlow.
        return None if table.is_unused(variable, name) else lambda: table.clear_slot(variable, name)


class VariableAdapter(TrackableAdapter, TensorAdapter):
    def value(self, obj: Variable) -> Array:
        return memory_of(obj)

    def values_in_bulk(self, objs: Sequence[Variable]) -> Sequence[Array]:
        return list(map(memory_of, objs))

    def memory(self, obj: Variable) -> Array:
        return memory_of(obj)

    def with_value(self, obj: Variable, value: Array) -> Any:
        return obj.assign(value)

    def variable_name(self, obj: Variable) -> str:
        return obj.name

    def is_frozen(self, obj: Variable) -> bool:
        # Counters and running statistics are not trainable either, but they do change. So only
        # what has the shape of a weight counts.
        return not obj.trainable and len(obj.shape) > 1


class ArrayAdapter(TensorAdapter):
    def __init__(self, immutable: bool) -> None:
        self.immutable = immutable

    def value(self, obj: Array) -> Array:
        return obj

    def values_in_bulk(self, objs: Sequence[Array]) -> Sequence[Array]:
        return objs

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
    is_container = True

    def __init__(self, mode: Mode) -> None:
        self.keeps_plain_values = mode == "keep"
        self.is_mixed = mode == "mixed"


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
            is_number = name not in obj and name.lstrip("-").isdecimal()
            obj[key := int(name) if is_number else name] = child
            if child is Mark.ABSENT:
                del obj[key]
        return obj


class TupleAdapter(ContainerAdapter):
    immutable = True

    def children(self, obj: Any) -> Mapping[Any, Any]:
        by_position = {} if self.keeps_plain_values and fields_of(obj) else dict(enumerate(obj))
        return dict(zip(fields_of(obj), obj, strict=False)) | by_position

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        items, fields = list(obj), fields_of(obj)
        for name, child in replacements.items():
            items[fields.index(name) if name in fields else int(name)] = child
        return tuple_of(type(obj), items)


class RecordAdapter(ContainerAdapter):
    """For a dataclass or the like that holds tensors or objects. Any other is plain data."""

    def __init__(self, immutable: bool) -> None:
        super().__init__("keep")
        self.immutable = immutable

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return _record(obj).fields(obj)

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        if self.immutable:
            return _record(obj).with_fields(obj, replacements)
        _record(obj).assign(obj, replacements)
        return obj


def _record(obj: Any) -> Record:
    record = record_of(type(obj))
    assert record is not None
    return record


class PlainAdapter(StateAdapter):
    """For plain data itself. A list, dict or set is refilled, so that aliases see the change."""

    is_plain = True

    def __init__(self, immutable: bool) -> None:
        self.immutable = immutable
        self.has_identity = not immutable

    def state(self, obj: Any) -> Any:
        return obj

    def with_state(self, obj: Any, state: Any) -> Any:
        return state if self is PLAIN_SLOT else refilled(obj, state, set())


class Refusal(Adapter):
    """Stands for something that must be saved and cannot be. The error needs its path."""

    value_kind = Kind.REFUSED
    has_identity = False

    def __init__(self, reason: str) -> None:
        self.reason = reason


_MODES: tuple[Mode, ...] = ("ignore", "keep", "mixed")
LISTS = {mode: ListAdapter(mode) for mode in _MODES}
DICTS = {mode: DictAdapter(mode) for mode in _MODES}
TUPLES = {mode: TupleAdapter(mode) for mode in _MODES}
RECORDS = {frozen: RecordAdapter(frozen) for frozen in (False, True)}
TRACKABLE = TrackableAdapter()
HOOKED = TrackableAdapter(Kind.HOOKS)
VARIABLE = VariableAdapter(Kind.TENSOR)
ARRAY = ArrayAdapter(immutable=False)
READ_ONLY_ARRAY = ArrayAdapter(immutable=True)
PLAIN_VALUE = PlainAdapter(immutable=True)
PLAIN_CONTAINER = PlainAdapter(immutable=False)
PLAIN_SLOT = PlainAdapter(immutable=True)


def is_handed(adapter: Adapter) -> bool:
    """Tell whether the object's children were given to a `Checkpoint` as data."""
    return adapter.keeps_plain_values or adapter.is_mixed


def plain_adapter(container: Any) -> PlainAdapter:
    record = record_of(type(container))
    frozen = record.is_frozen(container) if record else isinstance(container, tuple | frozenset)
    return PLAIN_VALUE if frozen else PLAIN_CONTAINER


def container_adapter(container: Any, mode: Mode) -> ContainerAdapter:
    if record := record_of(type(container)):
        return RECORDS[record.is_frozen(container)]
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
