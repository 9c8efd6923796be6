"""`save` and `load`: nested data to one file and back, with no `Checkpoint` to build."""

from __future__ import annotations

import contextlib
import contextvars
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint.adapters.pytrees import deep_copy
from checkpoint.api.checkpoint import Checkpoint, prefix_destination
from checkpoint.api.session import Destination, Given, session_of, set_given, view_of
from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.data_graph import Flatten, data_graph, mark_modules
from checkpoint.catalog.nested_data import nested_data
from checkpoint.errors import UnsavableError, UsageError
from checkpoint.formats.bundle.series import of_function
from checkpoint.formats.common.weight_map import is_index
from checkpoint.formats.format import Graph, Writer, library
from checkpoint.formats.source import Source
from checkpoint.graph.live import builtin
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.view import LiveGraph
from checkpoint.graph.saved.selection import Patterns, Selection
from checkpoint.opening.opener import BEFORE_OPENING, opened
from checkpoint.opening.rank_view import for_this_rank
from checkpoint.options import (
    DEFAULTS,
    CheckpointOptions,
    refuse_trainable_only,
    sharding_option,
)
from checkpoint.protocol.adapter import Adapted
from checkpoint.protocol.registry import frameworks
from checkpoint.saving.export import writer_for_value
from checkpoint.storage import PathOrFile, path_or_file
from checkpoint.storage.file_objects import FileObjectPath
from checkpoint.support.cleanup import guarded
from checkpoint.tensor.tag import Tag
from checkpoint.values.faithful_types import FaithfulTypes
from checkpoint.values.loaded_types import LoadedTypes
from checkpoint.values.survey import packages_of, survey
from checkpoint.values.traits import SURVEY
from trackable import Trackable


class DataCheckpoint(Checkpoint):
    """Writes `root` as the root of the graph, with nothing attached and no plain value left out."""

    def __init__(self) -> None:
        set_given(self, Given(has_root=True))

    def hold(self, value: Any) -> None:
        vars(self)["root"] = _as_root(value)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return {}


def _as_root(value: Any) -> Any:
    lister = Lister()
    if id(value) in SURVEY.get().whole:
        return Adapted(value, builtin.PLAIN_VALUE)
    if isinstance(value, np.ndarray) and (not value.ndim or value.dtype.kind in "UTO"):
        return Adapted(value, builtin.PLAIN_VALUE)  # Alone in a file, it would lose its type.
    if not isinstance(value, dict | list | tuple) or lister.adapter_of(type(value)):
        return value
    # The items of a dict get nodes of their own, so that a `Checkpoint` can take each by name.
    has_names = isinstance(value, dict) and all(type(key) is str for key in value)
    if lister.is_plain(value) and not (has_names and lister.has_plain_values(value)):
        return Adapted(value, builtin.PLAIN_VALUE)
    return Adapted(value, builtin.container_adapter(value, "keep"))


# It holds the snapshot of a background save, and orders the saves and reads that follow one.
_background = DataCheckpoint()


def save(
    value: Any,
    path: PathOrFile,
    options: CheckpointOptions | None = None,
    *,
    format: str | None = None,
) -> str:
    """Write any nesting of containers, tensors and plain values as one file, and return its path.

    The format follows from the name's ending, or else from the tensors. `format` overrides that.
    """
    if _is_destination(value) and not _is_destination(path):
        raise UsageError("the arguments are swapped: the order is save(value, path)")
    target, chosen = path_or_file(path), options or DEFAULTS
    refuse_trainable_only(chosen)
    context, found = contextvars.copy_context(), survey(value, Lister())
    context.run(SURVEY.set, found)
    writer = writer_for_value(target, format, _packages_in(value, found.packages))
    _check_destination(target, writer, chosen)
    _wait_for_background()
    holder = _background if chosen.enable_async else DataCheckpoint()
    BEFORE_OPENING.update([_wait_for_background] if chosen.enable_async else [])
    session = session_of(holder)

    def choose() -> Destination:
        if writer.graph is Graph.ALWAYS:
            destination = prefix_destination(target, chosen)
            return destination._replace(series=lambda _, prefix: of_function(prefix))
        return Destination(target, writer=writer)

    def write() -> None:
        holder.hold(value)
        try:
            session.save(chosen, choose)
        finally:
            holder.hold(None)

    context.run(session.in_turn, write)
    return str(target)


def _is_destination(given: Any) -> bool:
    is_file = hasattr(given, "write") and hasattr(given, "flush")
    return is_file or isinstance(given, str | bytes | os.PathLike)


