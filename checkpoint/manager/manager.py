"""`CheckpointManager`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, Literal, Unpack

import attrs

from checkpoint.api.checkpoint import Checkpoint
from checkpoint.api.session import Destination, session_of, view_of
from checkpoint.distributed.process_groups import running_group
from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.errors import (
    UsageError,
    storage_errors,
    warn,
)
from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.formats.bundle.series import OwnSeries
from checkpoint.graph.keys import VARIABLE_SUFFIX
from checkpoint.graph.live.children import Handed, Lister
from checkpoint.graph.live.frozen import frozen_nodes
from checkpoint.graph.live.hidden_state import HoldsNoState
from checkpoint.graph.live.view import LiveGraph
from checkpoint.opening.opener import opened
from checkpoint.opening.rank_view import for_any_rank
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.restoring.hints import grouped
from checkpoint.restoring.request import Keywords, Request, request_for
from checkpoint.restoring.status import RestoreStatus
from checkpoint.runs.listing import Listing, committed
from checkpoint.runs.records import Records
from checkpoint.runs.resume import DAMAGE, resume
from checkpoint.runs.retention import ranked
from checkpoint.runs.rotation import Rotation, Settings
from checkpoint.runs.saves import Save
from checkpoint.runs.state_paths import is_inside
from checkpoint.storage import PathArg, absolute, path_text, pathnames, storage_for
from checkpoint.support.phrases import some_of


class _FirstRun(Exception):
    """The folder has no checkpoint to resume from."""


def _can_change(counter: Any) -> bool:
    if callable(counter):
        return True
    adapter = Lister().classify(Handed(counter), "keep")[1]
    return not (isinstance(counter, numbers.Number | None) or (adapter and adapter.immutable))


class CheckpointManager(HoldsNoState):
    """Numbers the saves of `checkpoint` in `directory`, and deletes those no longer wanted.

    It keeps the last `max_to_keep` (None: all), the `keep_best` best by the metric given to
    `save`, and for good one every `keep_checkpoint_every_n_hours`. The folder is the only record,
    so managers in other processes, TensorFlow's included, can share it. It also remembers
    `keep_best` and `best_mode`, which hold for a manager that leaves them out.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        directory: PathArg,
        max_to_keep: int | None,
        keep_checkpoint_every_n_hours: float | None = None,
        checkpoint_name: str = "ckpt",
        step_counter: Any = None,
        checkpoint_interval: int | None = None,
        init_fn: Callable[[], object] | None = None,
        last_checkpoint_step: int | None = None,
        *,
        keep_best: int | None = None,
        best_mode: Literal["min", "max"] | None = None,
        options: CheckpointOptions | None = None,
    ) -> None:
        for name, count, least in ("max_to_keep", max_to_keep, 1), ("keep_best", keep_best, 0):
            if count is not None and not (hasattr(count, "__index__") and count >= least):
                raise UsageError(
                    f"{name}: expected None or an integer from {least}, found {count!r}"
                )
        if best_mode not in ("min", "max", None):
            raise UsageError(f'best_mode: expected "min" or "max", found {best_mode!r}')
        if checkpoint_interval is not None and not _can_change(step_counter):
            raise UsageError(
                "checkpoint_interval needs a step_counter that changes: a Variable, an array or "
                f"a function; found {step_counter!r}"
            )
        self._checkpoint = checkpoint
        self._directory = path_text(directory)
        self._folder = absolute(self._directory)
        if pathnames.split_query(self._folder)[1]:
            raise UsageError("a manager's folder cannot have a query; restore from that address")
        self._options = options or DEFAULTS
        self._storage = storage_for(self._folder, self._options)
        with self._reading():
            if not is_inside(self._storage, self._folder, f"{checkpoint_name}-1"):
                raise UsageError(f"checkpoint_name {checkpoint_name!r} leads out of {directory}")
        self._name = checkpoint_name
        preserve_every = (keep_checkpoint_every_n_hours or 0) * 3600
        settings = Settings(max_to_keep, preserve_every, keep_best, best_mode)
        self._rotation = Rotation(self._folder, settings)
        self._step_counter = step_counter
        self._interval = checkpoint_interval
        self._last_step = last_checkpoint_step
        self._init_fn = init_fn
        self._restore_status: RestoreStatus | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        """The `Checkpoint` that is saved and restored."""
        return self._checkpoint

    @property
    def directory(self) -> str:
        """The folder, as it was given."""
        return self._directory

    @property
    def checkpoint_interval(self) -> int | None:
        """The least number of steps between two saves, if one was given."""
        return self._interval

    @property
    def restore_status(self) -> RestoreStatus | None:
        """The status of the last `restore_or_initialize`, or None if that restored nothing."""
        return self._restore_status

    @property
    def checkpoints(self) -> list[str]:
        """The managed checkpoints, oldest first. Those preserved for good are not among them."""
        with self._reading():
            saves, listing = self._records().saves, Listing(self._storage, self._folder)
            return [self._shown(save.name) for save in saves if listing.has_prefix(save.name)]

    @property
    def latest_checkpoint(self) -> str | None:
        """The prefix of the newest checkpoint, or None."""
        with self._reading():
            return next((self._shown(save.name) for save in committed(self._saves())), None)

    @property
    def best_checkpoint(self) -> str | None:
        """The managed checkpoint with the best metric, if any was given one."""
        with self._reading():
            records = self._records()
            best = (save.name for save in ranked(records.saves[::-1], records.best_mode))
            return next((self._shown(name) for name in best if self._is_whole(records, name)), None)

    def save(
        self,
        checkpoint_number: Any = None,
        check_interval: bool = True,
        options: CheckpointOptions | None = None,
        *,
        metric: Any = None,
    ) -> str | None:
        """Save, and then rotate. Returns the prefix, or None if the interval has not passed."""
        if not self._is_due(self._step(), check_interval):  # This must not wait for the last save.
            return None
        save = functools.partial(self._save, checkpoint_number, check_interval, options, metric)
        return session_of(self._checkpoint).in_turn(functools.partial(save, may_replace=True))

    def save_before_exit(self, checkpoint_number: Any) -> None:
        """Save for `SaveOnSignal`: whatever the interval, and never over a save with a metric."""
        save = functools.partial(
            self._save, checkpoint_number, False, None, None, may_replace=False
        )
        session_of(self._checkpoint).in_turn(save)
        self.sync()

    def _is_due(self, step: int | None, check_interval: bool) -> bool:
        if step is None or (last_step := self._last_step) is None:
            return True
        is_early = check_interval and step < last_step + (self._interval or 0)
        return step != last_step and not is_early

    def rendezvous(self) -> contextlib.AbstractContextManager[Rendezvous | None]:
        """Meet the ranks that this manager saves with, if there are any."""
        return session_of(self._checkpoint).rendezvous(self._options)

    def _save(
        self,
        checkpoint_number: Any,
        check_interval: bool,
        options: CheckpointOptions | None,
        metric: Any,
        may_replace: bool,
    ) -> str | None:
        """The number passes over saves that have a metric, unless it is given and `may_replace`."""
        step, last_step = self._step(), self._last_step
        if not self._is_due(step, check_interval):
            return None
        try:
            score = None if metric is None else float(metric)
            number = None if checkpoint_number is None else int(checkpoint_number)
        except (TypeError, ValueError):
            raise UsageError(
                f"expected numbers, found metric {metric!r} and number {checkpoint_number!r}"
            ) from None
        chosen = self._with_defaults(options)
        counter, name, rotation = self._checkpoint.save_counter, "", self._rotation

        def choose() -> Destination:
            nonlocal name
            free = wanted = int(counter) + 1 if number is None else number
            with self._reading():
                self._keep_what_was_partly_restored()
                if chosen.trainable_only:
                    self._keep_frozen_values(chosen)
                if number is None or not may_replace:
                    free = self._free_number(wanted)
            name, damaged = f"{self._name}-{free}", rotation.damaged
            if name in rotation.kept_for_good:
                raise UsageError(
                    f"{self._shown(name)} has values that were not restored, which this save "
                    "would overwrite; give it another number"
                )

            def undo() -> None:  # So that this step can be saved again.
                self._last_step, rotation.damaged = last_step, damaged

            def recording() -> contextlib.AbstractContextManager[None]:
                return rotation.recording(storage_for(self._folder, chosen), name, score)

            # Every rank must note this, and only rank 0 records the save.
            rotation.damaged = damaged - {name}
            return Destination(
                pathnames.join(self._folder, name),
                recording,
                increment=1 + free - wanted if number is None else 1,
                undo=undo,
                series=OwnSeries.numbered,
                step=self._counted_step() if step is None and running_group() else step,
            )

        session_of(self._checkpoint).save(chosen, choose)
        self._last_step = step  # Only now, so that no interrupted save counts as made.
        return self._shown(name)

    def _keep_what_was_partly_restored(self) -> None:
        """Rotation would otherwise delete the only copy of the values that nothing took."""
        session = session_of(self._checkpoint)
        if (partial := session.partly_restored) is None:
            return
        index = partial.path + INDEX_SUFFIX
        saves = (s for s in committed(self._saves()) if pathnames.basename(s.name) in partial.path)
        there = (
            s for s in saves if all(map(self._storage.is_file, [s.path + INDEX_SUFFIX, index]))
        )
        same = (s.name for s in there if self._storage.same_place(s.path + INDEX_SUFFIX, index))
        if (name := next(same, None)) is None:
            return
        if left := partial.only_in_the_file():
            self._rotation.kept_for_good |= {name}
            warn(
                f"{self._shown(name)} has {some_of(grouped(left, ()))}, which new saves lack "
                "because nothing was restored from there. It is kept for good; delete it yourself, "
                "or exclude such values when you resume"
            )
        session.partly_restored = None

    def _keep_frozen_values(self, options: CheckpointOptions) -> None:
        """The last save may have the only copy of weights that were trained and then frozen."""
        if (latest := next(committed(self._saves()), None)) is None:
            return
        walk = LiveGraph(view_of(self._checkpoint)).walk()
        paths, session = walk.paths(escaped=True), session_of(self._checkpoint)
        frozen = [node for node in frozen_nodes(walk) if session.may_leave_out(walk.path(node))]
        with (
            contextlib.suppress(*DAMAGE),
            opened(latest.path, options) as source,
        ):
            stored = for_any_rank(source).tensors
            lost = [n for n in frozen if paths[n] + VARIABLE_SUFFIX in stored]
            if lost and latest.name not in self._rotation.kept_for_good:
                self._rotation.kept_for_good |= {latest.name}
                warn(
                    f"{self._shown(latest.name)} has {some_of(list(map(walk.path, lost)))}, which "
                    "trainable_only leaves out. It is kept for good, as the base of later saves"
                )

    def _free_number(self, first: int) -> int:
        records = self._records()
        scored = {save.name for save in records.saves if save.metric is not None}

        def is_free(name: str) -> bool:
            is_ranked = name in scored and self._is_whole(records, name)
            return not (is_ranked or name in self._rotation.kept_for_good)

        return next(n for n in itertools.count(first) if is_free(f"{self._name}-{n}"))

    def restore_or_initialize(
        self, *, options: CheckpointOptions | None = None, **how: Unpack[Keywords]
    ) -> str | None:
        """Restore the newest whole checkpoint and return its prefix, or call `init_fn` if none.

        The keywords are those of `Checkpoint.read`.
        """
        chosen = attrs.evolve(self._with_defaults(options), verify_first=True)
        request = request_for(chosen, how, verify_all=True)
        session = session_of(self._checkpoint)

        def in_turn() -> str | None:
            self._restore_status = None
            with contextlib.suppress(_FirstRun), session.with_counter():
                return self._resume(request)
            return None

        resumed = session.in_turn(in_turn)
        if resumed is None and self._init_fn is not None:
            self._init_fn()  # It may well restore or save, so the turn has ended.
        return resumed

    def _resume(self, request: Request) -> str:
        session = session_of(self._checkpoint)
        live = session.live_graph()
        with session.rendezvous(request.options, live) as rendezvous:
            with self._reading():
                if not (saves := list(self._saves())):
                    self._storage.confirm_absence(self._folder)
            if rendezvous:
                found = [(save.name, save.state.name) for save in saves]
                rendezvous.agree("checkpoints in its folder", repr(found).encode)

        def attempt(save: Save) -> None:
            nonlocal live
            try:
                self._restore_status = session.restore(save.path, request, live)
            except DAMAGE:
                self._rotation.damaged |= {save.name}
                live = session.live_graph()  # Undoing the attempt may have replaced objects.
                raise
            self._last_step = self._step()

        if (resumed := resume(saves, attempt, self._directory)) is None:
            raise _FirstRun
        return self._shown(resumed.name)

    def sync(self) -> None:
        """Wait for a background save and its rotation, and raise its failure."""
        self._checkpoint.sync()

    def _with_defaults(self, options: CheckpointOptions | None) -> CheckpointOptions:
        chosen = options or self._options
        for field in "process_group", "storage_options":  # They say where the run is, not how.
            if getattr(chosen, field) is None:
                chosen = attrs.evolve(chosen, **{field: getattr(self._options, field)})
        return chosen

    def _step(self) -> int | None:
        return None if self._interval is None else self._counted_step()

    def _counted_step(self) -> int | None:
        if not _can_change(counter := self._step_counter):
            return None
        return int(counter() if callable(counter) else counter)

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return storage_errors(f"read {self._directory}")

    def _records(self) -> Records:
        return self._rotation.records(self._storage)

    def _saves(self) -> Iterator[Save]:
        """Yield the recorded checkpoints, and then any others of our name; newest first."""
        return Listing(self._storage, self._folder).prefixes(self._records(), self._name)

    def _shown(self, name: str) -> str:
        return pathnames.join(self._directory, name)

    def _is_whole(self, records: Records, name: str) -> bool:
        return name not in self._rotation.damaged and records.exists(name)
