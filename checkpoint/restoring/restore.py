"""One restore, from the call until its last waiting value has found its object."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from checkpoint.distributed.teams import Meeting
from checkpoint.errors import MismatchError, warn
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.live.adapter import Adapter
from checkpoint.graph.live.builtin import ContainerAdapter, TrackableAdapter
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.view import ObjectGraphView
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matcher import Match, Matcher
from checkpoint.graph.saved import edits
from checkpoint.restoring.deferred import Watcher, watch
from checkpoint.restoring.execution import Execution
from checkpoint.restoring.hints import grouped
from checkpoint.restoring.outcome import Outcome, as_graph, value_nodes
from checkpoint.restoring.request import Request
from checkpoint.restoring.restore_plan import Plan
from checkpoint.restoring.saved_graph import read_graph
from checkpoint.support.collector import collector_paused
from checkpoint.support.phrases import bullets, some_of


class Restoration:
    def __init__(
        self,
        source: Source,
        owner: Any,
        view: ObjectGraphView,
        request: Request,
        meeting: Meeting | None,
    ) -> None:
        """Restore what `owner`, a `Checkpoint`, holds now. `view` is how it would be saved."""
        self._meeting, self._identity = meeting, source.identity() if meeting else b""
        original = read_graph(source)
        source, self._graph = request.edit(source, original)
        self.outcome = Outcome(source, original, self._graph, request)
        self._matcher = self.outcome.matcher
        self._request = request
        self._watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self._owner = weakref.ref(owner)
        self._named: dict[int, int] = {}  # Node -> the variable that claimed it by name.

        is_excluded = self._select(view)
        match = self._matcher.match_root(owner, None if view.root is owner else "root")
        plan = self._plan(source, match, is_excluded)
        if request.verify_all:
            plan.check_the_rest()
        if plan.incomplete or len(plan.restored) <= 1:
            walk = view._walk(self._matcher.itemized)
            self._check_something_matched(match, plan, walk)
            self._carry_out(source, match, plan, walk, None)
        else:
            self._carry_out(source, match, plan, None, None)
        self._matcher.release(0)  # Its watchers, and with them the files, go when it does.

    @property
    def is_waiting(self) -> bool:
        return bool(self._watchers)

    def _select(self, view: ObjectGraphView) -> Callable[[int], bool] | None:
        """Apply `include` and `exclude` to both graphs. Returns the test for a live pair."""
        include, exclude = edits.selection(self._request.include, self._request.exclude)
        if not (include or exclude):
            return None
        walk, graph, matched = view._walk(), self._graph, set[str]()
        live = as_graph(walk)
        live_out = edits.left_out(live, include, exclude, matched) & live.attributes.keys()
        saved_out = edits.left_out(graph, include, exclude, matched)
        edits.check_matched(include, exclude, matched, graph, live)
        if graph.by_name is None:  # Otherwise a variable's key need not be its path.
            self.outcome.excluded_nodes = saved_out
            graph.leave_out(saved_out)
        paths = walk.paths()
        self.outcome.excluded = [paths[node] for node in sorted(live_out)]
        places = set(self.outcome.excluded)
        objects = {id(walk.objects[n]) for n in live_out if walk.adapters[n]._has_identity}

        def is_excluded(position: int) -> bool:
            obj, adapter, *_, variable = self._matcher.pairs[position]
            if variable >= 0 and self._request.exclude and not include and is_excluded(variable):
                return True
            if adapter._has_identity:
                return id(obj) in objects
            return self._matcher.path(position) in places

        return is_excluded

    def _attach(
        self, source: Source, parent: int, name: str, child: Any, node: int
    ) -> tuple[bool, Any]:
        matcher = self._matcher
        holder, adapter = matcher.pairs[parent][:2]
        holder = self._owner() if parent == 0 else holder
        start = len(matcher.pairs)
        match = Match(start)
        is_data = adapter.keeps_plain_values and match.lister.has_plain_values(child)
        if is_data and not match.lister.has_trackables(child):  # It is news, not an initializer.
            path = keys.join_path(matcher.path(parent), name)
            warn(
                f"{path} did not exist when {source.path} was read, so its saved value is not used"
            )
            return True, child
        with collector_paused():
            try:
                match = matcher.match_child(
                    parent, name, child, node, _keeps(holder, adapter, name)
                )
                if len(matcher.pairs) == start:
                    self._warn_of_tied(match)
                    return bool(match.other_parents or match.tied), child
                seed, adapter = matcher.pairs[start][:2]
                if seed is None and node not in self._graph.attributes:
                    matcher.retract(match)  # `ckpt.model = None` holds the place.
                    return False, child
                plan, walk = self._plan(source, match, None), None
                if plan.incomplete:
                    lister = Lister()
                    walk = Walk(seed, adapter, lister.children, lister, _Earlier(matcher, start))
                replacements = self._carry_out(source, match, plan, walk, holder)
            except BaseException:
                matcher.retract(match)
                raise
        return True, replacements.get(start, child)

    def _plan(
        self, source: Source, match: Match, is_excluded: Callable[[int], bool] | None
    ) -> Plan:
        plan = Plan(source, self._matcher, match, is_excluded)
        conflicts = {} if self._request.on_mismatch == "skip" else dict(plan.conflicts)
        if self._graph.by_name is not None:
            claimed: dict[int, int] = {}
            for position in plan.restored:
                node = self._matcher.pairs[position].node
                first = self._named.get(node, claimed.setdefault(node, position))
                if first != position:
                    conflicts[position] = (
                        f"it has the same name as {self._matcher.path(first)}, and this checkpoint "
                        "is matched by name"
                    )
        lines = [
            f"{keys.shown(self._matcher.path(position))}: {problem}"
            for position, problem in sorted(conflicts.items())
            if problem
        ]
        if lines:
            raise MismatchError(
                bullets(f"{source.path} does not fit, so nothing was restored:", lines)
            )
        return plan

    def _carry_out(
        self, source: Source, match: Match, plan: Plan, walk: Walk | None, seed_parent: Any
    ) -> dict[int, Any]:
        """`walk` has the live objects, if some may lack a value."""
        request, outcome = self._request, self.outcome
        execution = Execution(plan, match, request.options)
        lacking = self._describe_missing(match, plan, walk) if walk else None
        if lacking and request.on_missing == "raise":
            raise MismatchError(f"{lacking[0]}, so nothing was restored.{lacking[1]}")
        if request.dry_run:
            execution.check_files()
        else:
            execution.prepare()
            self._warn_of_tied(match)
            if lacking:
                warn(f"{lacking[0]}; the live values stay as they are.{lacking[1]}")
            execution.commit(self._fill_together)
        outcome.restored += plan.restored
        outcome.mismatched |= plan.conflicts
        outcome.leftovers |= plan.leftovers
        for position in plan.excluded:
            outcome.excluded_nodes.add(self._matcher.pairs[position].node)
        if not request.dry_run:
            self._keep_track(source, match, plan, execution, seed_parent)
        return execution.replacements

    def _fill_together(self, fill: Callable[[], bytes]) -> None:
        """Fill only if all ranks are ready with the same save, and fail if any of them fails."""
        meeting, self._meeting = self._meeting, None  # Values that wait need no meeting.
        if meeting:
            meeting.agree("saved values", lambda: self._identity)
            meeting.agree("results", fill)
        else:
            fill()

    def _describe_missing(self, match: Match, plan: Plan, walk: Walk) -> tuple[str, str] | None:
        outcome, settled = self.outcome, [*plan.restored, *plan.conflicts]
        known = set(outcome.excluded)
        paths = map(self._matcher.path, plan.excluded)
        outcome.excluded += [path for path in paths if path not in known]
        if self._request.on_missing == "ignore":
            return None
        missing = outcome.missing(walk, settled, self._matcher.path(match.start))
        missing.pop(keys.SAVE_COUNTER, None)
        if not missing:
            return None
        groups = grouped(
            list(missing), map(self._matcher.path, settled) if not match.start else missing
        )
        hint = "" if match.start else self._hint(walk, settled)
        return f"{outcome.path} has no value for {some_of(groups)}", hint

    def _hint(self, walk: Walk, settled: list[int]) -> str:
        proposal = self.outcome.proposal(walk, settled)
        return f" If the names have changed, try rename={proposal}" if proposal else ""

    def _keep_track(
        self, source: Source, match: Match, plan: Plan, execution: Execution, seed_parent: Any
    ) -> None:
        matcher, replaced = self._matcher, execution.replacements
        for position in plan.new_slots:
            matcher.first_pair[id(matcher.pairs[position].obj)] = position
        if self._graph.by_name is not None:
            self._named |= {matcher.pairs[position].node: position for position in plan.restored}
            if len(self._named) == len(self._graph.attributes) or self.outcome.excluded:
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
            f"{self._matcher.path(position)} and {self._graph.path(node)}"
            for position, node in match.tied
            if node in self._graph.attributes
        ]
        if tied:
            warn(
                f"{self.outcome.path} has separate values for one live object, which got the "
                f"first: {some_of(tied, 3)}"
            )

    def _check_something_matched(self, match: Match, plan: Plan, walk: Walk) -> None:
        graph, matcher = self._graph, self._matcher
        counter = graph.children[graph.root].get(keys.SAVE_COUNTER)
        if any(matcher.pairs[p].node != counter for p in [*plan.restored, *plan.conflicts]):
            return
        saved = [graph.path(node) for node in graph.value_nodes() if node != counter]
        if not saved:
            return
        paths = walk.paths()
        values = [node for node in value_nodes(walk) if paths[node] != keys.SAVE_COUNTER]
        built = set()
        for node in values:
            while node >= 0 and node not in built:
                built.add(node)
                node = walk.parents[node]
        children = [name for name, _ in walk.edges[0] if name != keys.SAVE_COUNTER]
        for position, edges in match.waiting.items():
            node = walk.ids.get(id(matcher.pairs[position].obj), 0)
            empty = (position > 0 or not children) if graph.by_name is None else not values
            if empty and node not in built and (graph.by_name or set(edges) - {keys.SAVE_COUNTER}):
                return  # Not built yet.
        live = grouped([paths[node] for node in values], ()) or children
        raise MismatchError(
            f"nothing in {self.outcome.path} matches the live objects: it has "
            f"{some_of(grouped(saved, ()))}, and they are {some_of(live)}.{self._hint(walk, [])}"
        )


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
