"""The msgpack file `checkpoint`, in which Orbax kept a tree's structure until 2024.

A leaf there is either the value itself, or a placeholder with the name of an array beside the file.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from checkpoint.formats.flax_msgpack import begins_with_map
from checkpoint.formats.format import Candidate
from checkpoint.formats.tree import NoLeaves
from checkpoint.storage import Storage, pathnames

AGGREGATE = "checkpoint"
_PLACEHOLDER = re.compile("(?:PLACEHOLDER|AGGREGATED)://(.*)", re.DOTALL)
_LIST_HEADERS = re.compile(rb"([\x91-\x9f][\x80\xc0]*|\xdc..)+", re.DOTALL)
_FIRST_LEAF = re.compile(
    rb".{1,2}(PLACEHOLDER|AGGREGATED)://|(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93", re.S
)


def has_aggregate(storage: Storage, folder: str) -> bool:
    """TensorFlow's state file has the same name, but is text."""
    head = b""
    with contextlib.suppress(FileNotFoundError):  # A manager may just have replaced that one.
        head = Candidate(storage, pathnames.join(folder, AGGREGATE)).head
    if lists := _LIST_HEADERS.match(head):
        head = head[lists.end() :]
    return begins_with_map(head) or bool(lists and _FIRST_LEAF.match(head))


def filled(tree: Any, stored: Callable[[str], Any]) -> Any:
    """Return the tree with what `stored` gives for the name in each placeholder."""
    if isinstance(tree, dict):
        return {key: filled(item, stored) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(filled(item, stored) for item in tree)
    if isinstance(tree, str) and (placeholder := _PLACEHOLDER.fullmatch(tree)):
        return stored(placeholder[1])
    return NoLeaves() if tree is None else tree


def value_at(tree: Any, path: Sequence[str | int]) -> Any:
    """Return None if there is none. `_METADATA` has each key as text, and this file may not."""
    for step in map(str, path):
        is_number = step.removeprefix("-").isdecimal()
        if isinstance(tree, dict):
            tree = tree.get(int(step) if is_number and step not in tree else step)
        elif isinstance(tree, list | tuple) and is_number and 0 <= int(step) < len(tree):
            tree = tree[int(step)]
        else:
            return None
    return tree
