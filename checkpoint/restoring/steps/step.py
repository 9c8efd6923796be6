"""`Step`: how one live object gets a value that cannot be read straight into its memory."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from checkpoint.graph.matching.pairs import Pair
from checkpoint.support.undo import Undo
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array

Reads = Sequence[tuple[str, Box | None]]  # Keys, each with the region to read or None for all.


class Stage(enum.Enum):
    """When a step is applied, which follows from whether it can fail and changes anything."""

    CHECK = enum.auto()  # Only looks at the values, and raises if they do not fit.
    BUILD = enum.auto()  # Makes a new object and changes nothing, so it is part of verifying.
    UNDOABLE = enum.auto()  # Runs an object's own code, which may fail, so it precedes the copy.
    COPY = enum.auto()  # Cannot fail, so its values are checked early and read only when due.


class Step(NamedTuple):
    pair: Pair
    stage: Stage
    reads: Reads
    apply: Callable[[Any], Any]  # Returns the object, or what takes its place.
    remember: Callable[[], Undo] | None = None  # Notes the object's state, to go back to.
    # Makes what `apply` takes from the arrays that were read. It must change nothing.
    decode: Callable[[list[Array]], Any] = list
    others: Sequence[Any] = ()  # The objects that it changes besides the pair's.


def remembering(get: Callable[[], Any], put: Callable[[Any], object]) -> Callable[[], Undo]:
    return lambda: functools.partial(put, get())
