"""Carrying out a plan so that either every live object changes or none does."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.errors import CheckpointError, silenced, warn
from checkpoint.formats.source import Source
from checkpoint.graph.matching.pairs import Match
from checkpoint.options import CheckpointOptions
from checkpoint.protocol.adapter import OptimizerAdapter, TensorAdapter
from checkpoint.restoring.aliases import check_aliases
from checkpoint.restoring.plan import RestorePlan
from checkpoint.restoring.replacements import Replacements, is_in_a_pytree, put_in_place, refusal
from checkpoint.restoring.steps.step import Stage, Step, Undo
from checkpoint.support.cleanup import guarded_context
from checkpoint.support.phrases import Lines
from checkpoint.support.workers import Workers
from checkpoint.tensor import regions
from checkpoint.tensor.tensors import Array, Read

_BATCH = 1 << 25  # Bytes in memory at a time for values that pass through on their way elsewhere.


def check_files(plan: RestorePlan, source: Source) -> None:
    """Check that the files are there and long enough, without reading any tensor."""
    reads = [read for step in plan.steps for read in step.reads]
    for key, box in reads + [(key, box) for key, _, box in plan.direct]:
        source.check_readable(key, box)


def execute(
    plan: RestorePlan,
    match: Match,
    source: Source,
    options: CheckpointOptions,
    warnings: Sequence[str],
    late_warnings: Callable[[], Sequence[str]],
    rendezvous: Rendezvous | None = None,
) -> Replacements:
    """Verify, then make the changes that can be undone, and last those that cannot."""
    workers = source.workers(options)
    builds, hooks, copies = ([s for s in plan.steps if s.stage is stage] for stage in Stage)
    replaced: Replacements = {}

    check_aliases(plan.views, source)
    fill = _verify(plan, copies, source, workers, options.verify_first)
    hooks_with_arrays = list(_with_arrays(hooks, source, workers))
    for step, arrays in _with_arrays(builds, source, workers):
        _apply(step, arrays, replaced, source.path)
    for warning in warnings:  # A filter may turn one into an error, so they come before any change.
        warn(warning)

    def overwrite() -> bytes:
        workers.outlast_progress_errors()
        fill()
        for step, arrays in _with_arrays(copies, source, workers):
            _apply(step, arrays, replaced, source.path)
        return b""

    with _undone_on_failure(hooks) as undo:
        for step, arrays in hooks_with_arrays:
            _apply(step, arrays, replaced, source.path)
        for warning in late_warnings():
            warn(warning)
        put_in_place(dict(replaced), replaced, match, undo, source.path)
        if rendezvous:  # No rank overwrites anything until all are ready, with the same save.
            rendezvous.agree("saved values", source.identity)
        with _admitting_changes():
            rendezvous.agree("results", overwrite) if rendezvous else overwrite()
    _finish(plan, replaced)
    return replaced


def _verify(
    plan: RestorePlan, copies: Sequence[Step], source: Source, workers: Workers, verify_first: bool
) -> Callable[[], None]:
    """Check the data that is read after the point of no return. Returns the direct reads to run."""
    later = [Read(key, None, box) for step in copies for key, box in step.reads]
    if not verify_first:
        for read in later:
            source.check_readable(read.key, read.box)
        return functools.partial(source.fill, plan.direct, workers)
    fill = source.verify(plan.direct, workers)
    if later or plan.checked:
        source.fill([*later, *plan.checked], workers)
    return fill


@guarded_context
def _undone_on_failure(hooks: Sequence[Step]) -> Iterator[list[Undo]]:
    undo: list[Undo] = []
    try:
        # Note every state before any is set, because asking one object may change another.
        for step in hooks:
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


def _with_arrays(
    steps: Sequence[Step], source: Source, workers: Workers
) -> Iterator[tuple[Step, list[Array]]]:
    batch: list[Step] = []
    size = 0
    for step in steps:
        batch.append(step)
        for key, box in step.reads:
            info = source.info(key)
            size += info.dtype.nbytes(info.shape if box is None else regions.shape_of(box))
        if size >= _BATCH or step is steps[-1]:
            arrays = source.read_many([read for each in batch for read in each.reads], workers)
            arrays.reverse()  # Popping them lets each be freed once its step is done.
            for each in batch:
                yield each, [arrays.pop() for _ in each.reads]
            batch, size = [], 0


def _apply(step: Step, arrays: list[Array], replaced: Replacements, path: str) -> None:
    pair = step.pair
    try:
        result = step.apply(arrays)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise refusal(path, pair, error) from error
    # A method that changes its object in place may well forget to return it.
    forgot = result is None and not pair.adapter.immutable and step.stage is not Stage.BUILD
    if result is not pair.obj and not forgot:
        replaced[pair] = result
    elif is_in_a_pytree(pair):
        replaced[pair] = pair.obj


def _finish(plan: RestorePlan, replaced: Replacements) -> None:
    for pair in plan.filled:
        assert isinstance(pair.adapter, TensorAdapter)
        pair.adapter.after_fill(pair.obj)
    for pair in plan.restored:
        if pair.variable and (optimizer := pair.parent):
            assert isinstance(optimizer.adapter, OptimizerAdapter)
            slot = replaced.get(pair, pair.obj)
            optimizer.adapter.set_slot(optimizer.obj, pair.variable.obj, pair.name, slot)
