"""`Subtree`: all that is saved beneath one node, made into Python objects with no live ones."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
from collections.abc import Callable, Container, Mapping
from typing import Any

from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.form import Form
from checkpoint.graph.live import plain_state
from checkpoint.graph.live.plain_decoder import named_tuple
from checkpoint.graph.live.tensor_tags import rebuilt
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.restoring import steps
from checkpoint.restoring.steps import Conflict
from checkpoint.support.phrases import natural
from checkpoint.tensor import dtypes
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array

_DICT = Form("container", "dict")


class Subtree:
    def __init__(
        self, source: Source, graph: SavedGraph, top: int, skip: Container[int] = ()
    ) -> None:
        """Check what the index can tell. The nodes in `skip` are left out."""
        self._source, self._graph, self._top, self._skip = source, graph, top, skip
        self.values: list[int] = []
        self._heights: dict[int, int] = {}
        self._visit(top, 0)
        self.reads: list[tuple[str, Box | None]] = [
            (key, None) for node in self.values for key in graph.attributes[node].values()
        ]
        for key, _ in self.reads:
            steps.info_of(source, key)

    def edges(self, node: int) -> dict[str, int]:
        return {n: c for n, c in self._graph.own_edges(node).items() if self._is_there(c)}

    def _is_there(self, node: int) -> bool:
        """An excluded node has lost its form and its values."""
        graph = self._graph
        return node not in self._skip and (node in graph.forms or graph.has_values[node])

    def _visit(self, node: int, depth: int) -> int:
        if depth + self._heights.get(node, 0) > plain_state.MAX_DEPTH:
            raise Conflict(f"it contains itself or is nested over {plain_state.MAX_DEPTH} deep")
        if node not in self._heights:
            if saved := self._graph.attributes.get(node):
                if list(saved) != [keys.VARIABLE_VALUE]:
                    key = steps.key_of(saved, plain_state.ATTRIBUTE)
                    steps.expect(self._source, key, dtypes.STRING, ())
                self.values.append(node)
            children = () if saved else self.edges(node).values()
            self._heights[node] = max((1 + self._visit(c, depth + 1) for c in children), default=0)
        return self._heights[node]

    def leaves(self, arrays: list[Array]) -> dict[int, Callable[[Any], Any]]:
        """Return for each value the function that makes it, given a live one like it or None."""
        remaining, attributes = iter(arrays), self._graph.attributes
        return {
            node: functools.partial(
                self._leaf, node, list(itertools.islice(remaining, len(attributes[node])))
            )
            for node in self.values
        }

    def _leaf(self, node: int, arrays: list[Array], like: Any) -> Any:
        saved, form = self._graph.attributes[node], self._graph.forms.get(node)
        if plain_state.ATTRIBUTE in saved:
            return steps.decoded(self._source, saved, arrays, lambda: like).value
        if form and form.kind == "tensor":
            return rebuilt(form.type, arrays[0], like)
        return plain_state.from_scalar(arrays[0], None)

    def as_data(self, arrays: list[Array], live: Mapping[int, Any]) -> Any:
        """Return the containers as they were saved. `live` has tensors that are restored anyway."""
        leaves = self.leaves(arrays)

        @functools.cache  # What was shared is shared again.
        def build(node: int) -> Any:
            if node in leaves:
                return live[node] if node in live else leaves[node](None)
            form, there = self._graph.forms.get(node, _DICT), self.edges(node)
            is_sequence = form.type in ("list", "tuple", "deque", "namedtuple")
            names = self._graph.own_edges(node) if is_sequence else there  # Items keep their place.
            items = [(name, build(there[name]) if name in there else None) for name in names]
            for name, position in form.empty_tuples.items():
                items.insert(position, (name, ()))
            return (_sequence if is_sequence else _mapping)(form, dict(items))

        try:
            return build(self._top)
        finally:
            build.cache_clear()


def _sequence(form: Form, items: dict[str, Any]) -> Any:
    if form.type == "namedtuple":
        return named_tuple(str(form.detail), tuple(items), items.values())
    ordered = [items[name] for name in sorted(items, key=natural)]
    if form.type == "deque":
        return collections.deque(ordered, form.detail if isinstance(form.detail, int) else None)
    return ordered if form.type == "list" else tuple(ordered)


def _mapping(form: Form, items: dict[str, Any]) -> Any:
    integers = set(form.integer_keys)
    pairs = {int(name) if name in integers else name: item for name, item in items.items()}
    if form.type == "defaultdict":
        return collections.defaultdict(plain_state.FACTORIES.get(str(form.detail)), pairs)
    mapping = plain_state.MAPPINGS.get(form.type, dict)(pairs)
    if form.metadata and form.type == "OrderedDict":
        vars(mapping)["_metadata"] = copy.deepcopy(form.metadata)
    return mapping
