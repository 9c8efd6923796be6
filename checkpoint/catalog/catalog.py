"""`Catalog`: an open checkpoint with its graph, and its tensors by object path."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.rank_keys import Copies
from checkpoint.graph.saved import edits
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.opening.rank_view import copies_in
from checkpoint.storage import PathArg

if TYPE_CHECKING:
    from checkpoint.analysis import Recipe
    from checkpoint.catalog.computed_source import Computed
    from checkpoint.options import CheckpointOptions


class Value(NamedTuple):
    node: int | None  # None for a tensor that the graph does not name.
    key: str
    suffix: str  # What the key has after ".ATTRIBUTES/".


class Catalog:
    def __init__(
        self, source: Source, graph: SavedGraph | None = None, recipe: Computed | None = None
    ) -> None:
        self.recipe = recipe  # The source again, if a recipe has made it.
        self.source = source
        self.graph = graph or source.graph()

    def edited(
        self,
        recipe: Recipe | PathArg | None,
        rename: Mapping[str, str] | None,
        options: CheckpointOptions | None,
        live: Callable[[], Mapping[str, Any]] | None = None,
    ) -> Catalog:
        """Return a catalog with a graph of its own, after the recipe and then the renames.

        In a restore, `live` gives the live objects by path.
        """
        source, graph, computed = self.source, self.graph.copy(), None
        if recipe is not None:
            from checkpoint.catalog.computed_source import load_recipe, with_recipe

            source = computed = with_recipe(source, graph, load_recipe(recipe, options), live=live)
        if rename:
            edits.rename(graph, rename)
        return Catalog(source, graph, computed)

    @functools.cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self.source.tensors)

    @functools.cached_property
    def copies(self) -> dict[str, Copies]:
        """By key, the values that each rank had its own of. A `RankView` shows none."""
        return copies_in(self.source)

    def of_node(self, node: int) -> list[Value]:
        """Return a node's tensors. A legacy attribute's key is only the start of the real ones."""
        values = []
        for name, key in self.graph.attributes.get(node, {}).items():
            if name == keys.VARIABLE_VALUE and key not in self.copies:
                values.append(Value(node, key, name))
                continue
            start = bisect.bisect_left(self._sorted_keys, key)
            stop = bisect.bisect_left(self._sorted_keys, key + "\U0010ffff")
            for each in self._sorted_keys[start:stop]:
                values.append(Value(node, each, each.partition(keys.ATTRIBUTES)[2]))
        return list(dict.fromkeys(values))

    def unnamed(self) -> list[Value]:
        """Return the tensors that no node names, such as those of registered savers."""
        named = {key for saved in self.graph.attributes.values() for key in saved.values()}
        if not self.source.tensors.keys() <= named | {keys.GRAPH_KEY}:
            named = {value.key for node in self.graph.attributes for value in self.of_node(node)}
        graphs = self.copies.get(keys.GRAPH_KEY)
        named.update(graphs.keys.values() if graphs else [keys.GRAPH_KEY])
        spare = (key for key in self.source.tensors if key not in named)
        return [Value(None, key, "") for key in spare]

    def values(self) -> list[Value]:
        """Return the tensors of the nodes that can be reached, in the order of a save."""
        graph = self.graph
        nodes = (
            [*graph.origins, *graph.slot_origins] if graph.dialect.has_objects else graph.attributes
        )
        reachable = graph.reachable()
        return [value for node in nodes if node in reachable for value in self.of_node(node)]

    def path(self, value: Value) -> str:
        if value.node is None:
            return value.key
        path = self.graph.path(value.node)
        return path if value.suffix == keys.VARIABLE_VALUE else keys.join_path(path, value.suffix)

    def by_path(self) -> dict[str, str]:
        """Return the key of every tensor by its path."""
        return {self.path(value): value.key for value in self.values() + self.unnamed()}
