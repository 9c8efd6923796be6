"""The `checkpoint` file of a run folder: a CheckpointState in protobuf text format."""

from __future__ import annotations

from collections.abc import Sequence

from checkpoint._proto.files_pb2 import CheckpointState
from checkpoint.errors import CorruptCheckpointError, UsageError, storage_errors
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.formats.bundle.index import STATE_FILE
from checkpoint.storage import Storage, pathnames
from checkpoint.support.phrases import is_text

MAX_STATE_SIZE = 1 << 24


def read_state(storage: Storage, folder: str, name: str = STATE_FILE) -> CheckpointState | None:
    """Return the state with its paths exactly as written, or None if there is no such file."""
    from google.protobuf import text_format

    path = pathnames.join(folder, name)
    with storage_errors(f"read {path}"):
        if not storage.is_file(path):
            return None
        data = storage.read_bytes(path, MAX_STATE_SIZE)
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
) -> None:
    """Record `paths`, oldest first and relative to `folder`."""
    from google.protobuf import text_format

    if not all(map(is_text, paths)):
        raise UsageError(f"a state file cannot name {paths[-1]!r}, which is not valid UTF-8")
    state = CheckpointState(
        model_checkpoint_path=paths[-1],
        all_model_checkpoint_paths=paths,
        all_model_checkpoint_timestamps=times,
        last_preserved_timestamp=last_preserved,
    )
    with committing_file(storage, pathnames.join(folder, STATE_FILE)) as file:
        file.write(0, text_format.MessageToString(state, as_utf8=True).encode())
