"""Writing and parsing the `TrackableObjectGraph` proto."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

from checkpoint._proto.graph_pb2 import TrackableObjectGraph
from checkpoint.errors import CorruptCheckpointError, UnsavableError
from checkpoint.graph import form
from checkpoint.graph.nodes import Attribute, Edges, SlotReference, ancestors


class Description(NamedTuple):
    """Everything that the proto says. Equal descriptions give equal protos."""

    children: Sequence[Edges]
    attributes: dict[int, tuple[Attribute, ...]]
    slots: Mapping[int, Sequence[SlotReference]]
    savers: dict[int, tuple[str, str]]
    forms: Mapping[int, str] | None = None


def fill_object_graph_proto(description: Description) -> TrackableObjectGraph:
    children, attributes, slots, savers, forms = description
    has_values = ancestors(children, itertools.chain(attributes, slots, savers))
    proto = TrackableObjectGraph()
    add_node = proto.nodes.add
    try:
        for node_id, edges in enumerate(children):
            node = add_node()
            if edges:
                add_child = node.children.add
                for name, child_id in edges:
                    add_child(node_id=child_id, local_name=name)
            for name, full_name, key in attributes.get(node_id, ()):
                node.attributes.add(name=name, full_name=full_name, checkpoint_key=key)
            node.has_checkpoint_values.value = has_values[node_id]
        for node_id, references in slots.items():
            for reference in references:
                proto.nodes[node_id].slot_variables.add(**reference._asdict())
    except (UnicodeError, ValueError, TypeError) as error:
        raise UnsavableError(f"a name at or near {name!r} is not valid text: {error}") from None
    for node_id, (name, object_name) in savers.items():
        saver = proto.nodes[node_id].registered_saver
        saver.name, saver.object_name = name, object_name
    if forms is not None:
        proto.forms_version, nodes = form.VERSION, proto.nodes
        for node_id, text in forms.items():
            nodes[node_id].form = text
    return proto


def split_forms(serialized: bytes) -> tuple[bytes, bytes]:
    """Return a graph without its forms, and those. Only the former must be equal on all ranks."""
    proto, forms = TrackableObjectGraph.FromString(serialized), []
    for node in proto.nodes if proto.forms_version else ():
        forms.append(node.form)
        node.ClearField("form")
    proto.ClearField("forms_version")
    return proto.SerializeToString(), "\n".join(forms).encode()


def parse_proto(serialized: bytes, subject: str) -> TrackableObjectGraph:
    try:
        return TrackableObjectGraph.FromString(serialized)
    except DecodeError as error:
        raise CorruptCheckpointError(f"{subject}: its object graph is damaged: {error}") from None
