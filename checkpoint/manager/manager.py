"""`CheckpointManager`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Literal, Unpack

import attrs

from checkpoint.api.checkpoint import Checkpoint
from checkpoint.api.session import Destination, session_of
from checkpoint.distributed.process_groups import ProcessGroup, running_group
from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.errors import UsageError, warn
from checkpoint.formats.bundle.series import OwnSeries
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.hidden_state import HoldsNoState
from checkpoint.manager import sole_copies
from checkpoint.manager.numbering import Numbering, as_number
from checkpoint.manager.schedule import Schedule
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.restoring.request import Keywords, Request, request_for
from checkpoint.restoring.status import RestoreStatus
from checkpoint.runs import finiteness, retention
from checkpoint.runs.history import SaveRecord, encoded_notes
from checkpoint.runs.listing import Listing, committed
from checkpoint.runs.mirror import Mirror
from checkpoint.runs.resume import DAMAGE, resume
from checkpoint.runs.rotation import Rotation
from checkpoint.runs.run import Run
from checkpoint.runs.saves import Kept, Save
from checkpoint.runs.state_paths import is_inside
from checkpoint.saving.background import Errand
from checkpoint.storage import PathArg, absolute, path_text, pathnames
from checkpoint.support.phrases import some_of


class _FirstRun(Exception):
    """The folder has no checkpoint to resume from."""


def _folder_text(directory: PathArg) -> str:
    if pathnames.split_query(text := path_text(directory))[1]:
        raise UsageError("a manager's folder cannot have a query; restore from that address")
    return text


class CheckpointManager(HoldsNoState):
    """Numbers the saves of `checkpoint` in `directory`, and deletes those no longer wanted.

    It keeps the last `max_to_keep` (None: all), the `keep_best` best by the metric given to
    `save`, the last finite one, and for good one every `keep_checkpoint_every_n_hours` and each
    whose number is a multiple of `keep_every`. The folder is the only record, so managers in other
    processes, TensorFlow's included, can share it. docs/runs.md has the rest.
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
        keep_every: int | None = None,
        save_interval_secs: float | None = None,
        mirror: PathArg | None = None,
        options: CheckpointOptions | None = None,
    ) -> None:
        counts = (
            ("max_to_keep", max_to_keep, 1),
            ("keep_best", keep_best, 0),
            ("keep_every", keep_every, 1),
        )
        for name, count, least in counts:
            if count is not None and not (hasattr(count, "__index__") and count >= least):
                raise UsageError(
                    f"{name}: expected None or an integer from {least}, found {count!r}"
                )
        if best_mode not in ("min", "max", None):
            raise UsageError(f'best_mode: expected "min" or "max", found {best_mode!r}')
        self._schedule = Schedule(
            step_counter, checkpoint_interval, save_interval_secs, last_checkpoint_step
        )
        self._checkpoint, self._options, self._init_fn = checkpoint, options or DEFAULTS, init_fn
        rules = {
            "max_to_keep": max_to_keep and int(max_to_keep),
            "preserve_every": float(keep_checkpoint_every_n_hours or 0) * 3600,
            "has_mirror": mirror is not None,
            **({} if keep_best is None else {"keep_best": int(keep_best)}),
            **({} if best_mode is None else {"best_mode": best_mode}),
        }
        folder = _folder_text(directory)
        rotation = Rotation(absolute(folder), rules, keep_every and int(keep_every))
        second = None if mirror is None else Mirror(_folder_text(mirror), rotation, self._options)
        self._run = run = Run(folder, checkpoint_name, rotation, second, self._options)
        with run.reading():
            if not is_inside(run.storage, rotation.folder, f"{checkpoint_name}-1"):
                raise UsageError(f"checkpoint_name {checkpoint_name!r} leads out of {directory}")
            if second and pathnames.is_same_folder(rotation.folder, second.rotation.folder):
                raise UsageError(f"mirror: expected a second folder, found {folder} itself")
        self._numbering = Numbering(run)
        self._copying = second and Errand(second.catch_up, second.directory)
        self._has_recorded = False  # Of several ranks, only the leader ever has.
        self._group: ProcessGroup | Literal[False] | None = None
        self._restore_status: RestoreStatus | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        """The `Checkpoint` that is saved and restored."""
        return self._checkpoint

    @property
    def directory(self) -> str:
        """The folder, as it was given."""
        return self._run.directory

    @property
    def checkpoint_interval(self) -> int | None:
        """The least number of steps between two saves, if one was given."""
        return self._schedule.interval

    @property
    def restore_status(self) -> RestoreStatus | None:
        """The status of the last `restore_or_initialize`, or None if that restored nothing."""
        return self._restore_status

    @property
    def checkpoints(self) -> list[str]:
        """The managed checkpoints, oldest first. Those preserved for good are not among them."""
        run = self._run
        with run.reading():
            records, listing = run.records(), Listing(run.storage, run.rotation.folder)
            return [run.shown(save) for save in records.saves if listing.has_prefix(save.name)]

    @property
    def latest_checkpoint(self) -> str | None:
        """The prefix of the newest checkpoint, or None."""
        with self._run.reading():
            return self._shown(next(committed(self._run.saves()), None))

    @property
    def best_checkpoint(self) -> str | None:
        """The checkpoint with the best metric, if any was given one."""
        with self._run.reading():
            whole = [save for save in self._run.distinct_saves() if save.kept is not Kept.DAMAGED]
            ranked = retention.ranked(whole, self._run.records().rules.best_mode)
            return self._shown(next(iter(ranked), None))

    @property
    def last_finite_checkpoint(self) -> str | None:
        """The newest checkpoint in which no tensor that had been finite is NaN or infinite."""
        with self._run.reading():
            saves = finiteness.checked(self._run.distinct_saves(), self._options)
            return self._shown(retention.last_finite(saves))

    @property
    def history(self) -> list[SaveRecord]:
        """A record of each checkpoint that there is, oldest first."""
        with self._run.reading():
            return self._run.history()

    def save(
        self,
        checkpoint_number: Any = None,
        check_interval: bool = True,
        options: CheckpointOptions | None = None,
        *,
        metric: Any = None,
        notes: Any = None,
    ) -> str | None:
        """Save, and then rotate. Returns the prefix, or None if the interval has not passed."""
        number, last = as_number(checkpoint_number), self._schedule.last
        # This must not wait for the last save.
        if not self._schedule.is_due(check_interval, self._by_leader):
            return None
        try:
            score = None if metric is None else float(metric)
        except (TypeError, ValueError):
            raise UsageError(f"metric: expected a number, found {metric!r}") from None
        save = Save("", metric=score, notes=encoded_notes(notes, Lister()))

        def in_turn() -> str | None:
            is_due = self._schedule.last == last  # Another thread may have saved meanwhile.
            if is_due or self._schedule.is_due(check_interval, self._by_leader):
                return self._save(save, number, options, is_last_chance=False)
            return None

        return session_of(self._checkpoint).in_turn(in_turn)

    def save_before_exit(self, checkpoint_number: Any) -> None:
        """Save for `SaveOnSignal`: whatever the interval, and never over a save that is wanted."""

        def in_turn() -> None:
            if self._schedule.is_due(False, self._by_leader):
                self._save(Save(""), as_number(checkpoint_number), None, is_last_chance=True)

        session_of(self._checkpoint).in_turn(in_turn)
        self.sync()

    def rendezvous(self) -> contextlib.AbstractContextManager[Rendezvous | None]:
        """Meet the ranks that this manager saves with, if there are any."""
        return session_of(self._checkpoint).rendezvous(self._options)

    def _by_leader(self, answer: bool) -> bool:
        """This is asked at every step, so the ranks are looked for only once."""
        if self._group is None and (self._options.process_group or running_group()):
            with self.rendezvous() as rendezvous:
                self._group = rendezvous.group if rendezvous else False
                if rendezvous:
                    return bool(rendezvous.round(bytes, lambda _: b"+" * answer))
        if self._group:
            return bool(Rendezvous(self._group).round(bytes, lambda _: b"+" * answer))
        return answer

    def _save(
        self,
        save: Save,
        number: int | None,
        options: CheckpointOptions | None,
        is_last_chance: bool,
    ) -> str:
        run, schedule, session = self._run, self._schedule, session_of(self._checkpoint)
        step, last, chosen = schedule.step(), schedule.last, self._with_defaults(options)
        counter = self._checkpoint.save_counter

        def choose() -> Destination:
            nonlocal save
            wanted = int(counter) + 1 if number is None else number
            with run.reading():
                sole_copies.keep_what_was_partly_restored(self._checkpoint, run)
                if chosen.trainable_only:
                    sole_copies.keep_frozen_values(self._checkpoint, run, chosen)
                free = self._numbering.choose(session, wanted, number is not None, is_last_chance)
            save, damaged = save._replace(name=f"{run.series}-{free}"), run.rotation.damaged

            def undo() -> None:  # So that this step can be saved again.
                schedule.last, run.rotation.damaged = last, damaged

            # Every rank must note this, and only rank 0 records the save.
            run.rotation.damaged = damaged - {save.name}
            bookkeeping, review = run.recording(save, chosen, self._after_recording)
            return Destination(
                pathnames.join(run.rotation.folder, save.name),
                bookkeeping,
                increment=1 + free - wanted if number is None else 1,
                undo=undo,
                step=schedule.counted_step() if step is None and running_group() else step,
                review=review,
                series=OwnSeries.numbered,
            )

        session.save(chosen, choose)
        schedule.note_save(step)  # Only now, so that no interrupted save counts as made.
        return run.shown(save)

    def _after_recording(self) -> None:
        self._has_recorded = True
        if self._copying:
            self._copying.start()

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
        run, session = self._run, session_of(self._checkpoint)
        live = session.live_graph()
        with session.rendezvous(request.options, live) as rendezvous:
            with run.reading():
                if not (saves := list(run.saves())):
                    run.storage.confirm_absence(run.rotation.folder)
            if rendezvous:
                found = [(save.name, save.state.name, run.is_in_mirror(save)) for save in saves]
                rendezvous.agree("checkpoints in its folder", repr(found).encode)

        def attempt(save: Save) -> None:
            nonlocal live
            try:
                self._restore_status = session.restore(save.path, request, live)
            except DAMAGE:
                run.note_damage(save)
                live = session.live_graph()  # Undoing the attempt may have replaced objects.
                raise
            self._schedule.note_save(self._schedule.step())

        if (resumed := resume(saves, attempt, run.directory, run.shown)) is None:
            raise _FirstRun
        if resumed.turned:
            finite = retention.last_finite(committed(saves[saves.index(resumed) :]))
            advice = f"; last_finite_checkpoint is {run.shown(finite)}" if finite else ""
            warn(
                f"resuming from {run.shown(resumed)}, in which {some_of(resumed.turned)} had "
                f"turned NaN or infinite{advice}"
            )
        return run.shown(resumed)

    def sync(self) -> None:
        """Wait for a background save, its rotation and its copy, and raise their failure."""
        self._checkpoint.sync()
        if self._copying and (self._has_recorded or self._has_copies_to_make_up()):
            self._copying.finish()

    def _has_copies_to_make_up(self) -> bool:
        """Copying rotates, so it is not for a manager to whom the saves may be another run's."""
        group = running_group()
        is_leader = group is None or group.rank == 0
        return is_leader and self._numbering.is_resumed(session_of(self._checkpoint))

    def _with_defaults(self, options: CheckpointOptions | None) -> CheckpointOptions:
        chosen = options or self._options
        for field in "process_group", "storage_options":  # They say where the run is, not how.
            if getattr(chosen, field) is None:
                chosen = attrs.evolve(chosen, **{field: getattr(self._options, field)})
        return chosen

    def _shown(self, save: Save | None) -> str | None:
        return None if save is None else self._run.shown(save)
