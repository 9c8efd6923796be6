"""`Numbering`: the name of a manager's next save, which must cost no other save its life."""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
import re
from typing import Any

import numpy as np

from checkpoint.api.session import Session
from checkpoint.errors import StorageError, UsageError
from checkpoint.runs.run import Run
from checkpoint.runs.saves import IRREPLACEABLE, Kept, Save
from checkpoint.storage import pathnames
from checkpoint.support.phrases import printable, some_of

_WAYS_OUT = (
    "To go on from there, call restore_or_initialize() before the first save. To start over, use "
    "another folder or empty this one"
)


def as_number(given: Any) -> int | None:
    if given is None:
        return None
    with contextlib.suppress(TypeError):
        return operator.index(given)
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Some variables need this.
        return operator.index(np.asarray(given))
    raise UsageError(
        f"checkpoint_number: expected an integer, found {given!r}. A loss or a score goes into "
        "save(metric=...)"
    )


class Numbering:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._found: set[str] | None = None  # The saves that were there before the manager was.
        self._of_another_run: set[str] | None = None  # Decided by the first save that goes ahead.
        with contextlib.suppress(StorageError):  # The first save then looks, or fails.
            self._found = run.names_in_folder()

    def choose(self, session: Session, wanted: int, is_given: bool, is_last_chance: bool) -> int:
        """Return `wanted` or, unless the caller has given it, the next number that is free.

        A save before the process ends takes a free number rather than be refused.
        """
        run = self._run
        foreign = self._of_another_run
        if foreign is None:
            foreign = self._unclaimed(session)

        def is_free(number: int) -> bool:
            save = run.named(name := f"{run.series}-{number}")
            reason = run.rotation.kept_for_good.get(name) or (save and save.kept)
            if save is None:
                return True
            if name in foreign and not is_last_chance:
                raise UsageError(
                    f"{run.shown(save)} is from an earlier run, which this one has not restored, "
                    f"and this save would overwrite it. {_WAYS_OUT}"
                )
            if is_given and not is_last_chance:
                if reason in IRREPLACEABLE:
                    raise UsageError(
                        f"{run.shown(save)} {_WHAT_IT_HOLDS[reason]}, which this save would "
                        "overwrite; give it another number, or delete that save"
                    )
                return True
            return not (name in foreign or reason in IRREPLACEABLE or self._is_wanted(save))

        number = next(filter(is_free, itertools.count(wanted)))
        if self._of_another_run is None:
            self._set_aside(foreign)
        return number

    def _is_wanted(self, save: Save) -> bool:
        if save.kept is Kept.DAMAGED or save.name in self._run.rotation.damaged:
            return False
        return save.metric is not None or (save.kept is not None and not save.turned)

    def _unclaimed(self, session: Session) -> set[str]:
        """Return the saves that were found, unless the checkpoint has been restored from one."""
        run = self._run
        found = run.names_in_folder() if self._found is None else self._found
        found = found | {save.name for save in run.mirrored_at_start()}
        by_last_step = {pathnames.basename(name): name for name in found}
        folder, series = pathnames.split(run.series)
        for path in session.restored_paths:
            last_step = pathnames.basename(path)
            is_of_series = re.fullmatch(f"{re.escape(series)}-[0-9]+", last_step)
            name = (
                pathnames.join(folder, last_step) if is_of_series else by_last_step.get(last_step)
            )
            if name and run.holds(path, name):
                return set()
        own = (path for path in session.numbered_saves if pathnames.basename(path) in by_last_step)
        named = ((path, by_last_step[pathnames.basename(path)]) for path in own)
        found -= {name for path, name in named if run.holds(path, name)}
        run.mirror_holds_another_run(bool(found) or not session.numbered_saves)
        return found

    def _set_aside(self, foreign: set[str]) -> None:
        run = self._run
        there = [save for save in run.known_saves() if save.name in foreign]
        if rotating := [save for save in there if save.kept not in IRREPLACEABLE]:
            # A warning can be turned into an error, and there is no reason to refuse this save.
            logging.getLogger("checkpoint").warning(
                "Nothing was restored, so the saves of an earlier run are kept for good: %s. %s",
                printable(some_of(list(map(run.shown, rotating)), 3)),
                _WAYS_OUT,
            )
        run.keep_for_good([save.name for save in there], Kept.EARLIER_RUN)
        self._of_another_run = {save.name for save in there}


_WHAT_IT_HOLDS = {
    Kept.UNRESTORED: "has values that were not restored",
    Kept.FROZEN: "has frozen values that later saves leave out",
    Kept.EARLIER_RUN: "has the values of an earlier run",
}
