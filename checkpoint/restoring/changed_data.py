"""Keeping a `Trackable`'s restored plain data in its later saves."""

from __future__ import annotations

from checkpoint.restoring.ledger import Fate, Ledger
from trackable import Trackable
from trackable.base import mark_restored, stored_child


def keep_as_state(ledger: Ledger) -> None:
    """Later saves must have what was restored, even where it equals what the constructor gave."""
    changed = ledger.graph.changed_data
    for pair in ledger.pairs_with(Fate.RESTORED) if changed else ():
        owner = pair.parent.obj if pair.parent and pair.node in changed else None
        if isinstance(owner, Trackable) and type(stored_child(owner, pair.name)) is not bool:
            mark_restored(owner, pair.name)
