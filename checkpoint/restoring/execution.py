"""Carrying out a plan so that either every live object changes or none does."""

from __future__ import annotations

import contextlib
import copy
import functools
import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from checkpoint.errors import CheckpointError, MismatchError, silenced
from checkpoint.graph import keys
from checkpoint.graph.live.adapter import OptimizerAdapter, TensorAdapter
from checkpoint.graph.live.builtin import ContainerAdapter, PlainAdapter
from checkpoint.graph.matcher import Match
from checkpoint.options import CheckpointOptions
from checkpoint.restoring.restore_plan import Plan, Stage, Step, Undo
from checkpoint.tensor import regions
from checkpoint.tensor.tensors import Array, Read

_BATCH = 1 << 25  # Bytes in memory at a time for values that pass through on their way elsewhere.


class Execution:
    """`prepare` reads and checks without changing anything; `commit` changes the live objects."""

    def __init__(self, plan: Plan, match: Match, options: CheckpointOptions) -> None:
        self._plan = plan
        self._match = match
        self._pairs = plan.matcher.pairs
        self._source = plan.source
        self._verify_first = options.verify_first
        self._workers = plan.source.workers(options)
        self._steps = {stage: [s for s in plan.steps if s.stage is stage] for stage in Stage}
        self._for_hooks: list[tuple[Step, list[Array]]] = []
        self._fill: Callable[[], None] = functools.partial(
            self._source.fill, plan.direct, self._workers
        )
        self._undo: list[Undo] = []
        self._overwriting = False
        # The position of each pair whose object is replaced, and what by.
        self.replacements: dict[int, Any] = {}

    def check_files(self) -> None:
        """Check that the files are there and long enough, without reading any tensor."""
        reads = [read for step in self._plan.steps for read in step.reads]
        for key, box in reads + [(key, box) for key, _, box in self._plan.direct]:
            self._source.check_readable(key, box)

    def prepare(self) -> None:
        plan = self._plan
        later = [Read(key, None, box) for s in self._steps[Stage.COPY] for key, box in s.reads]
        if self._verify_first:
            self._fill = self._source.verify(plan.direct, self._workers)
            if later or plan.checked:
                self._source.fill(later + plan.checked, self._workers)
        else:
            for read in later:
                self._source.check_readable(read.key, read.box)
        self._for_hooks = list(self._with_arrays(self._steps[Stage.HOOK]))
        for step, arrays in self._with_arrays(self._steps[Stage.BUILD]):
            self._apply(step, arrays)

    def commit(self, run: Callable[[Callable[[], bytes]], None]) -> None:
        """`run` calls the part that cannot be undone, unless it raises first."""
        try:
            for step, _ in self._for_hooks:  # All first: asking one may change another's state.
                if step.remember is not None:
                    # An object that cannot yet tell its state has none to go back to.
                    with contextlib.suppress(Exception), silenced():
                        self._undo.append(step.remember())
            for step, arrays in self._for_hooks:
                self._apply(step, arrays)
            self.put_in_place(self.replacements)
            run(self._overwrite)
        except BaseException as error:
            self._roll_back()
            changed = "Some live values have been overwritten"
            if self._overwriting and isinstance(error, CheckpointError):
                error.args = (f"{error}. {changed}",)
            elif self._overwriting:
                error.add_note(changed + ".")
            raise
        for position in self._plan.filled:
            obj, adapter = self._pairs[position][:2]
            assert isinstance(adapter, TensorAdapter)
            adapter.after_fill(obj)
        for position in self._plan.restored:
            pair = self._pairs[position] if self._pairs[position].variable >= 0 else None
            if pair:
                optimizer, owner = self._pairs[pair.parent][:2]
                assert isinstance(owner, OptimizerAdapter)
                slot = self.replacements.get(position, pair.obj)
                owner.set_slot(optimizer, self._pairs[pair.variable].obj, pair.name, slot)

    def _overwrite(self) -> bytes:
        self._overwriting = True
        self._workers.outlast_progress_errors()
        self._fill()
        for step, arrays in self._with_arrays(self._steps[Stage.COPY]):
            self._apply(step, arrays)
        return b""

    def _roll_back(self) -> None:
        for undo in reversed(self._undo):
            with contextlib.suppress(Exception):
                undo()

    def _with_arrays(self, steps: Sequence[Step]) -> Iterator[tuple[Step, list[Array]]]:
        batch: list[Step] = []
        size = 0
        for step in steps:
            batch.append(step)
            for key, box in step.reads:
                info = self._source.info(key)
                size += info.dtype.nbytes(info.shape if box is None else regions.shape_of(box))
            if size >= _BATCH or step is steps[-1]:
                reads = [read for each in batch for read in each.reads]
                arrays = self._source.read_many(reads, self._workers)[::-1]
                for each in batch:
                    yield each, [arrays.pop() for _ in each.reads]
                batch, size = [], 0

    def _apply(self, step: Step, arrays: list[Array]) -> None:
        try:
            result = step.apply(arrays)
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:
            raise self._refused(step.position, error) from error
        obj, adapter = self._pairs[step.position][:2]
        # A method that changes its object in place may well forget to return it.
        if result is not obj and (
            result is not None or adapter.immutable or step.stage is Stage.BUILD
        ):
            self.replacements[step.position] = result
        elif self._is_in_a_pytree(step.position):
            self.replacements[step.position] = obj

    def _refused(self, position: int, error: Exception) -> MismatchError:
        path = keys.shown(self._plan.matcher.path(position))
        return MismatchError(
            f"{self._source.path}: {path} did not accept its saved value: "
            f"{type(error).__name__}: {error}"
        )

    def put_in_place(self, replacements: dict[int, Any]) -> None:
        """Hand new objects to their parents. An immutable parent is replaced in its turn."""
        pairs, match = self._pairs, self._match
        changes: dict[int, dict[str, Any]] = {}
        due: list[int] = []  # A heap that gives children before their parents.

        def announce(position: int) -> None:
            pair = pairs[position]
            if pair.variable >= 0:
                return
            for parent, name in [(pair.parent, pair.name), *match.other_parents.get(position, ())]:
                if parent >= match.start:
                    if parent not in changes:
                        heapq.heappush(due, -parent)
                    changes.setdefault(parent, {})[name] = self.replacements[position]

        self.replacements.update(replacements)
        for position in list(replacements):
            announce(position)
        while due:
            position = -heapq.heappop(due)
            obj, adapter = pairs[position][:2]
            target = current = self.replacements.get(position, obj)
            children = changes.pop(position)
            try:
                if position in match.copies and current is obj:
                    target = copy.copy(obj)
                elif not adapter.immutable:
                    listed = match.lister.children(target, adapter)
                    old = {name: child for name, child, _ in listed if name in children}
                    self._undo.append(functools.partial(adapter.with_children, target, old))
                result = adapter.with_children(target, children)
            except Exception as error:
                raise self._refused(position, error) from error
            first_change = position not in self.replacements and self._is_in_a_pytree(position)
            if first_change or (result is not current and result is not None):
                self.replacements[position] = target if result is None else result
                announce(position)

    def _is_in_a_pytree(self, position: int) -> bool:
        """A container there may have been made just for the walk, so changing it is not enough."""
        while isinstance(self._pairs[position].adapter, ContainerAdapter | PlainAdapter):
            position = self._pairs[position].parent
            adapter = self._pairs[position].adapter
            if adapter.immutable and not isinstance(adapter, ContainerAdapter):
                return True
        return False
