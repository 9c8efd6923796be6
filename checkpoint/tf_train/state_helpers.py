"""TensorFlow's functions for keeping a run folder by hand."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from checkpoint._proto.files_pb2 import CheckpointState
from checkpoint.errors import UsageError, storage_errors
from checkpoint.formats.bundle.commit import remove_bundle
from checkpoint.formats.bundle.index import INDEX_SUFFIX, STATE_FILE
from checkpoint.formats.v1 import shard_names
from checkpoint.options import CheckpointOptions
from checkpoint.runs.state_file import write_state
from checkpoint.storage import PathArg, path_text, pathnames, storage_for


def generate_checkpoint_state_proto(
    save_dir: PathArg,
    model_checkpoint_path: PathArg,
    all_model_checkpoint_paths: Iterable[PathArg] | None = None,
    all_model_checkpoint_timestamps: Sequence[float] | None = None,
    last_preserved_timestamp: float | None = None,
) -> CheckpointState:
    """Return a state file's content. If `save_dir` is relative, relative paths start from it."""
    folder, latest = os.fspath(save_dir), os.fspath(model_checkpoint_path)
    paths = [os.fspath(path) for path in all_model_checkpoint_paths or ()]
    if paths[-1:] != [latest]:
        paths.append(latest)
    times = all_model_checkpoint_timestamps or ()
    if times and len(times) != len(paths):
        raise UsageError(f"expected a timestamp for each of {len(paths)} paths, found {len(times)}")
    if _is_relative(folder):
        paths = [os.path.relpath(p, folder or ".") if _is_relative(p) else p for p in paths]
    return CheckpointState(
        model_checkpoint_path=paths[-1],
        all_model_checkpoint_paths=paths,
        all_model_checkpoint_timestamps=times,
        last_preserved_timestamp=last_preserved_timestamp,
    )


def _is_relative(path: str) -> bool:
    return not (os.path.isabs(path) or pathnames.is_url(path))


def update_checkpoint_state(
    save_dir: PathArg,
    model_checkpoint_path: PathArg,
    all_model_checkpoint_paths: Iterable[PathArg] | None = None,
    latest_filename: str | None = None,
    all_model_checkpoint_timestamps: Sequence[float] | None = None,
    last_preserved_timestamp: float | None = None,
    options: CheckpointOptions | None = None,
) -> None:
    """Replace a folder's state file."""
    state = generate_checkpoint_state_proto(
        save_dir,
        model_checkpoint_path,
        all_model_checkpoint_paths,
        all_model_checkpoint_timestamps,
        last_preserved_timestamp,
    )
    folder, name = path_text(save_dir or "."), latest_filename or STATE_FILE
    if pathnames.join(folder, state.model_checkpoint_path) == pathnames.join(folder, name):
        raise UsageError(f"{model_checkpoint_path} has the name of the state file; choose another")
    write_state(
        storage_for(folder, options),
        folder,
        state.all_model_checkpoint_paths,
        state.all_model_checkpoint_timestamps,
        state.last_preserved_timestamp,
        name,
    )


def checkpoint_exists(checkpoint_prefix: PathArg, options: CheckpointOptions | None = None) -> bool:
    """Tell whether there is a V2 or V1 checkpoint of this prefix."""
    return bool(get_checkpoint_mtimes([checkpoint_prefix], options))


def get_checkpoint_mtimes(
    checkpoint_prefixes: Iterable[PathArg], options: CheckpointOptions | None = None
) -> list[float]:
    """Return when each was written, in seconds. Those that do not exist are left out."""
    times = []
    for prefix in map(path_text, checkpoint_prefixes):
        storage = storage_for(prefix, options)
        with storage_errors(f"read {prefix}"):
            files = [prefix + INDEX_SUFFIX, *shard_names.v1_files(storage, prefix)]
            if found := next(filter(storage.is_file, files), None):
                times.append(storage.modified(found))
    return times


def remove_checkpoint(
    checkpoint_prefix: PathArg,
    checkpoint_format_version: int = 2,
    meta_graph_suffix: str = "meta",
    options: CheckpointOptions | None = None,
) -> None:
    """Delete a checkpoint's files, and the graph that TensorFlow 1 saved beside them."""
    if checkpoint_format_version not in (1, 2):
        raise UsageError(f"expected the format version 1 or 2, found {checkpoint_format_version!r}")
    prefix = path_text(checkpoint_prefix)
    storage = storage_for(prefix, options)
    with storage_errors(f"delete {prefix}"):
        files = [f"{shard_names.V1_SHARD.sub('', prefix)}.{meta_graph_suffix}"]
        if checkpoint_format_version == 2:
            remove_bundle(storage, prefix)
        else:
            shards = filter(storage.is_file, shard_names.v1_files(storage, prefix))
            files += (each for each in shards if shard_names.has_footer(storage, each))
        for path in filter(storage.is_file, files):
            storage.remove(path)
