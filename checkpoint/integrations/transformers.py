"""`class MyTrainer(CheckpointMixin, Trainer)`."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from checkpoint.errors import CheckpointError, UsageError
from checkpoint.integrations import (
    patches,
    stock_files,
    trainer_folders,
    trainer_objects,
    trainer_saving,
    trainer_support,
    trainer_weights,
)
from checkpoint.integrations.trainer_ranks import from_all_ranks
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.runs.resume import resume
from checkpoint.runs.save_folder import SaveFolder

__all__ = ["CheckpointMixin"]

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class CheckpointMixin(_Base):  # type: ignore[misc]
    """Makes each of a Trainer's checkpoints one commit of its own files, with checksums."""

    checkpoint_options: CheckpointOptions | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if trainer_support.stock_trainer() in cls.__mro__[: cls.__mro__.index(CheckpointMixin)]:
            raise UsageError(f"{cls.__name__}: CheckpointMixin must come before the Trainer")

    @functools.cached_property
    def __run(self) -> trainer_saving.Run:
        return trainer_saving.Run()

    @property
    def __options(self) -> CheckpointOptions:
        return self.checkpoint_options or DEFAULTS

    def __folder(self, path: Any) -> SaveFolder:
        return SaveFolder.at(path, self.__options)

    def __with_objects(self, path: Any) -> SaveFolder | None:
        """Return the folder if it has our own objects in the place of the Trainer's files."""
        return folder if path and (folder := self.__folder(path)).is_incremental() else None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Like the Trainer's. A resume passes over the checkpoints that are not whole."""
        trainer_support.check_version()
        stock_files.check_options(self.__options)
        trainer_support.check_set_up(self, self.__options, bool(resume_from_checkpoint))
        self.__run.began = time.time()
        if resume_from_checkpoint:
            resume_from_checkpoint = self.__agreed(resume_from_checkpoint)
        is_path = isinstance(resume_from_checkpoint, str)
        self.__run.writer.start_run(self.__folder(resume_from_checkpoint) if is_path else None)
        try:
            return super().train(resume_from_checkpoint, *arguments, **keywords)
        finally:
            self.__run.wait()
            self.__run.writer.queue.close()

    def __agreed(self, wanted: Any) -> Any:
        """The ranks that save choose, and rank 0 tells all."""
        chosen: Any = None
        try:
            chosen = self.__choose(wanted) if self.args.should_save else None
        except CheckpointError as error:
            chosen = error
        choices = [
            choice for choice in from_all_ranks((self.args.should_save, chosen)) if choice[0]
        ]
        for _, choice in choices:
            if isinstance(choice, CheckpointError):
                raise choice
            if choice != choices[0][1]:
                raise UsageError(
                    f"one node would resume from {choices[0][1]}, another from {choice}"
                )
        return choices[0][1]

    def __choose(self, wanted: Any) -> Any:
        options = self.__options
        given = None if wanted is True else self.__folder(wanted)
        if given is None or given.is_unfinished():
            run = given.parent if given else self.__folder(self.args.output_dir).path
            if not (saves := trainer_folders.saves_in(run, options)):
                return wanted  # The Trainer has its own words for this.
            whole = resume(
                saves, lambda save: trainer_folders.verify(self.__folder(save.path), options), run
            )
            passed = saves[: saves.index(whole)] if whole else saves
            self.__run.passed_over = {save.path for save in passed}
            given = self.__folder(whole.path) if whole else None
        elif os.path.isdir(given.path):
            trainer_folders.verify(given, options)
        if given and given.is_incremental():
            trainer_objects.renew_state_file(given, options)
        return given and given.path

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        """Only the Trainer's own method is staged, so a subclass's code after it finds the save."""

        def staged(
            stock: Any, trainer: Any, model: Any, trial: Any, *more: Any, **named: Any
        ) -> None:
            stock_save = functools.partial(stock, trainer, model, trial, *more, **named)
            if trainer is self:
                trainer_saving.save(self, self.__run, self.__options, trial, stock_save)
            else:
                stock_save()

        with patches.in_this_thread(trainer_support.stock_trainer(), "_save_checkpoint", staged):
            super()._save_checkpoint(*arguments, **keywords)

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        self.__run.wait()  # The Trainer is about to read and delete checkpoints.
        self.accelerator.wait_for_everyone()
        return super()._finalize_training(*arguments, **keywords)

    def __load_model(self, path: str, load_as_stock: Callable[[], None]) -> None:
        if folder := self.__with_objects(path):
            trainer_objects.load_model(self, folder, self.__options)
        else:
            trainer_weights.load_weights(self, os.fspath(path), load_as_stock)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, *arguments: Any, **keywords: Any
    ) -> None:
        stock = super()._load_from_checkpoint
        path = resume_from_checkpoint
        self.__load_model(path, functools.partial(stock, path, *arguments, **keywords))

    def _load_best_model(self) -> None:
        best = self.__folder(self.state.best_model_checkpoint)
        if best.is_folder() and not best.is_incremental():  # The Trainer checks no checksum.
            trainer_folders.verify(best, self.__options, weights_only=True)
        self.__load_model(best.path, super()._load_best_model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if folder := self.__with_objects(checkpoint):
            trainer_objects.load_optimizer(self, folder, self.__options)
        super()._load_optimizer_and_scheduler(
            checkpoint
        )  # It passes over files that are not there.

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if folder := self.__with_objects(checkpoint):
            trainer_objects.load_random_state(self, folder, self.__options)
