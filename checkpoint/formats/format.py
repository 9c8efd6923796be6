"""`Format`: what the registry needs to know of a file format."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from checkpoint.errors import CorruptCheckpointError, UsageError
from checkpoint.formats.source import Source
from checkpoint.options import CheckpointOptions, sharding_option
from checkpoint.storage import Storage, pathnames
from checkpoint.tensor.tensors import Lazy

if TYPE_CHECKING:
    from checkpoint.values.decoder import Types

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

    @functools.cached_property
    def members(self) -> list[str]:
        """The names in the file if it is a zip archive."""
        if not self.head.startswith(b"PK\x03\x04"):
            return []
        from checkpoint.formats.common.archive import Archive

        with contextlib.closing(self.storage.open(self.path, fetch_whole=0)) as file:
            try:
                return list(Archive(file, self.storage).members)
            except CorruptCheckpointError:
                return []

    def holds(self, name: str) -> bool:
        """Tell whether the path is a folder with this file in it."""
        return not self.head and self.storage.is_file(pathnames.join(self.path, name))


class Export(NamedTuple):
    """Tensors to write, each of which knows its dtype and shape before it is loaded."""

    storage: Storage
    path: str
    tensors: Mapping[str, Lazy]
    options: CheckpointOptions
    metadata: Mapping[str, str]
    bit_types: Mapping[str, str]  # By key, the type whose bits a tensor of integers holds.
    nested_data: Callable[[Types], Any] | None = None  # Reads all of it, in the types given.


class Writer(NamedTuple):
    name: str  # What `convert` takes as its `format`.
    check: Callable[[Export], None]  # Raises if `write` would refuse. Loads no tensor.
    write: Callable[[Export], None]
    separator: str = "/"  # Joins the steps of a path into a name.
    holds_objects: bool = False  # Whether the object graph is written, and keys follow from it.
    holds_metadata: bool = False
    takes_nested_data: bool = False  # Whether it writes that in the place of named tensors.
    bit_types: Container[str] = ()  # The types beyond TensorFlow's that it has a name for.


class Format(NamedTuple):
    recognizes: Callable[[Candidate], bool]
    open: Callable[[Candidate], Source]
    # The endings of its file names, in lower case. They choose the writer, and find the file in a
    # folder, where an earlier one is preferred. Reading goes by them only if no content is known.
    suffixes: tuple[str, ...] = ()
    writers: tuple[Writer, ...] = ()
    # What the file is called in a model's folder. Such a name comes before any other file, and an
    # earlier one before a later one.
    usual_names: tuple[str, ...] = ()
    # Endings that find the file in a folder if nothing else does, and that mean no more than that.
    usual_suffixes: tuple[str, ...] = ()
    # For a format that is a folder: the files by which it is known, and which stand for it.
    markers: tuple[str, ...] = ()
    # For one whose markers are there before the commit: whether the save in a folder lacks that.
    # It is also given the folder of the run's step before, if there is one.
    is_unfinished: Callable[[Storage, str, str | None], bool] | None = None

    def fits_name(self, path: str) -> bool:
        return path.lower().endswith(self.suffixes)


def refuse_shards(options: CheckpointOptions, format: str) -> None:
    if option := sharding_option(options):
        raise UsageError(f"the format {format} is one file, so {option} cannot apply")


def library(name: str, extra: str, path: str) -> Any:
    """Import what a format needs. `name` is ours, never a file's."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UsageError(
            f'{path} needs the package {name}: pip install "trackable-checkpoint[{extra}]"'
        ) from None
