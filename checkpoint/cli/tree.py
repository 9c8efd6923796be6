"""`ckpt tree`: the object graph as a tree, which the HTML page shows too."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import Any

from checkpoint.catalog.catalog import Contents
from checkpoint.cli.listing import kind_of, stored_size
from checkpoint.cli.output import columns, counted, size_text, styled
from checkpoint.graph import keys
from checkpoint.support.phrases import natural
from checkpoint.tensor.tensors import describe
from checkpoint.tools.weights import NOT_THE_MODEL

Row = dict[str, Any]


def rows_of(contents: Contents) -> list[Row]:
    """Return a row for each node, parents first. A row's `parent` is a position in the list.

    A node that several edges lead to lives where a reader would look for it: in the model rather
    than in the optimizer or in a list of all variables. The other edges become its `links`.
    """
    graph, source = contents.graph, contents.source
    rows: list[Row] = []
    homes: dict[int, int] = {}
    queues: list[collections.deque[tuple[int, str, int]]] = [collections.deque() for _ in range(3)]
    queues[0].append((-1, "", graph.root))
    while any(queues):
        parent, name, node = next(filter(None, queues)).popleft()
        if node in homes:
            rows[parent]["links"].append([name, homes[node]])
            continue
        homes[node] = len(rows)
        rows.append({"name": name, "parent": parent, "node": node, "links": [], "slots": []})
        for name, child in graph.children[node].items():
            aside = child in graph.slots or bool(NOT_THE_MODEL.fullmatch(name))
            listed = name.isdigit() and child in graph.attributes
            queues[2 if listed else aside].append((homes[node], name, child))

    def add_values(row: Row, node: int) -> list[str]:
        stored = [value for value in contents.of_node(node) if source.find(value.key)]
        infos = [source.info(value.key) for value in stored]
        row["tensors"] += len(stored)
        row["parameters"] += sum(math.prod(info.shape) for info in infos if info.dtype.size)
        row["bytes"] += sum(stored_size(source, value.key) for value in stored)
        labels = ["" if v.suffix == keys.VARIABLE_VALUE else v.suffix + " " for v in stored]
        return [label + describe(i.dtype, i.shape) for label, i in zip(labels, infos, strict=True)]

    for row in rows:
        row.update(tensors=0, parameters=0, bytes=0)
        saver = [f"saved by {graph.savers[row['node']][0]}"] if row["node"] in graph.savers else []
        row["value"] = ", ".join(add_values(row, row["node"]) + saver)
        row["tensors"] += len(saver)
    for optimizer, references in graph.slots.items():
        present = [ref for ref in references if optimizer in homes and ref[0] in homes]
        if present:
            row = {
                "name": "(slots)",
                "parent": homes[optimizer],
                "node": None,
                "links": [],
                "slots": [],
            }
            row.update(tensors=0, parameters=0, bytes=0, value=counted(len(present), "slot"))
            rows.append(row)
        for variable, name, slot in present:
            add_values(rows[-1], slot)
            rows[homes[variable]]["slots"].append(name)
    for row in reversed(rows[1:]):
        for total in "tensors", "parameters", "bytes":
            rows[row["parent"]][total] += row[total]
    return rows


def path_of(rows: list[Row], position: int) -> str:
    names = []
    while position > 0:
        names.append(rows[position]["name"])
        position = rows[position]["parent"]
    return keys.shown("/".join(reversed(names)))


def _depths(rows: list[Row]) -> list[int]:
    depths = [0]
    for row in rows[1:]:
        depths.append(depths[row["parent"]] + 1)
    return depths


def report(contents: Contents, depth: int | None) -> dict[str, Any]:
    rows = rows_of(contents)
    nodes = [
        {
            "path": path_of(rows, i) if i else "",
            **row,
            "links": {n: path_of(rows, to) for n, to in row["links"]},
        }
        for i, (row, level) in enumerate(zip(rows, _depths(rows), strict=True))
        if (row["tensors"] or not i) and (depth is None or level <= depth)
    ]
    for node in nodes:
        del node["parent"]
    return {"path": contents.source.path, "kind": kind_of(contents.source), "nodes": nodes}


def lines(contents: Contents, depth: int | None) -> Iterator[str]:
    rows = rows_of(contents)
    children: dict[int, list[int]] = collections.defaultdict(list)
    for position, row in enumerate(rows):
        if row["tensors"]:
            children[row["parent"]].append(position)
    table = [["params", "size", ""]]
    trail: list[tuple[int | str, str, str, int]] = [(0, "", "", 0)]
    while trail:
        item, branch, indent, level = trail.pop()
        if isinstance(item, str):
            table.append(["", "", branch + item])
            continue
        row = rows[item]
        slots = f"  +slots {', '.join(row['slots'])}" * bool(row["slots"])
        label = f"{row['name'] if item else '(root)'}  {row['value']}".rstrip() + slots
        table.append([f"{row['parameters']:,}", size_text(row["bytes"]), branch + label])
        ordered = sorted(children[item], key=lambda child: natural(rows[child]["name"]))
        below: list[int | str] = [*ordered, *_links(rows, item)] if level != depth else []
        for number, child in enumerate(reversed(below)):
            fork, pipe = ("├─ ", "│  ") if number else ("└─ ", "   ")
            trail.append((child, indent + fork, indent + pipe, level + 1))
    yield styled(f"{contents.source.path} ({kind_of(contents.source)})", bold=True)
    heading, *body = columns(table, right=[0, 1])
    yield from [styled(heading, dim=True), *body]
    if folded := sum(not row["tensors"] for row in rows[1:]):
        yield styled(f"Not shown: {counted(folded, 'node')} without values.", dim=True)


def _links(rows: list[Row], position: int) -> Iterator[str]:
    for name, target in rows[position]["links"]:
        if rows[target]["tensors"]:
            above = position
            while above > target:
                above = rows[above]["parent"]
            sibling = rows[target]["parent"] == position
            shown = rows[target]["name"] if sibling else path_of(rows, target)
            yield f"{name} → {shown} ({'cycle' if above == target else 'shared'})"
