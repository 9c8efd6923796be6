"""The data of the page that `ckpt graph` makes. `graph.js` shows it."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from checkpoint.catalog.catalog import Catalog
from checkpoint.cli import page
from checkpoint.cli.tree import Row, rows_of, with_ties
from checkpoint.errors import CheckpointError


class _Node(NamedTuple):
    """The script takes these fields by position."""

    parent: int
    name: str
    plain: str  # The value itself, if it is a scalar or plain data.
    kind: str = ""
    leads_to_values: bool = True
    parameters: int | None = None  # An item of plain data has no size of its own.
    bytes: int | None = None
    slots: Any = ()
    links: Any = ()
    keys: Any = ()
    problems: Any = ()  # The cause for each of its tensors that cannot be read.


def render(catalog: Catalog) -> str:
    from checkpoint.cli.plain_values import PlainValues  # Other commands start faster without it.

    catalog = _with_dots_as_steps(with_ties(catalog))
    rows = rows_of(catalog, with_other_keys=True)
    values = PlainValues(catalog)
    nodes = []
    items: list[_Node] = []
    for position, row in enumerate(rows):
        shown = values.of_node(row.node)
        first = len(rows) + len(items) - 1
        items += (_Node(first + x.parent if x.parent else position, *x[1:]) for x in shown[1:])
        nodes.append(
            _Node(
                row.parent,
                row.name,
                shown[0].text if shown else "",
                shown[0].note if shown and values.is_document(row.node) else row.value,
                row.leads_to_values,
                row.parameters,
                row.bytes,
                row.slots,
                row.links,
                row.keys,
                _problems(catalog, row, values.damage),
            )
        )
    source = catalog.source
    return page.render("graph", f"{source.path} ({source.description})", nodes + items)


def _problems(catalog: Catalog, row: Row, damage: dict[int | None, str]) -> list[str]:
    """Find what can be found without reading the tensors, such as a missing or short shard."""
    problems = []
    for key in row.keys:
        try:
            catalog.source.check_readable(key, None)
        except CheckpointError as error:
            problems.append(str(error))
    if row.node in catalog.graph.attributes and not row.value:
        problems.append("the object graph names it, but the index does not have it")
    return problems or ([damage[row.node]] if row.node in damage else [])


def _with_dots_as_steps(catalog: Catalog) -> Catalog:
    """Turn dotted names into nested nodes, so that a state dict can be browsed by module."""
    graph = catalog.graph.copy()
    for node in list(graph.origins):
        groups: dict[tuple[int, str], int] = {}
        edges = graph.children[node]
        for name in [name for name in edges if re.fullmatch(r"[\w-]+(\.[\w-]+)+", name)]:
            steps = name.split(".")
            # Leave the name whole if one of its groups would clash with an existing child.
            if any(
                ".".join(steps[:n]) in catalog.graph.children[node] for n in range(1, len(steps))
            ):
                continue
            holder = node
            for step in steps[:-1]:
                if (holder, step) not in groups:
                    groups[holder, step] = graph.add_node()
                    graph.link(holder, step, groups[holder, step])
                holder = groups[holder, step]
            graph.link(holder, steps[-1], edges.pop(name))
    graph.changed()
    return Catalog(catalog.source, graph)
