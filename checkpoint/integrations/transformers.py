"""`class MyTrainer(CheckpointMixin, Trainer)`.

The Trainer's own `_save_checkpoint` still runs, with the methods that write its large files turned
off. What they would have written is then committed as one save in the same folder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from checkpoint.adapters.generators import GlobalRandomState
from checkpoint.adapters.pytorch import dtensor
from checkpoint.api.checkpoint import Checkpoint
from checkpoint.api.checkpoint_reader import load_variable
from checkpoint.api.save_and_load import load
from checkpoint.errors import (
    CheckpointError,
    UsageError,
    storage_errors,
    warn,
)
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.integrations import peft_state, trainer_folders, trainer_support
from checkpoint.integrations.data_writer import DataWriter
from checkpoint.opening.opener import opened
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.runs.resume import resume
from checkpoint.runs.save_folder import SaveFolder
from checkpoint.storage import absolute, path_text

__all__ = ["CheckpointMixin"]

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class _Run:
    """What the mixin keeps. It is apart from the Trainer's attributes, whose names may grow."""

    def __init__(self) -> None:
        self.writer = DataWriter()
        self.passed_over: set[str] = set()
        self.is_saving = False


class CheckpointMixin(_Base):  # type: ignore[misc]
    """Makes each of a Trainer's checkpoints one checksummed commit."""

    checkpoint_options: CheckpointOptions | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if trainer_support.stock_trainer() in cls.__mro__[: cls.__mro__.index(CheckpointMixin)]:
            raise UsageError(f"{cls.__name__}: CheckpointMixin must come before the Trainer")

    @functools.cached_property
    def __run(self) -> _Run:
        return _Run()

    def __folder(self, path: Any) -> SaveFolder:
        return SaveFolder.at(path, self.checkpoint_options)

    def __ours(self, path: Any) -> SaveFolder | None:
        return (
            folder if path is not None and (folder := self.__folder(path)).is_committed() else None
        )

    def __base_overrides(self, method: str) -> bool:
        """Such a class may save more than the Trainer does, so its method must still run."""
        stock = getattr(trainer_support.stock_trainer(), method)
        return getattr(super(), method).__func__ is not stock

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Like the Trainer's. A resume passes over the checkpoints that are not whole."""
        trainer_support.check_version()
        trainer_support.check_set_up(self)
        if resume_from_checkpoint:
            resume_from_checkpoint = self.__agreed(resume_from_checkpoint)
        try:
            return super().train(resume_from_checkpoint, *arguments, **keywords)
        finally:
            self.__run.writer.queue.close()

    def __agreed(self, wanted: Any) -> Any:
        """The ranks that save choose, and rank 0 tells all."""
        chosen: Any = None
        try:
            chosen = self.__choose(wanted) if self.args.should_save else None
        except CheckpointError as error:
            chosen = error
        choices = [
            choice for choice in _from_all_ranks((self.args.should_save, chosen)) if choice[0]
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
        options = self.checkpoint_options or DEFAULTS
        given = None if wanted is True else self.__folder(wanted)
        if given is None or given.is_unfinished():
            run = given.parent if given else absolute(path_text(self.args.output_dir))
            if not (saves := trainer_folders.saves_in(run, options)):
                return wanted  # The Trainer has its own words for this.
            folders = {save.name: self.__folder(os.path.join(run, save.name)) for save in saves}
            whole = resume(saves, lambda s: trainer_folders.verify(folders[s.name], options), run)
            passed = saves[: saves.index(whole)] if whole else saves
            self.__run.passed_over = {folders[save.name].path for save in passed}
            given = folders[whole.name] if whole else None
        elif os.path.isdir(given.path):
            trainer_folders.verify(given, options)
        if given and given.is_committed():
            _renew_state_file(given, options)
        return given and given.path

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **keywords: Any) -> None:
        run, options = self.__run, self.checkpoint_options or DEFAULTS
        name = f"checkpoint-{self.state.global_step}"
        folder = self.__folder(os.path.join(self._get_output_dir(trial=trial), name))
        run.writer.queue.wait()
        if self.args.should_save:
            folder.begin()
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            run.is_saving = True
            super()._save_checkpoint(model, trial, *arguments, **keywords)
        finally:
            run.is_saving, self.args.save_total_limit = False, limit
        state = self.__state()
        is_joint = _is_sharded(self.model) or options.process_group
        if is_joint:  # The Trainer keeps only rank 0's, which any number of ranks can resume from.
            state["trainer_state"] = _from_rank_0(state["trainer_state"])
        if self.args.should_save or is_joint:
            run.writer.save(state, folder.prefix, options)
        if self.args.should_save:
            run.passed_over.discard(folder.path)
            best, passed = self.state.best_model_checkpoint, frozenset(run.passed_over)
            rotate = functools.partial(trainer_folders.rotate, folder, best, limit, passed, options)
            run.writer.queue.then(folder.finish, folder.path)
            run.writer.queue.then(rotate, folder.path)

    def __unwrapped(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def __has_adapters_only(self) -> bool:
        return peft_state.is_peft_model(self.__unwrapped()) and not _is_sharded(self.model)

    def __state(self) -> dict[str, Any]:
        is_peft = self.__has_adapters_only()
        state = peft_state.state_of(self.__unwrapped()) if is_peft else {"model": self.model}
        state["trainer_state"] = json.dumps(
            dataclasses.asdict(self.state), indent=2, sort_keys=True
        )
        if self.args.save_only_model:
            return state
        # Slots are saved beside their parameters, which an adapter's state dict does not have.
        state["optimizer"] = self.optimizer.state_dict() if is_peft else self.optimizer
        state["scheduler"] = self.lr_scheduler
        state["rng_state"] = _from_all_ranks(_random_state(self.args.device))
        if (scaler := getattr(self.accelerator, "scaler", None)) is not None:
            state["scaler"] = scaler
        return state

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Like the Trainer's. During a save, it writes only the configuration and tokenizer."""
        if not self.__run.is_saving:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save:  # With these small files, exported weights make a whole model.
            model = self.__unwrapped()
            described = [getattr(model, "config", None), getattr(model, "generation_config", None)]
            if peft_state.is_peft_model(model):
                described = [next(iter(model.peft_config.values()))]
            for each in [*described, self.processing_class]:
                with contextlib.suppress(ValueError):  # It has settings that it calls invalid.
                    getattr(each, "save_pretrained", str)(output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.__base_overrides("_save_optimizer_and_scheduler") or not self.__run.is_saving:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if self.__base_overrides("_save_scaler") or not self.__run.is_saving:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.__base_overrides("_save_rng_state") or not self.__run.is_saving:
            super()._save_rng_state(output_dir)

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        self.__run.writer.queue.wait()  # The Trainer is about to read and delete checkpoints.
        self.accelerator.wait_for_everyone()
        return super()._finalize_training(*arguments, **keywords)

    def __load_model(self, folder: SaveFolder) -> None:
        options = self.checkpoint_options
        if self.__has_adapters_only():
            parts = [name for name in peft_state.PARTS if name in _parts_of(folder, options)]
            state = load(folder.prefix, include=parts, options=options)
            peft_state.set_state(self.__unwrapped(), state, folder.path)
        else:
            Checkpoint(model=self.model).read(folder.prefix, options, include="model")

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, *arguments: Any, **keywords: Any
    ) -> None:
        if folder := self.__ours(resume_from_checkpoint):
            self.__load_model(folder)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, *arguments, **keywords)

    def _load_best_model(self) -> None:
        if folder := self.__ours(self.state.best_model_checkpoint):
            self.__load_model(folder)
        else:
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        folder, options = self.__ours(checkpoint), self.checkpoint_options
        if folder:
            saved = _parts_of(folder, options)
            live = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
            live["scaler"] = getattr(self.accelerator, "scaler", None)
            live = {name: obj for name, obj in live.items() if obj is not None and name in saved}
            # The model is there only so that slots find their parameters.
            beside = {} if self.__has_adapters_only() else {"model": self.model}
            if live:
                Checkpoint(**beside, **live).read(folder.prefix, options, include=list(live))
            else:
                warn(f"{folder.path} has only the model, so the optimizer starts afresh")
        if not folder or self.__base_overrides("_load_optimizer_and_scheduler"):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        folder, options = self.__ours(checkpoint), self.checkpoint_options
        if not folder or self.__base_overrides("_load_rng_state"):
            super()._load_rng_state(checkpoint)
        if folder and "rng_state" in _parts_of(folder, options):
            states = load(folder.prefix, include="rng_state", options=options)["rng_state"]
            if self.args.process_index < len(states):
                _set_random_state(states[self.args.process_index], self.args.device)
            else:
                warn(f"{folder.path} has no random state for rank {self.args.process_index}")


