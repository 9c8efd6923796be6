"""`ckpt graph`: the object graph as text, JSON, DOT or a web page."""

from __future__ import annotations

from checkpoint.catalog.catalog import Catalog
from checkpoint.cli import graph_page
from checkpoint.errors import TensorNotFoundError
from checkpoint.graph import keys
from checkpoint.support.phrases import printable
from checkpoint.tensor.tensors import describe


def export(catalog: Catalog, format: str) -> str:
    if format in ("dot", "html"):
        return _dot(catalog) if format == "dot" else graph_page.render(catalog)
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
