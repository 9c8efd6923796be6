"""The keys of values that differed between the ranks of a save. docs/formats.md specifies them."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable
from typing import NamedTuple

from checkpoint.graph.keys import ATTRIBUTES, GRAPH_KEY

RANK_MARK = "/.RANK/"


class Role(enum.StrEnum):
    """What a value is, which decides what another number of ranks can do with it."""

    PARAMETER = "parameter"  # It was, or may have been, learned. No rank's can stand for all.
    BUFFER = "buffer"  # Rank 0's stands for all, so that one has the ordinary key.
    STATE = "state"  # A generator, a position or the like, which means nothing to another rank.


_LABEL = re.compile(rf"({'|'.join(Role)})-([0-9]{{1,9}})-of-([0-9]{{1,9}})")


class Copies(NamedTuple):
    """The values that the ranks had for one key."""

    role: Role
    size: int  # The number of ranks.
    keys: dict[int, str]  # Where each is stored, by rank.


def rank_key(key: str, role: Role, rank: int, size: int) -> str:
    return key if role is Role.BUFFER and not rank else f"{key}{RANK_MARK}{role}-{rank}-of-{size}"


def without_rank(stored: str) -> str:
    """Return the key that a value has for as long as the ranks agree on it."""
    return stored.partition(RANK_MARK)[0]


def copies_among(stored: Iterable[str]) -> dict[str, Copies]:
    """Group the ranks' own keys by the key that the object graph names."""
    found: dict[str, Copies] = {}
    for own in [key for key in stored if RANK_MARK in key]:
        key, _, label = own.rpartition(RANK_MARK)
        if (match := _LABEL.fullmatch(label)) and (ATTRIBUTES in key or key == GRAPH_KEY):
            role = Role(match[1])
            first = {0: key} if role is Role.BUFFER else {}
            found.setdefault(key, Copies(role, int(match[3]), first)).keys[int(match[2])] = own
    return found
