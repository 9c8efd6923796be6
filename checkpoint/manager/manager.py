"""`CheckpointManager`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, Unpack

import attrs

from checkpoint.api.checkpoint import Checkpoint
from checkpoint.api.session import Destination, session_of
from checkpoint.distributed.meeting import Meeting
from checkpoint.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UsageError,
    storage_errors,
    warn,
)
from checkpoint.formats import run_folder
from checkpoint.formats.bundle.commit import remove_bundle
from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.graph.live.children import Handed, Lister
from checkpoint.graph.live.hidden_state import HoldsNoState
from checkpoint.manager.ledger import Ledger, Save, is_inside, ranked
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.restoring.hints import grouped
from checkpoint.restoring.request import Keywords, Request
from checkpoint.restoring.status import RestoreStatus
from checkpoint.storage import PathArg, Storage, absolute, path_text, pathnames, storage_for
from checkpoint.support.phrases import bullets, some_of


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
        self._options = options or DEFAULTS
        self._storage = storage_for(self._folder, self._options)
        if not is_inside(self._storage, self._folder, f"{checkpoint_name}-1"):
            raise UsageError(f"checkpoint_name {checkpoint_name!r} leads out of {self._directory}")
        self._name = checkpoint_name
        self._max_to_keep = max_to_keep
        self._preserve_every = (keep_checkpoint_every_n_hours or 0) * 3600
        self._keep_best = keep_best
        self._best_mode = best_mode
        self._step_counter = step_counter
        self._interval = checkpoint_interval
        self._last_step = last_checkpoint_step
        self._init_fn = init_fn
        self._first_preserved = time.time() - 1
        self._damaged: set[str] = set()
        self._kept_for_good: set[str] = set()
        self._restore_status: RestoreStatus | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    @property
    def directory(self) -> str:
        return self._directory

    @property
    def checkpoint_interval(self) -> int | None:
        return self._interval

    @property
    def restore_status(self) -> RestoreStatus | None:
        """The status of the last `restore_or_initialize`, or None if that restored nothing."""
        return self._restore_status

    @property
    def checkpoints(self) -> list[str]:
        """The managed checkpoints, oldest first. Those preserved for good are not among them."""
        ledger = self._ledger()
        return [self._shown(save.name) for save in ledger.saves if ledger.exists(save.name)]

    @property
    def latest_checkpoint(self) -> str | None:
        ledger = self._ledger()
        found = (name for name in self._candidates(ledger) if self._is_there(ledger, name))
        return next(map(self._shown, found), None)

    @property
    def best_checkpoint(self) -> str | None:
        """The managed checkpoint with the best metric, if any was given one."""
        ledger = self._ledger()
        best = ranked(self._whole(ledger, ledger.saves), ledger.best_mode)
        return self._shown(best[0].name) if best else None

    def save(
        self,
        checkpoint_number: Any = None,
        check_interval: bool = True,
        options: CheckpointOptions | None = None,
        *,
        metric: Any = None,
    ) -> str | None:
        """Save, and then rotate. Returns the prefix, or None if the interval has not passed."""
        return self._save(checkpoint_number, check_interval, options, metric, may_replace=True)

    def save_before_exit(self, checkpoint_number: Any) -> None:
        """Save for `SaveOnSignal`: whatever the interval, and never over a save with a metric."""
        self._save(checkpoint_number, False, None, None, may_replace=False)
        self.sync()

    def meeting(self) -> contextlib.AbstractContextManager[Meeting | None]:
        """Meet the ranks that this manager saves with, if there are any."""
        return session_of(self._checkpoint).meeting(self._options)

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
        if step is not None and last_step is not None:
            due = step >= last_step + (self._interval or 0)
            if step == last_step or (check_interval and not due):
                return None
        try:
            score = None if metric is None else float(metric)
            number = None if checkpoint_number is None else int(checkpoint_number)
        except (TypeError, ValueError):
            raise UsageError(
                f"expected numbers, found metric {metric!r} and number {checkpoint_number!r}"
            ) from None
        chosen = self._with_defaults(options)
        counter, name = self._checkpoint.save_counter, ""

        def choose() -> Destination:
            nonlocal name
            self._keep_what_was_partly_restored()
            free = wanted = int(counter) + 1 if number is None else number
            if number is None or not may_replace:
                free = self._free_number(wanted)
            name, damaged = f"{self._name}-{free}", self._damaged
            if name in self._kept_for_good:
                raise UsageError(
                    f"{self._shown(name)} has values that were not restored, which this save "
                    "would overwrite; give it another number"
                )

            def undo() -> None:  # So that this step can be saved again.
                self._last_step, self._damaged = last_step, damaged

            # Every rank must note this, and only rank 0 runs `_recording`.
            self._last_step, self._damaged = step, damaged - {name}
            return Destination(
                pathnames.join(self._folder, name),
                functools.partial(self._recording, name, score, chosen),
                increment=1 + free - wanted if number is None else 1,
                undo=undo,
            )

        session_of(self._checkpoint).save(chosen, choose)
        return self._shown(name)

    def _keep_what_was_partly_restored(self) -> None:
        """Rotation would otherwise delete the only copy of the values that nothing took."""
        session = session_of(self._checkpoint)
        if (claims := session.partly_restored) is None:
            return
        ledger, index = self._ledger(), claims.path + INDEX_SUFFIX
        names = (n for n in self._candidates(ledger) if pathnames.basename(n) in claims.path)
        there = (n for n in names if ledger.exists(n) and self._storage.is_file(index))
        same = (n for n in there if self._storage.same_place(ledger.path(n) + INDEX_SUFFIX, index))
        if (name := next(same, None)) is None:
            return
        if left := claims.only_in_the_file():
            self._kept_for_good.add(name)
            warn(
                f"{self._shown(name)} has {some_of(grouped(left, ()))}, which new saves lack "
                "because nothing was restored from there. It is kept for good; delete it yourself, "
                "or exclude such values when you resume"
            )
        session.partly_restored = None

    def _free_number(self, first: int) -> int:
        ledger = self._ledger()
        taken = {save.name for save in self._whole(ledger, ledger.saves) if save.metric is not None}
        taken |= self._kept_for_good
        return next(n for n in itertools.count(first) if f"{self._name}-{n}" not in taken)

    def restore_or_initialize(
        self, *, options: CheckpointOptions | None = None, **how: Unpack[Keywords]
    ) -> str | None:
        """Restore the newest whole checkpoint and return its prefix, or call `init_fn` if none.

        The keywords are those of `Checkpoint.read`.
        """
        chosen = attrs.evolve(self._with_defaults(options), verify_first=True)
        request = Request(chosen, False, True, **how)
        self.sync()
        self._restore_status = None
        with contextlib.suppress(_FirstRun), session_of(self._checkpoint).with_counter():
            return self._resume(request)
        if self._init_fn is not None:
            self._init_fn()
        return None

    def _resume(self, request: Request) -> str:
        session = session_of(self._checkpoint)
        live = session.live_graph()
        with session.meeting(request.options, live) as meeting:
            ledger = self._ledger()
            candidates = {name: self._is_there(ledger, name) for name in self._candidates(ledger)}
            if meeting:
                meeting.agree("checkpoints in its folder", repr(candidates).encode)
        damage: list[str] = []
        for position, name in enumerate(candidates):
            if not candidates[name]:
                damage += [] if position else [f"{self._shown(name)} is missing"]
                continue
            try:
                self._restore_status = session.restore(ledger.path(name), request, live)
            except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                damage.append(str(error))
                self._damaged.add(name)
                live = session.live_graph()  # Undoing the attempt may have replaced objects.
                continue
            self._last_step = self._step()
            if damage:
                warn(
                    bullets(
                        f"resuming from {self._shown(name)}, because what is newer is not whole:",
                        damage,
                    )
                )
            return self._shown(name)
        if damage:
            heading = f"no checkpoint in {self._directory} is whole; empty it to start afresh:"
            raise CorruptCheckpointError(bullets(heading, damage))
        raise _FirstRun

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
        if self._interval is None:
            return None
        return int(self._step_counter() if callable(self._step_counter) else self._step_counter)

    def _ledger(self, storage: Storage | None = None) -> Ledger:
        ledger = Ledger(storage or self._storage, self._folder, self._first_preserved)
        ledger.best_mode = self._best_mode or ledger.best_mode
        ledger.keep_best = ledger.keep_best if self._keep_best is None else int(self._keep_best)
        return ledger

    def _shown(self, name: str) -> str:
        return pathnames.join(self._directory, name)

    def _is_there(self, ledger: Ledger, name: str) -> bool:
        inside = is_inside(self._storage, self._folder, name)
        return inside and run_folder.exists(self._storage, ledger.path(name))

    def _candidates(self, ledger: Ledger) -> list[str]:
        """Return the listed checkpoints, and then any others of our name; newest first."""
        subfolder, base = pathnames.split(self._name)
        ours = re.compile(rf"({re.escape(base)}-([0-9]+)){re.escape(INDEX_SUFFIX)}")
        with storage_errors(f"read {self._directory}"):
            found = map(ours.fullmatch, self._storage.names_in(ledger.path(subfolder)))
        numbered = sorted((int(m[2]), pathnames.join(subfolder, m[1])) for m in found if m)
        return list(dict.fromkeys(reversed([*(name for _, name in numbered), *ledger.listed])))

    def _whole(self, ledger: Ledger, saves: list[Save]) -> list[Save]:
        return [s for s in saves if s.name not in self._damaged and ledger.exists(s.name)]

    @contextlib.contextmanager
    def _recording(
        self, name: str, metric: float | None, options: CheckpointOptions
    ) -> Iterator[None]:
        storage = storage_for(self._folder, options)
        note = None
        try:
            with self._locked(storage) as ledger:
                for kept in sorted(self._kept_for_good):
                    ledger.preserve(kept)
                note = Save(name, time.time(), metric, True, ledger.index_time(name))
                ledger.write_notes([*ledger.notes, note])
            yield
        except BaseException:
            with contextlib.suppress(OSError), self._locked(storage) as ledger:
                if note and not ledger.committed(note):
                    ledger.write_notes([other for other in ledger.notes if other != note])
            raise
        with self._locked(storage) as ledger:
            self._rotate(ledger, Save(name, note.time, metric))

    @contextlib.contextmanager
    def _locked(self, storage: Storage) -> Iterator[Ledger]:
        with storage_errors(f"write to {self._directory}"):
            storage.make_folder(self._folder)
            with storage.lock(self._folder):
                yield self._ledger(storage)

    def _rotate(self, ledger: Ledger, new: Save) -> None:
        # A damaged save takes no place among those kept. Its files stay, for whoever can mend them.
        saves = [s for s in ledger.saves if s.name != new.name and s.name not in self._damaged]
        if ledger.exists(new.name):  # Another manager may have rotated it out already.
            saves.append(new)
        present = self._whole(ledger, saves)
        last = present[-self._max_to_keep :] if self._max_to_keep else present
        kept = {s.name for s in last + ranked(present, ledger.best_mode)[: ledger.keep_best]}
        doomed = []
        last_preserved = ledger.last_preserved
        for save in (save for save in saves if save.name not in kept):
            due = self._preserve_every and save.time - self._preserve_every >= last_preserved
            if due and save in present:
                last_preserved = save.time
            else:
                doomed.append(save)
        if doomed:
            # The new save is named before any goes, and those stay listed until they are gone.
            ledger.write_state(saves)
            for save in doomed:
                remove_bundle(ledger.storage, ledger.path(save.name))
        ledger.last_preserved = last_preserved
        ledger.saves = [save for save in present if save.name in kept]
        if ledger.saves:
            ledger.write_state(ledger.saves)
        ledger.write_notes(ledger.settled_notes(new))
