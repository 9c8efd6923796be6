"""What a path stands for: a prefix, a file, a pattern of V1 shards, or a save in a folder."""

from __future__ import annotations

import re

from checkpoint.errors import CheckpointNotFoundError
from checkpoint.formats import registry
from checkpoint.formats.bundle.index import (
    DATA_SUFFIX,
    INDEX_SUFFIX,
    SAVED_MODEL_PREFIX,
    STATE_FILE,
)
from checkpoint.formats.common.model_shards import RANK_SHARD, whole_of
from checkpoint.formats.v1 import shard_names
from checkpoint.runs.state_paths import exists, is_another_programs
from checkpoint.storage import Storage, pathnames
from checkpoint.support.phrases import did_you_mean, natural

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_OF_A_RANK = re.compile(rf".*\.distcp|{RANK_SHARD.pattern}")


def resolve(storage: Storage, path: str, may_be_prefix: bool = True) -> str:
    """Return the prefix, file or pattern of V1 shards that `path` stands for.

    A prefix comes before a file of the same name, so a path that a save returns means that save.
    """
    if may_be_prefix and storage.is_file(path + INDEX_SUFFIX):
        return path
    # A web server may answer a folder's address with a page, which then looks like a file.
    if storage.is_file(path) and (storage.lists_folders or not _is_folder(storage, path)):
        return _resolve_file(storage, path)
    if _is_folder(storage, path):
        return resolve_folder(storage, path)
    for pattern in (path, path + "-?????-of-?????"):
        if shard_names.v1_files(storage, pattern):
            return pattern
    raise CheckpointNotFoundError(_explain_absence(storage, path))


def is_hidden_by_another_index(storage: Storage, path: str) -> bool:
    """Tell whether `path` is a file or folder that only another program's .index makes a prefix."""
    index = path + INDEX_SUFFIX
    if not (storage.is_file(index) and (storage.is_file(path) or storage.is_folder(path))):
        return False
    return is_another_programs(storage, index, storage.names_in(pathnames.dirname(path)))


def _is_folder(storage: Storage, path: str) -> bool:
    """Where folders cannot be listed, one is known by its state file or its SavedModel's index."""
    if storage.lists_folders:
        return storage.is_folder(path)
    marks = STATE_FILE, "/".join(SAVED_MODEL_PREFIX) + INDEX_SUFFIX
    return any(storage.is_file(f"{path.rstrip('/')}/{mark}") for mark in marks)


def resolve_folder(storage: Storage, folder: str) -> str:
    from checkpoint.opening import folders  # Opening a prefix starts faster without it.

    return folders.checkpoint_in(storage, folder)


def _resolve_file(storage: Storage, path: str) -> str:
    folder, name = pathnames.split(path)
    prefix = shard_names.BESIDE_A_CHECKPOINT.sub("", path)
    if prefix != path and exists(storage, prefix):
        return prefix
    if DATA_SUFFIX.search(path):
        raise CheckpointNotFoundError(
            f"{prefix}{INDEX_SUFFIX} is missing, and {name} cannot be read without it"
        )
    # Looking at the name first spares most calls the import of every format.
    if (name.startswith((".", "_")) and name in registry.markers()) or (
        name.endswith(".distcp") and registry.is_marked(storage, folder)
    ):
        return folder or "."
    if _OF_A_RANK.fullmatch(name) and storage.lists_folders:
        whole = registry.checkpoint_among(storage, folder or ".", storage.names_in(folder))
        return whole or path
    if name not in (*_SAVED_MODEL_FILES, STATE_FILE) or shard_names.has_footer(storage, path):
        return whole_of(storage, path)
    variables = pathnames.join(folder, *SAVED_MODEL_PREFIX)
    is_saved_model = name != STATE_FILE and storage.is_file(variables + INDEX_SUFFIX)
    return variables if is_saved_model else resolve_folder(storage, folder)


def _explain_absence(storage: Storage, path: str) -> str:
    folder, name = pathnames.split(path)
    if not _is_folder(storage, folder):
        return f"no checkpoint at {path}: the folder {folder} does not exist"
    names = storage.names_in(folder)
    if any(n.startswith(name) and DATA_SUFFIX.match(n, len(name)) for n in names):
        return f"no checkpoint at {path}: its data is there, but {name}{INDEX_SUFFIX} is missing"
    prefixes = [n.removesuffix(INDEX_SUFFIX) for n in names if n.endswith(INDEX_SUFFIX)]
    prefixes.sort(key=natural, reverse=True)
    return f"no checkpoint at {path}.{did_you_mean(name, prefixes or names)}"
