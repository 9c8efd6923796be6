"""An object graph and its tensors, made ready for a container that is one file.

A variable's key becomes its path, which is the name that the format's own library shows.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from checkpoint.catalog import optimizer_state
from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.data_graph import Flatten, data_graph, is_module, is_python_scalar
from checkpoint.catalog.held_source import HeldSource
from checkpoint.catalog.nested_data import nested_data
from checkpoint.errors import UnsavableError, warn
from checkpoint.formats.format import Export, Objects, Unread, Writer
from checkpoint.graph import keys
from checkpoint.graph.form import Form
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.options import CheckpointOptions
from checkpoint.saving.naming import Named, checked, paths_of, spelled
from checkpoint.storage import Storage
from checkpoint.support.collector import collector_paused
from checkpoint.support.phrases import some_of
from checkpoint.tensor import regions, tensors
from checkpoint.tensor.tag import SCALAR
from checkpoint.tensor.tensors import Array, Lazy, Sliced, Tensor
from checkpoint.values import document
from checkpoint.values.decoder import Types

_MAX_NAME = 10_000  # A zip allows 65,535 bytes.
_MAX_FURTHER_PATHS = 100_000  # Shared parts can give a small graph any number of paths.
_DOTTED = re.compile(r"[^./]+(\.[^./]+)*")


def whole_tensors(given: Mapping[str, Tensor]) -> Named:
    """Join slices, and compute the tensors whose dtype or shape only that can tell."""
    named: Named = {}
    for key, tensor in given.items():
        whole = _joined(key, tensor) if isinstance(tensor, Sliced) else _known(key, tensor)
        if whole is not None:
            named[key] = whole
    return named


def _known(key: str, tensor: Array | Lazy) -> Array | Lazy | None:
    if not isinstance(tensor, Lazy) or (tensor.dtype and tensor.shape is not None):
        return tensor
    array = tensors.load(tensor, key)
    if array is None or tensor.dtype is None:
        return array
    return Lazy(lambda: array, tensor.dtype, array.shape)


def _joined(key: str, tensor: Sliced) -> Lazy:
    parts = [(regions.box_of(x, tensor.shape), _known(key, part)) for x, part in tensor.parts]
    if not regions.tiles([box for box, _ in parts], regions.whole(tensor.shape)):
        raise UnsavableError(
            f'{key}: one file cannot hold a part of a tensor; use format="objects"'
        )
    known = [(box, part) for box, part in parts if part is not None]
    dtype = tensors.layout_of(known[0][1])[0]

    def join() -> Array:
        whole = np.empty(tensor.shape, dtype.dtype)
        for box, part in known:
            whole[regions.index_of(box)] = tensors.load(part, key)
        return whole

    return Lazy(join, dtype, tensor.shape)


def export_of_objects(
    storage: Storage,
    path: str,
    named: Named,
    writer: Writer,
    options: CheckpointOptions,
    metadata: Mapping[str, str],
    *,
    is_live: bool,
) -> Export:
    """`named` has what a bundle would have, the object graph included."""
    source = HeldSource(storage, path, named)
    proto = source.graph_proto()
    assert proto is not None
    with collector_paused():
        graph, renamed = SavedGraph.from_proto(proto, path), {}
        taken, tags, python_values = set(named), {}, set()
        for (node, key, suffix), its_path in list(paths_of(Catalog(source, graph))):
            if node is None or suffix != keys.VARIABLE_VALUE or key not in named:
                continue
            name = renamed[key] = _free_name(spelled(its_path, writer.separator), taken)
            graph.attributes[node] = graph.attributes[node] | {suffix: name}
            for attribute in proto.nodes[node].attributes:
                attribute.checkpoint_key = (
                    name if attribute.name == suffix else attribute.checkpoint_key
                )
            form, info = graph.forms.get(node), source.leaves[key]
            if form and form.tag:
                tags[name] = form.tag
            elif graph.dialect.has_forms and not form and is_python_scalar(info):
                python_values.add(name)
        named = {renamed.get(key, key): tensor for key, tensor in named.items()}
        named[keys.GRAPH_KEY] = np.array(proto.SerializeToString(), object)
        catalog = Catalog(HeldSource(storage, path, named), graph)
        further = {}
        if not writer.takes_nested_data:
            python_values.update((scalars := _numpy_scalars(catalog)).values())
            further = _further_names(catalog, scalars, writer.separator, taken, every_path=is_live)
        objects = Objects(python_values, further, is_live, _is_flat(graph, named))

    def as_data(types: Types) -> Any:
        return unread_data(catalog, catalog, "modules", types, options, path)

    return Export(storage, path, named, options, metadata, tags, as_data, objects)


def _free_name(name: str, taken: set[str]) -> str:
    """Two paths are spelled alike if a name has the separator in it."""
    name = name[:_MAX_NAME].replace("\0", "?").replace(keys.ATTRIBUTES, "/ATTRIBUTES/")
    while name in taken:
        name += "~"
    taken.add(name)
    return name


def _numpy_scalars(catalog: Catalog) -> dict[int, str]:
    """Return the key of each, by node. As plain data they have keys that tell others nothing."""
    found: dict[int, str] = {}
    for node, saved in catalog.graph.attributes.items():
        if len(saved) == 2 and (key := saved.get(f"{document.ATTRIBUTE}_0")):
            value = json.loads(catalog.source.read(saved[document.ATTRIBUTE]).item())["value"]
            found |= {node: key} if value == {str(SCALAR): 0} else {}
    return found


def _further_names(
    catalog: Catalog, scalars: Mapping[int, str], separator: str, taken: set[str], every_path: bool
) -> dict[str, str]:
    """A state dict has a tied weight under each of its names, and a strict load needs them all."""
    graph = catalog.graph
    paths = [(graph.path(node), node) for node in scalars if node in graph.origins]
    is_tree = sum(map(len, graph.children)) < len(graph.origins)
    stack: list[tuple[str, int, tuple[int, ...]]] = [("", graph.root, ())]
    while every_path and not is_tree and stack and len(paths) < len(taken) + _MAX_FURTHER_PATHS:
        path, node, above = stack.pop()
        paths.append((path, node))
        edges, above = reversed(graph.children[node].items()), (*above, node)
        stack += ((keys.join_path(path, n), c, above) for n, c in edges if c not in above)
    if every_path and not is_tree and stack:
        data_graph(catalog, [], "modules", is_for_writing=True)  # `load` must name them all.
    further = {}
    for path, node in paths:
        key, name = graph.tensor_key(node) or scalars.get(node), spelled(path, separator)
        if key and name not in taken:
            further[_free_name(name, taken)] = key
    return further


def _is_flat(graph: SavedGraph, named: Named) -> bool:
    top = graph.children[graph.root]
    return (
        graph.forms == {graph.root: Form("container", "dict")}
        and all(_DOTTED.fullmatch(name) and graph.tensor_key(n) == name for name, n in top.items())
        and all(tensors.size_of(named[name]) and named[name].shape for name in top)
    )


def unread_data(
    original: Catalog | None,
    result: Catalog,
    flatten: Flatten,
    types: Types,
    options: CheckpointOptions | None,
    target: str,
) -> Any:
    """Return `result` as nested data, with the tensors outside the graph of any `original`."""
    unnamed = original.unnamed() if original else []
    if unnamed and is_module(result.graph, result.graph.root):
        names = some_of([value.key for value in unnamed])
        warn(f"{target} is the module's state dict, so it lacks {names}")
        unnamed = []
    if optimizers := list(map(result.graph.path, optimizer_state.unnumbered(result.graph))):
        warn(
            f"{target} lists the slots of {some_of(optimizers)} by variable, which load_state_dict "
            "refuses, because the order of the parameters is not known. A Checkpoint restores "
            "them. For a state dict, restore the run into its objects and save those"
        )
    graph = data_graph(result, unnamed, flatten, is_for_writing=True)
    python_values = {graph.tensor_key(n) for n in graph.attributes if n not in graph.forms}

    def value(key: str) -> Array | Unread:
        if key in python_values or not result.source.info(key).dtype.size:
            return result.source.read(key)
        return Unread(key, checked(result, key))

    def read(wanted: Any, _: Any) -> list[Any]:
        return [value(key) for key, _ in wanted]

    return nested_data(result.source, graph, graph.root, types, options, read)
