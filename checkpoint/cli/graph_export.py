"""`ckpt graph`: the object graph as text, JSON, DOT or a web page."""

from __future__ import annotations

import operator
import re

from checkpoint.catalog.catalog import Catalog
from checkpoint.cli import page
from checkpoint.cli.tree import rows_of
from checkpoint.errors import TensorNotFoundError
from checkpoint.graph import keys
from checkpoint.support.phrases import printable
from checkpoint.tensor.tensors import describe


def export(catalog: Catalog, format: str) -> str:
    if format in ("dot", "html"):
        return _dot(catalog) if format == "dot" else _html(catalog)
    from google.protobuf import json_format, text_format

    proto = catalog.source.graph_proto()
    if proto is None:
        raise TensorNotFoundError(
            f"{catalog.source.path} is name-based and has no object graph; "
            "`ckpt tree`, --format dot and --format html group its names"
        )
    if format == "json":
        return json_format.MessageToJson(proto, preserving_proto_field_name=True) + "\n"
    return text_format.MessageToString(proto, as_utf8=False)


def _quoted(*lines: str) -> str:
    escaped = (
        printable(x).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in lines
    )
    return '"' + "\\n".join(escaped) + '"'


def _dot(catalog: Catalog) -> str:
    graph, source = catalog.graph, catalog.source
    lines = ["digraph checkpoint {", "  rankdir=LR;", "  node [shape=box, style=rounded];"]
    for node, children in enumerate(graph.children):
        infos = filter(None, (source.find(value.key) for value in catalog.of_node(node)))
        label = [
            str(node) if node else keys.shown(""),
            *(describe(i.dtype, i.shape) for i in infos),
        ]
        lines.append(f"  {node} [label={_quoted(*label)}];")
        lines += [
            f"  {node} -> {child} [label={_quoted(name)}];" for name, child in children.items()
        ]
        for variable, name, slot in graph.slots.get(node, ()):
            lines.append(f"  {variable} -> {slot} [label={_quoted(name)}, style=dashed];")
            lines.append(f"  {node} -> {slot} [style=dotted];")
    return "\n".join([*lines, "}", ""])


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


def _html(catalog: Catalog) -> str:
    fields = ("parent", "name", "value", "tensors", "parameters", "bytes", "slots", "links", "keys")
    in_the_pages_order = operator.attrgetter(*fields)
    rows = list(
        map(in_the_pages_order, rows_of(_with_dots_as_steps(catalog), with_other_keys=True))
    )
    return page.render("graph", f"{catalog.source.path} ({catalog.source.description})", rows)