def _is_sharded(model: Any) -> bool:
    # Between a forward pass and its backward pass, FSDP's parameters look whole.
    is_fsdp = any(cls.__name__ == "FSDPModule" for cls in type(model).__mro__)
    return is_fsdp or any(dtensor.local(each) is not each for each in model.parameters())


def _from_all_ranks(value: Any) -> list[Any]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def _from_rank_0(value: Any) -> Any:
    values = [value]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(values, 0)
    return values[0]


def _random_state(device: Any) -> dict[str, Any]:
    state = GlobalRandomState().get_state()
    if device.type not in ("cpu", "cuda"):
        state[device.type] = torch.get_device_module(device).get_rng_state().numpy()
    return state


def _set_random_state(state: dict[str, Any], device: Any) -> None:
    GlobalRandomState().set_state(state)
    if device.type != "cuda" and device.type in state:
        torch.get_device_module(device).set_rng_state(torch.from_numpy(state[device.type]))


def _parts_of(folder: SaveFolder, options: CheckpointOptions | None) -> set[str]:
    with opened(folder.prefix, options) as source:
        graph = source.graph()
    return set(graph.children[graph.root])


def _renew_state_file(folder: SaveFolder, options: CheckpointOptions) -> None:
    """The Trainer reads this file itself. It is only a copy of what was committed."""
    text = load_variable(folder.prefix, "trainer_state", options) + b"\n"
    path = os.path.join(folder.path, trainer_folders.STATE_FILE)
    with storage_errors(f"read {path}"), contextlib.suppress(FileNotFoundError):
        if Path(path).read_bytes() == text:
            return
    with committing_file(folder.storage, path) as file:
        file.write(0, text)
