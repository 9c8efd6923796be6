"""One restore, from the call until its last waiting value has found its object."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from checkpoint.errors import MismatchError, bullets, some_of, warn
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.adapter import Adapter, Kind
from checkpoint.graph.builtin import PLAIN_VALUE, ContainerAdapter, TrackableAdapter
from checkpoint.graph.children import Lister
from checkpoint.graph.legacy import hooks_of
from checkpoint.graph.matcher import NOWHERE, Match, Matcher
from checkpoint.graph.save_util import registered_saver_of
from checkpoint.graph.saved import SavedGraph
from checkpoint.graph.savers import SAVERS
from checkpoint.graph.view import ObjectGraphView
from checkpoint.graph.walk import Walk
from checkpoint.options import CheckpointOptions
from checkpoint.restoring.execute import Execution
from checkpoint.restoring.plan import Plan
from checkpoint.restoring.suggest import nothing_matched
from checkpoint.restoring.waiting import Watcher, watch
from checkpoint.workers import collector_paused


class Restoration:
    def __init__(self, path: str, graph: SavedGraph, options: CheckpointOptions) -> None:
        self.path = path
        self.graph = graph
        self.matcher = Matcher(graph)
        self.restored: list[int] = []  # Positions of pairs.
        self.skipped: list[int] = []
        self.leftovers: dict[int, list[str]] = {}
        self._options = options
        self._watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self._owner: Any = lambda: None
        self._named: dict[int, int] = {}  # Node -> the variable that claimed it by name.

    def start(
        self, source: Source, owner: Any, view: ObjectGraphView, dry_run: bool, verify_all: bool
    ) -> None:
        """Restore what `owner`, a `Checkpoint`, holds now. `view` is how it would be saved."""
        self._owner = weakref.ref(owner)
        match = self.matcher.match_root(owner, None if view.root is owner else "root")
        plan = self._plan(source, match)
        if verify_all:
            plan.check_the_rest()
        missing = []
        if plan.incomplete or len(plan.restored) <= 1:
            walk = view._walk(self.matcher.itemized)
            self._check_something_matched(source, match, plan, walk)
            missing = self.missing(walk, [*plan.restored, *plan.conflicts])
        self._carry_out(source, match, plan, missing, dry_run, None)
        self.matcher.release(0)  # Its watchers, and with them the files, go when it does.

    def _attach(
        self, source: Source, parent: int, name: str, child: Any, node: int
    ) -> tuple[bool, Any]:
        matcher = self.matcher
        holder, adapter = matcher.pairs[parent][:2]
        holder = self._owner() if parent == 0 else holder
        start = len(matcher.pairs)
        match = Match(start)
        is_data = adapter.keeps_plain_values and match.lister.has_plain_values(child)
        if is_data and not match.lister.has_trackables(child):  # It is news, not an initializer.
            path = keys.join_path(matcher.path(parent), name)
            warn(f"{path} did not exist when {self.path} was read, so its saved value is not used")
            return True, child
        with collector_paused():
            try:
                match = matcher.match_child(
                    parent, name, child, node, _keeps(holder, adapter, name)
                )
                if len(matcher.pairs) == start:
                    self._warn_of_tied(match)
                    return bool(match.other_parents or match.tied), child
                if matcher.pairs[start].obj is None and node not in self.graph.attributes:
                    matcher.retract(match)  # `ckpt.model = None` holds the place.
                    return False, child
                plan = self._plan(source, match)
                missing = self._missing_beneath(match, plan) if plan.incomplete else []
                replacements = self._carry_out(source, match, plan, missing, False, holder)
            except BaseException:
                matcher.retract(match)
                raise
        return True, replacements.get(start, child)

    def _plan(self, source: Source, match: Match) -> Plan:
        plan = Plan(source, self.matcher, match)
        pairs = self.matcher.pairs
        conflicts = dict(plan.conflicts)
        if self.graph.by_name is not None:
            claimed = dict(self._named) if match.start else {}
            for position in plan.restored:
                first = claimed.setdefault(pairs[position].node, position)
                if first != position:
                    conflicts[position] = (
                        f"it has the same name as {self.matcher.path(first)}, and this checkpoint "
                        "is matched by name"
                    )
        for position in range(match.start, len(pairs)) if plan.incomplete else ():
            _, adapter, node, *_ = pairs[position]
            if adapter._kind is Kind.TENSOR or adapter is PLAIN_VALUE:
                is_object = node != NOWHERE and node not in self.graph.attributes
                if is_object and self.graph.by_name is None and self.graph.has_values[node]:
                    conflicts.setdefault(
                        position, "expected a value, found an object with children"
                    )
        lines = [
            f"{keys.shown(self.matcher.path(position))}: {problem}"
            for position, problem in sorted(conflicts.items())
            if problem
        ]
        if lines:
            raise MismatchError(
                bullets(f"{self.path} does not fit, so nothing was restored:", lines)
            )
        return plan

    def _carry_out(
        self,
        source: Source,
        match: Match,
        plan: Plan,
        missing: list[str],
        dry_run: bool,
        seed_parent: Any,
    ) -> dict[int, Any]:
        execution = Execution(plan, match, self._options)
        if not dry_run:
            execution.prepare()
            self._warn_of_tied(match)
            if lacking := [path for path in missing if path != keys.SAVE_COUNTER]:
                warn(
                    f"{self.path} has no value for {some_of(lacking)}; "
                    f"{'it keeps its' if len(lacking) == 1 else 'they keep their'} current value"
                )
            execution.commit()
        self.restored += plan.restored
        self.leftovers |= plan.leftovers
        if not dry_run:
            self._keep_track(source, match, plan, execution, seed_parent)
        return execution.replacements

    def _keep_track(
        self, source: Source, match: Match, plan: Plan, execution: Execution, seed_parent: Any
    ) -> None:
        matcher, replaced = self.matcher, execution.replacements
        for position in plan.new_slots:
            matcher.first_pair[id(matcher.pairs[position].obj)] = position
        if self.graph.by_name is not None:
            self._named |= {matcher.pairs[position].node: position for position in plan.restored}
            if len(self._named) == len(self.graph.attributes):
                match.waiting.clear()
                for watcher in list(self._watchers):
                    watcher.finish()
        stale = set(replaced)
        if match.waiting:
            attach = functools.partial(self._attach, source)
            watchers, stand_ins = watch(matcher, match, replaced, attach, seed_parent)
            self._watchers |= weakref.WeakSet(watchers)
            execution.put_in_place(dict(stand_ins))
        # Training goes on to replace immutable values, and we must not keep the old ones alive.
        for position in range(match.start, len(matcher.pairs)) if stale else ():
            adapter = matcher.pairs[position].adapter
            holds_values = isinstance(adapter, ContainerAdapter) and position not in match.waiting
            if position in stale or holds_values or adapter.immutable:
                matcher.release(position)

    def _warn_of_tied(self, match: Match) -> None:
        tied = [
            f"{self.matcher.path(position)} and {self.graph.path(node)}"
            for position, node in match.tied
            if node in self.graph.attributes
        ]
        if tied:
            warn(
                f"{self.path} has separate values for one live object, which got the first: "
                + some_of(tied, 3)
            )

    def _check_something_matched(
        self, source: Source, match: Match, plan: Plan, walk: Walk
    ) -> None:
        graph, matcher = self.graph, self.matcher
        counter = graph.children[graph.root].get(keys.SAVE_COUNTER)
        if any(matcher.pairs[p].node != counter for p in [*plan.restored, *plan.conflicts]):
            return
        if not any(node != counter for node in graph.value_nodes()):
            return
        values = [
            n
            for n in value_nodes(walk)
            if (walk.parents[n], walk.names[n]) != (0, keys.SAVE_COUNTER)
        ]
        built = set()
        for node in values:
            while node >= 0 and node not in built:
                built.add(node)
                node = walk.parents[node]
        for position, edges in match.waiting.items():
            node = walk.ids.get(id(matcher.pairs[position].obj), 0)
            empty = position > 0 or all(name == keys.SAVE_COUNTER for name, _ in walk.edges[0])
            if graph.by_name is not None:
                empty = not values
            if empty and node not in built and (graph.by_name or set(edges) - {keys.SAVE_COUNTER}):
                return  # Not built yet.
        raise MismatchError(nothing_matched(source, graph, walk))

    def _missing_beneath(self, match: Match, plan: Plan) -> list[str]:
        matcher, lister = self.matcher, Lister()
        seed, adapter = matcher.pairs[match.start][:2]
        walk = Walk(seed, adapter, lister.children, lister, _Earlier(matcher, match.start))
        return self.missing(walk, [*plan.restored, *plan.conflicts], matcher.path(match.start))

    def missing(self, walk: Walk, settled: list[int], base: str = "") -> list[str]:
        """Return the paths of the values in `walk` that are not among the pairs `settled`."""
        pairs = self.matcher.pairs
        objects = {id(pairs[p].obj) for p in settled if pairs[p].obj is not None}
        nodes = [
            node
            for node in value_nodes(walk)
            if id(walk.objects[node]) not in objects or not walk.adapters[node]._has_identity
        ]
        if not nodes:
            return []
        # What is replaced rather than filled is known by its place.
        places = {
            self.matcher.path(p)
            for p in settled
            if pairs[p].obj is None
            or pairs[p].adapter.immutable
            or not pairs[p].adapter._has_identity
        }
        paths = walk.paths()
        found = (keys.join_path(base, paths[node]) for node in nodes)
        return [path for path in found if path not in places]

    def unused(self) -> list[str]:
        """Return the saved paths of the values that no live object has taken."""
        taken = {self.matcher.pairs[p].node for p in [*self.restored, *self.skipped]}
        paths = []
        for node in self.graph.value_nodes():
            if node not in taken:
                paths.append(self.graph.path(node))
            for name in self.leftovers.get(node, ()):
                paths.append(self.graph.path(node) + keys.ATTRIBUTES + name)
        return paths

    @property
    def is_waiting(self) -> bool:
        return bool(self._watchers)


def value_nodes(walk: Walk) -> list[int]:
    """Return the nodes that a save would store a value for."""
    nodes = []
    for node, (obj, adapter) in enumerate(zip(walk.objects, walk.adapters, strict=True)):
        has_value = adapter._kind is not Kind.NONE
        if adapter._kind is Kind.HOOKS:
            has_value = bool(hooks_of(obj, "").attributes)
        if has_value or (SAVERS and registered_saver_of(obj)):
            nodes.append(node)
    return nodes


def _keeps(holder: Any, adapter: Adapter, name: str) -> bool:
    if isinstance(adapter, TrackableAdapter):
        return adapter.hands_over(holder, name)
    return adapter.keeps_plain_values


class _Earlier:
    """The `id`s of the objects that were matched before the pair at `start`."""

    def __init__(self, matcher: Matcher, start: int) -> None:
        self._first_pair = matcher.first_pair
        self._start = start

    def __contains__(self, identity: Any) -> bool:
        return self._first_pair.get(identity, self._start) < self._start
