"""Step 6 of a restore: changing the live objects, so that all of them change or none does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.errors import CheckpointError, silenced
from checkpoint.graph.matching.pairs import Match
from checkpoint.protocol.adapter import OptimizerAdapter, TensorAdapter
from checkpoint.restoring.plan import RestorePlan
from checkpoint.restoring.replacements import Replacements, is_in_a_pytree, put_in_place
from checkpoint.restoring.review import Review
from checkpoint.restoring.steps.step import Stage, Step, Undo
from checkpoint.restoring.verify import Verified, run
from checkpoint.support.cleanup import guarded_context
from checkpoint.support.phrases import Lines


def apply(
    plan: RestorePlan,
    verified: Verified,
    match: Match,
    review: Review,
    rendezvous: Rendezvous | None = None,
) -> Replacements:
    """Make the changes that can fail and be undone, and last the copy, which cannot be."""
    source, replaced = verified.source, Replacements()
    verified.prepare()
    review.judge()
    review.warn()  # A filter may turn a warning into an error, so they come before any change.
    for step, result in verified.built:
        _note_result(step, result, replaced)

    def copy() -> bytes:
        verified.workers.outlast_progress_errors()
        verified.fill()
        for step, arrays in verified.with_arrays(Stage.COPY):
            _note_result(step, run(step, step.apply, arrays, source.path), replaced)
        return b""  # A round of the rendezvous needs a result for the ranks to compare.

    with _undone_on_failure([step for step, _ in verified.undoable]) as undo:
        for step, value in verified.undoable:
            _note_result(step, run(step, step.apply, value, source.path), replaced)
        review.judge(has_loaded=True)
        review.warn()
        put_in_place(dict(replaced), replaced, match, undo, source.path)
        if rendezvous:  # No rank overwrites anything until all are ready, with the same save.
            rendezvous.agree("saved values", source.identity)
        with _admitting_changes():
            rendezvous.agree("results", copy) if rendezvous else copy()
    _finish(plan, replaced)
    return replaced


@guarded_context
def _undone_on_failure(steps: Sequence[Step]) -> Iterator[list[Undo]]:
    undo: list[Undo] = []
    try:
        # Note every state before any is set, because asking one object may change another.
        for step in steps:
            if step.remember is not None:
                # An object that cannot yet tell its state has none to go back to.
                with contextlib.suppress(Exception), silenced():
                    undo.append(step.remember())
        yield undo
    except BaseException:
        for action in reversed(undo):
            with contextlib.suppress(Exception):
                action()
        raise


@contextlib.contextmanager
def _admitting_changes() -> Iterator[None]:
    changed = "Some live values have been overwritten"
    try:
        yield
    except CheckpointError as error:
        error.args = (Lines(f"{error}. {changed}"),)
        raise
    except BaseException as error:
        error.add_note(changed + ".")
        raise


def _note_result(step: Step, result: Any, replaced: Replacements) -> None:
    """Note if a step made an object that must take the place of the live one."""
    pair = step.pair
    # A method that changes its object in place may well forget to return it.
    is_in_place = not (pair.adapter.immutable or pair.adapter.is_plain or step.stage is Stage.BUILD)
    forgot = result is None and is_in_place
    if result is not pair.obj and not forgot:
        replaced[pair] = result
    elif is_in_a_pytree(pair):
        replaced[pair] = pair.obj


def _finish(plan: RestorePlan, replaced: Replacements) -> None:
    for pair in plan.filled:
        cast(TensorAdapter, pair.adapter).after_fill(pair.obj)
    for pair in plan.slots:
        optimizer, variable = pair.parent, pair.variable
        assert optimizer and variable and isinstance(optimizer.adapter, OptimizerAdapter)
        slot = replaced.get(pair, pair.obj)
        optimizer.adapter.set_slot(optimizer.obj, variable.obj, pair.name, slot)
