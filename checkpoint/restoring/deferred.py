"""Saved values that wait for objects which do not exist yet.

Only watchers hold the open checkpoint, so its files close as soon as the last one is dropped.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from checkpoint.graph.live.adapter import Adapter, Kind
from checkpoint.graph.live.builtin import (
    ContainerAdapter,
    DictAdapter,
    ListAdapter,
    TrackableAdapter,
)
from checkpoint.graph.matcher import NOWHERE, Match, Matcher
from checkpoint.graph.saved.saved_graph import SavedGraph
from trackable import Trackable, Variable
from trackable.base import stored_child, watchers_of
from trackable.watchers import DictStandIn, ListStandIn, StandIn, Watchers, unwrap

# Restores a child that is being attached: takes the parent's position, the name, the child and its
# node. Returns whether the child was a node at all, and what to attach.
Attach = Callable[[int, str, Any, int], tuple[bool, Any]]


class Watcher:
    def __init__(self, graph: SavedGraph, position: int, edges: dict[str, int], attach: Attach):
        self.graph = graph
        self.edges = edges
        self.group = weakref.WeakSet([self])  # Those that wait for the same edges.
        self.on_finish: list[Callable[[], None]] = []
        self._position = position
        self._attach: Attach | None = attach
        self._home: Callable[[], Watchers | None] = lambda: None

    def __call__(self, name: str, child: Any) -> Any:
        by_name = self.graph.by_name is not None
        if self._attach is None or not (name in self.edges or by_name):
            return child
        was_node, child = self._attach(self._position, name, child, self.edges.get(name, NOWHERE))
        if was_node:
            self.edges.pop(name, None)
            if not by_name:
                self.finish_if_idle()
        return child

    def join(self, watchers: Watchers) -> None:
        """Start watching. Older watchers give up what we would overwrite anyway."""
        for older in [each for each in watchers if isinstance(each, Watcher)]:
            if older.graph is self.graph:
                continue
            if older.graph.by_name is not None and self.graph.by_name is not None:
                if older.graph.by_name.keys() <= self.graph.by_name.keys():
                    older.finish()
                continue
            for name in older.edges.keys() & self.edges.keys():
                if self.graph.covers(self.edges[name], older.graph, older.edges[name]):
                    del older.edges[name]
            if older.graph.by_name is None:
                older.finish_if_idle()
        watchers.append(self)
        self._home = weakref.ref(watchers)

    def finish_if_idle(self) -> None:
        if not self.edges:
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
    matcher: Matcher, match: Match, replaced: dict[int, Any], attach: Attach, seed_parent: Any
) -> tuple[list[Watcher], dict[int, StandIn]]:
    """Watch each object that has saved edges waiting. Returns the stand-ins that this needs.

    `seed_parent` is the object to which the first object of `match` is being attached, if any.
    """
    pairs = matcher.pairs
    foreign = _holders_of_foreign_values(matcher, match, replaced)
    watchers: list[Watcher] = []
    stand_ins: dict[int, StandIn] = {}
    for position, edges in match.waiting.items():
        obj, adapter, _, parent, name, _ = pairs[position]
        watcher = Watcher(matcher.graph, position, edges, attach)
        if isinstance(obj, Trackable) and not isinstance(obj, Variable):
            watcher.join(watchers_of(obj))
        elif isinstance(adapter, ListAdapter | DictAdapter) and (edges or not obj):
            holder = pairs[parent].obj if parent >= match.start else seed_parent
            holder = replaced.get(parent, holder)
            stand_in = _child(holder, pairs[parent].adapter, name)
            is_held = unwrap(stand_in) is obj or parent < match.start
            if position in foreign or not is_held:
                continue
            if not (isinstance(stand_in, StandIn) and stand_in.container is obj):
                stand_in = (DictStandIn if isinstance(obj, dict) else ListStandIn)(obj)
            stand_ins[position] = stand_in
            watcher.join(stand_in.watchers)
            watcher.on_finish.append(_restorer(holder, pairs[parent].adapter, name, stand_in))
        else:
            continue
        if watchers and watchers[-1].edges is edges:
            watcher.group = watchers[-1].group
            watcher.group.add(watcher)
        watchers.append(watcher)
    return watchers, stand_ins


def _holders_of_foreign_values(
    matcher: Matcher, match: Match, replaced: dict[int, Any]
) -> set[int]:
    """A container of JAX arrays must stay a real dict or list, or it is no longer a pytree."""
    holders: set[int] = set()
    for position in (p for p in replaced if matcher.pairs[p].adapter._kind is Kind.TENSOR):
        while position >= match.start and position not in holders:
            holders.add(position)
            position = matcher.pairs[position].parent
            if not isinstance(matcher.pairs[position].adapter, ContainerAdapter):
                break
    return holders


def _child(holder: Any, adapter: Adapter, name: str) -> Any:
    """Return what is really stored at an edge, which is the only place a stand-in can go."""
    if isinstance(adapter, TrackableAdapter):
        return stored_child(holder, name)
    if not isinstance(adapter, ContainerAdapter):
        return None
    if isinstance(holder, dict):
        return holder.get(name)
    with contextlib.suppress(ValueError, IndexError):
        return holder[int(name)]
    return getattr(holder, name, None)


def _restorer(holder: Any, adapter: Adapter, name: str, stand_in: StandIn) -> Callable[[], None]:
    """Return the function that puts the real container back once nothing waits for it."""
    get_holder = weakref.ref(holder) if isinstance(holder, Trackable) else lambda: holder
    get_stand_in = weakref.ref(stand_in)

    def put_back() -> None:
        holder, stand_in = get_holder(), get_stand_in()
        if holder is None or stand_in is None or stand_in.watchers or adapter.immutable:
            return
        if _child(holder, adapter, name) is stand_in:
            adapter.with_children(holder, {name: stand_in.container})

    return put_back
