"""Which saves are kept. A policy takes the saves, newest first, and returns those it wants."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from checkpoint.runs.saves import Kept, Save

Policy = Callable[[Sequence[Save]], Iterable[Save]]


class Rules(NamedTuple):
    """Those of the last manager that saved, which its folder remembers."""

    max_to_keep: int | None = None
    keep_best: int = 0
    best_mode: str = "min"
    preserve_every: float = 0.0  # Seconds, or 0.
    has_mirror: bool = False


def why_in_rotation(
    saves: Sequence[Save], all_saves: Sequence[Save], rules: Rules
) -> dict[str, list[str]]:
    """Return the reasons, if any, for which each of `saves` stays in a manager's rotation."""
    policies: dict[str, Policy] = {
        "latest" if rules.max_to_keep else "in rotation": latest(rules.max_to_keep),
        "best": best(rules.keep_best, rules.best_mode),
        "last finite": named([pinned.name] if (pinned := pin(all_saves)) else []),
        "not yet mirrored": lambda saves: (
            s for s in saves if rules.has_mirror and not s.is_mirrored
        ),
    }
    reasons: dict[str, list[str]] = {save.name: [] for save in saves}
    for reason, policy in policies.items():
        for save in policy(saves):
            reasons[save.name].append(reason)
    return reasons


def kept_for_good(leaving: Sequence[Save], rules: Rules, last_preserved: float) -> list[Save]:
    """Return those saves that leave the rotation but are not deleted, each with its reason."""
    timely = {save.name for save in spaced(rules.preserve_every, last_preserved)(leaving)}
    marked = (s._replace(kept=s.kept or Kept.HOURS) if s.name in timely else s for s in leaving)
    return [save for save in marked if save.kept]


def not_turned(saves: Iterable[Save]) -> Iterator[Save]:
    """Yield the saves that are whole and finite, as far as is known."""
    return (save for save in saves if not save.turned and save.kept is not Kept.DAMAGED)


def last_finite(saves: Iterable[Save]) -> Save | None:
    return next(not_turned(saves), None)


def pin(saves: Sequence[Save]) -> Save | None:
    """Return the last finite save, for as long as the newest one is not finite."""
    whole = [save for save in saves if save.kept is not Kept.DAMAGED]
    return last_finite(whole) if whole and whole[0].turned else None


def is_milestone(name: str, every: int | None) -> bool:
    number = name.rpartition("-")[2]
    return bool(every and number.isdecimal() and len(number) < 99 and int(number) % every == 0)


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
