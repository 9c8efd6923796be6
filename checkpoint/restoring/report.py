"""`Report`: what became of the values beneath an object that takes them all at once."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import attrs

from checkpoint.graph.matching.pairs import Pair


@attrs.define
class Report:
    """The plan makes it, and the object's step completes it."""

    pair: Pair
    nodes: Collection[int] = ()  # The saved values beneath the pair's node that the step reads.
    # Until this is set, only the names tell what the object will take, as for any other object.
    is_known: bool = False
    missing: Sequence[str] = ()  # Paths from the pair.
    unused: Sequence[str] = ()


class Settled(NamedTuple):
    """The pairs that a restore has dealt with, and what their objects reported."""

    pairs: Sequence[Pair]
    reports: Sequence[Report]

    def known(self) -> list[Report]:
        return [report for report in self.reports if report.is_known]
