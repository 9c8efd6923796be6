"""`Save`: one entry in the list of a folder's saves."""

from __future__ import annotations

import enum
from typing import NamedTuple


class State(enum.Enum):
    COMMITTED = enum.auto()  # It may be damaged even so, which only reading it can tell.
    UNFINISHED = enum.auto()  # Its writer is still at work, or was killed.
    MISSING = enum.auto()  # The state file or a link names it, but it is not there.
    UNKNOWN = enum.auto()  # It is a trainer's own folder, which only that trainer can judge.


class Kept(enum.StrEnum):
    """Why a save is kept for good. The notes store these words."""

    MILESTONE = "milestone"  # Its number is a multiple of `keep_every`.
    HOURS = "every n hours"
    UNRESTORED = "unrestored values"  # A restore left values in it, which later saves lack.
    FROZEN = "frozen values"  # It has values that `trainable_only` leaves out of later saves.
    EARLIER_RUN = "earlier run"  # A manager found it, and saved without having restored.
    DAMAGED = "damaged"  # Somebody may be able to mend it.


# No save may take the place of one of these.
IRREPLACEABLE = (Kept.UNRESTORED, Kept.FROZEN, Kept.EARLIER_RUN)


class Save(NamedTuple):
    name: str  # Relative to the folder.
    time: float = 0.0  # In seconds, if the naming scheme has a record of it.
    metric: float | None = None
    path: str = ""  # What to open. The listing fills this in.
    state: State = State.COMMITTED
    notes: str | None = None  # The user's, as the JSON of a Python value.
    nonfinite: int | None = None  # How many tensors hold NaN or infinity, if that was checked.
    turned: tuple[str, ...] = ()  # The first few of those that are finite in an earlier save.
    kept: Kept | None = None
    is_mirrored: bool = False

    @property
    def identity(self) -> tuple[str, float]:
        """It is the same for a save and its copy, and differs if a number is saved again."""
        return self.name, self.time
