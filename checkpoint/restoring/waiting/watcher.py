"""Noticing the children that are attached to restored objects, lists and dicts."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from checkpoint.graph.live.builtin import (
    DictAdapter,
    ListAdapter,
)
from checkpoint.graph.matching.awaited import Awaited
from checkpoint.graph.matching.pairs import GONE, Match, Pair
from checkpoint.protocol.adapter import Adapter, Kind
from checkpoint.restoring.replacements import Replacements
from trackable import Trackable, Variable
from trackable.base import stored_child, watchers_of
from trackable.watchers import DictStandIn, ListStandIn, StandIn, Watchers, unwrap


class Attached(NamedTuple):
    child: Any  # What to attach: the child that was given, or its replacement.
    ends_wait: bool  # False if the saved value is still there for a later child of that name.


# Takes the parent, what waits for it, and the new child's name and value.
Attach = Callable[[Pair, Awaited, str, Any], Attached]


class Watcher:
    """Sees each child that is attached to the object of one pair."""

    def __init__(self, pair: Pair, awaited: Awaited, attach: Attach, restore_number: int) -> None:
        self.awaited = awaited
        self.restore_number = restore_number
        self.group = weakref.WeakSet([self])  # The watchers that share `awaited`.
        self.on_finish: list[Callable[[], None]] = []
        self._pair = pair
        self._attach: Attach | None = attach
        self._home: Callable[[], Watchers | None] = lambda: None

    def __call__(self, name: str, child: Any) -> Any:
        if self._attach is None or not self.awaited.wants(name):
            return child
        child, ends_wait = self._attach(self._pair, self.awaited, name, child)
        if ends_wait:
            self.awaited.edges.pop(name, None)
            self.finish_if_idle()
        return child

    def join(self, watchers: Watchers) -> None:
        """Start watching. Watchers of earlier restores give up what we would overwrite anyway."""
        others = [each for each in watchers if isinstance(each, Watcher)]
        watchers.append(self)
        self._home = weakref.ref(watchers)
        for other in others:
            if other.restore_number < self.restore_number:
                other.awaited.yield_to(self.awaited)
                other.finish_if_idle()

    def finish_if_idle(self) -> None:
        if self.awaited.is_over:
            for watcher in list(self.group):
                watcher.finish()

    def finish(self) -> None:
        self._attach = None
        watchers = self._home()
        if watchers is not None and self in watchers:
            watchers.remove(self)
        for action in self.on_finish:
            action()


def watch(
    match: Match, replaced: Replacements, attach: Attach, restore_number: int
) -> tuple[list[Watcher], dict[Pair, StandIn]]:
    """Watch each object that has saved edges waiting. Returns the stand-ins that this needs."""
    in_pytrees = _holders_of_replaced_tensors(match, replaced)
    watchers: list[Watcher] = []
    stand_ins: dict[Pair, StandIn] = {}
    for pair, awaited in match.waiting.items():
        obj, parent = pair.obj, pair.parent
        watcher = Watcher(pair, awaited, attach, restore_number)
        is_container = isinstance(pair.adapter, ListAdapter | DictAdapter)
        if isinstance(obj, Trackable) and not isinstance(obj, Variable):
            watcher.join(watchers_of(obj))
        elif is_container and parent and (awaited.edges or not obj):
            holder = (
                replaced.get(parent, parent.obj) if match.includes(parent) else object_of(parent)
            )
            stand_in = _child(holder, parent.adapter, pair.name)
            is_held = unwrap(stand_in) is obj or not match.includes(parent)
            if pair in in_pytrees or not is_held:
                continue
            if not (isinstance(stand_in, StandIn) and stand_in.container is obj):
                stand_in = (DictStandIn if isinstance(obj, dict) else ListStandIn)(obj)
            stand_ins[pair] = stand_in
            watcher.join(stand_in.watchers)
            watcher.on_finish.append(_restorer(parent, pair.name, stand_in))
        else:
            continue
        if watchers and watchers[-1].awaited is awaited:  # A `Checkpoint` and its `root`.
            watcher.group = watchers[-1].group
            watcher.group.add(watcher)
        watchers.append(watcher)
    return watchers, stand_ins


def _holders_of_replaced_tensors(match: Match, replaced: Replacements) -> set[Pair]:
    """A container of immutable tensors must stay a real dict or list, to remain a pytree."""
    holders: set[Pair] = set()
    for pair in replaced:
        at = pair.parent if pair.adapter.value_kind is Kind.TENSOR else None
        while at and match.includes(at) and at not in holders:
            if not at.adapter.is_container:
                break
            holders.add(at)
            at = at.parent
    return holders


def _child(holder: Any, adapter: Adapter, name: str) -> Any:
    """Return what is really stored at an edge, which is the only place a stand-in can go."""
    if adapter.is_trackable:
        return stored_child(holder, name)
    if not adapter.is_container:
        return None
    if isinstance(holder, dict):
        return holder.get(name)
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return holder[int(name)]
    return getattr(holder, name, None)


def object_of(pair: Pair) -> Any:
    """Return a pair's object, or None. A container is not held, but found in its parent again."""
    trail = []
    while pair.obj is None and pair.parent:
        trail.append((pair.parent.adapter, pair.name))
        pair = pair.parent
    obj = None if pair.obj is GONE else pair.obj
    for adapter, name in reversed(trail):
        obj = None if obj is None else unwrap(_child(obj, adapter, name))
    return obj


def _restorer(parent: Pair, name: str, stand_in: StandIn) -> Callable[[], None]:
    """Return the function that puts the real container back once nothing waits for it."""
    get_stand_in, adapter = weakref.ref(stand_in), parent.adapter

    def put_back() -> None:
        holder, stand_in = object_of(parent), get_stand_in()
        if holder is None or stand_in is None or stand_in.watchers or adapter.immutable:
            return
        if _child(holder, adapter, name) is stand_in:
            adapter.with_children(holder, {name: stand_in.container})

    return put_back
