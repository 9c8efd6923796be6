"""Callbacks for newly attached children, so that a restore can fill objects created after it."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, MutableMapping, MutableSequence
from typing import Any

# Takes an edge name and the child about to be attached; returns what to attach.
Watcher = Callable[[str, Any], Any]


class Watchers(list[Watcher]):
    """The watchers of one object, oldest first. A copy of the object is not watched."""

    def __init__(self, owner_id: int = 0) -> None:
        super().__init__()
        self.owner_id = owner_id

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Watchers, ()

    def notify(self, owner: object, name: str, child: Any) -> Any:
        if id(owner) == self.owner_id:
            for watcher in tuple(self):
                child = watcher(name, child)
        return child


class StandIn:
    """A proxy for a list or dict whose saved items a restore has yet to deliver.

    It notifies watchers of new items, which a plain container cannot do. The contents stay in the
    real container, so other references to that container see them.
    """

    def __init__(self, container: Any) -> None:
        self.container = container
        self.watchers = Watchers(id(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # Keeps `isinstance(stand_in, list)` true.
        return type(self.container)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.container, name)

    def __copy__(self) -> Any:
        return copy.copy(self.container)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.container, memo)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return operator.getitem, ((self.container,), 0)

    def _attached(self, key: object, child: Any) -> Any:
        return self.watchers.notify(self, str(key), child)


class ListStandIn(StandIn):
    def append(self, item: Any) -> None:
        self.container.append(self._attached(len(self.container), item))

    def extend(self, items: Iterable[Any]) -> None:
        for item in list(items):
            self.append(item)

    def insert(self, index: int, item: Any) -> None:
        position = slice(index, None).indices(len(self.container))[0]
        self.container.insert(index, self._attached(position, item))

    def __setitem__(self, index: Any, item: Any) -> None:
        if isinstance(index, slice):
            start, _, step = index.indices(len(self.container))
            item = [self._attached(start + i * step, each) for i, each in enumerate(item)]
        else:
            item = self._attached(range(len(self.container))[index], item)
        self.container[index] = item

    def __iadd__(self, items: Iterable[Any]) -> ListStandIn:
        self.extend(items)
        return self

    def __imul__(self, times: int) -> ListStandIn:
        self.container *= times
        return self


class DictStandIn(StandIn):
    def __setitem__(self, key: Any, item: Any) -> None:
        self.container[key] = self._attached(key, item)

    def __getitem__(self, key: Any) -> Any:
        factory = getattr(self.container, "default_factory", None)
        if factory is not None and key not in self.container:
            self[key] = factory()
        return self.container[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, item in dict(*args, **kwargs).items():
            self[key] = item

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self.container:
            self[key] = default
        return self.container[key]

    def __ior__(self, other: Any) -> DictStandIn:
        self.update(other)
        return self


def _forward(name: str, operation: Callable[..., Any], reflected: bool = False) -> None:
    def method(self: StandIn, *args: Any) -> Any:
        operands = [self.container, *map(unwrap, args)]
        return operation(*(reversed(operands) if reflected else operands))

    setattr(StandIn, f"__{name}__", method)


for _builtin in (len, iter, reversed, repr):
    _forward(_builtin.__name__, _builtin)
for _name in ("getitem", "delitem", "contains", "eq", "ne", "lt", "le", "gt", "ge", "add", "mul"):
    _forward(_name, getattr(operator, _name))
_forward("or", operator.or_)
for _name in ("add", "mul", "or"):
    _forward(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)

MutableSequence.register(ListStandIn)
MutableMapping.register(DictStandIn)


def unwrap(value: Any) -> Any:
    """Return the container behind a stand-in, and any other value as it is."""
    return value.container if type(value) in (ListStandIn, DictStandIn) else value
