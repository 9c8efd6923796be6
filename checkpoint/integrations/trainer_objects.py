"""The Trainer's state as one prefix of our own objects, which is what an incremental save is."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import torch

from checkpoint.adapters.generators import GlobalRandomState
from checkpoint.api.checkpoint import Checkpoint
from checkpoint.api.checkpoint_reader import load_variable
from checkpoint.api.save_and_load import load
from checkpoint.errors import storage_errors, warn
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.integrations import peft_state
from checkpoint.integrations.trainer_ranks import from_all_ranks
from checkpoint.integrations.trainer_weights import is_sharded, unwrapped
from checkpoint.opening.opener import opened
from checkpoint.options import CheckpointOptions
from checkpoint.runs.save_folder import TRAINERS_STATE_FILE, SaveFolder


def is_joint(trainer: Any, options: CheckpointOptions) -> bool:
    return is_sharded(trainer.model) or bool(options.process_group)


def _has_adapters_only(trainer: Any) -> bool:
    return peft_state.is_peft_model(unwrapped(trainer)) and not is_sharded(trainer.model)


def state_of(trainer: Any, options: CheckpointOptions) -> dict[str, Any]:
    """Every rank must call this."""
    is_peft = _has_adapters_only(trainer)
    state = peft_state.state_of(unwrapped(trainer)) if is_peft else {"model": trainer.model}
    text = json.dumps(dataclasses.asdict(trainer.state), indent=2, sort_keys=True)
    # The Trainer keeps only rank 0's, which any number of ranks can resume from.
    state["trainer_state"] = from_all_ranks(text)[0] if is_joint(trainer, options) else text
    if trainer.args.save_only_model:
        return state
    # Slots are saved beside their parameters, which an adapter's state dict does not have.
    state["optimizer"] = trainer.optimizer.state_dict() if is_peft else trainer.optimizer
    state["scheduler"] = trainer.lr_scheduler
    state["rng_state"] = from_all_ranks(_random_state(trainer.args.device))
    if (scaler := getattr(trainer.accelerator, "scaler", None)) is not None:
        state["scaler"] = scaler
    return state


def load_model(trainer: Any, folder: SaveFolder, options: CheckpointOptions) -> None:
    if _has_adapters_only(trainer):
        parts = [name for name in peft_state.PARTS if name in _parts_of(folder, options)]
        state = load(folder.prefix, include=parts, options=options)
        peft_state.set_state(unwrapped(trainer), state, folder.path)
    else:
        Checkpoint(model=trainer.model).read(folder.prefix, options, include="model")


def load_optimizer(trainer: Any, folder: SaveFolder, options: CheckpointOptions) -> None:
    saved = _parts_of(folder, options)
    live = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    live["scaler"] = getattr(trainer.accelerator, "scaler", None)
    live = {name: obj for name, obj in live.items() if obj is not None and name in saved}
    # The model is there only so that slots find their parameters.
    beside = {} if _has_adapters_only(trainer) else {"model": trainer.model}
    if live:
        Checkpoint(**beside, **live).read(folder.prefix, options, include=list(live))
    else:
        warn(f"{folder.path} has only the model, so the optimizer starts afresh")


def load_random_state(trainer: Any, folder: SaveFolder, options: CheckpointOptions) -> None:
    if "rng_state" in _parts_of(folder, options):
        states = load(folder.prefix, include="rng_state", options=options)["rng_state"]
        if (rank := trainer.args.process_index) < len(states):
            _set_random_state(states[rank], trainer.args.device)
        else:
            warn(f"{folder.path} has no random state for rank {rank}")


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


def renew_state_file(folder: SaveFolder, options: CheckpointOptions) -> None:
    """The Trainer reads this file itself. It is only a copy of what was committed."""
    text = load_variable(folder.prefix, "trainer_state", options) + b"\n"
    path = os.path.join(folder.path, TRAINERS_STATE_FILE)
    with storage_errors(f"read {path}"), contextlib.suppress(FileNotFoundError):
        if Path(path).read_bytes() == text:
            return
    with committing_file(folder.storage, path) as file:
        file.write(0, text)
