"""Looking into a checkpoint without any live objects."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Self

from checkpoint.errors import TensorNotFoundError, UsageError, storage_errors
from checkpoint.formats.bundle.index import STATE_FILE
from checkpoint.formats.common import wire
from checkpoint.formats.source import Source
from checkpoint.opening import opener
from checkpoint.opening.opener import opened
from checkpoint.runs import state_paths
from checkpoint.storage import PathArg, path_text, pathnames, storage_for
from checkpoint.support.phrases import printable
from checkpoint.support.summary import Summary
from checkpoint.tensor import regions
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.tensors import describe

if TYPE_CHECKING:
    from checkpoint._proto.files_pb2 import CheckpointState
    from checkpoint._proto.graph_pb2 import TrackableObjectGraph
    from checkpoint.options import CheckpointOptions


_ENUM_NAMES = {"float16": "DT_HALF", "float32": "DT_FLOAT", "float64": "DT_DOUBLE"}


def _as_key(name: str | bytes) -> str:
    return wire.key_text(name) if isinstance(name, bytes) else name


class CheckpointReader:
    """Reads tensors by key, always from the save that was there when it was opened."""

    def __init__(self, source: Source, options: CheckpointOptions | None, owned: bool) -> None:
        self._source = source
        self._options = options
        self._owned = owned
        self._closed = False

    @property
    def path(self) -> str:
        """The prefix, or the V1 file or pattern, that was opened."""
        return self._source.path

    def has_tensor(self, name: str | bytes) -> bool:
        """Tell whether the checkpoint has a tensor with this key."""
        return self._source.find(_as_key(name)) is not None

    def debug_string(self) -> bytes:
        """Return a line for each tensor, such as `dense/kernel (DT_FLOAT) [2,6]`."""
        lines = (
            f"{name} ({_ENUM_NAMES.get(info.dtype.name, 'DT_' + info.dtype.name.upper())}) "
            f"[{','.join(map(str, info.shape))}]\n"
            for name, info in sorted(self._source.tensors.items())
        )
        return wire.key_bytes("".join(lines))

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """Return the shape of each tensor, by key."""
        return {name: list(info.shape) for name, info in self._source.tensors.items()}

    def get_variable_to_dtype_map(self) -> dict[str, DType]:
        """Return the dtype of each tensor, by key."""
        return {name: info.dtype for name, info in self._source.tensors.items()}

    def get_tensor(self, name: str | bytes) -> Any:
        """Return an array; for a scalar, a numpy scalar or bytes."""
        return self._read(_as_key(name), None)[()]

    def get_slice(self, name: str | bytes, index: Any) -> Any:
        """Return what `get_tensor(name)[index]` would, for slices, integers and `...`."""
        name = _as_key(name)
        try:
            box, rest = regions.split_index(index, self._source.info(name).shape)
        except UsageError as error:
            raise UsageError(f"{self.path}: tensor {name!r}: {error}") from None
        return self._read(name, box)[rest][()]

    def _read(self, name: str, box: regions.Box | None) -> Any:
        if self._closed:
            raise UsageError(f"the reader of {self.path} is closed")
        return self._source.read_many([(name, box)], self._source.workers(self._options))[0]

    def close(self) -> None:
        """Release the files now. Dropping the reader does so too."""
        self._closed = True
        if self._owned:
            self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return self._summary().as_text()

    def _repr_html_(self) -> str:
        return self._summary().as_html()

    def _summary(self) -> Summary:
        infos = self._source.tensors
        rows = [
            (describe(i.dtype, i.shape), printable(k))
            for k, i in itertools.islice(infos.items(), 30)
        ]
        rows += [("", f"and {len(infos) - len(rows):,} more")] * (len(infos) > len(rows))
        return Summary(printable(f"{self.path}: {len(infos):,} tensors"), rows)


def load_checkpoint(
    ckpt_dir_or_file: PathArg,
    options: CheckpointOptions | None = None,
    *,
    preferred_shard: int | None = None,
) -> CheckpointReader:
    """Open a checkpoint. Of a sharded V1 checkpoint, `preferred_shard` is opened first."""
    source = opener.open_source(ckpt_dir_or_file, options, preferred_shard)
    return CheckpointReader(source, options, not isinstance(ckpt_dir_or_file, opener.OpenPrefix))


def list_variables(
    ckpt_dir_or_file: PathArg, options: CheckpointOptions | None = None
) -> list[tuple[str, list[int]]]:
    """Return each key with its shape, sorted."""
    with load_checkpoint(ckpt_dir_or_file, options) as reader:
        return sorted(reader.get_variable_to_shape_map().items())


def load_variable(
    ckpt_dir_or_file: PathArg, name: str, options: CheckpointOptions | None = None
) -> Any:
    """Return the tensor with this key, or the tensor or plain value at this object path."""
    with opened(ckpt_dir_or_file, options) as source:
        name = _as_key(name)
        if name.endswith(":0") and source.find(name) is None:  # As TensorFlow names a variable.
            name = name.removesuffix(":0")
        if source.find(name) is None:
            from checkpoint.catalog.lookup import locate
            from checkpoint.values.loaded_types import LoadedTypes  # Keys need none of this.

            try:
                name, is_plain, value = locate(source, name, LoadedTypes("numpy", False, ()))
            except UsageError as error:
                raise TensorNotFoundError(f"{source.path}: {error}") from None
            if is_plain:
                return value
        return CheckpointReader(source, options, owned=False).get_tensor(name)


def object_metadata(
    save_path: PathArg, options: CheckpointOptions | None = None
) -> TrackableObjectGraph:
    """Return the object graph of a checkpoint."""

    with opened(save_path, options) as source:
        proto = source.graph_proto()
        if proto is None:
            raise TensorNotFoundError(
                f"{source.path} has no object graph: it is a name-based checkpoint, "
                "which list_variables describes"
            )
        return proto


def latest_checkpoint(
    checkpoint_dir: PathArg,
    latest_filename: str | None = None,
    options: CheckpointOptions | None = None,
) -> str | None:
    """Return the newest save of a run, which reading its folder gives too, or None."""
    from checkpoint.opening.folders import latest_in

    given = path_text(checkpoint_dir or ".")
    folder, query = pathnames.split_query(given)
    with storage_errors(f"read {folder}"):
        storage = storage_for(given, options)
        found = latest_in(storage, folder, latest_filename or STATE_FILE)
        if found is None:  # The caller is about to start afresh.
            storage.confirm_absence(folder)
    return found and found + query


def get_checkpoint_state(
    checkpoint_dir: PathArg,
    latest_filename: str | None = None,
    options: CheckpointOptions | None = None,
) -> CheckpointState | None:
    """Return a folder's state file with its paths made usable from here, or None if it has none."""
    from checkpoint.runs.state_file import read_state

    folder = path_text(checkpoint_dir or ".")
    storage = storage_for(folder, options)
    folder, query = pathnames.split_query(folder)

    def usable(listed: str) -> str:
        meanings = state_paths.meanings(folder, listed) or [pathnames.join(folder, "")]
        return (state_paths.listed_path(storage, folder, listed) or meanings[0]) + query

    with storage_errors(f"read {folder}"):
        state = read_state(storage, folder, latest_filename or STATE_FILE)
        if state is not None:
            state.model_checkpoint_path = usable(state.model_checkpoint_path)
            paths = state.all_model_checkpoint_paths
            paths[:] = list(map(usable, paths))
    return state
