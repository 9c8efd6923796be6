"""`save` and `load`: nested data to a checkpoint and back, with no `Checkpoint` to build."""

from __future__ import annotations

import copy
from typing import Any, Literal

import numpy as np

from checkpoint.api.checkpoint import Checkpoint
from checkpoint.api.session import Given, set_given
from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.data_graph import data_graph
from checkpoint.errors import UsageError
from checkpoint.formats.format_record import library
from checkpoint.formats.leaves import Leaf
from checkpoint.formats.opener import opened
from checkpoint.graph.live import builtin
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.negotiation import Adapted
from checkpoint.graph.saved.selection import Patterns, Selection
from checkpoint.options import DEFAULTS, CheckpointOptions, refuse_async
from checkpoint.restoring.loaded_types import LoadedTypes
from checkpoint.restoring.nested_data import nested_data
from checkpoint.storage import PathArg
from checkpoint.support.cleanup import guarded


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
    holder = DataCheckpoint()
    holder.hold(value)
    return holder.write(path, options)


@guarded
def load(
    path: PathArg,
    *,
    framework: Literal["numpy", "torch", "jax"] | None = None,
    like: Any = None,
    include: Patterns = None,
    exclude: Patterns = None,
    options: CheckpointOptions | None = None,
) -> Any:
    """Return a checkpoint of any format as nested data. No code that the file names is run.

    With `like`, return a copy of that which holds the saved values.
    """
    if framework not in (None, "numpy", "torch", "jax"):
        raise UsageError(f'framework: expected "numpy", "torch" or "jax", found {framework!r}')
    if like is not None:
        if framework:
            raise UsageError("`like` decides the types, so `framework` cannot apply")
        target = Checkpoint(root=copy.deepcopy(like))
        target.read(path, options, include=include, exclude=exclude, on_missing="raise")
        return target.root
    selection = Selection(include, exclude)
    with opened(path, options) as source:
        if framework:
            library(framework, framework, f"Loading {source.path}")
        catalog = Catalog(source)
        tags = [form.type for form in catalog.graph.forms.values() if form.kind == "tensor"]
        tags += (info.tag for info in source.tensors.values() if isinstance(info, Leaf))
        if selection:
            catalog.select(selection)
        graph = data_graph(catalog, [] if selection else catalog.unnamed())
        types = LoadedTypes(framework, source.loads_own_types, tags)
        return nested_data(source, graph, graph.root, types, options)
