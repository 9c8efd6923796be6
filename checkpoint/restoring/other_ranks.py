"""The values that each rank had its own of, in a restore by another number of ranks."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from checkpoint.graph.matching.pairs import Pair
from checkpoint.graph.rank_keys import Role
from checkpoint.opening.rank_view import why_undecided
from checkpoint.restoring.ledger import Fate, Ledger


def set_aside(ledger: Ledger, pairs: Sequence[Pair]) -> Sequence[Pair]:
    """Enter parameters as misfits and other state as missing, and return the pairs to plan."""
    if not ledger.undecided:
        return pairs
    undecided, missing = sorted(ledger.undecided), set()
    for pair in pairs:
        for start in ledger.graph.attributes.get(pair.node, {}).values():
            # A legacy attribute's key is only the start of the real ones.
            at = bisect.bisect_left(undecided, start)
            if at == len(undecided) or not undecided[at].startswith(start):
                continue
            copies = ledger.undecided[undecided[at]]
            if copies.role is Role.STATE:
                missing.add(pair)
                ledger.live[pair] = Fate.MISSING
                ledger.of_other_ranks.add(pair.path)
            else:  # A slot is skipped along with its variable, and needs no reason of its own.
                ledger.reasons[pair] = (
                    "" if pair.variable in ledger.reasons else why_undecided(copies)
                )
    ledger.may_lack_values |= bool(missing)
    return [pair for pair in pairs if pair not in missing]
