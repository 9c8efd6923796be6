"""Which adapter serves which type."""

from __future__ import annotations

from collections.abc import Callable

from checkpoint.errors import UsageError
from checkpoint.protocol.adapter import Adapter, TensorAdapter

Matches = Callable[[type], bool]


class _Table:
    def __init__(self) -> None:
        self.by_type: dict[type, Adapter] = {}
        self.by_test: list[tuple[Matches, Adapter]] = []
        self.by_family: dict[str, TensorAdapter] = {}

    def add(self, types: type | Matches, adapter: Adapter) -> None:
        if isinstance(types, type):
            self.by_type[types] = adapter
        else:
            self.by_test.append((types, adapter))
        if isinstance(adapter, TensorAdapter) and adapter.type_family:
            self.by_family[adapter.type_family] = adapter

    def passing(self, cls: type) -> Adapter | None:
        return next((adapter for matches, adapter in reversed(self.by_test) if matches(cls)), None)


# The library's adapters are loaded late, when a framework's type is first met. They have a table
# of their own so that they cannot displace what a user registered before then.
_users, _builtin = _Table(), _Table()
_loaders: dict[str, Callable[[], object]] = {}


def register_adapter(types: type | Matches, adapter: Adapter) -> None:
    """Use `adapter` for a class and its subclasses, or for each class that passes a test.

    The nearest registered base class wins, then the test registered last, then our own adapters.
    """
    if not isinstance(adapter, Adapter) or not callable(types):
        raise UsageError(
            f"expected a class or a test, and an Adapter instance; found {types!r}, {adapter!r}"
        )
    _users.add(types, adapter)


def register_builtin(types: type | Matches, adapter: Adapter) -> None:
    _builtin.add(types, adapter)


def register_loader(package: str, load: Callable[[], object]) -> None:
    """Call `load`, which registers adapters, once a class from `package` is met."""
    _loaders[package] = load


def load_package(package: str) -> None:
    if package in _loaders:
        _loaders[package]()
        _loaders.pop(package, None)


def registered_adapter(cls: type) -> Adapter | None:
    for base in cls.__mro__:
        load_package(str(base.__module__).partition(".")[0])
    for base in cls.__mro__:
        if base in _users.by_type:
            return _users.by_type[base]
        if base in _builtin.by_type:
            return _users.passing(cls) or _builtin.by_type[base]
    return _users.passing(cls) or _builtin.passing(cls)


def adapter_of_tag(tag: str) -> TensorAdapter:
    """Return the adapter that rebuilds tensors of a `type_tag`. A file can pick only from these."""
    family = tag.partition(":")[0]
    load_package(family)
    adapter = _users.by_family.get(family) or _builtin.by_family.get(family)
    if adapter is None:
        raise ValueError(f"no adapter is registered for tensors of the type {tag!r:.60}")
    return adapter
