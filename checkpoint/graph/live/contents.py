"""What kinds of things a live value holds, however deeply its containers are nested."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from checkpoint.graph.live import builtin
from checkpoint.protocol.adapter import Adapter, Kind, TensorAdapter
from checkpoint.protocol.registry import registered_adapter
from checkpoint.tensor.tag import Tag
from checkpoint.values.config_types import atom_of, record_of
from trackable import Trackable
from trackable.base import Untracked
from trackable.watchers import unwrap

PLAIN_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
PLAIN_CONTAINERS = frozenset(
    {list, tuple, dict, set, frozenset, collections.deque}
    | {collections.OrderedDict, collections.Counter, collections.defaultdict}
)
CONTAINERS = (list, tuple, dict, collections.deque, set, frozenset)
NODE_TYPES = (list, dict, collections.OrderedDict)


class Contents:
    """Remembers its answers, so it serves one pass over objects that do not change meanwhile."""

    def __init__(self) -> None:
        self._by_type: dict[type, Adapter | None] = {}
        self._settled: dict[type, Adapter] = {}  # The types whose values need no closer look.
        self._trackable_types: set[type] = set()
        self._holds: dict[tuple[int, str], tuple[object, bool]] = {}

    def adapter_of(self, cls: type) -> Adapter | None:
        """Return the adapter of a class, or None for containers, plain values and unknown types."""
        if cls not in self._by_type:
            found = None
            if cls not in PLAIN_SCALARS and cls not in PLAIN_CONTAINERS:
                found = registered_adapter(cls)
                if found is None and issubclass(cls, Trackable):
                    found = builtin.trackable_adapter(cls)
                    self._trackable_types.add(cls)
                elif found is None and issubclass(cls, np.ndarray):
                    found = builtin.ARRAY
            self._by_type[cls] = found
            if not (found is None or found is builtin.ARRAY or found.is_wrapper):
                self._settled[cls] = found
        return self._by_type[cls]

    def holds(self, value: Any, test: Callable[[Contents, Any], bool]) -> bool:
        """Tell whether `value`, or anything nested in its containers, passes `test`."""
        known, name = self._holds, test.__name__
        # A record is opened only as data. Elsewhere it is configuration, as in TensorFlow.
        opens_records = test in (_is_not_plain, _is_not_data, _is_more_than_data)
        seen: dict[int, object] = {}
        trail: list[tuple[object, Iterator[Any]]] = [(None, iter([value]))]
        while trail:
            for item in map(unwrap, trail[-1][1]):
                answer = known.get((id(item), name))
                if test(self, item) or (answer and answer[1]):
                    known.update({(id(c), name): (c, True) for c, _ in trail[1:]})
                    return True
                is_container = isinstance(item, CONTAINERS) and not self.adapter_of(type(item))
                record = record_of(type(item)) if opens_records and not is_container else None
                if (is_container or record) and not answer and id(item) not in seen:
                    seen[id(item)] = item
                    held = record.fields(item) if record else item
                    trail.append((item, iter(held.values() if isinstance(held, dict) else held)))
                    break
            else:
                trail.pop()
        known.update({(identity, name): (c, False) for identity, c in seen.items()})
        return False

    def is_all_plain(self, value: Any) -> bool:
        return not self.holds(value, _is_not_plain)

    def is_plain(self, value: Any) -> bool:
        """Tell whether a container is data, to be saved whole because it may change its length."""
        if self.is_all_plain(value):
            return True
        # A list of records, such as a history, may have numpy arrays among its numbers.
        is_list = isinstance(value, list | collections.deque)
        return is_list and not self.holds(value, _is_not_data) and self.has_plain_values(value)

    def has_plain_values(self, value: Any) -> bool:
        return self.holds(value, _is_plain_scalar_or_record)

    def has_only_data(self, value: Any) -> bool:
        """Tell whether there are tensors or plain values in `value`, and no objects."""
        return self.holds(value, _is_value) and not self.holds(value, _is_object)

    def has_objects(self, value: Any) -> bool:
        return self.holds(value, _is_object)

    def has_trackables(self, value: Any) -> bool:
        return self.holds(value, _is_trackable)

    def has_tensors(self, value: Any) -> bool:
        return self.holds(value, has_adapter)

    def is_data(self, value: Any) -> bool:
        """Tell whether all in `value` is plain, or a tensor that is nobody's variable."""
        return not self.holds(value, _is_more_than_data)


def is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.integer | np.floating)


def is_always_a_node(value: Any) -> bool:
    return isinstance(value, list) or type(value) in NODE_TYPES


def _is_trackable(_: Contents, value: Any) -> bool:
    return isinstance(value, Trackable)


def _is_object(contents: Contents, value: Any) -> bool:
    adapter = contents.adapter_of(type(value))
    is_tensor = adapter is not None and adapter.value_kind is Kind.TENSOR
    return isinstance(value, Trackable) or not (adapter is None or is_tensor)


def _is_value(contents: Contents, value: Any) -> bool:
    return has_adapter(contents, value) or _is_plain_scalar_or_record(contents, value)


def has_adapter(contents: Contents, value: Any) -> bool:
    return contents.adapter_of(type(value)) is not None


def makes_a_tuple_a_node(contents: Contents, value: Any) -> bool:
    return is_always_a_node(value) or type(value) is Untracked or has_adapter(contents, value)


def is_plain_scalar(contents: Contents, value: Any) -> bool:
    if type(value) in PLAIN_SCALARS or isinstance(value, np.generic):
        return True
    is_atom = isinstance(value, enum.Enum) or atom_of(type(value)) is not None
    return is_atom and not has_adapter(contents, value)


def _is_plain_scalar_or_record(contents: Contents, value: Any) -> bool:
    is_record = record_of(type(value)) is not None and not has_adapter(contents, value)
    return is_record or is_plain_scalar(contents, value)


def _is_not_plain(contents: Contents, value: Any) -> bool:
    if type(value) in PLAIN_CONTAINERS or _is_plain_scalar_or_record(contents, value):
        return False
    return not isinstance(value, tuple) or has_adapter(contents, value)


def _is_not_data(contents: Contents, value: Any) -> bool:
    return type(value) is not np.ndarray and _is_not_plain(contents, value)


def _is_more_than_data(contents: Contents, value: Any) -> bool:
    adapter = contents.adapter_of(type(value))
    if adapter is None or not isinstance(adapter, TensorAdapter) or adapter.is_trackable:
        return _is_not_plain(contents, value)
    try:
        return Tag.parse(adapter.type_tag(value)).is_parameter or adapter.is_spread(value)
    except TypeError:  # It cannot be rebuilt from its values alone.
        return True
