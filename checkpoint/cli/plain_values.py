"""A checkpoint's scalars and plain data, as short texts for the graph page."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np
from rich.pretty import pretty_repr

from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.lookup import items_of
from checkpoint.catalog.nested_data import nested_data
from checkpoint.errors import CheckpointError
from checkpoint.support.phrases import clipped
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Array, describe
from checkpoint.values import document
from checkpoint.values.loaded_types import LoadedTypes

# These limits keep the page small and quick to make. `ckpt show` gives what they leave out.
_MAX_BYTES = 1 << 20  # Of one value.
_MAX_ITEMS = 1000  # Of one container.
_MAX_ALL_ITEMS = 50_000
_MAX_TEXT = 600
_MAX_SUMMARY = 80


class Item(NamedTuple):
    parent: int  # A position in the list of items, whose first is the whole value.
    name: str
    text: str
    note: str = ""


class PlainValues:
    def __init__(self, catalog: Catalog) -> None:
        self._source, self._graph = catalog.source, catalog.graph
        self._items_left = _MAX_ALL_ITEMS
        self.damage: dict[int | None, str] = {}  # By node, why its value could not be read.
        self._scalars = self._read_scalars()

    def is_document(self, node: int | None) -> bool:
        return node is not None and document.ATTRIBUTE in self._graph.attributes.get(node, ())

    def of_node(self, node: int | None) -> list[Item]:
        """Return a node's value and then the items in it, or nothing if it has none to show."""
        if node in self._scalars:
            return [Item(-1, "", _text(self._scalars[node]))]
        if node is None or not self.is_document(node):
            return []
        stored = self._graph.attributes[node].values()
        if not all(map(self._source.find, stored)):  # Each rank may have had its own.
            return []
        if sum(map(self._source.stored_size, stored)) > _MAX_BYTES:
            return [Item(-1, "", "", "plain data, too large to show")]
        try:
            types = LoadedTypes("numpy", False, ())
            return self._items(nested_data(self._source, self._graph, node, types))
        except CheckpointError as error:
            self.damage[node] = str(error)
            return []

    def _items(self, whole: Any) -> list[Item]:
        items, seen = [], set()
        queue = [(-1, "", whole)]
        for position, (parent, name, value) in enumerate(queue):
            inner = items_of(value) or []
            # Data may hold itself, so a container is opened only where it is first found.
            taken = [] if id(value) in seen else inner[: min(_MAX_ITEMS, self._items_left)]
            seen.add(id(value))
            self._items_left -= len(taken)
            queue += ((position, str(key), item) for key, item in taken)
            note = f"{len(taken):,} of {len(inner):,} items listed" * (len(taken) < len(inner))
            text = _text(value)
            items.append(Item(parent, name, clipped(text, _MAX_SUMMARY) if taken else text, note))
        return items

    def _read_scalars(self) -> dict[int | None, Any]:
        source, wanted = self._source, {}
        for node in self._graph.attributes.keys() & self._graph.origins.keys():
            key = self._graph.tensor_key(node)
            if key is None or not (info := source.find(key)) or info.shape:
                continue
            is_text = info.dtype is dtypes.STRING and source.stored_size(key) <= _MAX_BYTES
            if info.dtype.size or is_text:
                wanted[node] = key
        arrays: dict[int, Array] = {}
        try:
            read = source.read_many([(key, None) for key in wanted.values()], source.workers())
            arrays.update(zip(wanted, read, strict=True))
        except CheckpointError:  # One damaged value must not hide the others.
            for node, key in wanted.items():
                try:
                    arrays[node] = source.read(key)
                except CheckpointError as error:
                    self.damage[node] = str(error)
        return {node: _decoded(array[()]) for node, array in arrays.items()}


def _decoded(scalar: Any) -> Any:
    with contextlib.suppress(UnicodeDecodeError):
        return scalar.decode() if isinstance(scalar, bytes) else scalar
    return scalar


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return str(value)
    if isinstance(value, np.ndarray):
        numbers = np.array2string(value, threshold=20, separator=", ")
        text = f"{describe(str(value.dtype), value.shape)} {' '.join(numbers.split())}"
    else:
        text = pretty_repr(value, max_width=1 << 30, max_length=8, max_depth=2)
    return clipped(text, _MAX_TEXT)
