"""A restore from top to bottom: open, edit, match, plan, verify, apply.

The steps enter each value's fate in one `Ledger`, which a `Review` reads between them.
"""

from __future__ import annotations

from typing import Any

from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.graph.live.view import LiveGraph
from checkpoint.graph.matching.matcher import Matcher
from checkpoint.opening.opener import open_source
from checkpoint.restoring.apply import apply, rehearse
from checkpoint.restoring.changed_data import keep_as_state
from checkpoint.restoring.edit import edit
from checkpoint.restoring.ledger import Ledger
from checkpoint.restoring.plan import plan_restore
from checkpoint.restoring.request import Request
from checkpoint.restoring.review import Review
from checkpoint.restoring.verify import verify
from checkpoint.restoring.waiting.deferred import Deferred
from checkpoint.storage import PathOrFile
from checkpoint.support.cleanup import always
from checkpoint.support.collector import collector_paused


def restore(
    path: PathOrFile, owner: Any, live: LiveGraph, request: Request, rendezvous: Rendezvous | None
) -> Ledger:
    """Restore what `owner`, a `Checkpoint`, holds now. `live` is its graph as it would be saved."""
    root_name = None if live.view.root is owner else "root"

    # 1. Open. The files close when the call ends, unless values wait for objects.
    source, stays_open = open_source(path, request.options), False
    always(lambda: None if stays_open else source.close())

    with collector_paused():
        # 2. Edit the saved graph.
        catalog, ledger, is_excluded = edit(source, owner, root_name, live, request)

        # 3. Match live objects with saved nodes.
        matcher = Matcher(catalog.graph)
        match = matcher.match_root(owner, root_name, live.lister)

        # 4. Plan how each pair gets its value, from the index alone.
        plan = plan_restore(catalog, match, ledger, is_excluded)
        review = Review(ledger, live.walk)
        review.judge()

    # 5. Verify the data, and build the new objects. Nothing live has changed so far.
    verified = verify(plan, catalog.source, request.options, request.dry_run)
    review.judge()
    if request.dry_run:
        if request.options.verify_first:  # Otherwise a check reads no data.
            rehearse(verified, match, review)
        review.judge(has_loaded=True)
        verified.workers.finish()
        return ledger

    # 6. Apply. Then watch the objects whose saved children do not exist yet.
    replaced = apply(plan, verified, match, review, rendezvous)
    keep_as_state(ledger)
    deferred = Deferred(catalog, matcher, ledger, live.lister.itemized)
    deferred.watch_after(match, ledger, replaced)
    stays_open = deferred.is_waiting
    return ledger
