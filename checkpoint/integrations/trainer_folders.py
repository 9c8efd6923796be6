"""The `checkpoint-N` folders of transformers' Trainer: which to resume from, and which to keep."""

from __future__ import annotations

import fnmatch
import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from checkpoint.errors import CheckpointNotFoundError, CorruptCheckpointError, storage_errors, warn
from checkpoint.opener import opened
from checkpoint.options import CheckpointOptions
from checkpoint.runs.save_folder import SaveFolder
from checkpoint.support.phrases import bullets
from checkpoint.tools.verification import find_damage

STATE_FILE = "trainer_state.json"
_NAME = re.compile("checkpoint-([0-9]+)")
_STOCK_FILES = ("*.safetensors", "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth")


def folders_in(run: str, options: CheckpointOptions) -> list[SaveFolder]:
    """Return them with the highest step first."""
    beside = SaveFolder(os.path.join(run, "checkpoint"), options).siblings()
    found = [f for f in beside if _NAME.fullmatch(f.name) and os.path.isdir(f.path)]
    return sorted(found, key=lambda folder: -int(folder.name.partition("-")[2]))


def damage_in(folder: SaveFolder, options: CheckpointOptions) -> str | None:
    """Read all of a checkpoint, ours or the stock Trainer's. A storage error is no damage."""
    with storage_errors(f"read {folder.path}"):
        names = os.listdir(folder.path)
        paths = [folder.prefix]
        if not any(name.startswith(os.path.basename(folder.prefix) + ".") for name in names):
            try:  # The stock Trainer writes this file last.
                json.loads(Path(folder.path, STATE_FILE).read_bytes())
            except (FileNotFoundError, ValueError):
                return f"{folder.path} is half-written: it has no whole {STATE_FILE}"
            stock = (name for pattern in _STOCK_FILES for name in fnmatch.filter(names, pattern))
            paths = [os.path.join(folder.path, name) for name in stock]
    try:
        for path in paths:
            with opened(path, options) as source:
                for damage in find_damage(source, options):
                    return damage.cause
    except (CorruptCheckpointError, CheckpointNotFoundError) as error:
        return str(error)
    return None


def newest_whole(folders: list[SaveFolder], options: CheckpointOptions) -> SaveFolder | None:
    """Return None if no save was ever finished, so that the run must begin again."""
    problems, is_damaged = [], False
    for folder in folders:
        if folder.is_unfinished():
            problems.append(f"{folder.path} is half-written")
        elif damage := damage_in(folder, options):
            problems.append(damage)
            is_damaged = True
        else:
            if problems:
                heading = f"resuming from {folder.path}, because what is newer is not whole:"
                warn(bullets(heading, problems))
            return folder
    if is_damaged:
        heading = f"no checkpoint in {folders[0].parent} is whole; empty it to start afresh:"
        raise CorruptCheckpointError(bullets(heading, problems))
    warn(bullets("starting afresh, because no save was finished:", problems))
    return None


def rotate(
    new: SaveFolder,
    best: str | None,
    limit: int | None,
    passed_over: Collection[str],
    options: CheckpointOptions,
) -> None:
    """Keep what the stock Trainer would, but count no folder that is not whole."""
    kept = {new.name, os.path.basename(os.path.normpath(best or new.name))}
    folders = folders_in(new.parent, options)
    others = [folder for folder in folders if folder.name not in kept]
    room = (limit or 0) - (len(folders) - len(others))
    with storage_errors(f"read {new.parent}"):
        others.sort(key=lambda folder: -os.path.getmtime(folder.path))
    for folder in others if limit and limit > 0 else ():
        if folder.is_unfinished() and folder.path not in passed_over:
            continue  # It may be the next save, which has just been begun.
        if room > 0 and folder.path not in passed_over:
            room -= 1
        else:
            folder.remove()
