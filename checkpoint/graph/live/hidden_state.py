"""Finding state that a save would pass over without the user noticing."""

from __future__ import annotations

import collections
import gc
import logging
import types
from collections.abc import Iterator, Mapping
from threading import Thread
from typing import Any

import numpy as np

from checkpoint.errors import UnsavableError
from checkpoint.graph import keys
from checkpoint.graph.live.builtin import ArrayAdapter
from checkpoint.graph.live.contents import CONTAINERS, PLAIN_SCALARS
from checkpoint.graph.live.walk import Walk
from checkpoint.protocol.adapter import Kind
from checkpoint.protocol.registry import UNSAVABLE, by_class_name
from checkpoint.support.phrases import some_of
from trackable import Trackable
from trackable.base import Untracked, untracked_children

_NEVER_STATE = PLAIN_SCALARS | {np.ndarray}
_ROWS = _NEVER_STATE | {list, tuple, dict}
_ROW_DEPTH = 3
_COLLECTIONS: Any = (*CONTAINERS, types.MappingProxyType, type({}.values()))
# These belong to the whole process and lead to all of it, so the search does not enter them.
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger, Thread)


class HoldsNoState:
    """Marks a class that refers to saved objects without owning them."""


def check_nothing_is_unseen(walk: Walk, owner: Any = None) -> None:
    """`owner` is the `Checkpoint`, if another object is the root."""

    def path(parent: Any, name: str) -> str:
        return keys.join_path(walk.path(walk.ids[id(parent)]), name)

    searched: dict[tuple[int, bool], Any] = {}
    for parent, name, value in walk.lister.opaque:
        for hidden, is_in_object in _adapted_inside(walk, value, searched):
            is_foreign = not isinstance(hidden, Trackable)
            if is_foreign and _is_under_hooks(walk, walk.ids[id(parent)]):
                continue  # The hooks may well be there to save it.
            if walk.lister.adapter_of(type(hidden)) is None:
                kind = f"{type(hidden).__module__.partition('.')[0]} {type(hidden).__name__}"
                raise UnsavableError(
                    f"{path(parent, name)}: this {'is' if hidden is value else 'holds'} a {kind}, "
                    "which cannot be saved. Register an adapter for it, or assign it as "
                    "untracked(...) to leave it out"
                )
            if _has_unsaved_state(walk, hidden, parent if is_in_object else None):
                fix = "a list" if isinstance(value, set | frozenset) else "a Trackable"
                raise UnsavableError(
                    f"{path(parent, name)}: this {type(value).__name__} holds a "
                    f"{type(hidden).__name__}, which would not be saved. Make it {fix}, or assign "
                    "it as untracked(...) to leave it out"
                )
    if walk.stray_slots:
        _check_stray_slots(walk, owner)


def _check_stray_slots(walk: Walk, owner: Any) -> None:
    left_out = _left_out(walk, owner)
    stray: dict[int, dict[int, Any]] = {}
    for optimizer, variable in walk.stray_slots:
        if not any(each.node_of(variable) is not None for each in left_out):
            stray.setdefault(optimizer, {})[id(variable)] = variable
    for optimizer, variables in stray.items():
        names = [getattr(v, "name", None) or f"shape {tuple(v.shape)}" for v in variables.values()]
        raise UnsavableError(
            f"{keys.shown(walk.path(optimizer))}: slots are saved beside their variables, and "
            f"{len(names)} of those are not in the checkpoint ({some_of(names, 3)}); add the model "
            "that holds them. To leave them out with their slots, give them or their model to the "
            "Checkpoint as untracked(...). Beside a model's state dict, save the optimizer's too"
        )


def _left_out(walk: Walk, owner: Any) -> list[Walk]:
    """Walk what was handed over as `untracked`.

    Other untracked attributes do not count, since an optimizer may list all its variables in one.
    """
    holders = (each for each in [owner, *walk.objects] if isinstance(each, Trackable))
    values = [v for h in holders for n, v in untracked_children(h).items() if h._hands_over(n)]
    return [beneath for value in values if (beneath := walk.of(value))]


def _is_under_hooks(walk: Walk, node: int) -> bool:
    while node >= 0 and walk.adapters[node].value_kind is Kind.NONE:
        node = walk.parents[node]
    return node >= 0


def _adapted_inside(
    walk: Walk, value: Any, searched: dict[tuple[int, bool], Any]
) -> Iterator[tuple[Any, bool]]:
    """Yield what looks like state in `value`, and whether more than containers lead to it."""
    queue = collections.deque([(value, False)])
    while queue:
        item, is_in_object = queue.popleft()
        if (id(item), is_in_object) in searched:
            continue
        searched[id(item), is_in_object] = item
        adapter = walk.lister.adapter_of(type(item))
        if adapter is not None:
            # Any object may keep an array or a generator; that alone does not make it state.
            in_set = not (is_in_object or isinstance(adapter, ArrayAdapter))
            if isinstance(item, Trackable) or in_set or adapter.must_be_saved(item):
                yield item, is_in_object
            continue
        if isinstance(item, _COLLECTIONS):
            inside = list(item.values() if isinstance(item, Mapping) else item)
        elif (known := by_class_name(UNSAVABLE, type(item))) and known.is_state:
            yield item, is_in_object
            continue
        elif isinstance(item, (*_SHARED, Untracked, HoldsNoState)):
            continue
        else:
            inside, is_in_object = _attributes(item), True
        queue += ((each, is_in_object) for each in _without_plain_data(inside))


def _without_plain_data(items: list[Any]) -> list[Any]:
    """An attribute may hold a whole data set, whose rows are best passed over all at once."""
    level = items
    for _ in range(_ROW_DEPTH):
        kinds = set(map(type, level))
        if kinds <= _NEVER_STATE:
            return []
        if not kinds <= _ROWS:
            break
        level = gc.get_referents(*(each for each in level if type(each) not in _NEVER_STATE))
    return [each for each in items if type(each) not in _NEVER_STATE]


def _attributes(obj: Any) -> list[Any]:
    try:
        state = object.__getstate__(obj)  # The instance dict, or that and the slots.
    except TypeError:
        return []
    parts = state if isinstance(state, tuple) else (state,)
    return [value for part in parts if isinstance(part, dict) for value in part.values()]


def _has_unsaved_state(walk: Walk, hidden: Any, holder: Any) -> bool:
    if id(hidden) in walk.ids:
        return False
    beneath = walk.of(hidden)
    assert beneath is not None
    if holder is not None and id(holder) in beneath.ids:
        return False  # A reference back to something that owns the holder.
    pairs = zip(beneath.objects, beneath.adapters, strict=True)
    return any(a.value_kind is not Kind.NONE and id(obj) not in walk.ids for obj, a in pairs)
