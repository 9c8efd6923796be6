"""From an `ObjectGraphView` to what a save writes: tensors, registered savers and the proto."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from checkpoint._proto.graph_pb2 import TrackableObjectGraph
from checkpoint.errors import UnsavableError
from checkpoint.graph import keys
from checkpoint.graph.live.builtin import ARRAY, VARIABLE
from checkpoint.graph.live.children import Handed
from checkpoint.graph.live.current_save import while_saving
from checkpoint.graph.live.hidden_state import check_nothing_is_unseen
from checkpoint.graph.live.live_forms import forms_of
from checkpoint.graph.live.node_values import Values, values_of
from checkpoint.graph.live.registered_savers import SAVERS, registered_saver_of
from checkpoint.graph.live.view import LiveGraph, ObjectGraphView
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.nodes import Edges, SlotReference
from checkpoint.graph.saved.graph_proto import Description, fill_object_graph_proto
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.protocol.adapter import Adapter, Kind
from checkpoint.support.collector import collector_paused
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Tensor
from trackable.variable import memory_of

BASE_DIGESTS = "frozen"  # In a cache, the digest of each tensor that may be left out, by its path.


class TrackableData(NamedTuple):
    """One node of the graph."""

    trackable: Any
    node_id: int
    object_name: str  # The escaped path, with which the node's keys begin.
    children: Edges
    slot_references: Sequence[SlotReference]
    object_to_save: Any  # `trackable`, or its stand-in from the object map.
    adapter: Adapter  # That of `object_to_save`.


class SerializedGraph(NamedTuple):
    tensors: dict[str, Tensor]  # By checkpoint key, in the order they are written.
    registered_savers: dict[str, dict[str, Any]]  # Saver name -> object name -> object.
    object_graph_proto: TrackableObjectGraph


ObjectMap = Mapping[Any, Any] | Iterable[tuple[Any, Any]] | Callable[[TrackableData], Any]


def serialize_graph_view(
    graph_view: ObjectGraphView,
    object_map: ObjectMap | None = None,
    cache: MutableMapping[Any, Any] | None = None,
) -> SerializedGraph:
    """Gather what a save of `graph_view` would write. Arrays are the live ones, not copies.

    `object_map` gives stand-ins whose values are saved in the place of objects: a mapping or
    pairs, matched by identity, or a function from `TrackableData` to a stand-in or None.
    `cache` is a dict to pass again at each call. The graph is always walked anew, and the proto
    is reused only if the walk finds exactly the same.
    """
    return serialize_live_graph(LiveGraph(graph_view), object_map, cache)


def serialize_live_graph(
    live: LiveGraph,
    object_map: ObjectMap | None,
    cache: MutableMapping[Any, Any] | None,
    options: CheckpointOptions = DEFAULTS,
) -> SerializedGraph:
    frozen = _frozen_in(live.walk(), options, cache) if options.trainable_only else {}
    # The walk's many records are freed before the pause ends, so the collector never scans them.
    with collector_paused():
        check_nothing_is_unseen(live.walk(), live.view.owner)
        return while_saving(
            live.walk(), lambda: _serialize(live.take_walk(), object_map, cache, frozen)
        )


def _frozen_in(
    walk: Walk, options: CheckpointOptions, cache: MutableMapping[Any, Any] | None
) -> dict[int, str]:
    from checkpoint.graph.live.frozen import frozen_digests, frozen_nodes

    nodes = frozen_nodes(walk)
    held = ((walk.path(node), walk.objects[node], walk.adapters[node]) for node in nodes)
    digests = frozen_digests(held, Workers(threads=options.threads))
    found = {node: digest for node, digest in zip(nodes, digests, strict=True) if digest}
    if cache is None:
        return found
    # The base model cannot bring back what has changed or was frozen since it was first left out.
    by_path = {walk.path(node): digest for node, digest in found.items()}
    base = cache[BASE_DIGESTS] = dict(by_path.items() & cache.get(BASE_DIGESTS, by_path).items())
    return {node: digest for node, digest in found.items() if walk.path(node) in base}


def _serialize(
    walk: Walk,
    object_map: ObjectMap | None,
    cache: MutableMapping[Any, Any] | None,
    frozen: Mapping[int, str],
) -> SerializedGraph:
    nodes = _gather_trackable_data(walk, object_map, frozen)
    tensor_nodes, python_state_nodes, registered_nodes = _split_trackables(nodes)
    description = Description(walk.edges, {}, walk.slots, {}, forms_of(walk, frozen))
    tensors = _collect_tensors(tensor_nodes + python_state_nodes, description)
    registered_savers = _collect_registered_savers(registered_nodes, description)
    if cache is not None and cache.get("description") == description:
        proto = TrackableObjectGraph.FromString(cache["proto"])
    else:
        proto = fill_object_graph_proto(description)
        if cache is not None:
            cache.update(proto=proto.SerializeToString(), description=description)
    return SerializedGraph(tensors, registered_savers, proto)


def _gather_trackable_data(
    walk: Walk, object_map: ObjectMap | None, left_out: Collection[int]
) -> list[TrackableData]:
    count = len(walk.objects)
    slots = map(walk.slots.get, range(count), itertools.repeat(()))
    columns = walk.objects, range(count), walk.paths(escaped=True), walk.edges, slots
    rows = zip(*columns, walk.objects, walk.adapters, strict=True)
    nodes = list(map(tuple.__new__, itertools.repeat(TrackableData), rows))
    if left_out:
        nodes = [node for node in nodes if node.node_id not in left_out]
    if object_map is None:
        return nodes
    if not callable(object_map):
        pairs = list(object_map.items() if hasattr(object_map, "items") else object_map)
        by_id = {id(obj): stand_in for obj, stand_in in pairs}
    for place, node in enumerate(nodes):
        stand_in = object_map(node) if callable(object_map) else by_id.get(id(node.trackable))
        if stand_in is not None:
            nodes[place] = _with_stand_in(walk, node, stand_in)
    return nodes


def _with_stand_in(walk: Walk, node: TrackableData, stand_in: Any) -> TrackableData:
    if isinstance(stand_in, Values):
        return node._replace(object_to_save=stand_in)
    stand_in, adapter = walk.lister.classify(Handed(stand_in), "keep")
    if adapter is None or adapter.value_kind is Kind.REFUSED:
        raise UnsavableError(
            f"{keys.shown(node.object_name)}: its stand-in, a {type(stand_in).__name__}, "
            "has no saved form"
        )
    if node.adapter is VARIABLE and type(adapter) is type(ARRAY):
        # A bare array has no name, so it is saved under the variable's.
        [(name, _, key)], tensors = values_of(stand_in, adapter, node.object_name)
        return node._replace(object_to_save=Values(((name, node.trackable.name, key),), tensors))
    return node._replace(object_to_save=stand_in, adapter=adapter)


def _split_trackables(
    nodes: list[TrackableData],
) -> tuple[list[TrackableData], list[TrackableData], list[tuple[str, TrackableData]]]:
    tensor_nodes, python_state_nodes, registered_nodes = [], [], []
    none, python_state = Kind.NONE, Kind.PYTHON_STATE
    for node in nodes:
        kind = node.adapter.value_kind
        if kind is python_state:
            python_state_nodes.append(node)
        elif SAVERS and (name := registered_saver_of(node.object_to_save)):
            registered_nodes.append((name, node))
        elif kind is not none:
            tensor_nodes.append(node)
    return tensor_nodes, python_state_nodes, registered_nodes


def _collect_tensors(nodes: list[TrackableData], description: Description) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    attributes, as_is = description.attributes, dtypes.stored_as_is
    suffix, name = keys.VARIABLE_SUFFIX, keys.VARIABLE_VALUE
    for _, node_id, object_name, _, _, obj, adapter in nodes:
        if type(obj) is Values:
            values = obj
        elif adapter is VARIABLE and as_is((array := memory_of(obj)).dtype) and object_name:
            # Most nodes are plain variables. This gives what `values_of` would, in less time.
            key = object_name + suffix
            tensors[key] = array
            attributes[node_id] = ((name, obj.name, key),)
            continue
        else:
            values = values_of(obj, adapter, object_name)
        if clash := [key for key in values.tensors if key in tensors or key == keys.GRAPH_KEY]:
            raise UnsavableError(f"two values would be saved under the key {clash[0]!r}")
        tensors.update(values.tensors)
        if values.attributes:
            attributes[node_id] = values.attributes
    return tensors


def _collect_registered_savers(
    nodes: list[tuple[str, TrackableData]], description: Description
) -> dict[str, dict[str, Any]]:
    savers: dict[str, dict[str, Any]] = {}
    for name, node in nodes:
        savers.setdefault(name, {})[node.object_name] = node.object_to_save
        description.savers[node.node_id] = name, node.object_name
    return savers
