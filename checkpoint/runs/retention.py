"""Which saves are kept. A policy takes the saves, newest first, and returns those it wants."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from checkpoint.runs.saves import Save

Policy = Callable[[Sequence[Save]], Iterable[Save]]


def split(saves: Sequence[Save], *policies: Policy) -> tuple[list[Save], list[Save]]:
    """Return the saves that any policy wants, and the others."""
    wanted = {save.name for policy in policies for save in policy(saves)}
    return [s for s in saves if s.name in wanted], [s for s in saves if s.name not in wanted]


def latest(count: int | None) -> Policy:
    """Keep the newest `count`, or all for None."""
    return lambda saves: saves[:count]


def best(count: int, mode: str) -> Policy:
    return lambda saves: ranked(saves, mode)[:count] if count else ()


def named(names: Collection[str]) -> Policy:
    return lambda saves: (save for save in saves if save.name in names)


def spaced(seconds: float, since: float) -> Policy:
    """Keep each save that is `seconds` newer than the last one kept, or than `since` at first."""

    def policy(saves: Sequence[Save]) -> Iterable[Save]:
        last = since
        for save in reversed(saves) if seconds else ():
            if save.time - seconds >= last:
                last = save.time
                yield save

    return policy


def ranked(saves: Sequence[Save], mode: str) -> list[Save]:
    """Return the saves that have a metric, best first. NaN is worst; of equals, the older wins."""
    sign = -1 if mode == "max" else 1

    def rank(save: Save) -> tuple[bool, float]:
        metric = save.metric or 0.0
        return (True, 0.0) if math.isnan(metric) else (False, sign * metric)

    return sorted((save for save in reversed(saves) if save.metric is not None), key=rank)
