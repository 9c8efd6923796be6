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
from checkpoint.graph.matcher import Matcher
from checkpoint.graph.pairs import Match, Pair
from checkpoint.graph.saved.saved_graph import Awaited
from checkpoint.restoring.execution import execute
from checkpoint.restoring.outcome import Outcome
from checkpoint.restoring.placeholders import is_blank
from checkpoint.restoring.replacements import Replacements, put_in_place
from checkpoint.restoring.restore_plan import plan_restore
from checkpoint.restoring.review import Review, tie_warnings
from checkpoint.restoring.watcher import Attached, Watcher, watch
from checkpoint.support.collector import collector_paused


class Deferred:
    """Only watchers refer to this, so the files close as soon as the last watcher is dropped."""

    def __init__(self, catalog: Catalog, matcher: Matcher, outcome: Outcome, owner: Any) -> None:
        self._catalog = catalog
        self._matcher = matcher
        self._outcome = outcome
        self._owner = weakref.ref(owner)
        self._watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()

    @property
    def is_waiting(self) -> bool:
        return bool(self._watchers)

    def take_over(self, match: Match, replaced: Replacements, holder: Any = None) -> None:
        """Watch what a restored match still waits for. `holder` is what it is being attached to."""
        for pair in match.new_slots:
            if pair.obj is not None:
                self._matcher.first_pair[id(pair.obj)] = pair
        if self._nothing_can_follow():
            match.waiting.clear()
            for watcher in list(self._watchers):
                watcher.finish()
        self._end_waits_for_data(match)
        stale = set(replaced)
        if match.waiting:
            watchers, stand_ins = watch(match, replaced, self._attach, holder)
            self._watchers |= weakref.WeakSet(watchers)
            put_in_place(stand_ins, replaced, match, [], self._outcome.path)
        # Training goes on to replace immutable values, and we must not keep the old ones alive.
        for pair in match.pairs if stale else ():
            holds_values = isinstance(pair.adapter, ContainerAdapter) and pair not in match.waiting
            if pair in stale or holds_values or pair.adapter.immutable:
                self._matcher.release(pair)

    def _end_waits_for_data(self, match: Match) -> None:
        """What is added to a handed container later is the user's own, unless it is an object."""
        graph = self._catalog.graph
        for pair, awaited in list(match.waiting.items()) if graph.has_forms else ():
            if pair.adapter.keeps_plain_values or pair.adapter.warns_of_plain_values:
                for name, node in list(awaited.edges.items()):
                    if graph.kind_of(node) in (None, "tensor") or graph.is_data(node):
                        del awaited.edges[name]
                if awaited.is_over:
                    del match.waiting[pair]

    def _nothing_can_follow(self) -> bool:
        """Values that any variable may claim by name wait everywhere, until all are claimed.

        After a selection they do not wait at all, since it cannot be applied to later objects.
        """
        graph, outcome = self._catalog.graph, self._outcome
        all_claimed = len(outcome.takers) == len(graph.attributes)
        return graph.values_have_one_taker and (all_claimed or bool(outcome.excluded))

    def _attach(self, parent: Pair, awaited: Awaited, name: str, child: Any) -> Attached:
        lister, adapter = RememberingLister(self._outcome.itemized), parent.adapter
        holder, graph = parent.obj if parent.parent else self._owner(), self._catalog.graph
        keep = adapter.keeps_plain_values
        if isinstance(adapter, TrackableAdapter):
            keep = adapter.hands_over(holder, name)
        node = awaited.edges.get(name)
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
            return Attached(self._restore(match, holder).get(top, child), ends_wait=True)
        except BaseException:
            self._matcher.retract(match)
            raise

    def _restore(self, match: Match, holder: Any) -> Replacements:
        outcome = self._outcome
        with collector_paused():
            plan = plan_restore(self._catalog, match)
            top, lister, earlier = match.pairs[0], match.lister, _Earlier(self._matcher, match)
            walk = functools.partial(Walk, top.obj, top.adapter, lister.children, lister, earlier)
            review = Review(outcome, match, plan, walk)
            warnings = review.before_changes()
        options = outcome.request.options
        replaced = execute(plan, match, self._catalog.source, options, warnings, review.after_hooks)
        outcome.record(match, plan)
        self.take_over(match, replaced, holder)
        return replaced


class _Earlier:
    """The `id`s of the objects that were paired before a match."""

    def __init__(self, matcher: Matcher, match: Match) -> None:
        self._matcher = matcher
        self._match = match

    def __contains__(self, identity: Any) -> bool:
        pair = self._matcher.first_pair.get(identity)
        return pair is not None and not self._match.includes(pair)
