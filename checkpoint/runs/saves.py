"""`Save`: one entry in the list of a folder's saves."""

from __future__ import annotations

import enum
from typing import NamedTuple


class State(enum.Enum):
    COMMITTED = enum.auto()  # It may be damaged even so, which only reading it can tell.
    UNFINISHED = enum.auto()  # Its writer is still at work, or was killed.
    MISSING = enum.auto()  # The state file or a link names it, but it is not there.
    UNKNOWN = enum.auto()  # It is a trainer's own folder, which only that trainer can judge.


class Save(NamedTuple):
    name: str  # Relative to the folder.
    time: float = 0.0  # In seconds, if the naming scheme has a record of it.
    metric: float | None = None
    path: str = ""  # What to open. The listing fills this in.
    state: State = State.COMMITTED
