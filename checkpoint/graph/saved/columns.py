"""A graph proto as one list for each field.

Asking each node for its fields takes far longer than protobuf needs to parse the graph twice more.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from checkpoint._proto.graph_pb2 import (
    GraphColumns,
    NodeOutline,
    NodeOutlines,
    SerializedNodes,
    TrackableObjectGraph,
)


class Columns(NamedTuple):
    edge_counts: Sequence[int]  # By node. The edges follow each other in the order of the nodes.
    edge_names: list[str]
    edge_nodes: list[int]
    attributes: Iterator[tuple[int, str, str]]  # The node, the name and the key of each.
    with_slots_or_saver: Iterator[int]
    forms: dict[int, str]


class _Outline(NamedTuple):
    edge_count: int
    attribute_count: int
    has_slots_or_saver: bool
    form: str


def columns_of(proto: TrackableObjectGraph) -> Columns:
    """The proto loses the fields that we do not know."""
    proto.DiscardUnknownFields()
    serialized = proto.SerializeToString()  # Unlike a file's bytes, these have no field twice.
    outlines, merged = _outlines(serialized), GraphColumns.FromString(serialized).nodes
    edge_counts = list(map(attrgetter("edge_count"), outlines))
    attribute_counts = np.fromiter(map(attrgetter("attribute_count"), outlines), np.intp)
    forms = list(map(attrgetter("form"), outlines)) if proto.forms_version else []
    holders = np.repeat(np.arange(len(outlines)), attribute_counts).tolist()

    def column(part: str, field: str, count: int) -> list[Any]:
        values: list[Any] = getattr(getattr(merged, part), field)[:]
        if len(values) == count:
            return values
        # Protobuf leaves out what is zero or empty, so the other values have lost their places.
        return [getattr(each, field) for node in proto.nodes for each in getattr(node, part)[:]]

    names, keys = (column("attributes", each, len(holders)) for each in ("name", "checkpoint_key"))
    return Columns(
        edge_counts,
        column("children", "local_name", sum(edge_counts)),
        column("children", "node_id", sum(edge_counts)),
        zip(holders, names, keys, strict=True),
        itertools.compress(itertools.count(), map(attrgetter("has_slots_or_saver"), outlines)),
        dict(itertools.compress(enumerate(forms), forms)),
    )


def _outlines(serialized: bytes) -> list[_Outline]:
    stripped = NodeOutlines.FromString(serialized)
    stripped.DiscardUnknownFields()
    outlines = SerializedNodes.FromString(stripped.SerializeToString()).nodes[:]
    distinct = {}
    for outline in set(outlines):
        node = NodeOutline.FromString(outline)
        has_more = bool(node.slot_variables) or node.HasField("registered_saver")
        distinct[outline] = _Outline(len(node.children), len(node.attributes), has_more, node.form)
    return list(map(distinct.__getitem__, outlines))
