"""Step 6 of a restore: changing the live objects, so that all of them change or none does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.errors import CheckpointError, MismatchError, silenced
from checkpoint.graph import keys
from checkpoint.graph.matching.pairs import Match, Pair
from checkpoint.protocol.adapter import OptimizerAdapter, TensorAdapter
from checkpoint.restoring.plan import RestorePlan
from checkpoint.restoring.replacements import Replacements, is_in_a_pytree, put_in_place
from checkpoint.restoring.review import Review
from checkpoint.restoring.snapshots import Snapshot
from checkpoint.restoring.steps.step import Stage, Step
from checkpoint.restoring.verify import Verified, run
from checkpoint.support.cleanup import guarded_context
from checkpoint.support.phrases import Lines, some_of
from checkpoint.support.undo import Undo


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

    with _undone_on_failure(verified) as changes:
        changes.make(replaced, source.path)
        review.judge(has_loaded=True)
        review.warn()
        put_in_place(dict(replaced), replaced, match, changes.undoes, source.path)
        if rendezvous:  # No rank overwrites anything until all are ready, with the same save.
            rendezvous.agree("saved values", source.identity)
        with _admitting_changes():
            rendezvous.agree("results", copy) if rendezvous else copy()
    _finish(plan, replaced)
    return replaced


def rehearse(verified: Verified, match: Match, review: Review) -> None:
    """Raise what `apply` would, by making the changes that can be undone and undoing them."""
    path, replaced = verified.source.path, Replacements()
    for step, result in verified.built:
        _note_result(step, result, replaced)
    with silenced(), _undone_on_failure(verified, is_rehearsal=True) as changes:
        changes.make(replaced, path)
        review.judge(has_loaded=True)
        put_in_place(dict(replaced), replaced, match, changes.undoes, path)
        if changed := changes.undo():
            raise MismatchError(f"{path} fits, but {_not_put_back(changed)}")


class _Changes:
    """The undoable steps of one restore, and the way back from them."""

    def __init__(self) -> None:
        self.undoes: list[Undo] = []
        self._due: list[tuple[Step, Any]] = []  # Each with the value to apply.
        self._begun: set[Pair] = set()
        self._snapshots: list[tuple[Pair, Snapshot]] = []

    def note(self, step: Step, value: Any, is_rehearsal: bool) -> None:
        if is_rehearsal and step.remember is None:
            return  # A registered saver may change anything.
        pair, adapter = step.pair, step.pair.adapter
        # A child that an adapter has made up stands for some attributes of its parent.
        is_made_up = not (adapter.has_identity or adapter.is_plain)
        obj = step.others or (pair.parent.obj if is_made_up and pair.parent else pair.obj)
        snapshot = Snapshot(obj, adapter, step.remember)
        self._snapshots.append((pair, snapshot))
        if snapshot.has_way_back or not is_rehearsal:
            self._due.append((step, value))

    def make(self, replaced: Replacements, path: str) -> None:
        for step, value in self._due:
            self._begun.add(step.pair)
            _note_result(step, run(step, step.apply, value, path), replaced)

    def undo(self) -> list[str]:
        """Undo all, and return the paths of the objects that may not be as they were."""
        while self.undoes:
            with contextlib.suppress(Exception):
                self.undoes.pop()()
        changed = []
        while self._snapshots:
            pair, snapshot = self._snapshots.pop()
            if not snapshot.undo(pair in self._begun):
                changed.append(keys.shown(pair.path))
        return changed


@guarded_context
def _undone_on_failure(verified: Verified, is_rehearsal: bool = False) -> Iterator[_Changes]:
    changes = _Changes()
    try:
        # Note every state before any is set, because asking one object may change another.
        for step, value in verified.undoable:
            changes.note(step, value, is_rehearsal)
        yield changes
    except BaseException as error:
        if changed := changes.undo():
            _admit(error, _not_put_back(changed))
        raise


def _not_put_back(paths: Sequence[str]) -> str:
    return f"{some_of(paths)} could not be given the earlier state again, and may have changed"


def _admit(error: BaseException, text: str) -> None:
    if isinstance(error, CheckpointError):
        error.args = (Lines(f"{error}. {text}"),)
    else:
        error.add_note(text + ".")


@contextlib.contextmanager
def _admitting_changes() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        _admit(error, "Some live values have been overwritten")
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
    for clear in plan.clearings:
        clear()
    for pair in plan.slots:
        optimizer, variable = pair.parent, pair.variable
        assert optimizer and variable and isinstance(optimizer.adapter, OptimizerAdapter)
        slot = replaced.get(pair, pair.obj)
        optimizer.adapter.set_slot(optimizer.obj, variable.obj, pair.name, slot)
