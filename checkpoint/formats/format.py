"""`Format`: what the registry needs to know of a file format."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
from collections.abc import Callable, Collection, Container, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from checkpoint.errors import CorruptCheckpointError, UsageError
from checkpoint.formats.source import Source
from checkpoint.options import CheckpointOptions, sharding_option
from checkpoint.storage import Storage, pathnames
from checkpoint.support.workers import Workers
from checkpoint.tensor import tensors
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array, Lazy

if TYPE_CHECKING:
    from checkpoint.graph.saved.saved_graph import SavedGraph
    from checkpoint.values.decoder import Types

_HEAD_SIZE = 512


class Candidate:
    """A path that formats are asked to recognize. It reads each thing about the path only once."""

    def __init__(self, storage: Storage, path: str, preferred_shard: int | None = None) -> None:
        self.storage = storage
        self.path = path
        self.preferred_shard = preferred_shard
        self.may_be_prefix = True  # False to pass over an index beside the file.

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

    @functools.cached_property
    def names(self) -> list[str]:
        """The names in the folder, or none if the path is no folder that can be listed."""
        is_folder = not self.head and self.storage.lists_folders
        is_folder = is_folder and self.storage.is_folder(self.path)
        return self.storage.names_in(self.path) if is_folder else []

    def holds(self, name: str) -> bool:
        """Tell whether the path is a folder with this file in it."""
        return not self.head and self.storage.is_file(pathnames.join(self.path, name))


class Objects(NamedTuple):
    """What a single file needs to hold an object graph, which is then one of its tensors."""

    python_values: Container[str]  # The keys of the scalars that were no tensors.
    further_names: Mapping[str, str]  # Each with its key. Only other libraries need them.
    is_live: bool  # Whether `save` was given them, so that `load` gives their own types back.
    is_flat: bool  # Whether they are only a dict of plain arrays, of which the names say it all.


class Unread:
    """Stands for a tensor in nested data, so that a writer can lay the file out before reading."""

    def __init__(self, key: str, tensor: Array | Lazy) -> None:
        self.key, self.tensor = key, tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(tensors.load(self.tensor, self.key), dtype)


class Export(NamedTuple):
    """Tensors to write, each of which knows its dtype and shape before it is loaded."""

    storage: Storage
    path: str
    tensors: Mapping[str, Array | Lazy]
    options: CheckpointOptions
    metadata: Mapping[str, str]
    tags: Mapping[str, Tag]  # By key, the type that a tensor had, if that is known.
    # Gives all of it in the given types, which get an `Unread` for each tensor of numbers.
    nested_data: Callable[[Types], Any] | None = None
    objects: Objects | None = None
    plan: Any = None  # What the writer's own `arrange` has worked out.

    def bit_type(self, key: str) -> str | None:
        """Return the type whose bits a tensor of integers holds. A recipe may have cast them."""
        name = key in self.tags and self.tags[key].bit_type
        return (
            name if name and str(tensors.dtype_of(self.tensors[key])).startswith("uint") else None
        )

    def workers(self) -> Workers:
        return Workers(self.options, self.storage.tuning.threads)


class Contents(NamedTuple):
    """A checkpoint before and after the edits of a conversion."""

    original: Source
    original_graph: SavedGraph
    source: Source
    graph: SavedGraph
    data_of: Callable[[int, Types], Any]  # Builds a node of the original as nested data.


class Graph(enum.Enum):
    """When a writer stores the object graph."""

    NEVER = enum.auto()
    OF_A_SAVE = enum.auto()  # A conversion gives only named tensors.
    IF_THERE_IS_ONE = enum.auto()  # Unless only weights are wanted.
    ALWAYS = enum.auto()  # The keys follow from it.


class Writer(NamedTuple):
    name: str  # What `convert` and `save` take as their `format`.
    check: Callable[[Export], None]  # Raises if `write` would refuse. Loads no tensor.
    write: Callable[[Export], None]
    separator: str = "/"  # Joins the steps of a path into a name.
    graph: Graph = Graph.NEVER
    is_prefix: bool = False  # Whether the path is only what the names of the files begin with.
    holds_metadata: bool = False
    takes_nested_data: bool = False  # Whether it writes that in the place of named tensors.
    bit_types: Container[str] = ()  # The types beyond TensorFlow's that it has a name for.
    suffixes: tuple[str, ...] = ()  # The endings that choose it, if its format has none.
    # The package whose own format this is. `save` chooses it for a value with such objects.
    package: str | None = None
    # For a model's folder, which has only weights: chooses and names the tensors of an `Export`.
    arrange: Callable[[Export, Contents], Export] | None = None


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
    # For one whose older releases wrote none of those: whether a folder is such a save.
    is_unmarked_save: Callable[[Storage, str], bool] | None = None
    # For one whose markers are there before the commit: whether the save in a folder lacks that.
    # It is also given the folder of the run's step before, if there is one.
    is_unfinished: Callable[[Storage, str, str | None], bool] | None = None
    # For a folder that has no one marker: given its names, the checkpoint that it stands for.
    # It raises `CheckpointNotFoundError` if the names show that the save is not all there.
    checkpoint_in: Callable[[Storage, str, Collection[str]], str | None] | None = None

    def fits_name(self, path: str) -> bool:
        return path.lower().endswith(self.suffixes)


def refuse_shards(options: CheckpointOptions, format: str) -> None:
    if option := sharding_option(options):
        raise UsageError(
            f'the format {format} is one file, so {option} cannot apply; "objects" has shards'
        )


def library(name: str, extra: str, path: str) -> Any:
    """Import what a format needs. `name` is ours, never a file's."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UsageError(
            f'{path} needs the package {name}: pip install "trackable-checkpoint[{extra}]"'
        ) from None
