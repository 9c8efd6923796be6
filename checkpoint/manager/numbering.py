"""`Numbering`: the name of a manager's next save, which must cost no other save its life."""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
import re
from collections.abc import Iterator, Set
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
        with contextlib.suppress(StorageError):  # The first save then looks, or fails.
            self._found = run.names_in_folder()

    def choose(self, session: Session, wanted: int, is_given: bool, is_last_chance: bool) -> int:
        """Return `wanted` or, unless the caller has given it, the next number that is free.

        A save before the process ends takes a free number rather than be refused.
        """
        run = self._run
        is_first = run.of_earlier_run is None
        is_afresh = is_first and not self.is_resumed(session)
        foreign = self._unclaimed(session) if is_afresh else run.of_earlier_run or set()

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

        if not is_given:
            wanted = max([wanted, *(number + 1 for number in self._only_in_mirror(foreign))])
        number = next(filter(is_free, itertools.count(wanted)))
        if is_first:
            self._set_aside(foreign)
        if is_afresh and run.mirror and (foreign or not session.numbered_saves):
            run.rotation.mirror_has_earlier_run = True  # It may not have been seen yet.
        return number

    def _only_in_mirror(self, foreign: Set[str]) -> Iterator[int]:
        """Yield numbers to stay above, since a later process may not see that they are taken."""
        run = self._run
        copies = [s for s in run.mirrored_at_start() if s.name not in foreign]
        here = {save.identity for save in run.records().newest_first()} if copies else set()
        for save in copies:
            series, _, number = save.name.rpartition("-")
            is_numbered = series == run.series and re.fullmatch("[0-9]{1,18}", number)
            if is_numbered and save.identity not in here and self._is_wanted(save):
                yield int(number)

    def _is_wanted(self, save: Save) -> bool:
        if save.kept is Kept.DAMAGED or save.name in self._run.rotation.damaged:
            return False
        return save.metric is not None or (save.kept is not None and not save.turned)

    def is_resumed(self, session: Session) -> bool:
        """Tell whether the checkpoint has been restored from the folder or from the mirror."""
        run = self._run
        folder, series = pathnames.split(run.series)
        for path in session.restored_paths:
            last_step = pathnames.basename(path)
            if re.fullmatch(f"{re.escape(series)}-[0-9]+", last_step):
                names = [pathnames.join(folder, last_step)]
            else:
                names = [n for n in self._all_found() if pathnames.basename(n) == last_step]
            if any(run.holds(path, name) for name in names):
                return True
        return False

    def _all_found(self) -> set[str]:
        found = self._run.names_in_folder() if self._found is None else self._found
        return found | {save.name for save in self._run.mirrored_at_start()}

    def _unclaimed(self, session: Session) -> set[str]:
        """Return the saves that were found, but for those that the checkpoint made itself."""
        found = self._all_found()
        by_last_step = {pathnames.basename(name): name for name in found}
        own = ((p, by_last_step.get(pathnames.basename(p))) for p in session.numbered_saves)
        return found - {name for path, name in own if name and self._run.holds(path, name)}

    def _set_aside(self, foreign: Set[str]) -> None:
        run = self._run
        there: dict[str, Save] = {}
        for save in run.known_saves() if foreign else ():
            if save.name in foreign:
                there.setdefault(save.name, save)
        if rotating := [save for save in there.values() if save.kept not in IRREPLACEABLE]:
            # A warning can be turned into an error, and there is no reason to refuse this save.
            logging.getLogger("checkpoint").warning(
                "Nothing was restored, so the saves of an earlier run are kept for good: %s. %s",
                printable(some_of(list(map(run.shown, rotating)), 3)),
                _WAYS_OUT,
            )
        run.keep_for_good(there, Kept.EARLIER_RUN)
        run.of_earlier_run = there.keys()


_WHAT_IT_HOLDS = {
    Kept.UNRESTORED: "has values that were not restored",
    Kept.FROZEN: "has frozen values that later saves leave out",
    Kept.EARLIER_RUN: "has the values of an earlier run",
}
