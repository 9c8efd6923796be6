"""Saved values that wait for objects which do not exist yet, and are restored as those appear."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from checkpoint.catalog.catalog import Catalog
from checkpoint.errors import MismatchError, warn
from checkpoint.graph import keys
from checkpoint.graph.dotted_names import align_child
from checkpoint.graph.live.builtin import TrackableAdapter, is_handed
from checkpoint.graph.live.children import Handed, Lister, RememberingLister
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matching.awaited import Awaited
from checkpoint.graph.matching.matcher import Matcher
from checkpoint.graph.matching.pairs import Match, Pair
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.protocol.adapter import Kind
from checkpoint.restoring.apply import apply
from checkpoint.restoring.changed_data import keep_as_state
from checkpoint.restoring.ledger import Fate, Ledger
from checkpoint.restoring.plan import plan_restore
from checkpoint.restoring.remarks import enter_remarks
from checkpoint.restoring.replacements import Replacements, put_in_place
from checkpoint.restoring.review import Review
from checkpoint.restoring.steps.python_states import state_holding
from checkpoint.restoring.verify import verify
from checkpoint.restoring.waiting.placeholders import is_placeholder
from checkpoint.restoring.waiting.precedence import Precedence
from checkpoint.restoring.waiting.watcher import Attached, Watcher, object_of, watch
from checkpoint.support.collector import collector_paused


class Deferred:
    """Only watchers refer to this, so the files close as soon as the last watcher is dropped.

    The live objects hold the watchers, so this must hold those objects only weakly. A cycle would
    keep a dropped model until the collector runs.
    """

    def __init__(
        self, catalog: Catalog, matcher: Matcher, ledger: Ledger, itemized: dict[int, Any]
    ) -> None:
        self._catalog = catalog
        self._matcher = matcher
        self._ledger = ledger
        self._itemized = itemized  # As in `Lister`.
        self._precedence = Precedence()
        is_selective = ledger.request.include or ledger.request.exclude
        self._has_selection = bool(is_selective and Fate.EXCLUDED in ledger.live.values())
        self._named_values = list(catalog.graph.nodes_by_name.values())  # Any may still wait.
        self._watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()

    @property
    def is_waiting(self) -> bool:
        return bool(self._watchers)

    def watch_after(self, match: Match, entries: Ledger, replaced: Replacements) -> None:
        """Watch what a restored match still waits for. `entries` has that match's fates."""
        restored = entries.pairs_with(Fate.RESTORED)
        self._precedence.claim(replaced.get(pair, pair.obj) for pair in restored)
        for pair in match.new_slots:
            if pair.obj is not None:
                self._matcher.first_pair[id(pair.obj)] = pair
        if self._nothing_can_follow():
            match.waiting.clear()
            for watcher in list(self._watchers):
                watcher.finish()
        self._end_waits_for_data(match, entries)
        stale = set(replaced)
        if match.waiting:
            watchers, stand_ins = watch(match, replaced, self._attach, self._precedence.number)
            self._watchers |= weakref.WeakSet(watchers)
            put_in_place(stand_ins, replaced, match, [], self._ledger.path)
        # Training goes on to replace immutable values, and we must not keep the old ones alive.
        for pair in match.pairs if stale else ():
            holds_values = pair.adapter.is_container and pair not in match.waiting
            if pair in stale or holds_values or pair.adapter.immutable:
                self._matcher.release(pair)
        if self.is_waiting:
            self._precedence.begin_waiting()
            with collector_paused():
                for pair in match.pairs:
                    self._matcher.loosen(pair)

    def _end_waits_for_data(self, match: Match, entries: Ledger) -> None:
        """What is added to a handed container later is the user's own, unless it is an object."""
        graph = self._catalog.graph
        has_forms = graph.dialect.has_forms
        deserialized = {
            node
            for pair, nodes in entries.whole.items()
            if pair.adapter.value_kind is Kind.PYTHON_STATE
            for node in nodes
        }
        for pair, awaited in list(match.waiting.items()) if has_forms or deserialized else ():
            for name, node in list(awaited.edges.items()):
                is_data = has_forms and is_handed(pair.adapter) and _is_data(graph, node)
                if is_data or node in deserialized:
                    del awaited.edges[name]
            if awaited.is_over:
                del match.waiting[pair]

    def _nothing_can_follow(self) -> bool:
        """Values that any variable may take by name wait everywhere, until all are taken.

        After a selection they do not wait at all, since it cannot be applied to later objects.
        """
        if self._catalog.graph.dialect.has_objects:
            return False
        named, fate_of = self._named_values, self._ledger.fate_of
        while named and fate_of(named[-1]) in (Fate.RESTORED, Fate.EXCLUDED):
            named.pop()
        return self._has_selection or not named

    def _attach(self, parent: Pair, awaited: Awaited, name: str, child: Any) -> Attached:
        lister, adapter = RememberingLister(self._itemized), parent.adapter
        graph, node = self._catalog.graph, awaited.edges.get(name)
        keep = adapter.keeps_plain_values
        if isinstance(adapter, TrackableAdapter):
            keep = object_of(parent)._hands_over(name)
        if state_holding(parent) and lister.has_only_data(child):
            return Attached(child, ends_wait=True)
        if self._is_users_own(parent, node, child, keep, lister):
            if node is not None:
                self._pass_over(node, keys.join_path(parent.path, name), keep or is_handed(adapter))
            return Attached(child, ends_wait=True)
        obj, found = lister.classify(Handed(child) if keep else child, "ignore")
        if found is None:  # The child is no node.
            return Attached(child, ends_wait=False)
        with collector_paused():
            if node is not None:
                align_child(graph, node, (name, obj, found), lister)
            match = self._matcher.match_child(parent, awaited, (name, obj, found), lister)
        if not match.pairs:  # The child has been restored under another name.
            enter_remarks(draft := self._ledger.draft(), match)
            Review(draft, functools.partial(self._walk, match)).warn()
            return Attached(child, ends_wait=True)
        top = match.pairs[0]
        if top.obj is None and top.node not in graph.attributes and not graph.is_data(top.node):
            self._matcher.retract(match)  # `ckpt.model = None` only holds the place for a model.
            return Attached(child, ends_wait=False)
        try:
            return Attached(self._restore(match).get(top, child), ends_wait=True)
        except BaseException:
            self._matcher.retract(match)
            raise

    def _is_users_own(
        self, parent: Pair, node: int | None, child: Any, keep: bool, lister: Lister
    ) -> bool:
        """Tell whether a new child is data that means something, which nothing may overwrite."""
        if is_handed(parent.adapter):
            return lister.has_only_data(child)
        if node is None or not lister.is_data(child):
            return False
        if keep:
            return not is_placeholder(child, lister)
        # On a `Trackable` a number may hold the place of a variable.
        return lister.has_tensors(child) and not self._stands_for_variables(node)

    def _stands_for_variables(self, node: int) -> bool:
        graph, variables = self._catalog.graph, self._matcher.slots_of_variable
        return node in self._waiting_data or any(n in variables for n in graph.descendants([node]))

    @functools.cached_property
    def _waiting_data(self) -> set[int]:
        return set(self._catalog.graph.descendants(self._catalog.graph.waiting_data))

    def _pass_over(self, node: int, path: str, was_handed: bool) -> None:
        """Raise or warn, because the saved values at `node` give way to data that was assigned."""
        graph, ledger = self._catalog.graph, self._ledger
        values = (each for each in graph.descendants([node]) if each in graph.attributes)
        if ledger.request.on_unused == "ignore" or all(map(ledger.is_taken, values)):
            return
        problem = f"{path} did not exist when {ledger.path} was read, so its saved value"
        if was_handed:
            warn(f"{problem} is not used. To restore it, name it before the restore; None will do")
            return
        # This may be a layer that builds its weights, which would then run on fresh ones.
        raise MismatchError(
            f"{problem} would be lost: a restore never overwrites an array that is assigned after "
            "it. To restore it, create it before the restore, or hold it in a Variable. To keep "
            f"the new value, restore with exclude={path!r} or on_unused='ignore'"
        )

    def _restore(self, match: Match) -> Replacements:
        """Plan, verify and apply, as `restore` does, for one child."""
        draft, options = self._ledger.draft(), self._ledger.request.options
        with collector_paused():
            newer = {pair for pair in match.pairs if self._precedence.has_yielded(pair.obj)}
            plan = plan_restore(self._catalog, match, draft, newer.__contains__ if newer else None)
            review = Review(draft, functools.partial(self._walk, match))
            review.judge()
        replaced = apply(plan, verify(plan, self._catalog.source, options, False), match, review)
        keep_as_state(draft)
        draft.commit()
        self.watch_after(match, draft, replaced)
        return replaced

    def _walk(self, match: Match) -> Walk:
        """Walk the objects that a new child brings."""
        top, lister = match.pairs[0], match.lister
        return Walk(top.obj, top.adapter, lister.children, lister, _Earlier(self._matcher, match))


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
