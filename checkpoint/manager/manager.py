"""`CheckpointManager`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import attrs

from checkpoint.core import Checkpoint
from checkpoint.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UsageError,
    bullets,
    storage_errors,
    warn,
)
from checkpoint.formats import locate
from checkpoint.formats.commit import remove_bundle
from checkpoint.formats.index import INDEX_SUFFIX
from checkpoint.graph.unseen import HoldsNoState
from checkpoint.manager.ledger import Ledger, Save, is_inside, ranked
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.storage import PathArg, Storage, absolute, path_text, storage_for


class CheckpointManager(HoldsNoState):
    """Numbers the saves of `checkpoint` in `directory`, and deletes those no longer wanted.

    It keeps the last `max_to_keep` (None: all), the `keep_best` best by the metric given to
    `save`, and for good one every `keep_checkpoint_every_n_hours`. The folder is the only record,
    so managers in other processes, TensorFlow's included, can share it.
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
        best_mode: Literal["min", "max"] = "min",
        options: CheckpointOptions | None = None,
    ) -> None:
        for name, count in ("max_to_keep", max_to_keep), ("keep_best", keep_best):
            if count is not None and not (hasattr(count, "__index__") and count > 0):
                raise UsageError(f"{name}: expected a positive integer or None, found {count!r}")
        if best_mode not in ("min", "max"):
            raise UsageError(f'best_mode: expected "min" or "max", found {best_mode!r}')
        if checkpoint_interval is not None and (step_counter is None or type(step_counter) is int):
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
        self._keep_best = keep_best or 0
        self._best_mode = best_mode
        self._step_counter = step_counter
        self._interval = checkpoint_interval
        self._last_step = last_checkpoint_step
        self._init_fn = init_fn
        self._first_preserved = time.time() - 1
        self._damaged: set[str] = set()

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
        best = self._ranked([save for save in ledger.saves if ledger.exists(save.name)])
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
        step = self._step()
        if step is not None and self._last_step is not None:
            due = step >= self._last_step + (self._interval or 0)
            if step == self._last_step or (check_interval and not due):
                return None
        try:
            score = None if metric is None else float(metric)
            number = None if checkpoint_number is None else int(checkpoint_number)
        except (TypeError, ValueError):
            raise UsageError(
                f"expected numbers, found metric {metric!r} and number {checkpoint_number!r}"
            ) from None
        chosen = options or self._options

        def write(counter: int) -> str:
            name = f"{self._name}-{counter if number is None else number}"
            recording = functools.partial(self._recording, name, score, chosen)
            self._checkpoint._write(os.path.join(self._folder, name), chosen, recording)
            return self._shown(name)

        prefix = self._checkpoint._counting(write)
        self._last_step = step
        return prefix

    def restore_or_initialize(self) -> str | None:
        """Restore the newest whole checkpoint and return its prefix, or call `init_fn` if none."""
        self.sync()
        ledger = self._ledger()
        options = attrs.evolve(self._options, verify_first=True)
        damage: list[str] = []
        for position, name in enumerate(self._candidates(ledger)):
            if not self._is_there(ledger, name):
                damage += [] if position else [f"{self._shown(name)} is missing"]
                continue
            try:
                self._checkpoint._restore_whole(ledger.path(name), options)
            except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                damage.append(str(error))
                self._damaged.add(name)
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
        if self._init_fn is not None:
            self._init_fn()
        return None

    def sync(self) -> None:
        """Wait for a background save and its rotation, and raise its failure."""
        self._checkpoint.sync()

    def _step(self) -> int | None:
        if self._interval is None:
            return None
        return int(self._step_counter() if callable(self._step_counter) else self._step_counter)

    def _ledger(self) -> Ledger:
        return Ledger(self._storage, self._folder, self._first_preserved)

    def _shown(self, name: str) -> str:
        return os.path.join(self._directory, name)

    def _is_there(self, ledger: Ledger, name: str) -> bool:
        inside = is_inside(self._storage, self._folder, name)
        return inside and locate.exists(self._storage, ledger.path(name))

    def _candidates(self, ledger: Ledger) -> list[str]:
        """Return the listed checkpoints, and then any others of our name; newest first."""
        subfolder, base = os.path.split(self._name)
        ours = re.compile(rf"({re.escape(base)}-([0-9]+)){re.escape(INDEX_SUFFIX)}")
        with storage_errors(f"read {self._directory}"):
            found = map(ours.fullmatch, self._storage.names_in(ledger.path(subfolder)))
        numbered = sorted((int(m[2]), os.path.join(subfolder, m[1])) for m in found if m)
        return list(dict.fromkeys(reversed([*(name for _, name in numbered), *ledger.listed])))

    def _ranked(self, saves: list[Save]) -> list[Save]:
        return ranked([save for save in saves if save.name not in self._damaged], self._best_mode)

    @contextlib.contextmanager
    def _recording(
        self, name: str, metric: float | None, options: CheckpointOptions
    ) -> Iterator[None]:
        storage = storage_for(self._folder, options)
        with self._locked(storage) as ledger:
            save = Save(name, time.time(), metric, unfinished=not ledger.exists(name))
            ledger.write_notes([*ledger.notes, save])
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError), self._locked(storage) as ledger:
                if not (save.unfinished and ledger.exists(name)):
                    ledger.write_notes([n for n in ledger.notes if n.time != save.time])
            raise
        self._damaged.discard(name)
        with self._locked(storage) as ledger:
            self._rotate(ledger, attrs.evolve(save, unfinished=False))

    @contextlib.contextmanager
    def _locked(self, storage: Storage) -> Iterator[Ledger]:
        with storage_errors(f"write to {self._directory}"):
            storage.make_folder(self._folder)
            with storage.lock(self._folder):
                ledger = Ledger(storage, self._folder, self._first_preserved)
                ledger.best_mode = self._best_mode
                yield ledger

    def _rotate(self, ledger: Ledger, new: Save) -> None:
        saves = [*(save for save in ledger.saves if save.name != new.name), new]
        present = [save for save in saves if ledger.exists(save.name)]
        wanted = present[-self._max_to_keep :] if self._max_to_keep else present
        names = {save.name for save in wanted + self._ranked(present)[: self._keep_best]}
        ledger.saves = [save for save in present if save.name in names]
        if new.name not in names:  # Another manager has already listed it and moved on.
            saves.remove(new)
        doomed = []
        last_preserved = ledger.last_preserved
        for save in (save for save in saves if save.name not in names):
            due = self._preserve_every and save.time - self._preserve_every >= last_preserved
            if due and save in present and save.name not in self._damaged:
                last_preserved = save.time
            else:
                doomed.append(save)
        if doomed:
            # The new save is named before any goes, and those stay listed until they are gone.
            ledger.write_state(saves)
            for save in doomed:
                remove_bundle(ledger.storage, ledger.path(save.name))
        ledger.last_preserved = last_preserved
        if ledger.saves:
            ledger.write_state(ledger.saves)
        ledger.write_notes(ledger.settled_notes(new))
