"""Noting how an object is before its own code runs, and bringing it back to that.

An object is asked for its state, and given that again. This alone is not enough: it may be unable
to tell its state, refuse it halfway, or set attributes that are no part of it. So its attributes
are noted too.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from checkpoint.errors import silenced
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.contents import PLAIN_SCALARS
from checkpoint.protocol.adapter import Adapter, StateAdapter, TensorAdapter
from checkpoint.support.collector import collector_paused
from checkpoint.support.undo import Undo, noting_items
from checkpoint.tensor import tensors

# For an object that tells its state, the attributes are only a second line of defence. They may
# lead to a whole data set, so these bound the work.
_MAX_OBJECTS = 2000
_MAX_WIDTH = 256  # The items of a longer container are not looked into.
_MAX_LENGTH = 100_000  # A longer container is not noted.
_MAX_BYTES = 1 << 20

_MUTABLE = (dict, list, set, collections.deque)
# The standard library's modules whose objects are only their attributes, and those whose objects
# a restore neither changes nor closes. Its other objects are files, threads, queues and the like.
_TRANSPARENT = frozenset(["types", "argparse", "collections"])
_INERT = frozenset(["logging", "_thread", "re", "functools", "operator", "weakref"])
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
# Our own objects that a restore in progress is using, and must not have put back under it.
_BOOKKEEPING = ("checkpoint.api.", "checkpoint.manager.", "checkpoint.restoring.")
_ABSENT = object()


class Snapshot:
    """`remember` returns the object's own way back."""

    def __init__(self, obj: Any, adapter: Adapter, remember: Callable[[], Undo] | None) -> None:
        # The attributes come first, because even asking for the state may change them. A loader
        # copies its tensors itself.
        is_whole = adapter.is_plain or adapter.loads_itself
        self._attributes = _Attributes(obj, is_whole, with_values=not adapter.loads_itself)
        self._loads_itself = adapter.loads_itself
        self._own: Undo | None = None
        self._all: _Attributes | None = None
        if adapter.is_plain and self._attributes.is_complete:
            return
        with contextlib.suppress(Exception), silenced():
            self._own = remember() if remember else None
        if self._own is None:
            self._all = _Attributes(obj, is_whole=True, with_values=True)

    @property
    def has_way_back(self) -> bool:
        """An object's own way back cannot rewind its iterator, or give its file its lines again."""
        return self._loads_itself or not (self._all or self._attributes).has_resources

    def undo(self, was_loaded: bool) -> bool:
        """Bring the object back, and return whether that is known to have worked.

        One that was not loaded may still have been changed, by being asked or by another object.
        """
        has_returned = False
        # Even its own state may move the iterator or the file of an object that was left alone.
        if self._own and (was_loaded or self.has_way_back):
            with contextlib.suppress(Exception), silenced():
                self._own()
                has_returned = True
        # An object that has taken its state back may have closed the file or ended the thread that
        # it held before, so it must keep the new ones.
        if (has_returned or not was_loaded) and self._attributes.has_resources:
            return True
        for noted in filter(None, [self._all, self._attributes]):
            noted.put_back()
        return has_returned or not was_loaded or (self._all or self._attributes).is_complete


