"""The `checkpoint-N` folders of transformers' Trainer: which to resume from, and which to keep."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from pathlib import Path

from checkpoint.errors import CheckpointNotFoundError, CorruptCheckpointError, storage_errors
from checkpoint.integrations.trainer_files import (
    ADAPTER,
    ANY_SHARD,
    ANY_WEIGHTS,
    FSDP_OPTIMIZER,
    FSDP_WEIGHTS,
    OPTIMIZER,
    OTHER_STATE,
    SCHEDULER,
    SHARDED_OPTIMIZER,
    SHARDED_WEIGHTS,
    matches,
)
from checkpoint.opening.opener import opened
from checkpoint.options import CheckpointOptions
from checkpoint.runs import retention
from checkpoint.runs.listing import Listing
from checkpoint.runs.save_folder import TRAINERS_STATE_FILE, SaveFolder, is_of_the_prefix
from checkpoint.runs.saves import Save, State
from checkpoint.storage import storage_for
from checkpoint.tools.verification import find_damage

_WEIGHTS = (ANY_WEIGHTS, f"*/{ADAPTER}", ANY_WEIGHTS + ".index.json", FSDP_WEIGHTS, SHARDED_WEIGHTS)


def saves_in(run: str, options: CheckpointOptions) -> list[Save]:
    """Return them with the highest step first. Each has the path of its folder."""
    with storage_errors(f"read {run}"):
        saves = Listing(storage_for(run, options), run).step_folders("checkpoint-")
        there = (save for save in saves if save.state is not State.MISSING)
        return [save._replace(path=os.path.join(run, save.name)) for save in there]


def verify(folder: SaveFolder, options: CheckpointOptions, weights_only: bool = False) -> None:
    """Read all of a checkpoint, ours or the stock Trainer's, and raise if it is damaged."""
    with storage_errors(f"read {folder.path}"):
        has_objects = any(map(is_of_the_prefix, folder.storage.names_in(folder.path)))
        paths = [folder.prefix] if has_objects else _stock_files(Path(folder.path), weights_only)
    for path in paths:
        with opened(path, options) as source:
            if damage := find_damage(source, options):
                raise CorruptCheckpointError(damage[0].cause)


def _stock_files(folder: Path, weights_only: bool) -> list[str]:
    try:  # The stock Trainer writes this file last.
        json.loads((folder / TRAINERS_STATE_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        raise CorruptCheckpointError(
            f"{folder} is half-written: it has no whole {TRAINERS_STATE_FILE}"
        ) from None
    # The Trainer would go on with a new optimizer, and not say so.
    optimizer = min((path.name for path in folder.glob("optimizer*")), default=None)
    if (folder / SCHEDULER).exists() != bool(optimizer) and not weights_only:
        lost, left = (SCHEDULER, optimizer) if optimizer else (_optimizer_of(folder), SCHEDULER)
        raise CheckpointNotFoundError(
            f"{folder / lost} is missing. To go on from this folder with a new optimizer and "
            f"scheduler, remove {left} too"
        )
    patterns = _WEIGHTS if weights_only else _WEIGHTS + OTHER_STATE
    found = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    # A shard is read through its index, which also tells if one is missing.
    return [str(path) for path in found if not matches(path.name, ANY_SHARD)]


def _optimizer_of(folder: Path) -> str:
    beside = {FSDP_WEIGHTS: FSDP_OPTIMIZER, SHARDED_WEIGHTS: SHARDED_OPTIMIZER}
    return next((beside[name] for name in beside if (folder / name).exists()), OPTIMIZER)


def rotate(
    new: SaveFolder,
    best: str | None,
    limit: int | None,
    passed_over: Collection[str],
    options: CheckpointOptions,
) -> None:
    """Keep what the stock Trainer would, but count none of the folders that are not whole.

    `passed_over` has the paths of those that the resume found so.
    """
    if not limit or limit < 0:
        return
    protected = {new.name, os.path.basename(os.path.normpath(best or new.name))}
    saves = saves_in(new.parent, options)
    with storage_errors(f"read {new.parent}"):  # The Trainer goes by the folders' times.
        saves.sort(key=lambda save: -os.path.getmtime(save.path))
    kept, others = retention.split(saves, retention.named(protected))
    not_whole = {save.name for save in others if save.path in passed_over}
    broken, others = retention.split(others, retention.named(not_whole))
    # Any other unfinished folder may be the next save, which has just been begun.
    whole = [save for save in others if save.state is not State.UNFINISHED]
    _, surplus = retention.split(whole, retention.latest(max(limit - len(kept), 0)))
    for save in broken + surplus:
        new.sibling(save.name).remove()
