"""Step 5 of a restore: all the work on the data that changes no live object."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from checkpoint.errors import CheckpointError
from checkpoint.formats.source import Source
from checkpoint.options import CheckpointOptions
from checkpoint.restoring.aliases import check_aliases
from checkpoint.restoring.plan import RestorePlan
from checkpoint.restoring.replacements import refusal
from checkpoint.restoring.steps.step import Stage, Step
from checkpoint.tensor import regions
from checkpoint.tensor.tensors import Array, Read

_BATCH = 1 << 25  # Bytes in memory at a time for values that pass through on their way elsewhere.


class Verified:
    """What is left to do once a plan has been verified."""

    def __init__(self, plan: RestorePlan, source: Source, options: CheckpointOptions) -> None:
        self._plan, self.source, self.workers = plan, source, source.workers(options)
        # Carries out the reads into live memory. `verify` replaces it by the source's second pass.
        self.fill: Callable[[], None] = functools.partial(source.fill, plan.direct, self.workers)
        self.undoable: list[tuple[Step, Any]] = []  # Each with the value to apply.
        self.built: list[tuple[Step, Any]] = []  # Each with the object that it made.
        self._is_prepared = False

    def prepare(self) -> None:
        """Read and decode what the undoable steps need, and build the new objects, once."""
        if self._is_prepared:
            return
        self._is_prepared, path = True, self.source.path
        check_aliases(self._plan.views, self.source)
        for step, arrays in self.with_arrays(Stage.CHECK):
            run(step, step.apply, arrays, path)
        for step, arrays in self.with_arrays(Stage.UNDOABLE):
            self.undoable.append((step, run(step, step.decode, arrays, path)))
        for step, arrays in self.with_arrays(Stage.BUILD):
            value = run(step, step.decode, arrays, path)
            self.built.append((step, run(step, step.apply, value, path)))

    def with_arrays(self, stage: Stage) -> Iterator[tuple[Step, list[Array]]]:
        """Yield the steps of a stage, each with the arrays that it reads."""
        steps, source = _of_stage(self._plan, stage), self.source
        batch: list[Step] = []
        size = 0
        for step in steps:
            batch.append(step)
            for key, box in step.reads:
                info = source.info(key)
                size += info.dtype.nbytes(info.shape if box is None else regions.shape_of(box))
            if size >= _BATCH or step is steps[-1]:
                arrays = source.read_many([r for each in batch for r in each.reads], self.workers)
                arrays.reverse()  # Popping them lets each be freed once its step is done.
                for each in batch:
                    yield each, [arrays.pop() for _ in each.reads]
                batch, size = [], 0


def verify(
    plan: RestorePlan, source: Source, options: CheckpointOptions, dry_run: bool
) -> Verified:
    """Check every checksum. Without `verify_first`, check only that the files are long enough."""
    verified = Verified(plan, source, options)
    if not options.verify_first:
        reads = [read for step in plan.steps for read in step.reads]
        # The fill begins by doing the same for its own reads, so only a dry run must do it here.
        reads += [(key, box) for key, _, box in plan.direct] if dry_run else []
        for key, box in reads:
            source.check_readable(key, box)
        if plan.computed_casts and not dry_run:
            # A value that is out of range must not be met halfway through the fill.
            source.fill(plan.computed_casts, verified.workers)
        return verified
    verified.fill = source.verify(plan.direct, verified.workers)
    looked_at = {read for step in _of_stage(plan, Stage.CHECK) for read in step.reads}
    reads = [read for step in _of_stage(plan, Stage.COPY) for read in step.reads]
    copied = [Read(key, None, box) for key, box in reads if (key, box) not in looked_at]
    if copied or plan.checked:  # A read into None only checks.
        source.fill([*copied, *plan.checked], verified.workers)
    verified.prepare()
    return verified


def _of_stage(plan: RestorePlan, stage: Stage) -> Sequence[Step]:
    return [step for step in plan.steps if step.stage is stage]


def run(step: Step, function: Callable[[Any], Any], argument: Any, path: str) -> Any:
    """Call one of a step's functions. An error that is not ours is the object's refusal."""
    try:
        return function(argument)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise refusal(path, step.pair, error) from error