class _Attributes:
    """The attributes and items of an object and of all that it holds, by identity."""

    def __init__(self, root: Any, is_whole: bool, with_values: bool) -> None:
        self.has_resources = False  # Whether it holds something that cannot be looked into.
        self._is_cut_short = False
        self._is_whole, self._with_values = is_whole, with_values
        self._bytes_left = _MAX_BYTES
        self._actions: list[Undo] = []
        self._lister = Lister()
        with collector_paused():
            self._note_all(root)

    def _note_all(self, root: Any) -> None:
        seen, queue = {id(root)}, [root]
        for number, obj in enumerate(queue):  # The list grows as we go.
            if number >= _MAX_OBJECTS and not self._is_whole:
                self._is_cut_short = True
                break
            try:
                for each in self._note(obj, is_root=not number):
                    if type(each) not in PLAIN_SCALARS and id(each) not in seen:
                        seen.add(id(each))
                        queue.append(each)
            except Exception:
                self.has_resources = True

    @property
    def is_complete(self) -> bool:
        return not (self.has_resources or self._is_cut_short)

    def put_back(self) -> None:
        for action in self._actions:
            try:
                action()
            except Exception:
                self._is_cut_short = True

    def _note(self, obj: Any, is_root: bool) -> Iterable[Any]:
        """Note one object, and return those that it holds."""
        cls = type(obj)
        if cls is dict or cls is list:
            return self._note_items(obj)
        if issubclass(cls, (*_MUTABLE, tuple, frozenset)):
            return [*self._note_items(obj), *self._note_attributes(obj)]
        adapter = self._lister.adapter_of(cls)
        if isinstance(adapter, TensorAdapter):
            self._note_tensor(obj, adapter)
            return ()
        package = cls.__module__.partition(".")[0]
        is_bookkeeping = cls.__module__.startswith(_BOOKKEEPING) and not is_root
        if issubclass(cls, _CODE) or package in _INERT or is_bookkeeping:
            return ()
        if adapter and adapter.must_be_saved(obj) and not (is_root or self._is_whole):
            return ()  # Such as a scheduler's optimizer, which is restored on its own.
        is_foreign = package in sys.stdlib_module_names and package not in _TRANSPARENT
        if _has_attributes(cls) and not is_foreign:
            return self._note_attributes(obj)
        if isinstance(adapter, StateAdapter):  # A random generator.
            if self._with_values and not is_root:
                state = copied(adapter.state(obj))
                self._actions.append(functools.partial(adapter.with_state, obj, state))
        elif not self._lister.is_plain([obj]):
            self.has_resources = True
        return ()

    def _note_items(self, container: Any) -> Iterable[Any]:
        is_bounded = not self._is_whole
        self._is_cut_short |= is_bounded and len(container) > _MAX_WIDTH
        if is_bounded and len(container) > _MAX_LENGTH:
            return ()
        if isinstance(container, _MUTABLE):
            self._actions.append(noting_items(container))
        if is_bounded and len(container) > _MAX_WIDTH:
            return ()
        return container.values() if isinstance(container, dict) else container

    def _note_attributes(self, obj: Any) -> list[Any]:
        held: list[Any] = []
        cls: Any = type(obj)
        if cls.__dictoffset__:
            attributes = object.__getattribute__(obj, "__dict__")
            self._actions.append(noting_items(attributes))
            held += attributes.values()
        for slot in _slots(cls):
            held.append(value := _slot_value(obj, slot))
            self._actions.append(functools.partial(_set_slot, obj, slot, value))
        return [each for each in held if each is not _ABSENT]

    def _note_tensor(self, obj: Any, adapter: TensorAdapter) -> None:
        if adapter.immutable or not self._with_values:
            return
        try:
            memory = adapter.memory(obj)
            if memory is None and self._is_whole:
                value = tensors.load(tensors.as_part(adapter.value(obj), None, ""), "")
                self._actions.append(functools.partial(adapter.with_value, obj, np.array(value)))
            elif memory is None or (memory.nbytes > self._bytes_left and not self._is_whole):
                self._is_cut_short = True
            elif memory.flags.writeable:
                self._bytes_left -= memory.nbytes
                self._actions.append(functools.partial(_refill, obj, adapter, memory.copy()))
        except Exception:  # Such as a tensor that has no data yet.
            self._is_cut_short = True


def _refill(obj: Any, adapter: TensorAdapter, value: tensors.Array) -> None:
    memory = adapter.memory(obj)  # The tensor may have been given other memory since.
    assert memory is not None
    np.copyto(memory, value)


def _has_attributes(cls: Any) -> bool:
    return bool(cls.__dictoffset__ or _slots(cls))


@functools.lru_cache(maxsize=1024)
def _slots(cls: Any) -> list[Any]:
    members = (m for base in cls.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [each for each in members if isinstance(each, types.MemberDescriptorType)]


def _slot_value(obj: Any, slot: Any) -> Any:
    try:
        return slot.__get__(obj)
    except AttributeError:
        return _ABSENT


def _set_slot(obj: Any, slot: Any, value: Any) -> None:
    if _slot_value(obj, slot) is not value:
        slot.__delete__(obj) if value is _ABSENT else slot.__set__(obj, value)


def copied(state: Any, memo: dict[int, Any] | None = None) -> Any:
    """Return a deep copy, in which what cannot be copied, such as a lock, stands for itself."""
    memo = {} if memo is None else memo
    with contextlib.suppress(Exception):
        return copy.deepcopy(state, dict(memo))
    if not isinstance(state, dict | list | tuple) or id(state) in memo:
        return state
    memo[id(state)] = state  # A container may hold itself.
    for item in state.values() if isinstance(state, dict) else state:
        memo[id(item)] = copied(item, memo)
    del memo[id(state)]
    return copy.deepcopy(state, dict(memo))
