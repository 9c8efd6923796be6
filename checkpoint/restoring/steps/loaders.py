"""Restoring an object whose adapter sets `loads_itself`: it takes all beneath it in one call."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.subtree import Builder, Subtree
from checkpoint.errors import Misfit
from checkpoint.graph import keys
from checkpoint.graph.matching.pairs import Pair
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Kind, SavedValues
from checkpoint.restoring.ledger import Ledger
from checkpoint.restoring.steps.casts import Widened
from checkpoint.restoring.steps.step import Stage, Step
from checkpoint.tensor import floats
from checkpoint.tensor.tensors import Array


def loaders_among(pairs: Sequence[Pair]) -> dict[Pair, list[Pair]]:
    """Return the outermost pairs that load themselves, each with the pairs beneath it.

    A `Trackable` is nothing that a loader knows of. It is listed, but is restored as anywhere else.
    """
    loaders: dict[Pair, list[Pair]] = {}
    loader_of: dict[Pair | None, Pair] = {}
    for pair in pairs:
        loader = None if pair.variable else loader_of.get(pair.parent)
        if loader:
            loaders[loader].append(pair)
            if not pair.adapter.is_trackable:
                loader_of[pair] = loader
        elif pair.adapter.loads_itself:
            loaders[pair], loader_of[pair] = [], pair
    return loaders


def loader_step(
    catalog: Catalog,
    ledger: Ledger,
    pair: Pair,
    beneath: Sequence[Pair],
    kept: Sequence[Pair],
    widened: Widened,
) -> Step | None:
    """Return None if there is nothing to load. The pairs in `kept` are excluded or skipped.

    `widened` has those that will be cast from a quantized float type.
    """
    obj, adapter, graph = pair.obj, pair.adapter, catalog.graph
    skip = {each.node for each in beneath if each.adapter.is_trackable} | {p.node for p in kept}
    skip |= {node for node in graph.reach([pair.node], skip) if graph.kind_of(node) == "trackable"}
    if pair.is_root and not graph.dialect.has_forms:  # Such a file does not say what was attached.
        beside = graph.children[pair.node].items()
        skip |= {n for name, n in beside if n in graph.slots or name in ("root", keys.SAVE_COUNTER)}
    subtree = Subtree(catalog.source, graph, pair.node, skip)
    if not subtree.values:
        return None
    whole = {each.node for each in beneath if each.adapter.value_kind is Kind.STATE}
    nodes, above = subtree.flattened(whole)
    holders = {path: SavedNode(graph, node) for path, node in above.items()}
    start = len(pair.path) + bool(pair.path)
    kept_paths = [each.path[start:].replace("/", ".") for each in kept]

    def apply(arrays: list[Array]) -> Any:
        build = Builder(subtree, arrays, {}).build
        values = {path: functools.partial(build, node) for path, node in nodes.items()}
        saved = SavedValues(values, holders, _metadata(graph, pair, holders), kept_paths)
        if (gaps := adapter.load(obj, saved)) is not None:
            missing, unused = ([path.replace(".", "/") for path in each] for each in gaps)
            _check_unscaled(widened, [keys.join_path(pair.path, path) for path in unused])
            ledger.enter_whole(pair, subtree.values, missing, unused)
        return obj

    return Step(
        pair, Stage.UNDOABLE, subtree.reads, apply, functools.partial(adapter.snapshot, obj)
    )


def _check_unscaled(widened: Widened, unused: Sequence[str]) -> None:
    """A loader may apply a scale itself, so only what it has left unused can be a lost one."""
    for pair, (old, new) in widened.items():
        holder = pair.path.rpartition("/")[0]
        for path in unused:
            if path.rpartition("/")[0] in (holder, pair.path):
                raise Misfit(f"{pair.path}: {floats.scale_is_lost(old, new, path)}")


def _metadata(
    graph: SavedGraph, pair: Pair, holders: Mapping[str, SavedNode]
) -> dict[str, Mapping[str, Any]]:
    """Gather what was saved of the pair's object and its parts, by their dotted paths in it."""
    found: dict[str, Mapping[str, Any]] = {}
    above, start = pair, ""
    while above.parent and not above.is_root:  # A state dict has that of all its submodules.
        above, start = above.parent, f"{above.name}.{start}"
        for path, entry in SavedNode(graph, above.node).metadata.items():
            if f"{path}.".startswith(start):
                found.setdefault(path[len(start) :], entry)
    for holder, node in holders.items():
        found |= {".".join(filter(None, [holder, p])): entry for p, entry in node.metadata.items()}
    return found
