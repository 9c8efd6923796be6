"""Telling an object that is asked for its state what else the same save holds.

The hooks that ask take no arguments, and may be nested, so the walks are in a context variable.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from checkpoint.graph.live.walk import Walk
from checkpoint.protocol.adapter import Kind
from trackable import Trackable

T = TypeVar("T")

_SAVE_THEMSELVES = (Kind.HOOKS, Kind.STATE, Kind.PYTHON_STATE)
_walks = contextvars.ContextVar[tuple[Walk, ...]]("walks", default=())


def while_saving(walk: Walk, collect: Callable[[], T]) -> T:
    """Call `collect` in a copy of the context, so that even Ctrl-C leaves nothing to reset."""
    context = contextvars.copy_context()
    context.run(_walks.set, (*_walks.get(), walk))
    return context.run(collect)


def in_this_save(compute: Callable[[], T]) -> Callable[[], T]:
    """Wrap the function of a `SaveSpec`, which is called later and perhaps on another thread."""
    context = contextvars.copy_context()
    return lambda: context.copy().run(compute)


def is_saving() -> bool:
    return bool(_walks.get())


def objects_being_saved() -> dict[int, Any]:
    """Return them by `id`. An object that saves itself is trusted with its own attributes."""
    found: dict[int, Any] = {}
    walks = list(_walks.get())
    walked = {identity for walk in walks for identity in walk.ids}
    for walk in walks:  # The list grows as we go.
        for obj, adapter in zip(walk.objects, walk.adapters, strict=True):
            found[id(obj)] = obj
            if adapter.value_kind not in _SAVE_THEMSELVES:
                continue
            for held in getattr(obj, "__dict__", {}).values():
                found[id(held)] = held
                is_new = isinstance(held, Trackable) and id(held) not in walked
                if is_new and (beneath := walk.of(held)):
                    walks.append(beneath)
                    walked.update(beneath.ids)
    return found
