"""Opening a file of any format, and listing its tensors by object path."""

from __future__ import annotations

import bisect
import functools
import os
from typing import TYPE_CHECKING, NamedTuple

from checkpoint.errors import CheckpointNotFoundError, storage_errors
from checkpoint.formats.opener import open_source
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.restoring.saved_graph import read_graph
from checkpoint.storage import PathArg, path_text, storage_for

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions

_OTHER_FORMATS = {".safetensors": "safetensors", ".index.json": "safetensors", ".npz": "npz"}


def format_of_name(path: str) -> str | None:
    return next((kind for end, kind in _OTHER_FORMATS.items() if path.lower().endswith(end)), None)


def open_any(path: PathArg, options: CheckpointOptions | None = None) -> Source:
    given = path_text(path)
    storage = storage_for(given, options)
    if format_of_name(given) == "npz":
        from checkpoint.formats.npz import Npz

        return Npz(storage, given)
    if format_of_name(given):
        from checkpoint.formats.safetensors import Safetensors

        return Safetensors(storage, given)
    try:
        return open_source(given, options)
    except CheckpointNotFoundError:
        with storage_errors(f"read {given}"):
            others = list(filter(format_of_name, storage.names_in(given)))
        others = [name for name in others if name.endswith(".json")] or others
        if len(others) != 1:
            raise
    return open_any(os.path.join(given, others[0]), options)


class Value(NamedTuple):
    node: int | None  # None for a tensor that the graph does not name.
    key: str
    suffix: str  # What the key has after ".ATTRIBUTES/".


class Contents:
    def __init__(self, source: Source, graph: SavedGraph | None = None) -> None:
        self.source = source
        self.graph = graph or read_graph(source)

    @property
    def has_objects(self) -> bool:
        return self.graph.by_name is None

    @functools.cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self.source.tensors)

    def of_node(self, node: int) -> list[Value]:
        """Return a node's tensors. A legacy attribute's key is only the start of the real ones."""
        values = []
        for name, key in self.graph.attributes.get(node, {}).items():
            if name == keys.VARIABLE_VALUE:
                values.append(Value(node, key, name))
                continue
            start = bisect.bisect_left(self._sorted_keys, key)
            stop = bisect.bisect_left(self._sorted_keys, key + "\U0010ffff")
            for each in self._sorted_keys[start:stop]:
                values.append(Value(node, each, each.partition(keys.ATTRIBUTES)[2]))
        return list(dict.fromkeys(values))

    def unnamed(self) -> list[Value]:
        """Return the tensors that no node names, such as those of registered savers."""
        named = {value.key for node in self.graph.attributes for value in self.of_node(node)}
        spare = (key for key in self.source.tensors if key not in named and key != keys.GRAPH_KEY)
        return [Value(None, key, "") for key in spare]

    def values(self) -> list[Value]:
        """Return the tensors of the nodes that can be reached, in the order of a save."""
        graph = self.graph
        nodes = [*graph.origins, *graph.slot_origins] if self.has_objects else graph.attributes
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
