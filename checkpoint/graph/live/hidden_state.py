"""Finding state that a save would pass over without the user noticing."""

from __future__ import annotations

import collections
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

from checkpoint.errors import UnsavableError, warn
from checkpoint.graph import keys
from checkpoint.graph.live.builtin import ArrayAdapter
from checkpoint.graph.live.children import CONTAINERS, PLAIN_SCALARS
from checkpoint.graph.live.walk import Walk
from checkpoint.protocol.adapter import Kind, OptimizerAdapter
from checkpoint.protocol.registry import UNSAVABLE, by_class_name
from checkpoint.support.phrases import some_of
from trackable import Trackable
from trackable.base import Untracked

# An attribute may hold a data set or lead to the whole interpreter, so the search is bounded.
_MAX_VALUES = 1000
_MAX_OBJECTS_DEEP = 2
_DICT_VALUES: type = type({}.values())
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, Untracked)


class HoldsNoState:
    """Marks a class that refers to saved objects without owning them."""


def check_nothing_is_unseen(walk: Walk) -> None:
    def path(parent: Any, name: str) -> str:
        return keys.join_path(walk.path(walk.ids[id(parent)]), name)

    searched: set[tuple[int, int]] = set()
    for parent, name, value in walk.lister.opaque:
        for hidden, depth in _adapted_inside(walk, value, searched):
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
            if _has_unsaved_state(walk, hidden, parent if depth else None):
                fix = "a list" if isinstance(value, set | frozenset) else "a Trackable"
                raise UnsavableError(
                    f"{path(parent, name)}: this {type(value).__name__} holds a "
                    f"{type(hidden).__name__}, which would not be saved. Make it {fix}, or assign "
                    "it as untracked(...) to leave it out"
                )
    if dropped := walk.lister.dropped:
        shown = ", ".join(path(parent, name) for parent, name, _ in dropped[:3])
        warn(
            f"{len(dropped)} values beside Trackables in a list or dict are not saved, as in "
            f"TensorFlow: {shown}. Hand them to Checkpoint itself, as in Checkpoint(epoch=3)"
        )
    for optimizer in dict.fromkeys(node for node, _ in walk.stray_slots):
        adapter = walk.adapters[optimizer]
        assert isinstance(adapter, OptimizerAdapter)
        stray = {id(v): v for node, v in walk.stray_slots if node == optimizer}.values()
        names = [getattr(v, "name", None) or f"shape {tuple(v.shape)}" for v in stray]
        problem = (
            f"{keys.shown(walk.path(optimizer))}: slots are saved beside their variables, "
            f"and {len(names)} of those are not in the checkpoint ({some_of(names, 3)})"
        )
        if adapter.variables(walk.objects[optimizer]) is not None:
            raise UnsavableError(problem + "; add the model that holds them")
        warn(problem + ", so their slots are not saved")


def _is_under_hooks(walk: Walk, node: int) -> bool:
    while node >= 0 and walk.adapters[node].value_kind is Kind.NONE:
        node = walk.parents[node]
    return node >= 0


def _adapted_inside(
    walk: Walk, value: Any, searched: set[tuple[int, int]]
) -> Iterator[tuple[Any, int]]:
    """Yield what looks like state in `value`, with how many objects deep it lies."""
    queue = collections.deque([(value, 0)])
    budget = _MAX_VALUES
    while queue:
        item, depth = queue.popleft()
        if type(item) in PLAIN_SCALARS or (id(item), depth) in searched:
            continue
        searched.add((id(item), depth))
        adapter = walk.lister.adapter_of(type(item))
        if adapter is not None:
            # Any object may keep an array or a generator; that alone does not make it state.
            in_set = depth == 0 and not isinstance(adapter, ArrayAdapter)
            if isinstance(item, Trackable) or in_set or adapter.must_be_saved(item):
                yield item, depth
            continue
        if (known := by_class_name(UNSAVABLE, type(item))) and known.is_state:
            yield item, depth
            continue
        inside: Any = ()
        if isinstance(item, CONTAINERS):
            inside = item.values() if isinstance(item, Mapping) else item
        elif isinstance(item, types.MappingProxyType):
            inside = item.values()
        elif isinstance(item, _DICT_VALUES):
            inside = item
        elif depth < _MAX_OBJECTS_DEEP and not isinstance(item, (*_CODE, HoldsNoState)):
            depth += 1
            inside = _attributes(item)
        taken = [(each, depth) for each in itertools.islice(inside, budget)]
        budget -= len(taken)
        queue += taken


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
    lister = type(walk.lister)()
    hidden, adapter = lister.classify(hidden, "ignore")
    assert adapter is not None
    beneath = Walk(hidden, adapter, lister.children, lister)
    if holder is not None and id(holder) in beneath.ids:
        return False  # A reference back to something that owns the holder.
    pairs = zip(beneath.objects, beneath.adapters, strict=True)
    return any(a.value_kind is not Kind.NONE and id(obj) not in walk.ids for obj, a in pairs)
