"""`SavedGraph`: the object graph of a checkpoint, in the form that matching needs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Self

from checkpoint._proto.graph_pb2 import TrackableObjectGraph
from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.keras.layer_notes import LayerNote
from checkpoint.graph import form, keys
from checkpoint.graph.form import Form, parse_form
from checkpoint.graph.nodes import SlotReference, ancestors

# Early Keras stored each layer's configuration, for information only.
_NOT_STATE = "OBJECT_CONFIG_JSON"
NO_CHILDREN: dict[str, int] = {}
NOWHERE = -1  # Stands for the node of a live object that has none, but may hold named variables.


class Awaited:
    """The saved children of one node for which the live object has no counterpart yet."""

    takes_any_name = False

    def __init__(self, graph: SavedGraph, edges: dict[str, int]) -> None:
        self.graph = graph
        self.edges = edges

    @property
    def is_over(self) -> bool:
        return not self.edges

    def wants(self, name: str) -> bool:
        """Tell whether a new child of this name is worth matching."""
        return name in self.edges

    def yield_to(self, newer: Awaited) -> None:
        """Give up what a later restore would overwrite anyway, so that our files can close."""
        for name in self.edges.keys() & newer.edges.keys():
            if newer.graph.covers(newer.edges[name], self.graph, self.edges[name]):
                del self.edges[name]


class SavedGraph:
    """Nodes are numbers. A live object matches the node that the same edge names lead to."""

    has_objects = True  # False if the nodes are only a grouping of the tensors' names.
    values_have_one_taker = False  # Whether two live variables that match one value are an error.
    tied: frozenset[int] = frozenset()  # The values that several may take even so.
    may_have_save_counter = True  # False if `Checkpoint.save` cannot have written it.
    may_have_spare_values = False  # Whether `assert_consumed` accepts values that nothing took.

    def __init__(self) -> None:
        self.children: list[dict[str, int]] = []  # By node id. Leaves share one empty dict.
        self.attributes: dict[int, dict[str, str]] = {}  # Node -> attribute name -> key.
        self.slots: dict[int, list[SlotReference]] = {}
        self.savers: dict[int, tuple[str, str]] = {}  # Node -> saver name, object name.
        self.root = 0
        # False for TensorFlow's files, ours that it could have written, and those of version 0.1.
        self.has_forms = False
        self.forms: dict[int, Form] = {}
        self.keras_notes: Mapping[int, LayerNote] = {}
        # By node, the names of TensorFlow's variables, if the graph has a Keras optimizer.
        self.full_names: Mapping[int, str] = {}
        # By node, the live children that a file from another framework is known not to store.
        self.unstored: dict[int, set[str]] = {}

    @classmethod
    def from_proto(cls, proto: TrackableObjectGraph, subject: str) -> SavedGraph:
        graph = cls()
        children, attributes = graph.children, graph.attributes
        form_texts = {}
        for node_id, node in enumerate(proto.nodes):
            edges = NO_CHILDREN
            # Asking for the fields that are set is much cheaper than looking at each.
            for field, value in node.ListFields():
                number = field.number
                if number == 2:
                    named = {each.name: each.checkpoint_key for each in value[:]}
                    named.pop(_NOT_STATE, None)
                    if named:
                        attributes[node_id] = named
                elif number == 1:
                    edges = {edge.local_name: edge.node_id for edge in value[:]}
                elif number == 1000:
                    form_texts[node_id] = value
                elif number == 3:
                    graph.slots[node_id] = [
                        SlotReference(
                            s.original_variable_node_id, s.slot_name, s.slot_variable_node_id
                        )
                        for s in value
                    ]
                elif number == 4 and value.name:
                    graph.savers[node_id] = value.name, value.object_name
            children.append(edges)
        used = [0, *(child for edges in children for child in edges.values())]
        used += (node for slots in graph.slots.values() for v, _, s in slots for node in (v, s))
        if min(used) < 0 or max(used) >= len(children):
            raise CorruptCheckpointError(
                f"{subject}: its object graph is damaged: it has {len(children)} nodes "
                f"but refers to node {min(used) if min(used) < 0 else max(used)}"
            )
        if any("_iterations" in edges for edges in children):
            graph.full_names = full_names_in(proto)
        if proto.forms_version:
            graph.has_forms = True
            graph.forms = _parsed_forms(proto.forms_version, form_texts, subject)
        return graph

    def counterparts(
        self, edges: dict[str, int], names: Iterable[str], variable_names: Iterable[str | None]
    ) -> list[int | None]:
        """Return the node that `edges` have for each live child. None: do not follow it.

        `variable_names` has the name of each child that is a variable with a name of its own.
        """
        return list(map(edges.get, names))

    def edges_of(self, node: int) -> dict[str, int]:
        return NO_CHILDREN if node == NOWHERE else self.children[node]

    def awaited(self, node: int, live_names: Collection[str]) -> Awaited | None:
        """Return what the object at `node` may yet be given, if anything."""
        edges = self.edges_of(node)
        waiting = {
            name: edges[name]
            for name in edges
            if name not in live_names and edges[name] != self.root
            if self.has_values[edges[name]] or self.is_frozen(edges[name])
        }
        return Awaited(self, waiting) if waiting else None

    def copy(self) -> Self:
        graph = copy.copy(self)
        graph.children = [dict(edges) if edges else NO_CHILDREN for edges in self.children]
        graph.attributes, graph.savers = dict(self.attributes), dict(self.savers)
        graph.forms, graph.unstored = dict(self.forms), dict(self.unstored)
        graph.__dict__.pop("has_values", None)  # It grows with the graph, so it cannot be shared.
        graph.slots = {node: list(references) for node, references in self.slots.items()}
        return graph

    def changed(self) -> None:
        """Call this after editing edges."""
        self.__dict__.pop("has_values", None)
        self.forget_paths()

    def forget_paths(self) -> None:
        for cached in "origins", "slot_origins", "has_compound_names":
            self.__dict__.pop(cached, None)

    def leave_out(self, nodes: set[int]) -> None:
        """Forget the values of `nodes`, and keep the edges to them."""
        for node in nodes:
            self.attributes.pop(node, None)
            self.savers.pop(node, None)
            self.forms.pop(node, None)
        slots = {n: [s for s in each if s[2] not in nodes] for n, each in self.slots.items()}
        self.slots = {node: each for node, each in slots.items() if each and node not in nodes}
        self.changed()

    def deselect(self, nodes: set[int]) -> set[int]:
        """Keep a restore from using `nodes`. Returns those that no longer count as unused."""
        self.leave_out(nodes)
        return nodes

    def remove(self, nodes: set[int]) -> None:
        """Forget `nodes`, the edges to them, and their slots as variables or optimizers."""
        for edges in self.children:
            for name in [name for name, child in edges.items() if child in nodes]:
                del edges[name]
        slots = {
            s for n, each in self.slots.items() for v, _, s in each if n in nodes or v in nodes
        }
        self.leave_out(nodes | slots)

    @functools.cached_property
    def has_compound_names(self) -> bool:
        return any("/" in name or "." in name for edges in self.children for name in edges)

    def add_node(self) -> int:
        self.children.append(NO_CHILDREN)
        return len(self.children) - 1

    def link(self, parent: int, name: str, child: int) -> None:
        if self.children[parent] is NO_CHILDREN:
            self.children[parent] = {}
        self.children[parent][name] = child

    def make_path(self, names: Iterable[str]) -> int:
        """Return the node that `names` lead to, adding those that are not there."""
        node = self.root
        for name in names:
            if name not in self.children[node]:
                self.link(node, name, self.add_node())
            node = self.children[node][name]
        return node

    def value_nodes(self) -> list[int]:
        return sorted(self.attributes.keys() | self.savers.keys())

    @functools.cached_property
    def has_values(self) -> list[bool]:
        """Computed, because older files do not say."""
        edges = [each.items() for each in self.children]
        return ancestors(edges, [*self.attributes, *self.savers, *self.slots])

    def reachable(self) -> set[int]:
        return self.origins.keys() | self.slot_origins.keys()

    @functools.cached_property
    def origins(self) -> dict[int, tuple[int, str]]:
        """The edge by which each reachable node is first found, in breadth-first order."""
        origins = {self.root: (-1, "")}
        queue = [self.root]
        for node in queue:
            for name, child in self.children[node].items():
                if child not in origins:
                    origins[child] = node, name
                    queue.append(child)
        return origins

    @functools.cached_property
    def slot_origins(self) -> dict[int, tuple[int, int, str]]:
        """Slot node -> variable, optimizer and slot name, where both are reachable."""
        return {
            slot: (variable, optimizer, name)
            for optimizer, references in self.slots.items()
            for variable, name, slot in references
            if optimizer in self.origins and variable in self.origins and slot not in self.origins
        }

    def path(self, node: int) -> str:
        if node in self.slot_origins:
            variable, optimizer, name = self.slot_origins[node]
            return keys.slot_path(self.path(variable), self.path(optimizer), name)
        if node not in self.origins:
            key = next(iter(self.attributes.get(node, {}).values()), f"(node {node})")
            return key.partition(keys.ATTRIBUTES)[0]
        names = []
        while node != self.root:
            node, name = self.origins[node]
            names.append(name)
        return "/".join(reversed(names))

    def descendants(self, starts: Iterable[int]) -> Iterator[int]:
        """Yield the nodes in `starts` and all that edges lead to from them."""
        seen = dict.fromkeys(starts)
        queue = list(seen)
        for node in queue:
            yield node
            for child in self.children[node].values():
                if child not in seen:
                    seen[child] = None
                    queue.append(child)

    def reach(
        self, starts: Iterable[int], barred: Container[int], cut: Container[tuple[int, str]] = ()
    ) -> set[int]:
        """Like `descendants`, but enter no node in `barred` and follow no edge in `cut`."""
        reached = set(starts)
        queue = list(reached)
        for node in queue:
            for name, child in self.children[node].items():
                if child not in reached and child not in barred and (node, name) not in cut:
                    reached.add(child)
                    queue.append(child)
        return reached

    def kind_of(self, node: int) -> str | None:
        form = self.forms.get(node)
        return form.kind if form else None

    def is_frozen(self, node: int) -> bool:
        """Tell whether `trainable_only` left the node's value out."""
        return node in self.forms and bool(self.forms[node].frozen)

    def frozen_by_path(self) -> dict[str, str]:
        """Return what stands for each such value: its dtype, its shape and its digest."""
        nodes = (node for node in self.forms if self.is_frozen(node) and node in self.origins)
        return {self.path(node): self.forms[node].frozen for node in nodes}

    def own_edges(self, node: int) -> dict[str, int]:
        """Return a node's edges, but not those that a `Checkpoint` attached to it as its root."""
        form, edges = self.forms.get(node), self.children[node]
        if not (form and form.attached):
            return edges
        return {name: child for name, child in edges.items() if name not in form.attached}

    def is_data(self, node: int) -> bool:
        """Tell whether a node is known to be a container of nothing but tensors and plain data."""
        if not self.has_forms or node == NOWHERE or node in self.attributes:
            return False
        # A node that a rename made up has no form.
        if node not in self.forms and not self.has_values[node]:
            return False
        seen, queue = {node}, [node]
        for each in queue:
            if self.kind_of(each) in ("object", "trackable"):
                return False
            children = set(self.own_edges(each).values()) - seen
            queue += children
            seen |= children
        return True

    def is_loose_data(self, node: int) -> bool:
        """Tell whether a node is torch tensors, bare or in lists, that are nobody's parameters.

        On a `Trackable` those are a history or a best result, and no weights to be built later.
        """
        if self.kind_of(node) in (None, "trackable"):
            return False
        forms = [self.forms.get(each) for each in self.reach([node], {self.root})]
        types = {form.type if form else "" for form in forms} - {"container"}
        return bool(types) and all(t.startswith("torch") and "parameter" not in t for t in types)

    def covers(self, node: int, other: SavedGraph, other_node: int) -> bool:
        """Tell whether we have a value at each path under `node` where `other` has one."""
        pairs = [(node, other_node)]
        seen = {other_node}
        for ours, theirs in pairs:
            if theirs in other.attributes and ours not in self.attributes:
                return False
            if len(other.slots.get(theirs, ())) > len(self.slots.get(ours, ())):
                return False
            for name, child in other.children[theirs].items():
                if other.has_values[child] and child not in seen:
                    if name not in self.children[ours]:
                        return False
                    seen.add(child)
                    pairs.append((self.children[ours][name], child))
        return True


def full_names_in(proto: TrackableObjectGraph) -> dict[int, str]:
    nodes = enumerate(proto.nodes)
    return {number: each.full_name for number, node in nodes for each in node.attributes}


def _parsed_forms(version: int, texts: dict[int, str], subject: str) -> dict[int, Form]:
    if version != form.VERSION:
        raise CorruptCheckpointError(
            f"{subject}: expected forms of version {form.VERSION}, found {version}; "
            "a newer release may read it"
        )
    try:
        parsed = {text: parse_form(text) for text in set(texts.values())}
    except ValueError as error:
        raise CorruptCheckpointError(
            f"{subject}: its object graph is damaged: a form is invalid: {error!s:.200}"
        ) from None
    return {node: parsed[text] for node, text in texts.items()}
