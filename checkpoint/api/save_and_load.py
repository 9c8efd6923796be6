"""`save` and `load`: nested data to a checkpoint and back, with no `Checkpoint` to build."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint.adapters.pytrees import deep_copy
from checkpoint.api.checkpoint import Checkpoint
from checkpoint.api.session import Given, set_given
from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.data_graph import data_graph, mark_modules
from checkpoint.catalog.nested_data import nested_data
from checkpoint.errors import UnsavableError, UsageError, storage_errors, warn
from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.formats.format import library
from checkpoint.graph.live import builtin
from checkpoint.graph.live.children import Lister
from checkpoint.graph.saved.selection import Patterns, Selection
from checkpoint.opening.opener import opened
from checkpoint.opening.rank_view import for_this_rank
from checkpoint.options import DEFAULTS, CheckpointOptions, refuse_async, refuse_trainable_only
from checkpoint.protocol.adapter import Adapted
from checkpoint.protocol.registry import frameworks
from checkpoint.storage import PathArg, path_text, storage_for
from checkpoint.support.cleanup import guarded
from checkpoint.tensor.tag import Tag
from checkpoint.values.faithful_types import FaithfulTypes
from checkpoint.values.loaded_types import LoadedTypes
from checkpoint.values.survey import survey
from checkpoint.values.traits import SURVEY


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


def save(value: Any, path: PathArg, options: CheckpointOptions | None = None) -> str:
    """Write any nesting of containers, tensors and plain values, and return the prefix."""
    refuse_async(options or DEFAULTS)
    refuse_trainable_only(options or DEFAULTS)
    holder = DataCheckpoint()
    context = contextvars.copy_context()
    context.run(SURVEY.set, survey(value, Lister()))
    context.run(holder.hold, value)
    prefix = context.run(holder.write, path, options)
    with storage_errors(f"read {prefix}"):
        has_namesake = storage_for(prefix, options).is_file(prefix)
    if has_namesake or prefix.lower().endswith((".safetensors", ".npz")):
        file = "was not changed" if has_namesake else "was not written; convert writes those"
        warn(f"the save is {prefix}{INDEX_SUFFIX} and its data. The file {prefix} {file}")
    return prefix


@guarded
def load(
    path: PathArg,
    *,
    framework: str | None = None,
    like: Any = None,
    include: Patterns = None,
    exclude: Patterns = None,
    options: CheckpointOptions | None = None,
) -> Any:
    """Return a checkpoint of any format as nested data. No code that the file names is run.

    With `like`, return a copy of that which holds the saved values.
    """
    known = ["numpy", *(name for name, each in frameworks().items() if each.has_tensors)]
    if framework not in (None, *known):
        raise UsageError(f"framework: expected one of {', '.join(known)}, found {framework!r}")
    if like is not None:
        if framework:
            raise UsageError("`like` decides the types, so `framework` cannot apply")
        target = Checkpoint(root=deep_copy(like))
        context = contextvars.copy_context()
        # What `save` stores in one piece, such as a sparse tensor, is restored in one piece.
        with contextlib.suppress(UnsavableError):
            context.run(SURVEY.set, survey(target.root, Lister()))
        context.run(
            target.read, path, options, include=include, exclude=exclude, on_missing="raise"
        )
        return target.root
    if framework:
        library(framework, framework, f"Loading {path_text(path)}")
    types = functools.partial(FaithfulTypes, framework)
    return loaded(path, types, Selection(include, exclude), options)


@guarded
def loaded(
    path: PathArg,
    types: Callable[[bool, list[Tag]], LoadedTypes],
    selection: Selection,
    options: CheckpointOptions | None,
    modules_as_records: bool = False,
) -> Any:
    with opened(path, options) as stored:
        catalog = Catalog(source := for_this_rank(stored, options))
        tags = [form.tag for form in catalog.graph.forms.values() if form.tag]
        tags += (leaf.tag for leaf in source.leaves.values() if leaf.tag)
        selection.prune(catalog.graph)
        graph = data_graph(catalog, [] if selection else catalog.unnamed())
        if modules_as_records:
            mark_modules(catalog.graph, graph)
        return nested_data(source, graph, graph.root, types(source.is_native, tags), options)
