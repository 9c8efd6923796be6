"""`ckpt tree`: the object graph as a tree, which the HTML page shows too."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator
from typing import Any

import attrs

from checkpoint.catalog.catalog import Catalog
from checkpoint.cli.output import columns, counted, size_text, styled
from checkpoint.graph import keys
from checkpoint.graph.nodes import SlotReference
from checkpoint.graph.rank_keys import RANK_MARK
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.support.phrases import natural
from checkpoint.tensor.tensors import describe
from checkpoint.tools.training_state import TrainingState

_MAX_INDENT = 40  # Deeper rows state their level, or the text would grow with its square.
# In TensorFlow's files every Keras layer has these lists, which only repeat what it holds.
_KERAS_INDEX = re.compile(r"keras_api|_?(all_|(non_)?trainable_)?variables")


@attrs.define
class Row:
    name: str
    parent: int  # A position in the list of rows.
    node: int | None  # None for the row that sums up an optimizer's slots.
    links: list[tuple[str, int]] = attrs.Factory(list)  # Edges to rows that are shown elsewhere.
    slots: list[str] = attrs.Factory(list)
    tensors: int = 0  # The three totals include everything beneath.
    parameters: int = 0
    bytes: int = 0
    value: str = ""
    keys: list[str] = attrs.Factory(list)  # Those of its own tensors and of its slots.
    leads_to_values: bool = True  # This holds for a layer whose only weight is shown elsewhere.


def with_ties(catalog: Catalog) -> Catalog:
    """Add the further names that a file without objects notes for its tied weights."""
    source = catalog.source
    return Catalog(source, source.graph(with_ties=True)) if source.ties else catalog


def rows_of(catalog: Catalog, with_other_keys: bool = False) -> list[Row]:
    """Return a row for each node, parents first.

    A node that several edges lead to lives where a reader would look for it: in the model rather
    than in the optimizer or in a list of all variables. The other edges become its `links`.
    """
    graph, source = catalog.graph, catalog.source
    training = {edge.node for edge in TrainingState(catalog).edges}
    if not graph.dialect.has_objects:
        graph = _with_slots(graph, training)
    rows: list[Row] = []
    homes: dict[int, int] = {}
    queues: list[collections.deque[tuple[int, str, int]]] = [collections.deque() for _ in range(3)]
    queues[0].append((-1, "", graph.root))
    while any(queues):
        parent, name, node = next(filter(None, queues)).popleft()
        if node in homes:
            rows[parent].links.append((name, homes[node]))
            continue
        homes[node] = len(rows)
        rows.append(Row(name, parent, node, leads_to_values=graph.has_values[node]))
        for name, child in graph.children[node].items():
            is_alias = name.isdigit() and child in graph.attributes
            if child in graph.tied:
                path = keys.join_path(path_of(rows, homes[node]) if parent >= 0 else "", name)
                is_alias = path.replace(".", "/") != str(graph.tensor_key(child)).replace(".", "/")
            queues[2 if is_alias else child in training].append((homes[node], name, child))

    def add_values(row: Row, node: int) -> list[str]:
        stored = [value for value in catalog.of_node(node) if source.find(value.key)]
        infos = [source.info(value.key) for value in stored]
        row.tensors += len(stored)
        row.keys += (value.key for value in stored)
        row.parameters += sum(math.prod(info.shape) for info in infos if info.dtype.size)
        row.bytes += sum(source.stored_size(value.key) for value in stored)
        named = (value.key.rpartition(RANK_MARK)[0] for value in stored)
        if copies := [catalog.copies[key] for key in named if key in catalog.copies]:
            kinds = dict.fromkeys(describe(info.dtype, info.shape) for info in infos)
            return [*kinds, f"a {copies[0].role} for each of {copies[0].size} ranks"]
        labels = ["" if v.suffix == keys.VARIABLE_VALUE else v.suffix + " " for v in stored]
        return [label + describe(i.dtype, i.shape) for label, i in zip(labels, infos, strict=True)]

    for node, position in homes.items():
        row = rows[position]
        saver = [f"saved by {graph.savers[node][0]}"] if node in graph.savers else []
        row.value = ", ".join(add_values(row, node) + saver)
        row.tensors += len(saver)
    for optimizer, references in graph.slots.items():
        present = [ref for ref in references if optimizer in homes and ref[0] in homes]
        if present and not graph.dialect.has_objects:
            rows.append(Row("(slots)", 0, None, value=counted(len(present), "slot")))
        elif present:
            rows.append(Row("(slots)", homes[optimizer], None, value=counted(len(present), "slot")))
        for variable, name, slot in present:
            add_values(rows[-1], slot)
            rows[homes[variable]].slots.append(name)
            rows[homes[variable]].keys += rows[-1].keys
            rows[-1].keys.clear()
    placed = {key for row in rows for key in row.keys} if with_other_keys else source.tensors
    if others := [key for key in source.tensors if key not in placed]:
        holder = len(rows)
        rows.append(Row("(outside the graph)", 0, None))
        for key in others:
            info, size = source.info(key), source.stored_size(key)
            value = describe(info.dtype, info.shape)
            rows.append(Row(key, holder, None, tensors=1, bytes=size, value=value, keys=[key]))
    for row in reversed(rows[1:]):
        rows[row.parent].tensors += row.tensors
        rows[row.parent].parameters += row.parameters
        rows[row.parent].bytes += row.bytes
    for row in rows[1:] if graph.dialect.is_untyped else ():
        is_in_index = _KERAS_INDEX.fullmatch(row.name) or not rows[row.parent].leads_to_values
        if is_in_index and not row.tensors:
            row.leads_to_values = False
    return rows


def _with_slots(names: SavedGraph, training: set[int]) -> SavedGraph:
    """TensorFlow 1 names a slot as if it lay beneath its variable, whose size it would add to."""
    graph = names.copy()
    slots = []
    for variable in names.attributes:
        for name, child in names.children[variable].items():
            if child in training and not names.children[child]:
                slots.append(SlotReference(variable, name, graph.children[variable].pop(name)))
    graph.slots[graph.root] = slots
    return graph


def path_of(rows: list[Row], position: int) -> str:
    names = []
    while position > 0:
        names.append(rows[position].name)
        position = rows[position].parent
    return keys.shown("/".join(reversed(names)))


def _depths(rows: list[Row]) -> list[int]:
    depths = [0]
    for row in rows[1:]:
        depths.append(depths[row.parent] + 1)
    return depths


def report(catalog: Catalog, depth: int | None) -> dict[str, Any]:
    rows = rows_of(with_ties(catalog))
    nodes = [
        {
            "path": path_of(rows, i) if i else "",
            **attrs.asdict(row, filter=attrs.filters.exclude("parent", "keys", "leads_to_values")),
            "links": {n: path_of(rows, to) for n, to in row.links},
        }
        for i, (row, level) in enumerate(zip(rows, _depths(rows), strict=True))
        if (row.leads_to_values or not i) and (depth is None or level <= depth)
    ]
    return {"path": catalog.source.path, "kind": catalog.source.description, "nodes": nodes}


def lines(catalog: Catalog, depth: int | None) -> Iterator[str]:
    rows = rows_of(with_ties(catalog))
    children: dict[int, list[int]] = collections.defaultdict(list)
    for position, row in enumerate(rows):
        if row.leads_to_values:
            children[row.parent].append(position)
    table = [["params", "size", ""]]
    trail: list[tuple[int | str, str, str, int]] = [(0, "", "", 0)]
    while trail:
        item, branch, indent, level = trail.pop()
        if isinstance(item, str):
            table.append(["", "", branch + item])
            continue
        row = rows[item]
        slots = f"  +slots {', '.join(row.slots)}" * bool(row.slots)
        label = f"{row.name if item else '(root)'}  {row.value}".rstrip() + slots
        table.append([f"{row.parameters:,}", size_text(row.bytes), branch + label])
        ordered = sorted(children[item], key=lambda child: natural(rows[child].name))
        below: list[int | str] = [*ordered, *_links(rows, item)] if level != depth else []
        for number, child in enumerate(reversed(below)):
            fork, pipe = ("├─ ", "│  ") if number else ("└─ ", "   ")
            if level < _MAX_INDENT:
                trail.append((child, indent + fork, indent + pipe, level + 1))
            else:
                trail.append((child, f"{indent}(level {level + 1}) ", indent, level + 1))
    yield styled(f"{catalog.source.path} ({catalog.source.description})", bold=True)
    heading, *body = columns(table, right=[0, 1])
    yield from [styled(heading, dim=True), *body]
    if folded := sum(not row.leads_to_values for row in rows[1:]):
        yield styled(f"Not shown: {counted(folded, 'node')} without values.", dim=True)


def _links(rows: list[Row], position: int) -> Iterator[str]:
    for name, target in rows[position].links:
        if rows[target].leads_to_values:
            above = position
            while above > target:
                above = rows[above].parent
            sibling = rows[target].parent == position
            shown = rows[target].name if sibling else path_of(rows, target)
            yield f"{name} → {shown} ({'cycle' if above == target else 'shared'})"
