"""Which of several saved values one live tensor gets. In TensorFlow it is the first found."""

from __future__ import annotations

from checkpoint.graph.live.children import Lister
from checkpoint.graph.matching.pairs import Pair


def is_loaded_later(pair: Pair, first: Pair, lister: Lister) -> bool:
    """Tell whether both lie in an object that takes the last value, and `pair` comes later."""
    ours, theirs = _trail(pair), _trail(first)
    forks = ((a, b) for a, b in zip(ours, theirs, strict=False) if a is not b)
    a, b = next(forks, (pair, pair))
    holder = a.parent
    if not holder or not holder.adapter.takes_last_value or pair.variable or first.variable:
        return False
    names = [name for name, _, _ in lister.children(holder.obj, holder.adapter)]
    return a.name in names and b.name in names[: names.index(a.name)]


def _trail(pair: Pair) -> list[Pair]:
    trail = [pair]
    while parent := trail[-1].parent:
        trail.append(parent)
    return trail[::-1]
