"""Numbers on a `Trackable` are not saved, as in TensorFlow. One that changes is state, though."""

from __future__ import annotations

import functools
import itertools
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from checkpoint.errors import warn
from checkpoint.graph import keys
from checkpoint.graph.live import builtin
from checkpoint.graph.live.children import PLAIN_CONTAINERS, Lister, is_number
from checkpoint.graph.live.registered_savers import SAVERS, registered_saver_of
from checkpoint.graph.live.walk import Walk
from checkpoint.support.phrases import some_of
from trackable import Trackable

ADVICE = (
    "Plain numbers on a Trackable, and lists and dicts of them, are not saved. Hand such state to "
    "Checkpoint itself, or hold it in a Variable"
)

_SAMPLE = 1000  # Of a longer container, such as a vocabulary, only the length is watched.

# By the `id` of an object, its numbers at its last save. None stands for one that has been named.
# It is not kept by a `Checkpoint`, because many programs make a new one for each save.
_last_saved: dict[int, tuple[weakref.ref[Any], dict[str, str | None]]] = {}


def _text(value: Any, lister: Lister) -> str | None:
    """Return what stands for a number or a container of plain values, and None for all else."""
    if is_number(value):
        is_huge = isinstance(value, int) and value.bit_length() > 256
        return hex(value) if is_huge else str(value)
    if type(value) not in PLAIN_CONTAINERS:
        return None
    sample = list(itertools.islice(value.values() if isinstance(value, dict) else value, _SAMPLE))
    if not lister.is_plain((sample,)):
        return None
    digest = zlib.crc32(ascii(sample).encode())
    return f"{len(value):,} items #{digest:08x}" if value else "empty"


def numbers_in(walk: Walk) -> dict[int, dict[str, str]]:
    """Return the text of each node's plain numbers, by their names."""
    found: dict[int, dict[str, str]] = {}
    # A list that is also handed to `Checkpoint` is saved there.
    pairs = zip(walk.objects, walk.adapters, strict=True) if walk.lister.numbers else ()
    handed = {id(o) for o, a in pairs if a is builtin.PLAIN_CONTAINER or a.keeps_plain_values}
    for obj, name, number in walk.lister.numbers:
        node = walk.ids.get(id(obj))
        # The same name may have been handed to a `Checkpoint` that has this object as its root.
        is_saved = node == 0 and any(name == edge for edge, _ in walk.edges[0])
        if node is not None and not is_saved and not (SAVERS and registered_saver_of(obj)):
            text = None if id(number) in handed else _text(number, walk.lister)
            if text is not None:
                found.setdefault(node, {})[str(name)] = text
    return found


def warn_of_changes(walk: Walk, numbers: Mapping[int, dict[str, str]]) -> None:
    changed = []
    for node, now in numbers.items():
        obj = walk.objects[node]
        if id(obj) not in _last_saved:
            _last_saved[id(obj)] = weakref.ref(obj, _forgetter(id(obj))), dict(now)
        elif (before := _last_saved[id(obj)][1]) != now:
            for name, text in now.items():
                if before.setdefault(name, text) not in (text, None):
                    changed.append((node, name))
                    before[name] = None
    if changed:
        names = some_of([keys.join_path(walk.path(node), name) for node, name in changed])
        warn(f"{names} changed since the last save, and will not be restored. {ADVICE}")


def _forgetter(identity: int) -> Any:
    # A callback written in Python would swallow a Ctrl-C that came while it ran.
    return functools.partial(_last_saved.pop, identity)


def differences(obj: Any, saved: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the saved text and the live text of each number that is now another."""
    children = obj._trackable_children() if isinstance(obj, Trackable) else {}
    for name, text in saved.items():
        if (live := _text(children.get(name), Lister())) not in (None, text):
            yield name, text, str(live)
