"""Giving restored plain data to the live containers, so that their aliases see it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from checkpoint.values.config_types import record_of
from trackable.watchers import unwrap


def fields_of(obj: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(getattr(obj, "_fields", ()))


def tuple_of(kind: type[tuple[Any, ...]], items: Iterable[Any]) -> Any:
    """Make a tuple of a subclass, whose own constructor may take other arguments."""
    try:
        return tuple.__new__(kind, items)
    except TypeError:  # A class that is written in C allows only its own constructor.
        return kind(items)


def refilled(live: Any, saved: Any, used: set[int]) -> Any:
    """Return `saved`, made of the containers, arrays and records of `live` that fit."""
    live = unwrap(live)
    if id(live) in used or live is saved:
        return saved
    if isinstance(saved, tuple) and isinstance(live, tuple):
        items = [refilled(old, new, used) for old, new in zip(live, saved, strict=False)]
        kind = type(live) if fields_of(live) == fields_of(saved) else type(saved)
        return tuple_of(type(saved) if kind is tuple else kind, [*items, *saved[len(items) :]])
    if type(live) is not type(saved):
        return saved
    if isinstance(saved, np.ndarray):
        if (live.dtype, live.shape) != (saved.dtype, saved.shape) or not live.flags.writeable:
            return saved
        live[...] = saved
    elif isinstance(saved, dict):
        used.add(id(live))
        pairs = {key: refilled(live.get(key), item, used) for key, item in saved.items()}
        live.clear()
        live.update(pairs)
        if type(live) is collections.OrderedDict:  # A state dict has its versions as an attribute.
            vars(live).update(vars(saved))
    elif isinstance(saved, set):
        live.clear()
        live.update(saved)
    elif type(saved) is list or (type(saved) is collections.deque and live.maxlen == saved.maxlen):
        used.add(id(live))
        olds = itertools.chain(live, itertools.repeat(None))
        items = [refilled(old, new, used) for new, old in zip(saved, olds, strict=False)]
        live.clear()
        live.extend(items)
    elif (record := record_of(type(saved))) and not record.is_frozen(live):
        used.add(id(live))
        ours, theirs = record.fields(live), record.fields(saved)
        record.assign(live, {n: refilled(ours.get(n), v, used) for n, v in theirs.items()})
        for name in ours.keys() - theirs.keys():  # Only when a failed restore is undone.
            record.remove(live, name)
    else:
        return saved
    used.add(id(live))
    return live
