"""The one way to resume: take the newest save that is whole, and say what was passed over."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from checkpoint.errors import CheckpointNotFoundError, CorruptCheckpointError, warn
from checkpoint.runs.saves import Save, State
from checkpoint.storage import pathnames
from checkpoint.support.phrases import bullets

# Any other error, such as a store's that is down or a model's that does not fit, ends the resume.
DAMAGE = (CorruptCheckpointError, CheckpointNotFoundError)


def resume(
    saves: Iterable[Save],
    attempt: Callable[[Save], object],
    folder: str,
    show: Callable[[Save], str] | None = None,
) -> Save | None:
    """Return the first save for which `attempt` finds no damage. The rest is for messages.

    Returns None if no save was ever finished, and raises if there were some and none is whole.
    """
    problems, is_damaged = [], False
    for save in saves:
        shown = show(save) if show else pathnames.join(folder, save.name)
        if save.state is State.UNFINISHED:
            problems.append(f"{shown} is half-written")
            continue
        try:
            if save.state is State.MISSING:
                raise CheckpointNotFoundError(f"{shown} is missing")
            attempt(save)
        except DAMAGE as error:
            problems.append(str(error))
            is_damaged = True
            continue
        if problems:
            warn(bullets(f"resuming from {shown}, because what is newer is not whole:", problems))
        return save
    if is_damaged:
        heading = f"no checkpoint in {folder} is whole; empty it to start afresh:"
        raise CorruptCheckpointError(bullets(heading, problems))
    if problems:
        warn(bullets("starting afresh, because no save was finished:", problems))
    return None
