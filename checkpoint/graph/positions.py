"""Naming the values that a file knows only by their position, after the live objects.

These are edits of the saved graph. They come before the match, which then goes by exact names.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from checkpoint.errors import MismatchError
from checkpoint.graph import keys
from checkpoint.graph.live import builtin
from checkpoint.graph.live.children import Child, Lister
from checkpoint.graph.saved.dialect import HEADER
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.protocol.adapter import Adapter, Kind
from checkpoint.values.config_types import record_of
from checkpoint.values.document import MAX_DEPTH
from checkpoint.values.refill import fields_of
from trackable.watchers import unwrap

_ARGUMENTS = "args"  # The field of a record that has what a pickle gave to its class.
_NUMBERS = (int, float, complex, np.generic)
_BY_NUMBER = "Give each its place with `rename`, as in {'0': 'dense/weight'}"

Path = tuple[str, ...]


def top_children(owner: Any, root_name: str | None, lister: Lister) -> list[Child]:
    """Return the children that meet those of the saved root. The root object has the empty name."""
    owner, adapter = lister.classify(owner, "keep")
    assert adapter is not None
    children = lister.children(owner, adapter)
    return [("" if name == root_name else name, obj, found) for name, obj, found in children]


def inside(child: Child, lister: Lister) -> list[Child]:
    """Return an object's children, also if it is a container of only plain values."""
    _, obj, adapter = child
    is_whole = adapter.is_plain and isinstance(obj, list | tuple | dict)
    return lister.children(obj, builtin.container_adapter(obj, "keep") if is_whole else adapter)


def name_arguments(graph: SavedGraph, children: list[Child], lister: Lister) -> None:
    """Give the items of pickled named tuples and frozen dicts their names."""
    if not graph.dialect.is_foreign or not any(_ARGUMENTS in edges for edges in graph.children):
        return
    queue, seen = [(graph.root, child) for child in children], set()
    for parent, child in queue:  # It grows as we go.
        name, obj, _ = child
        inner = graph.children[parent].get(name) if name else parent
        if inner is None or not graph.children[inner] or (inner, id(obj)) in seen:
            continue
        seen.add((inner, id(obj)))
        if (edges := _named_arguments(graph, inner, obj)) is not None:
            graph.children[inner] = edges
        queue += ((inner, each) for each in inside(child, lister))
    graph.changed()


def _named_arguments(graph: SavedGraph, node: int, obj: Any) -> dict[str, int] | None:
    """Return the edges that `obj` has, if the node is a call of its class with its own items."""
    form, edges = graph.forms.get(node), graph.children[node]
    if list(edges) != [_ARGUMENTS] or not (form and isinstance(form.detail, str)):
        return None
    if form.detail.rpartition(".")[2] != type(obj).__name__:  # Classes move between modules.
        return None
    arguments = list(graph.children[edges[_ARGUMENTS]].values())
    if isinstance(obj, tuple) and len(arguments) == len(fields := fields_of(obj)):
        return dict(zip(fields, arguments, strict=True))
    if isinstance(obj, Mapping) and len(arguments) == 1:  # A frozen dict is made from a dict.
        return dict(graph.children[arguments[0]]) or None
    return None


def name_leaves(graph: SavedGraph, children: list[Child], lister: Lister, subject: str) -> None:
    """Give a row of arrays the paths of a live tree's leaves, in the order of a flattened tree."""
    if not graph.dialect.goes_by_order:
        return
    saved = {name: node for name, node in graph.children[graph.root].items() if name != HEADER}
    if saved.keys() != set(map(str, range(len(saved)))):
        return  # The caller has named them.
    trees = [c for c in children if c[0] not in (keys.SAVE_COUNTER, HEADER)]
    leaves = [leaf for tree in trees for leaf in _leaves(tree, (), lister, subject)]
    stored = [path for path, is_stored in leaves if is_stored]
    if len(holders := sorted({path[0] or "root" for path in stored})) > 1:
        raise MismatchError(
            f"{subject} has its arrays by order, and {', '.join(holders)} have no order: expected "
            "one tree. Hand them over as they were saved, as in Checkpoint(state=(model, opt))"
        )
    if len(saved) < len(stored):
        lacking = "/".join(filter(None, stored[len(saved)]))
        raise MismatchError(
            f"{subject} has its arrays by order: expected {len(stored)}, found {len(saved)}, so "
            f"none is left for {lacking}. Restore into a tree like the one that was saved"
        )
    header = graph.children[graph.root].get(HEADER)
    graph.root = graph.add_node()
    numbers = map(str, range(len(stored)))
    for path, is_stored in leaves:
        *steps, last = path[not path[0] :] or ("",)
        parent = graph.make_path(steps)
        if not is_stored:
            graph.optional.setdefault(parent, set()).add(last)
        elif last or steps:
            graph.link(parent, last, saved.pop(next(numbers)))
        else:  # The root is itself the one leaf.
            graph.root = saved.pop(next(numbers))
    for name, node in saved.items():  # They must still be reported as unused.
        graph.link(graph.root, f"{name} (saved)", node)
    if header is not None and any(child[0] == HEADER for child in children):
        graph.link(graph.root, HEADER, header)
    elif header is not None:  # It says how to build the tree, and that has been done.
        graph.leave_out(set(graph.descendants([header])))
    graph.changed()


def _leaves(child: Child, above: Path, lister: Lister, subject: str) -> Iterator[tuple[Path, bool]]:
    """Yield the path of each leaf, and whether it is an array or a number, which the file has."""
    name, obj, adapter = child
    path = (*above, name)
    is_container = isinstance(obj, list | tuple | dict)
    if adapter.value_kind is Kind.TENSOR or isinstance(obj, _NUMBERS):
        yield path, True
    elif not is_container and (adapter.value_kind is not Kind.NONE or _is_record(obj, adapter)):
        yield path, False
    elif len(path) > MAX_DEPTH or not (is_container or adapter.keeps_plain_values):
        where = keys.shown("/".join(filter(None, path)))
        raise MismatchError(
            f"{subject} has its arrays by order: expected a tree at {where}, found a "
            f"{type(obj).__name__}, whose values have no such order. {_BY_NUMBER}"
        )
    else:
        items = inside(child, lister)
        if isinstance(obj, dict) and not isinstance(obj, collections.OrderedDict):
            given = {str(key): key for key in unwrap(obj)}
            items = sorted(items, key=lambda c: (isinstance(given[c[0]], str), given[c[0]]))
        found = [leaf for each in items for leaf in _leaves(each, path, lister, subject)]
        if adapter.is_plain and not any(is_stored for _, is_stored in found):
            found = [(path, False)]
        yield from found


def _is_record(obj: Any, adapter: Adapter) -> bool:
    """A dataclass that is not registered as a node of trees is a leaf, whatever it holds."""
    return adapter.is_container and record_of(type(obj)) is not None
