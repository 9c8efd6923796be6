"""Finding one value by its key or by its object path, as people type them."""

from __future__ import annotations

import argparse
import collections
import types
from typing import Any, NamedTuple

from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.nested_data import nested_data
from checkpoint.errors import MismatchError, TensorNotFoundError, UsageError
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.rank_keys import Role
from checkpoint.graph.saved.patterns import Pattern
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.opening.rank_view import why_undecided
from checkpoint.support.phrases import did_you_mean, some_of
from checkpoint.values import document
from checkpoint.values.decoder import Types

_DOCUMENT = keys.ATTRIBUTES + document.ATTRIBUTE


class Located(NamedTuple):
    key: str
    is_plain: bool = False  # The key is then that of the document,
    value: Any = None  # and this is what the path leads to in it.


def locate(source: Source, name: str, types: Types) -> Located:
    for key in name, name + keys.VARIABLE_SUFFIX, name.removesuffix(":0"):
        if source.find(key) and not key.endswith(_DOCUMENT):
            return Located(key)
    catalog = Catalog(source)
    graph, paths = catalog.graph, catalog.by_path()
    by_key = {each.get(document.ATTRIBUTE): node for node, each in graph.attributes.items()}
    key = paths.get(name, name)
    if source.find(key) and key not in by_key:
        return Located(key)
    for node, rest in [(by_key[key], "")] if key in by_key else _follow(graph, name):
        saved = graph.attributes.get(node, {})
        own = [catalog.copies[key] for key in saved.values() if key in catalog.copies]
        if own and own[0].role is not Role.BUFFER:
            raise MismatchError(f"{source.path}: {graph.path(node)}: {why_undecided(own[0])}")
        if document.ATTRIBUTE in saved:
            for value in _inside(nested_data(source, graph, node, types), rest):
                return Located(saved[document.ATTRIBUTE], True, value)
        elif keys.VARIABLE_VALUE in saved and not rest:
            return Located(saved[keys.VARIABLE_VALUE])
    nodes = [found.node for found in Pattern(name).find(graph)]
    beneath = [value for node in graph.descendants(nodes) for value in catalog.of_node(node)]
    if len(beneath) == 1 and source.find(beneath[0].key):
        return locate(source, beneath[0].key, types)
    if beneath:
        choices = some_of(list(map(catalog.path, beneath)))
        raise UsageError(f"{name!r} holds several tensors; pick one of {choices}")
    raise TensorNotFoundError(f"{source.path} has no tensor {name!r}.{did_you_mean(name, paths)}")


def _after(name: str, path: str) -> str | None:
    """Return what is left of `path` after the step `name`. Dots and slashes count alike."""
    step = name.replace(".", "/") + "/"
    return path[len(step) :] if f"{path[: len(step)]}/".replace(".", "/").startswith(step) else None


def _follow(graph: SavedGraph, path: str) -> list[tuple[int, str]]:
    """Return each node that a beginning of `path` leads to, with the rest; the longest first."""
    reached = [(graph.root, path.strip().strip("/"))]
    seen = set(reached)
    for node, rest in reached:
        for name, child in graph.children[node].items() if rest else ():
            if (left := _after(name, rest)) is not None and (child, left) not in seen:
                seen.add((child, left))
                reached.append((child, left))
    return sorted(reached, key=lambda each: len(each[1]))


def _inside(value: Any, path: str) -> list[Any]:
    if not path:
        return [value]
    rests = ((item, _after(str(name), path)) for name, item in items_of(value) or ())
    return [found for item, rest in rests if rest is not None for found in _inside(item, rest)]


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """Return what loaded data holds, by name or position, or None if it is no container."""
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return list(vars(value).items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=False))
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple | collections.deque) else None
