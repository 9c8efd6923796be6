"""A graph proto as one list for each field.

Asking each node for its fields takes far longer than protobuf needs to parse the graph twice more.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from operator import itemgetter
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


def columns_of(proto: TrackableObjectGraph) -> Columns:
    serialized = _normalized(proto)
    outlines, merged = _outlines(serialized), GraphColumns.FromString(serialized).nodes
    edge_counts, attribute_counts, has_more, forms = (
        list(map(itemgetter(place), outlines)) for place in range(4)
    )
    holders = np.repeat(np.arange(len(outlines)), np.array(attribute_counts, np.intp)).tolist()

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
        itertools.compress(itertools.count(), has_more),
        dict(itertools.compress(enumerate(forms), forms)) if proto.forms_version else {},
    )


def _normalized(proto: TrackableObjectGraph) -> bytes:
    """Unlike a file's bytes, these cannot have a field twice, even in another encoding."""
    known = TrackableObjectGraph()
    known.CopyFrom(proto)
    known.DiscardUnknownFields()
    return known.SerializeToString()


def _outlines(serialized: bytes) -> list[tuple[int, int, bool, str]]:
    stripped = NodeOutlines.FromString(serialized)
    stripped.DiscardUnknownFields()
    outlines = SerializedNodes.FromString(stripped.SerializeToString()).nodes[:]
    distinct = {}
    for outline in set(outlines):
        node = NodeOutline.FromString(outline)
        has_more = bool(node.slot_variables) or node.HasField("registered_saver")
        distinct[outline] = len(node.children), len(node.attributes), has_more, node.form
    return list(map(distinct.__getitem__, outlines))
