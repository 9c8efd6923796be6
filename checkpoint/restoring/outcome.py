"""`Outcome`: what became of each value in a restore, from which every report is made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.live.adapter import Kind, OptimizerAdapter, TensorAdapter
from checkpoint.graph.live.hooks import hooks_of
from checkpoint.graph.live.registered_savers import SAVERS
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matcher import Matcher
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.graph.serialization import registered_saver_of
from checkpoint.restoring.hints import propose_rename
from checkpoint.restoring.request import Request
from checkpoint.tensor import dtypes


class Outcome:
    """It outlives the open files, so it keeps only their index."""

    def __init__(self, source: Source, original: SavedGraph, graph: SavedGraph, request: Request):
        self.path = source.path
        self.graph = graph
        self.matcher = Matcher(graph)
        self.restored: list[int] = []  # Positions of pairs.
        self.mismatched: dict[int, str] = {}  # Those skipped because they do not fit, and why.
        self.excluded: list[str] = []  # Live paths.
        self.excluded_nodes: set[int] = set()
        self.leftovers: dict[int, list[str]] = {}
        self._original = original
        self._infos = source.tensors
        self._request = request

    def settled(self) -> list[int]:
        return [*self.restored, *self.mismatched]

    def missing(self, walk: Walk, settled: Iterable[int], base: str = "") -> dict[str, int]:
        """Return the values in `walk` that are not among the pairs `settled`: path -> node."""
        pairs = [(position, self.matcher.pairs[position]) for position in settled]
        objects = {id(pair.obj) for _, pair in pairs if pair.obj is not None}
        nodes = [
            node
            for node in value_nodes(walk)
            if id(walk.objects[node]) not in objects or not walk.adapters[node]._has_identity
        ]
        if not nodes:
            return {}
        # What is replaced rather than filled is known by its place.
        places = set(self.excluded) | {
            self.matcher.path(position)
            for position, (obj, adapter, *_) in pairs
            if obj is None or adapter.immutable or not adapter._has_identity
        }
        paths = walk.paths()
        found = {keys.join_path(base, paths[node]): node for node in nodes}
        return {path: node for path, node in found.items() if path not in places}

    def _taken(self, settled: Iterable[int]) -> set[int]:
        return {self.matcher.pairs[position].node for position in settled} | self.excluded_nodes

    def unused(self) -> list[str]:
        """Return the saved paths of the values that no live object has taken."""
        taken = self._taken(self.settled())
        paths = []
        for node in self.graph.value_nodes():
            if node not in taken:
                paths.append(self.graph.path(node))
            for name in self.leftovers.get(node, ()):
                paths.append(self.graph.path(node) + keys.ATTRIBUTES + name)
        return paths

    def proposal(self, walk: Walk, settled: list[int]) -> dict[str, str]:
        """Return a `rename` that would probably match more, the one that was given included."""
        if self._request.recipe is not None:
            return {}
        graph, taken = self._original, self._taken(settled)
        counter = graph.children[graph.root].get(keys.SAVE_COUNTER)
        values = [node for node in graph.value_nodes() if node != counter]
        unused = {graph.path(node): self._saved_form(node) for node in values if node not in taken}
        missing = {
            path: _live_form(walk.objects[node], walk.adapters[node])
            for path, node in self.missing(walk, settled).items()
            if path != keys.SAVE_COUNTER
        }
        rules = propose_rename(unused, missing, (graph.path(n) for n in values if n in taken))
        rules |= self._renamed_whole_objects(walk, rules)
        return {**(self._request.rename or {}), **rules} if rules else {}

    def _renamed_whole_objects(self, walk: Walk, rules: dict[str, str]) -> dict[str, str]:
        """Pair children of the root that have no values yet: an optimizer, or an unbuilt model."""
        graph = self._original
        saved, live = graph.children[graph.root], dict(walk.edges[0])
        moved = {path.partition("/")[0] for path in [*rules, *(self._request.rename or ())]}
        moved |= {*live, "root", keys.SAVE_COUNTER}
        filled = {path.partition("/")[0] for path in rules.values()}
        filled |= {*self.graph.children[self.graph.root], "root"}
        found = {}
        for optimizers in True, False:
            old = [
                name
                for name, node in saved.items()
                if name not in moved
                and graph.has_values[node]
                and (node in graph.slots) == optimizers
            ]
            new = [
                name
                for name, node in live.items()
                if name not in filled
                and walk.adapters[node]._kind is Kind.NONE
                and isinstance(walk.adapters[node], OptimizerAdapter) == optimizers
                and (optimizers or not walk.edges[node])
            ]
            if len(old) == len(new) == 1 and (optimizers or not rules):
                found[old[0]] = new[0]
        if "" in rules:  # What the live root has by the same name must stay where it is.
            found |= {
                name: name for name in saved.keys() & live.keys() - {keys.SAVE_COUNTER, rules[""]}
            }
        return found

    def _saved_form(self, node: int) -> object:
        info = self._infos.get(self._original.attributes.get(node, {}).get(keys.VARIABLE_VALUE, ""))
        return info and (info.dtype.name, info.shape)


def _live_form(obj: Any, adapter: Any) -> object:
    if not isinstance(adapter, TensorAdapter):
        return None
    dtype, shape = adapter.layout(obj)
    return str(dtypes.find_dtype(dtype)), shape


def value_nodes(walk: Walk) -> list[int]:
    """Return the nodes that a save would store a value for."""
    nodes = []
    for node, (obj, adapter) in enumerate(zip(walk.objects, walk.adapters, strict=True)):
        has_value = adapter._kind is not Kind.NONE
        if adapter._kind is Kind.HOOKS:
            has_value = bool(hooks_of(obj, "").attributes)
        if has_value or (SAVERS and registered_saver_of(obj)):
            nodes.append(node)
    return nodes


def as_graph(walk: Walk) -> SavedGraph:
    """Return the live objects as a graph that patterns can search."""
    graph = SavedGraph()
    graph.children = [dict(edges) for edges in walk.edges]
    graph.attributes = {node: {} for node in value_nodes(walk)}
    graph.slots = walk.slots
    return graph
