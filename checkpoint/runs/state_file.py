"""The `checkpoint` file of a run folder: a CheckpointState in protobuf text format."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from checkpoint._proto.files_pb2 import CheckpointState
from checkpoint.errors import CorruptCheckpointError, TooLargeError, UsageError, storage_errors
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.formats.bundle.index import STATE_FILE
from checkpoint.storage import Storage, pathnames
from checkpoint.support.phrases import is_text

MAX_STATE_SIZE = 1 << 24
_MAX_LINE = 1 << 16  # The parser needs a hundred times a line's length in memory.


def read_state(storage: Storage, folder: str, name: str = STATE_FILE) -> CheckpointState | None:
    """Return the state with its paths exactly as written, or None if there is no such file."""
    path = pathnames.join(folder, name)
    data = read_if_there(storage, path)
    return None if data is None else parse_state(data, path)


def read_if_there(storage: Storage, path: str, limit: int = MAX_STATE_SIZE) -> bytes | None:
    try:
        with storage_errors(f"read {path}"), contextlib.suppress(FileNotFoundError):
            return storage.read_bytes(path, limit) if storage.is_file(path) else None
    except TooLargeError as error:  # It is another file of that name, such as a model.
        raise CorruptCheckpointError(str(error)) from None
    return None


def parse_state(data: bytes, path: str) -> CheckpointState:
    from google.protobuf import text_format

    if max(map(len, data.splitlines()), default=0) > _MAX_LINE:
        raise CorruptCheckpointError(f"{path} has a line of over {_MAX_LINE:,} bytes, the limit")
    state = CheckpointState()
    try:
        text_format.Merge(data.decode("utf-8-sig"), state)
    except UnicodeDecodeError:
        raise CorruptCheckpointError(f"{path} is not a state file in UTF-8") from None
    except (text_format.ParseError, ValueError) as error:
        raise CorruptCheckpointError(f"{path} is not a valid state file: {error!s:.300}") from None
    if not state.model_checkpoint_path:
        raise CorruptCheckpointError(f"{path} is damaged: it has no model_checkpoint_path")
    return state


def write_state(
    storage: Storage,
    folder: str,
    paths: Sequence[str],
    times: Sequence[float] = (),
    last_preserved: float = 0.0,
    name: str = STATE_FILE,
) -> bytes:
    """Record `paths`, oldest first and relative to `folder`, and return the file's content."""
    if not is_text("".join(paths)):
        raise UsageError(f"a state file cannot name {paths[-1]!r}, which is not valid UTF-8")
    data = b"".join(
        [
            _line("model_checkpoint_path", paths[-1]),
            *map(_path_line, paths),
            *map(_time_line, times),
            _line("last_preserved_timestamp", last_preserved),
        ]
    )
    with committing_file(storage, pathnames.join(folder, name)) as file:
        file.write(0, data)
    return data


def _line(field: str, value: Any) -> bytes:
    from google.protobuf import text_format

    return text_format.MessageToString(CheckpointState(**{field: value}), as_utf8=True).encode()


# A manager that keeps everything writes the same lines again with each save.
@functools.lru_cache(maxsize=1 << 16)
def _path_line(path: str) -> bytes:
    return _line("all_model_checkpoint_paths", [path])


@functools.lru_cache(maxsize=1 << 16)
def _time_line(time: float) -> bytes:
    return _line("all_model_checkpoint_timestamps", [time])
