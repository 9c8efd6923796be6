"""Numbers on a `Trackable` are not saved, as in TensorFlow. One that changes is state, though."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from checkpoint.errors import warn
from checkpoint.graph import keys
from checkpoint.graph.live.children import is_number
from checkpoint.graph.live.registered_savers import SAVERS, registered_saver_of
from checkpoint.graph.live.walk import Walk
from checkpoint.support.phrases import some_of
from trackable import Trackable

ADVICE = (
    "A plain number on a Trackable is not saved. If it is state, hold it in a Variable or hand it "
    "to Checkpoint itself"
)

# By the `id` of an object, its numbers at its last save. None stands for one that has been named.
# It is not kept by a `Checkpoint`, because many programs make a new one for each save.
_last_saved: dict[int, tuple[weakref.ref[Any], dict[str, str | None]]] = {}


def _text(number: Any) -> str:
    is_huge = isinstance(number, int) and number.bit_length() > 256
    return hex(number) if is_huge else str(number)


def numbers_in(walk: Walk) -> dict[int, dict[str, str]]:
    """Return the text of each node's plain numbers, by their names."""
    found: dict[int, dict[str, str]] = {}
    for obj, name, number in walk.lister.numbers:
        node = walk.ids.get(id(obj))
        # The same name may have been handed to a `Checkpoint` that has this object as its root.
        is_saved = node == 0 and any(name == edge for edge, _ in walk.edges[0])
        if node is not None and not is_saved and not (SAVERS and registered_saver_of(obj)):
            found.setdefault(node, {})[str(name)] = _text(number)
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
        paths = walk.paths()
        names = some_of([keys.join_path(paths[node], name) for node, name in changed])
        warn(f"{names} changed since the last save, and will not be restored. {ADVICE}")


def _forgetter(identity: int) -> Any:
    return lambda _, table=_last_saved: table.pop(identity, None)


def differences(obj: Any, saved: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the saved text and the live text of each number that is now another."""
    children = obj._trackable_children() if isinstance(obj, Trackable) else {}
    for name, text in saved.items():
        if is_number(children.get(name)) and _text(children[name]) != text:
            yield name, text, _text(children[name])
