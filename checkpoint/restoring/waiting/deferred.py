"""Saved values that wait for objects which do not exist yet, and are restored as those appear."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from checkpoint.catalog.catalog import Catalog
from checkpoint.errors import warn
from checkpoint.graph import keys
from checkpoint.graph.live.builtin import ContainerAdapter, TrackableAdapter
from checkpoint.graph.live.children import RememberingLister
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matching.matcher import Matcher
from checkpoint.graph.matching.pairs import Match, Pair
from checkpoint.graph.saved.saved_graph import Awaited, SavedGraph
from checkpoint.protocol.adapter import Kind
from checkpoint.restoring.apply import execute
from checkpoint.restoring.edit import exclude_pairs
from checkpoint.restoring.ledger import Outcome
from checkpoint.restoring.plan import RestorePlan, plan_restore
from checkpoint.restoring.replacements import Replacements, put_in_place
from checkpoint.restoring.review import Review, tie_warnings
from checkpoint.restoring.steps.python_states import state_holding
from checkpoint.restoring.waiting.placeholders import is_blank
from checkpoint.restoring.waiting.precedence import Precedence
from checkpoint.restoring.waiting.watcher import Attached, Watcher, object_of, watch
from checkpoint.support.collector import collector_paused


class Deferred:
    """Only watchers refer to this, so the files close as soon as the last watcher is dropped.

    The live objects hold the watchers, so this must hold those objects only weakly. A cycle would
    keep a dropped model until the collector runs.
    """

    def __init__(self, catalog: Catalog, matcher: Matcher, outcome: Outcome) -> None:
        self._catalog = catalog
        self._matcher = matcher
        self._outcome = outcome
        self._precedence = Precedence()
        request = outcome.request
        self._has_selection = bool(outcome.excluded and (request.include or request.exclude))
        self._watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()

    @property
    def is_waiting(self) -> bool:
        return bool(self._watchers)

    def take_over(self, match: Match, plan: RestorePlan, replaced: Replacements) -> None:
        """Watch what a restored match still waits for."""
        self._precedence.claim(replaced.get(pair, pair.obj) for pair in plan.restored)
        for pair in match.new_slots:
            if pair.obj is not None:
                self._matcher.first_pair[id(pair.obj)] = pair
        if self._nothing_can_follow():
            match.waiting.clear()
            for watcher in list(self._watchers):
                watcher.finish()
        self._end_waits_for_data(match, plan)
        stale = set(replaced)
        if match.waiting:
            watchers, stand_ins = watch(match, replaced, self._attach, self._precedence.number)
            self._watchers |= weakref.WeakSet(watchers)
            put_in_place(stand_ins, replaced, match, [], self._outcome.path)
        # Training goes on to replace immutable values, and we must not keep the old ones alive.
        for pair in match.pairs if stale else ():
            holds_values = isinstance(pair.adapter, ContainerAdapter) and pair not in match.waiting
            if pair in stale or holds_values or pair.adapter.immutable:
                self._matcher.release(pair)
        if self.is_waiting:
            self._precedence.begin_waiting()
            with collector_paused():
                for pair in match.pairs:
                    self._matcher.loosen(pair)

    def _end_waits_for_data(self, match: Match, plan: RestorePlan) -> None:
        """What is added to a handed container later is the user's own, unless it is an object."""
        graph = self._catalog.graph
        states = (r for r in plan.reports if r.pair.adapter.value_kind is Kind.PYTHON_STATE)
        deserialized = {node for report in states for node in report.nodes}
        for pair, awaited in list(match.waiting.items()) if graph.has_forms or deserialized else ():
            is_handed = pair.adapter.keeps_plain_values or pair.adapter.warns_of_plain_values
            for name, node in list(awaited.edges.items()):
                is_data = is_handed and graph.has_forms and _is_data(graph, node)
                if is_data or node in deserialized:
                    del awaited.edges[name]
            if awaited.is_over:
                del match.waiting[pair]

    def _nothing_can_follow(self) -> bool:
        """Values that any variable may claim by name wait everywhere, until all are claimed.

        After a selection they do not wait at all, since it cannot be applied to later objects.
        """
        graph, outcome = self._catalog.graph, self._outcome
        all_claimed = len(outcome.takers) == len(graph.attributes)
        return graph.values_have_one_taker and (all_claimed or self._has_selection)

    def _attach(self, parent: Pair, awaited: Awaited, name: str, child: Any) -> Attached:
        lister, adapter = RememberingLister(self._outcome.itemized), parent.adapter
        graph = self._catalog.graph
        keep = adapter.keeps_plain_values
        if isinstance(adapter, TrackableAdapter):
            keep = adapter.hands_over(object_of(parent), name)
        node = awaited.edges.get(name)
        if state_holding(parent) and lister.has_only_data(child):
            return Attached(child, ends_wait=True)
        if adapter.keeps_plain_values or adapter.warns_of_plain_values:
            is_new_data = lister.has_only_data(child)
        else:
            was_data = node is not None and (keep or graph.is_loose_data(node))
            is_new_data = was_data and lister.has_only_data(child) and not is_blank(child, lister)
        if is_new_data:  # It is the user's own value, so no saved one may replace it.
            if node is not None:
                warn(
                    f"{keys.join_path(parent.path, name)} did not exist when {self._outcome.path} "
                    "was read, so its saved value is not used. To restore it, create it before the "
                    "restore; on a Checkpoint, None will do"
                )
            return Attached(child, ends_wait=True)
        with collector_paused():
            match = self._matcher.match_child(parent, awaited, name, child, keep, lister)
        if not match.pairs:  # The child is no node, or has been restored under another name.
            for warning in tie_warnings(self._outcome, match):
                warn(warning)
            return Attached(child, ends_wait=bool(match.other_parents or match.tied))
        top = match.pairs[0]
        if top.obj is None and top.node not in graph.attributes and not graph.is_data(top.node):
            self._matcher.retract(match)  # `ckpt.model = None` only holds the place for a model.
            return Attached(child, ends_wait=False)
        try:
            return Attached(self._restore(match).get(top, child), ends_wait=True)
        except BaseException:
            self._matcher.retract(match)
            raise

    def _restore(self, match: Match) -> Replacements:
        outcome = self._outcome
        with collector_paused():
            newer = [pair for pair in match.pairs if self._precedence.has_yielded(pair.obj)]
            plan = plan_restore(self._catalog, match, exclude_pairs(newer) if newer else None)
            top, lister, earlier = match.pairs[0], match.lister, _Earlier(self._matcher, match)
            walk = functools.partial(Walk, top.obj, top.adapter, lister.children, lister, earlier)
            review = Review(outcome, match, plan, walk)
            warnings = review.before_changes()
        options = outcome.request.options
        replaced = execute(plan, match, self._catalog.source, options, warnings, review.after_hooks)
        outcome.record(match, plan)
        self.take_over(match, plan, replaced)
        return replaced


def _is_data(graph: SavedGraph, node: int) -> bool:
    return graph.kind_of(node) in (None, "tensor") or graph.is_data(node)


class _Earlier:
    """The `id`s of the objects that were paired before a match."""

    def __init__(self, matcher: Matcher, match: Match) -> None:
        self._matcher = matcher
        self._match = match

    def __contains__(self, identity: Any) -> bool:
        pair = self._matcher.first_pair.get(identity)
        return pair is not None and not self._match.includes(pair)
