"""From an `ObjectGraphView` to what a save writes: tensors, registered savers and the proto."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from checkpoint._proto.graph_pb2 import TrackableObjectGraph
from checkpoint.errors import UnsavableError
from checkpoint.graph import keys
from checkpoint.graph.last_save import LastSave
from checkpoint.graph.live.builtin import ARRAY, VARIABLE
from checkpoint.graph.live.bulk import Group, groups_in, picked
from checkpoint.graph.live.children import Handed
from checkpoint.graph.live.current_save import while_saving
from checkpoint.graph.live.hidden_state import check_nothing_is_unseen
from checkpoint.graph.live.live_forms import forms_of
from checkpoint.graph.live.node_values import Values, values_of
from checkpoint.graph.live.registered_savers import SAVERS, registered_saver_of
from checkpoint.graph.live.view import LiveGraph, ObjectGraphView
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.nodes import Attribute, Edges, SlotReference
from checkpoint.graph.saved.graph_proto import Description, fill_object_graph_proto
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.protocol.adapter import Adapter, Kind, TensorAdapter
from checkpoint.support.collector import collector_paused
from checkpoint.support.workers import Workers
from checkpoint.tensor.tensors import Array, Tensor
from trackable.variable import DEFAULT_NAME

BASE_DIGESTS = "frozen"  # In a cache, the digest of each tensor that may be left out, by its path.
_LAST_SAVE = "last save"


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


class GraphToSave(NamedTuple):
    """A `SerializedGraph` whose proto is the bytes that a save stores."""

    tensors: dict[str, Tensor]
    registered_savers: dict[str, dict[str, Any]]
    proto: bytes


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
    tensors, savers, proto = serialize_live_graph(LiveGraph(graph_view), object_map, cache)
    return SerializedGraph(tensors, savers, TrackableObjectGraph.FromString(proto))


def serialize_live_graph(
    live: LiveGraph,
    object_map: ObjectMap | None,
    cache: MutableMapping[Any, Any] | None,
    options: CheckpointOptions = DEFAULTS,
) -> GraphToSave:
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
) -> GraphToSave:
    last: LastSave = LastSave() if cache is None else cache.setdefault(_LAST_SAVE, LastSave())
    structure = walk.parents, walk.names, walk.slots
    paths = last.part("paths", structure, lambda: walk.paths(escaped=True))
    groups = list(groups_in(walk, frozen)) if object_map is None else []
    named = [(group.nodes, _variable_names(group)) for group in groups]
    bulk = last.part("bulk", (paths, named, list(frozen)), lambda: _lay_out(paths, named, frozen))
    nodes = _gather_trackable_data(walk, paths, bulk.others, object_map)
    tensor_nodes, python_state_nodes, registered_nodes = _split_trackables(nodes)
    description = Description(walk.edges, {}, walk.slots, {}, forms_of(walk, frozen, groups))
    arrays = picked(list(itertools.chain(*(group.arrays for group in groups))), bulk.order)
    tensors = _collect_tensors(bulk, arrays, tensor_nodes, python_state_nodes, description)
    registered_savers = _collect_registered_savers(registered_nodes, description)

    def proto() -> bytes:
        whole = description._replace(attributes=bulk.attributes | description.attributes)
        return fill_object_graph_proto(whole).SerializeToString()

    return GraphToSave(tensors, registered_savers, last.part("proto", (bulk, description), proto))


class _Bulk(NamedTuple):
    """The names of the ordinary tensors, in the order of their nodes."""

    nodes: list[int]
    keys: list[str]
    attributes: dict[int, tuple[Attribute, ...]]
    order: list[int]  # Where each is among the groups' arrays.
    others: list[int]  # The remaining nodes that are saved.


def _variable_names(group: Group) -> list[str | None]:
    if type(group.adapter).variable_name is TensorAdapter.variable_name:
        return [None] * len(group.nodes)
    return list(map(group.adapter.variable_name, group.objects))


def _lay_out(
    paths: list[str], named: list[tuple[list[int], list[str | None]]], left_out: Collection[int]
) -> _Bulk:
    unsorted = list(itertools.chain(*(nodes for nodes, _ in named)))
    order = sorted(range(len(unsorted)), key=unsorted.__getitem__)
    nodes, names = picked(unsorted, order), picked([n for _, each in named for n in each], order)
    stored = [paths[node] + keys.VARIABLE_SUFFIX for node in nodes]
    attributes: dict[int, tuple[Attribute, ...]] = {
        node: ((keys.VARIABLE_VALUE, name or DEFAULT_NAME, key),)
        for node, name, key in zip(nodes, names, stored, strict=True)
    }
    others = sorted(set(range(len(paths))).difference(nodes, left_out))
    return _Bulk(nodes, stored, attributes, order, others)


def _gather_trackable_data(
    walk: Walk, paths: list[str], numbers: list[int], object_map: ObjectMap | None
) -> list[TrackableData]:
    if object_map is None and not SAVERS:  # Only those can give a value to a node that has none.
        adapters, none = walk.adapters, Kind.NONE
        numbers = [node for node in numbers if adapters[node].value_kind is not none]
    nodes = [
        TrackableData(obj, n, paths[n], walk.edges[n], walk.slots.get(n, ()), obj, walk.adapters[n])
        for n, obj in zip(numbers, picked(walk.objects, numbers), strict=True)
    ]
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


def _collect_tensors(
    bulk: _Bulk,
    arrays: list[Array],
    nodes: list[TrackableData],
    last_nodes: list[TrackableData],
    description: Description,
) -> dict[str, Tensor]:
    """Return the tensors of `bulk` and `nodes` by their node numbers, and then `last_nodes`'."""
    tensors: dict[str, Tensor] = {}

    def add(names: Collection[str], values: Iterable[Tensor]) -> None:
        before = len(tensors)
        tensors.update(zip(names, values, strict=True))
        if len(tensors) < before + len(names) or keys.GRAPH_KEY in tensors:
            counts = collections.Counter(
                [keys.GRAPH_KEY, *itertools.islice(tensors, before), *names]
            )
            raise UnsavableError(
                f"two values would be saved under the key {counts.most_common(1)[0][0]!r}"
            )

    def add_node(node: TrackableData) -> None:
        obj = node.object_to_save
        values = obj if type(obj) is Values else values_of(obj, node.adapter, node.object_name)
        add(values.tensors.keys(), values.tensors.values())
        if values.attributes:
            description.attributes[node.node_id] = values.attributes

    done = 0
    for node in nodes:
        if (stop := bisect.bisect(bulk.nodes, node.node_id, done)) > done:
            add(bulk.keys[done:stop], arrays[done:stop])
            done = stop
        add_node(node)
    add(bulk.keys[done:], arrays[done:])
    for node in last_nodes:
        add_node(node)
    return tensors


def _collect_registered_savers(
    nodes: list[tuple[str, TrackableData]], description: Description
) -> dict[str, dict[str, Any]]:
    savers: dict[str, dict[str, Any]] = {}
    for name, node in nodes:
        savers.setdefault(name, {})[node.object_name] = node.object_to_save
        description.savers[node.node_id] = name, node.object_name
    return savers