def _packages_in(value: Any, surveyed: frozenset[str]) -> frozenset[str]:
    """The survey does not look into a `Trackable`."""
    if Trackable.__module__.partition(".")[0] not in surveyed:
        return surveyed
    holder = DataCheckpoint()
    holder.hold(value)
    return surveyed | packages_of(LiveGraph(view_of(holder)).unchecked_walk().objects)


def _check_destination(target: str, writer: Writer, options: CheckpointOptions) -> None:
    is_one_file = not writer.is_prefix and writer.graph is not Graph.NEVER
    if isinstance(target, FileObjectPath) and (options.enable_async or not is_one_file):
        what = "enable_async" if is_one_file else f"the format {writer.name}"
        raise UsageError(f"{target}: {what} needs a path, and not a file object")
    option = "incremental" if options.incremental else sharding_option(options)
    if option and is_one_file and not is_index(target):
        raise UsageError(f'{target} is one file, so {option} cannot apply; give format="objects"')


def _wait_for_background() -> None:
    if not session_of(_background).queue.is_this_thread():  # A write callback runs on that.
        _background.sync()


def sync() -> None:
    """Wait for a background `save`, raise its failure, and free its snapshot."""
    session = session_of(_background)
    session.in_turn(session.queue.close)


@guarded
def load(
    path: PathOrFile,
    map_location: Any = None,
    *,
    mmap: bool | None = False,
    weights_only: bool | None = True,
    framework: str | None = None,
    like: Any = None,
    include: Patterns = None,
    exclude: Patterns = None,
    options: CheckpointOptions | None = None,
) -> Any:
    """Return a checkpoint of any format as nested data.

    No code that the file names is run, whatever `weights_only` says. With `mmap` the tensors are
    private views of the verified file. With `like`, return a copy of that with the saved values.
    """
    known = ["numpy", *(name for name, each in frameworks().items() if each.has_tensors)]
    if framework not in (None, *known):
        raise UsageError(f"framework: expected one of {', '.join(known)}, found {framework!r}")
    if isinstance(map_location, CheckpointOptions):
        raise UsageError("the second argument of load is map_location; give these as options=")
    if like is not None:
        given = {"framework": framework, "map_location": map_location, "mmap": mmap}
        for name in filter(given.get, given):
            raise UsageError(f"`like` decides the types and the memory, so `{name}` cannot apply")
        return _loaded_like(path, like, include, exclude, options)
    if framework:
        library(framework, framework, f"Loading {path_or_file(path)}")

    def types(source: Source, tags: list[Tag]) -> LoadedTypes:
        is_installed = bool(source.package and importlib.util.find_spec(source.package))
        wanted = framework or (source.package if is_installed and source.is_converted else None)
        has_own_types = source.is_native or is_installed
        if not (wanted or has_own_types or str(map_location) in ("None", "cpu")):
            raise UsageError(
                f"{source.path} gives numpy arrays, which map_location cannot move; name the "
                "tensors that you want with framework="
            )
        return FaithfulTypes(wanted, has_own_types, tags, map_location, bool(mmap))

    return loaded(path, types, Selection(include, exclude), options, mmap=bool(mmap))


def _loaded_like(
    path: PathOrFile,
    like: Any,
    include: Patterns,
    exclude: Patterns,
    options: CheckpointOptions | None,
) -> Any:
    target = Checkpoint(root=deep_copy(like))
    context = contextvars.copy_context()
    # What `save` stores in one piece, such as a sparse tensor, is restored in one piece.
    with contextlib.suppress(UnsavableError):
        context.run(SURVEY.set, survey(target.root, Lister()))
    context.run(target.read, path, options, include=include, exclude=exclude, on_missing="raise")
    return target.root


@guarded
def loaded(
    path: PathOrFile,
    types: Callable[[Source, list[Tag]], LoadedTypes],
    selection: Selection,
    options: CheckpointOptions | None,
    *,
    mmap: bool = False,
    modules_as_records: bool = False,
) -> Any:
    with opened(path, options) as stored:
        catalog = Catalog(source := for_this_rank(stored, options))
        tags = [form.tag for form in catalog.graph.forms.values() if form.tag]
        tags += (leaf.tag for leaf in source.leaves.values() if leaf.tag)
        selection.prune(catalog.graph)
        # In a single file a module is its state dict, as the format's own library shows it.
        has_modules = source.package or any(tag.is_parameter for tag in tags)
        flatten: Flatten = "modules" if source.noted_graph and has_modules else "nothing"
        graph = data_graph(catalog, [] if selection else catalog.unnamed(), flatten)
        if modules_as_records:
            mark_modules(catalog.graph, graph)
        read = source.map_many if mmap else None
        return nested_data(source, graph, graph.root, types(source, tags), options, read)
