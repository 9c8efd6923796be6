"""Saves that hold the only copy of some values, which rotation must therefore keep for good."""

from __future__ import annotations

import contextlib

from checkpoint.api.checkpoint import Checkpoint
from checkpoint.api.session import session_of, view_of
from checkpoint.errors import warn
from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.graph.keys import VARIABLE_SUFFIX
from checkpoint.graph.live.frozen import frozen_nodes
from checkpoint.graph.live.view import LiveGraph
from checkpoint.opening.opener import opened
from checkpoint.opening.rank_view import for_any_rank
from checkpoint.options import CheckpointOptions
from checkpoint.restoring.hints import grouped
from checkpoint.runs.resume import DAMAGE
from checkpoint.runs.run import Run
from checkpoint.runs.saves import Kept
from checkpoint.storage import pathnames
from checkpoint.support.phrases import some_of


def keep_what_was_partly_restored(checkpoint: Checkpoint, run: Run) -> None:
    """Rotation would otherwise delete the only copy of the values that nothing took."""
    session = session_of(checkpoint)
    if (partial := session.partly_restored) is None:
        return
    name = pathnames.basename(partial.path.removesuffix(INDEX_SUFFIX))
    saves = (save for save in run.known_saves() if pathnames.basename(save.name) == name)
    if (save := next((s for s in saves if run.holds(partial.path, s.name)), None)) is None:
        return
    if left := partial.only_in_the_file():
        run.keep_for_good([save.name], Kept.UNRESTORED)
        warn(
            f"{run.shown(save)} has {some_of(grouped(left, ()))}, which new saves lack "
            "because nothing was restored from there. It is kept for good; delete it yourself, "
            "or exclude such values when you resume"
        )
    session.partly_restored = None


def keep_frozen_values(checkpoint: Checkpoint, run: Run, options: CheckpointOptions) -> None:
    """The last save may have the only copy of weights that were trained and then frozen."""
    if (latest := next(iter(run.known_saves()), None)) is None:
        return
    walk = LiveGraph(view_of(checkpoint)).walk()
    paths, session = walk.paths(escaped=True), session_of(checkpoint)
    frozen = [node for node in frozen_nodes(walk) if session.may_leave_out(walk.path(node))]
    with contextlib.suppress(*DAMAGE), opened(latest.path, options) as source:
        stored = for_any_rank(source).tensors
        lost = [n for n in frozen if paths[n] + VARIABLE_SUFFIX in stored]
        if lost and latest.name not in run.rotation.kept_for_good:
            run.keep_for_good([latest.name], Kept.FROZEN)
            warn(
                f"{run.shown(latest)} has {some_of(list(map(walk.path, lost)))}, which "
                "trainable_only leaves out. It is kept for good, as the base of later saves"
            )
