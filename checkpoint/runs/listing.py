"""Finding TensorFlow's checkpoints in a folder, by its state file or by their names."""

from __future__ import annotations

import contextlib
import re

from checkpoint.errors import CorruptCheckpointError, warn
from checkpoint.formats.bundle.index import DATA_SUFFIX, INDEX_SUFFIX, STATE_FILE
from checkpoint.formats.v1.shard_names import BESIDE_A_CHECKPOINT, V1_SHARD, has_footer, v1_files
from checkpoint.storage import Storage, pathnames
from checkpoint.storage.interface import DanglingLink
from checkpoint.storage.pathnames import is_url
from checkpoint.support.phrases import did_you_mean

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


_SAVED_MODEL_PREFIX = ("variables", "variables")


def is_folder(storage: Storage, path: str) -> bool:
    """Where folders cannot be listed, one is known by its state file or its SavedModel's index."""
    if storage.lists_folders:
        return storage.is_folder(path)
    marks = STATE_FILE, "/".join(_SAVED_MODEL_PREFIX) + INDEX_SUFFIX
    return any(storage.is_file(f"{path.rstrip('/')}/{mark}") for mark in marks)


def checkpoint_in(storage: Storage, folder: str) -> str | None:
    """Return the variables of a SavedModel, or the latest save of a run."""
    saved_model = pathnames.join(folder, *_SAVED_MODEL_PREFIX)
    in_saved_model = storage.is_file(saved_model + INDEX_SUFFIX)
    if in_saved_model and any(
        storage.is_file(pathnames.join(folder, n)) for n in SAVED_MODEL_FILES
    ):
        return saved_model
    return latest_in(storage, folder) or (saved_model if in_saved_model else None)


def exists(storage: Storage, prefix: str) -> bool:
    return storage.is_file(prefix + INDEX_SUFFIX) or bool(v1_files(storage, prefix))


def latest_in(storage: Storage, folder: str, state_name: str = STATE_FILE) -> str | None:
    """Return the checkpoint that the state file names or, failing that, the newest one there."""
    from checkpoint.runs.state_file import read_state

    problem = None
    try:
        state = read_state(storage, folder, state_name)
        if state and not listed_path(storage, folder, state.model_checkpoint_path):
            state = read_state(storage, folder, state_name)  # A manager may have just moved on.
    except CorruptCheckpointError as error:
        state, problem = None, str(error)
    found = None
    if state is not None:
        if latest := listed_path(storage, folder, state.model_checkpoint_path):
            return latest
        problem = (
            f"{pathnames.join(folder, state_name)} names {state.model_checkpoint_path!r}, "
            "which is not in the folder"
        )
        older = (listed_path(storage, folder, p) for p in state.all_model_checkpoint_paths[::-1])
        found = next(filter(None, older), None)
    elif problem is None and state_name != STATE_FILE:
        return None
    found = found or next(reversed(scan(storage, folder)), None)
    if found is None and not storage.is_file(
        pathnames.join(folder, *_SAVED_MODEL_PREFIX) + INDEX_SUFFIX
    ):
        storage.confirm_absence(folder)
    if problem:
        warn(f"{problem}; " + (f"using {found}" if found else "the folder has no checkpoint"))
    return found


def listed_path(storage: Storage, folder: str, listed: str) -> str | None:
    """Return the existing checkpoint that a state file's entry means, if there is one."""
    return next((p for p in meanings(folder, listed) if exists(storage, p)), None)


def meanings(folder: str, listed: str) -> list[str]:
    """Return what a state file's entry may mean, likeliest first. None is on another host.

    A file of that name in the folder comes first, so a copied run never reads its original.
    """
    if "\0" in listed:
        return []
    steps = [step for step in re.split(r"[/\\]", listed) if step != "."] or [""]
    paths = [pathnames.join(folder, steps[-1])] if steps[-1] else []
    foreign = is_url(listed) or listed.startswith(("//", "\\\\")) or re.match("[A-Za-z]:", listed)
    if len(steps) > 1 and not foreign:
        if steps[0] and ".." not in steps:
            paths.insert(0, pathnames.join(folder, *steps))
        elif not is_url(folder):
            paths.append(pathnames.join(folder, listed))
    return paths


def scan(storage: Storage, folder: str) -> list[str]:
    """Return the checkpoints in a folder, oldest first.

    Within one name the number in it decides, since copying a folder changes the files' times.
    """
    found: dict[str, float] = {}
    names = storage.names_in(folder)
    bundles = any(name.endswith(INDEX_SUFFIX) for name in names)
    for name in sorted(names):
        path = pathnames.join(folder, name)
        # A link that leads nowhere matters only if it has the name of a checkpoint.
        unrelated = () if name.endswith(INDEX_SUFFIX) else (DanglingLink,)
        with contextlib.suppress(FileNotFoundError, *unrelated):
            if name.endswith(INDEX_SUFFIX):
                prefix = path.removesuffix(INDEX_SUFFIX)
                if not name.startswith("._") and storage.is_file(path):  # "._": macOS metadata
                    found[prefix] = storage.modified(path)
            elif (
                (
                    storage.tuning.cheap_to_open or not bundles
                )  # Sniffing costs a request for each file.
                and not BESIDE_A_CHECKPOINT.search(name)
                and storage.is_file(path)
                and has_footer(storage, path)
            ):
                found[V1_SHARD.sub(r"-?????-of-\2", path)] = storage.modified(path)
    series = {path: re.sub("[0-9]+", "0", V1_SHARD.sub("", path)) for path in found}
    newest: dict[str, float] = {}
    for path, time in found.items():
        newest[series[path]] = max(time, newest.get(series[path], time))
    return sorted(found, key=lambda p: (newest[series[p]], series[p], _numbers(p)))


def _numbers(path: str) -> list[int]:
    return [int(digits) for digits in re.findall("[0-9]+", pathnames.basename(path))]


def explain_absence(storage: Storage, path: str) -> str:
    folder, name = pathnames.split(path)
    if not is_folder(storage, folder):
        return f"no checkpoint at {path}: the folder {folder} does not exist"
    names = storage.names_in(folder)
    if any(n.startswith(name) and DATA_SUFFIX.match(n, len(name)) for n in names):
        return f"no checkpoint at {path}: its data is there, but {name}{INDEX_SUFFIX} is missing"
    prefixes = [n.removesuffix(INDEX_SUFFIX) for n in names if n.endswith(INDEX_SUFFIX)]
    prefixes.sort(key=_numbers, reverse=True)
    return f"no checkpoint at {path}.{did_you_mean(name, prefixes or names)}"
