"""Which values of two checkpoints stand for the same thing, however their formats name them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from checkpoint.catalog.catalog import Catalog, Value
from checkpoint.catalog.data_graph import slot_steps
from checkpoint.formats.source import Info, Source, TensorInfo
from checkpoint.graph import keys
from checkpoint.graph.saved import edits
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.graph.saved.ties import first_names_of_ties
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Array, chunks_of
from checkpoint.values import document


class Item(NamedTuple):
    path: str
    info: TensorInfo
    chunks: Callable[[], Iterator[Array]]
    other_paths: tuple[str, ...] = ()
    steps: tuple[Any, ...] = ()  # The keys that lead to it, which its path may spell like others.


def _spelling(path: str) -> str:
    """The same tensor is a/b in one format and a.b in another."""
    return path.replace(keys.OPTIMIZER_SLOT, "/").replace(".", "/")


def paths_by_node(graph: SavedGraph) -> dict[int, list[str]]:
    paths = collections.defaultdict(list)
    for parent in graph.origins:
        for name, child in graph.children[parent].items():
            if child in graph.attributes:
                paths[child].append(keys.join_path(graph.path(parent), name))
    for node, path in first_names_of_ties(graph).items():
        paths[node].append(path)
    for slot in graph.slot_origins:
        optimizer, steps = slot_steps(graph, slot)
        paths[slot].append(keys.join_path(graph.path(optimizer), "/".join(steps)))
    return paths


def align_roots(first: SavedGraph, second: SavedGraph) -> None:
    """An export of weights has no "model/" before its names. Put that back if nothing else fits."""
    ours, theirs = (
        {_spelling(path) for paths in paths_by_node(graph).values() for path in paths}
        for graph in (first, second)
    )
    if not ours.isdisjoint(theirs):
        return
    for deep, paths, flat, its_paths in (
        (first, ours, second, theirs),
        (second, theirs, first, ours),
    ):
        parts = (path.partition("/") for path in paths)
        counts = collections.Counter(head for head, _, rest in parts if rest in its_paths)
        if deep.dialect.has_objects and counts:
            best = min(counts, key=lambda head: (-counts[head], head))
            return edits.rename(flat, {"": best})


def items_in(catalog: Catalog, unnamed: list[Value], other: Catalog) -> list[Item]:
    """Plain data is taken apart unless the other checkpoint stores it in the same way."""
    graph, source, paths = catalog.graph, catalog.source, paths_by_node(catalog.graph)
    has_our_documents = source.is_native and other.source.is_native
    documents = {n for n, saved in graph.attributes.items() if document.ATTRIBUTE in saved}
    if has_our_documents or not other.graph.dialect.has_objects:
        documents.clear()
    items: list[Item] = []
    for value in catalog.values() + unnamed:
        if value.node is not None and value.node in documents:
            if value.suffix == document.ATTRIBUTE:
                items += _taken_apart(catalog, value.node)
            continue
        is_variable = value.node is not None and value.suffix == keys.VARIABLE_VALUE
        others = tuple(paths.get(value.node or 0, ())) if is_variable else ()
        is_document = value.suffix == document.ATTRIBUTE and not source.info(value.key).shape
        chunks = functools.partial(_document_chunks if is_document else _chunks, source, value.key)
        steps = (value.key,) if value.node is None else _steps(graph, value.node)
        items.append(Item(catalog.path(value), source.info(value.key), chunks, others, steps))
    return items


def _steps(graph: SavedGraph, node: int) -> tuple[str, ...]:
    names = []
    while node != graph.root and node in graph.origins:
        node, name = graph.origins[node]
        names.append(name)
    return tuple(reversed(names))


def _chunks(source: Source, key: str) -> Iterator[Array]:
    return source.chunks(key)


def _document_chunks(source: Source, key: str) -> Iterator[Array]:
    """Equal plain data must compare equal whichever release saved it."""
    return chunks_of(document.in_current_version(source.read(key)))


def _taken_apart(catalog: Catalog, node: int) -> Iterator[Item]:
    # Comparing tensors starts faster without these.
    from checkpoint.catalog.lookup import items_of
    from checkpoint.catalog.nested_data import nested_data
    from checkpoint.values.loaded_types import SimplestTypes

    graph = catalog.graph
    paths = [graph.path(node)]
    if node in graph.slot_origins:
        optimizer, names = slot_steps(graph, node)
        paths.append(keys.join_path(graph.path(optimizer), "/".join(names)))
    data = nested_data(catalog.source, graph, node, SimplestTypes())
    queue: list[tuple[str, tuple[Any, ...], Any]] = [("", _steps(graph, node), data)]
    for inner, steps, value in queue:
        if (held := items_of(value)) is not None:
            queue += ((keys.join_path(inner, str(n)), (*steps, n), item) for n, item in held)
            continue
        array, [path, *others] = _as_array(value), (keys.join_path(p, inner) for p in paths)
        info = Info(dtypes.from_numpy(array.dtype) or dtypes.STRING, array.shape)
        yield Item(path, info, functools.partial(chunks_of, array), tuple(others), steps)


def _as_array(value: Any) -> Array:
    array = value if isinstance(value, np.ndarray) else document.as_scalar(value)
    if array is not None:
        return array
    shown = sorted(value, key=repr) if isinstance(value, set) else value
    text = hex(value) if isinstance(value, int) else ascii(shown)
    return np.array(value if isinstance(value, bytes) else text.encode(), object)


def _told_apart(items: list[Item], alike: set[str]) -> list[Item]:
    """Add the very keys to each path that stands for several values."""
    found: dict[str, Item] = {}
    for item in items:
        if item.path in alike:
            item = item._replace(path=f"{item.path} {list(item.steps)}", other_paths=())
        while item.path in found:
            item = item._replace(path=item.path + "~")
        found[item.path] = item
    return list(found.values())


def paired(ours: list[Item], theirs: list[Item]) -> list[tuple[str, Item | None, Item | None]]:
    """Pair by equal paths, and what is left by any spelling of any of their paths."""
    counts = (collections.Counter(item.path for item in side) for side in (ours, theirs))
    if alike := {path for each in counts for path, count in each.items() if count > 1}:
        ours, theirs = _told_apart(ours, alike), _told_apart(theirs, alike)
    exact = {item.path for item in ours} & {item.path for item in theirs}
    taken = set(map(_spelling, exact))
    first, second = ({item.path: item for item in side} for side in (ours, theirs))
    pairs: list[tuple[str, Item | None, Item | None]] = [(p, first[p], second[p]) for p in exact]
    first_names, second_names = (
        {
            name: item
            for item in reversed(side)
            for name in map(_spelling, (item.path, *item.other_paths))
            if name not in taken
        }
        for side in (ours, theirs)
    )
    done: tuple[set[str], set[str]] = set(exact), set(exact)
    for name in sorted(first_names.keys() & second_names.keys()):
        one, other = first_names[name], second_names[name]
        if one.path not in done[0] or other.path not in done[1]:
            pairs.append((other.path if one.path in done[0] else one.path, one, other))
            done[0].add(one.path)
            done[1].add(other.path)
    pairs += ((item.path, item, None) for item in ours if item.path not in done[0])
    return pairs + [(item.path, None, item) for item in theirs if item.path not in done[1]]
