"""`Subtree`: all that is saved beneath one node, made into Python objects with no live ones."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any

from checkpoint.catalog import optimizer_state, stored_values
from checkpoint.errors import Misfit, OverLimit
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.form import Form
from checkpoint.graph.saved.name_count import NameCount
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.support.phrases import natural
from checkpoint.tensor import dtypes
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array
from checkpoint.values import document
from checkpoint.values.decoder import (
    FOR_A_RESTORE,
    Types,
    decode_metadata,
    from_scalar,
    named_tuple,
)
from checkpoint.values.traits import Unloadable

_DICT = Form("container", "dict")
_SEQUENCES = ("list", "tuple", "deque", "namedtuple")


class Subtree:
    def __init__(
        self, source: Source, graph: SavedGraph, top: int, skip: Container[int] = ()
    ) -> None:
        """Check what the index can tell. The nodes in `skip` are left out."""
        self.source, self.graph, self._top, self._skip = source, graph, top, skip
        self.values: list[int] = []
        for node in self.bottom_up(top, ()):
            if saved := graph.attributes.get(node):
                if list(saved) != [keys.VARIABLE_VALUE]:
                    key = stored_values.key_of(saved, document.ATTRIBUTE)
                    stored_values.expect(source, key, dtypes.STRING, ())
                self.values.append(node)
        self.reads: list[tuple[str, Box | None]] = [
            (key, None) for node in self.values for key in graph.attributes[node].values()
        ]
        for key, _ in self.reads:
            stored_values.info_of(source, key)

    def edges(self, node: int) -> dict[str, int]:
        return {n: c for n, c in self.graph.own_edges(node).items() if self._is_there(c)}

    def _is_there(self, node: int) -> bool:
        """An excluded node has lost its form and its values."""
        graph = self.graph
        return node not in self._skip and (node in graph.forms or graph.has_values[node])

    def bottom_up(self, top: int, done: Container[int]) -> list[int]:
        """Return `top` and all beneath it, each after its children, but for those that are `done`.

        A save takes a graph of any depth, so this does not recurse.
        """
        order: dict[int, None] = {}
        above: set[int] = set()
        trail: list[tuple[int, Iterator[int]]] = [(top, iter([top]))]
        while True:
            for node in trail[-1][1]:
                if node in above:
                    raise Misfit("it contains itself")
                if node in order or node in done:
                    continue
                if self.graph.attributes.get(node):
                    order[node] = None
                    continue
                above.add(node)
                trail.append((node, iter(self.edges(node).values())))
                break
            else:
                node = trail.pop()[0]
                if not trail:
                    return list(order)
                above.remove(node)
                order[node] = None

    def flattened(self, whole: Container[int]) -> tuple[dict[str, int], dict[str, int]]:
        """Return the nodes of the values, and of all above them that have a form, by dotted path.

        The nodes in `whole` count as values even if they are containers, and so do sequences.
        """
        values, holders = {}, {}
        queue, names = [("", self._top)], NameCount(self.graph)
        for path, node in queue:
            form = self.graph.forms.get(node)
            is_sequence = form is not None and form.type in _SEQUENCES
            if node in self.graph.attributes or (path and (is_sequence or node in whole)):
                values[path] = node
                continue
            if form:
                holders[path] = node
            try:
                names.add(path, edges := self.edges(node))
            except OverLimit as error:
                raise error.in_file(self.source.path) from None
            queue += ((f"{path}.{n}" if path else n, c) for n, c in edges.items())
        return values, holders


class Builder:
    """Makes the objects of a subtree from the arrays that were read for it."""

    def __init__(
        self,
        subtree: Subtree,
        arrays: list[Array],
        live: Mapping[int, Any],
        types: Types = FOR_A_RESTORE,
    ) -> None:
        """`live` has objects to use for some nodes, because they are restored anyway."""
        self._subtree, self._graph, self._types = subtree, subtree.graph, types
        remaining, attributes = iter(arrays), subtree.graph.attributes
        self._arrays = {
            node: list(itertools.islice(remaining, len(attributes[node])))
            for node in subtree.values
        }
        self._built = {node: live[node] for node in subtree.values if node in live}

    def build(self, top: int, like: Any = None) -> Any:
        for node in self._subtree.bottom_up(top, self._built):  # What was shared is shared again.
            try:
                if node in self._arrays:
                    value = self._leaf(node, like if node == top else None)
                else:
                    value = self._container(node)
                if (form := self._graph.forms.get(node)) and form.traits:
                    value = self._types.with_traits(value, form.traits)
            except Unloadable as error:
                error.node = node if error.node is None else error.node
                raise
            self._built[node] = value
        return self._built[top]

    def _leaf(self, node: int, like: Any) -> Any:
        saved, form = self._graph.attributes[node], self._graph.forms.get(node)
        arrays = self._arrays.pop(node)
        if document.ATTRIBUTE in saved:
            return stored_values.decoded(
                self._subtree.source, saved, arrays, lambda: like, self._types
            ).value
        if form and form.tag:
            return self._types.tensor(form.tag, arrays[0], like)
        return from_scalar(arrays[0], None) if self._graph.dialect.has_forms else arrays[0]

    def _container(self, node: int) -> Any:
        form, there = self._graph.forms.get(node, _DICT), self._subtree.edges(node)
        if form.type == "None":
            return None
        is_sequence = form.type in _SEQUENCES
        names = self._graph.own_edges(node) if is_sequence else there  # Items keep their place.
        items = [(name, self._built[there[name]] if name in there else None) for name in names]
        if form.type == optimizer_state.FORM_TYPE:
            return optimizer_state.state_dict(dict(items), form.groups)
        for name, position in form.empty_tuples.items():
            traits = form.traits.get("empty_tuples", {}).get(name)
            items.insert(position, (name, self._types.with_traits((), traits) if traits else ()))
        built = (_sequence if is_sequence else _mapping)(form, dict(items))
        if form.metadata and form.type == "OrderedDict":
            vars(built)[document.METADATA] = decode_metadata(form.metadata, self._types)
        if form.type == "dict" and form.detail:
            return self._types.record(str(form.detail), built)
        return self._types.container(built)


def _sequence(form: Form, items: dict[str, Any]) -> Any:
    if form.type == "namedtuple":
        return named_tuple(str(form.detail), tuple(items), items.values())
    ordered: list[Any] = []
    for name in sorted(items, key=natural):  # A conversion may have left some out.
        place = int(name) if name.isdecimal() and len(name) < 6 else 0
        ordered += [*[None] * (place - len(ordered)), items[name]]
    if form.type == "deque":
        return collections.deque(ordered, form.detail if isinstance(form.detail, int) else None)
    return ordered if form.type == "list" else tuple(ordered)


def _mapping(form: Form, items: dict[str, Any]) -> Any:
    integers = set(form.integer_keys)
    pairs = {int(name) if name in integers else name: item for name, item in items.items()}
    if form.type == "defaultdict":
        return collections.defaultdict(document.FACTORIES.get(str(form.detail)), pairs)
    return document.MAPPINGS.get(form.type, dict)(pairs)
