"""A restore from start to end: match, plan, execute, and leave the rest waiting."""

from __future__ import annotations

from typing import Any, NamedTuple

from checkpoint.catalog.catalog import Catalog
from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.formats.source import Source
from checkpoint.graph.live.view import LiveGraph
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matching.matcher import Matcher
from checkpoint.graph.saved.selection import Selection
from checkpoint.restoring.apply import check_files, execute
from checkpoint.restoring.edit import exclude
from checkpoint.restoring.ledger import Outcome
from checkpoint.restoring.plan import plan_restore
from checkpoint.restoring.request import Request
from checkpoint.restoring.review import Review
from checkpoint.restoring.waiting.deferred import Deferred
from checkpoint.support.collector import collector_paused


class Restored(NamedTuple):
    outcome: Outcome
    needs_source: bool  # Values wait for objects, so the files must stay open.


def restore(
    source: Source, owner: Any, live: LiveGraph, request: Request, rendezvous: Rendezvous | None
) -> Restored:
    """Restore what `owner`, a `Checkpoint`, holds now. `live` is its graph as it would be saved."""
    catalog = unedited = Catalog(source)
    with collector_paused():
        if request.recipe is not None or request.rename:
            catalog = unedited.edited(
                request.recipe, request.rename, request.options, lambda: _by_path(live.walk())
            )
        selection = Selection(request.include, request.exclude)
        exclusion, skip_slots = None, request.options.experimental_skip_slot_variables
        if selection or skip_slots:
            exclusion = exclude(selection, skip_slots, catalog.graph, live.walk())

        matcher = Matcher(catalog.graph)
        match = matcher.match_root(owner, None if live.view.root is owner else "root", live.lister)
        plan = plan_restore(
            catalog, match, exclusion, request.verify_all, request.on_mismatch == "skip"
        )

        outcome = Outcome(catalog, unedited.graph, request, exclusion)
        outcome.itemized = live.lister.itemized
        outcome.excluded |= dict.fromkeys(match.unstored)
        review = Review(outcome, match, plan, live.walk)
        warnings = review.before_changes()

    if request.dry_run:
        check_files(plan, catalog.source)
        outcome.record(match, plan)
        return Restored(outcome, needs_source=False)
    replaced = execute(
        plan, match, catalog.source, request.options, warnings, review.after_hooks, rendezvous
    )
    outcome.record(match, plan)

    deferred = Deferred(catalog, matcher, outcome)
    deferred.take_over(match, plan, replaced)
    return Restored(outcome, deferred.is_waiting)


def _by_path(walk: Walk) -> dict[str, Any]:
    return dict(zip(walk.paths()[: walk.first_slot], walk.objects, strict=False))
