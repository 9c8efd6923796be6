"""`Format`: what the registry needs to know of a file format."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, NamedTuple

from checkpoint.errors import UsageError
from checkpoint.formats.source import Source
from checkpoint.storage import Storage
from checkpoint.tensor.tensors import Lazy

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions

_HEAD_SIZE = 512


class Candidate:
    """A path that formats are asked to recognize. It reads each thing about the path only once."""

    def __init__(self, storage: Storage, path: str, preferred_shard: int | None = None) -> None:
        self.storage = storage
        self.path = path
        self.preferred_shard = preferred_shard

    @functools.cached_property
    def head(self) -> bytes:
        """The first bytes of the file, or none if the path is no file."""
        if not self.storage.is_file(self.path):
            return b""
        with contextlib.closing(self.storage.open(self.path, fetch_whole=0)) as file:
            return file.read(0, min(file.size, _HEAD_SIZE))


class Export(NamedTuple):
    """Tensors to write, each of which knows its dtype and shape before it is loaded."""

    storage: Storage
    path: str
    tensors: Mapping[str, Lazy]
    options: CheckpointOptions
    metadata: Mapping[str, str]
    bit_types: Mapping[str, str]  # By key, the type whose bits a tensor of integers holds.


class Writer(NamedTuple):
    name: str  # What `convert` takes as its `format`.
    check: Callable[[Export], None]  # Raises if `write` would refuse. Loads no tensor.
    write: Callable[[Export], None]
    separator: str = "/"  # Joins the steps of a path into a name.
    holds_objects: bool = False  # Whether the object graph is written, and keys follow from it.
    holds_metadata: bool = False
    bit_types: Container[str] = ()  # The types beyond TensorFlow's that it has a name for.


class Format(NamedTuple):
    recognizes: Callable[[Candidate], bool]
    open: Callable[[Candidate], Source]
    # The endings of its file names, in lower case. They choose the writer, and find the file in a
    # folder, where an earlier one is preferred. Reading goes by them only if no content is known.
    suffixes: tuple[str, ...] = ()
    writers: tuple[Writer, ...] = ()

    def fits_name(self, path: str) -> bool:
        return path.lower().endswith(self.suffixes)


def refuse_shards(options: CheckpointOptions, format: str) -> None:
    if options.max_shard_size:
        raise UsageError(f"the format {format} is one file, so max_shard_size cannot apply")
