"""Putting new objects in the place of immutable ones, which a restore cannot fill."""

from __future__ import annotations

import copy
import functools
import heapq
from collections.abc import Iterable, Mapping
from typing import Any

from checkpoint.errors import Misfit, MismatchError
from checkpoint.graph import keys
from checkpoint.graph.live.children import Handed
from checkpoint.graph.matching.pairs import Match, Pair
from checkpoint.protocol.adapter import Adapter, Kind
from checkpoint.support.undo import Undo, noting_items
from trackable.first_values import Mark

Replacements = dict[Pair, Any]  # The object that takes the place of each pair's.


def refusal(path: str, pair: Pair, error: Exception) -> MismatchError:
    return MismatchError(
        f"{path}: {keys.shown(pair.path)} did not accept its saved value: "
        + ("" if isinstance(error, Misfit) else f"{type(error).__name__}: ")
        + " ".join(str(error).split())
    )


def is_in_a_pytree(pair: Pair) -> bool:
    """A container there is replaced by a changed copy, so that the old pytree stays whole."""
    while pair.parent and (pair.adapter.is_container or pair.adapter.is_plain):
        pair = pair.parent
        if pair.adapter.immutable and not pair.adapter.is_container:
            return True
    return False


def is_leaf_of_a_pytree(pair: Pair) -> bool:
    """Tell whether an immutable object holds the pair, and can be rebuilt with another."""
    holder = None if pair.variable else pair.parent
    while holder and holder.adapter.is_container:
        holder = holder.parent
    if holder is None or not holder.adapter.immutable:
        return False
    return type(holder.adapter).with_children is not Adapter.with_children


def _in_rebuilt_tuples(new: Mapping[Pair, Any]) -> set[Pair]:
    """Return the containers of new tensors that lie in an immutable one which is replaced anyway.

    If they changed in place, the old tuple would be left with some old values and some new.
    """
    rebuilt: set[Pair] = set()
    for pair in new:
        while pair.parent and pair.parent.adapter.immutable and pair.parent not in rebuilt:
            rebuilt.add(pair := pair.parent)
    found: set[Pair] = set()
    holders = {pair.parent for pair in new if pair.adapter.value_kind is Kind.TENSOR}
    for holder in holders if rebuilt else ():
        trail = []
        while holder and holder.adapter.is_container:
            trail.append(holder)
            found.update(trail if holder in rebuilt else ())
            holder = holder.parent
    return found


def put_in_place(
    new: Mapping[Pair, Any], replaced: Replacements, match: Match, undo: list[Undo], path: str
) -> None:
    """Hand `new` objects to their parents. An immutable parent is replaced in its turn.

    Every replacement is added to `replaced`, and the way back from each change to `undo`.
    """
    changes: dict[Pair, dict[str, Any]] = {}
    due: list[tuple[int, Pair]] = []  # A heap that gives children before their parents.

    def tell_parents(pair: Pair) -> None:
        if pair.variable:  # A slot is handed to its optimizer at the end.
            return
        for parent, name in [(pair.parent, pair.name), *match.other_parents.get(pair, ())]:
            if parent and match.includes(parent):
                if parent not in changes:
                    heapq.heappush(due, (-parent.number, parent))
                changes.setdefault(parent, {})[name] = replaced[pair]

    replaced.update(new)
    shielded = _in_rebuilt_tuples(new)
    for pair in new:
        tell_parents(pair)
    while due:
        _, pair = heapq.heappop(due)
        adapter, children = pair.adapter, changes.pop(pair)
        target = current = replaced.get(pair, pair.obj)
        try:
            is_shielded = not adapter.immutable and (pair in shielded or is_in_a_pytree(pair))
            if (is_shielded or pair in match.copies) and current is pair.obj:
                target = copy.copy(pair.obj)
            elif not adapter.immutable:
                # This runs last, and takes away an attribute that was not there at all.
                undo.append(noting_items(getattr(target, "__dict__", {})))
                old = _present_children(pair, target, children, match)
                undo.append(functools.partial(adapter.with_children, target, old))
            result = adapter.with_children(target, children)
        except Exception as error:
            raise refusal(path, pair, error) from error
        first_change = pair not in replaced and is_in_a_pytree(pair)
        if first_change or (result is not current and result is not None):
            replaced[pair] = new_one = target if result is None else result
            if id(pair.obj) in match.lister.itemized:  # The status must see the same items in it.
                match.lister.itemized[id(new_one)] = new_one
            tell_parents(pair)


def _present_children(pair: Pair, obj: Any, names: Iterable[str], match: Match) -> dict[str, Any]:
    """Return what `with_children` needs to undo a change of the children with these names."""
    if pair.adapter.is_trackable or pair.adapter.is_container:
        # Data that has not changed is no child, although it may be about to be replaced.
        held = {str(name): child for name, child in pair.adapter.children(obj).items()}
        found = ((name, held.get(name, Mark.ABSENT)) for name in names)
        return {name: child.value if type(child) is Handed else child for name, child in found}
    listed = {name: child for name, child, _ in match.lister.children(obj, pair.adapter)}
    return {name: listed.get(name) for name in names}  # A child that is not listed was None.
