"""`SavedGraph`: the object graph of a checkpoint, in the form that matching needs."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, Self

from checkpoint._proto.graph_pb2 import TrackableObjectGraph
from checkpoint.errors import CorruptCheckpointError
from checkpoint.graph import form, keys
from checkpoint.graph.form import Form, parse_form
from checkpoint.graph.nodes import SlotReference, ancestors
from checkpoint.graph.saved.columns import columns_of
from checkpoint.graph.saved.dialect import OBJECTS, TYPED_OBJECTS, Dialect

# Early versions of TensorFlow stored each layer's configuration, for information only.
_NOT_STATE = "OBJECT_CONFIG_JSON"
_SLOT = operator.attrgetter(*SlotReference._fields)
NO_CHILDREN: dict[str, int] = {}
NOWHERE = -1  # Stands for the node of a live object that has none, but may hold named variables.


class SavedGraph:
    """Nodes are numbers. A live object matches the node that the same edge names lead to."""

    def __init__(self, dialect: Dialect = OBJECTS) -> None:
        self.dialect = dialect
        self.children: list[dict[str, int]] = []  # By node id. Leaves share one empty dict.
        self.attributes: dict[int, dict[str, str]] = {}  # Node -> attribute name -> key.
        self.slots: dict[int, list[SlotReference]] = {}
        self.savers: dict[int, tuple[str, str]] = {}  # Node -> saver name, object name.
        self.root = 0
        self.forms: dict[int, Form] = {}
        # What a format says of a node besides its tensors, for the adapters that know the format.
        self.annotations: Mapping[int, Any] = {}
        # By node, the live children that a file from another framework is known not to store.
        self.optional: dict[int, set[str]] = {}
        # Only without objects: each value by its name, and the values that have several names.
        self.nodes_by_name: dict[str, int] = {}
        self.tied: frozenset[int] = frozenset()
        self._separator = "/"
        # The data that was saved because it had changed. Its holder need not have it to take it.
        self.changed_data: frozenset[int] = frozenset()
        self.waiting_data: frozenset[int] = frozenset()  # The part of it that may have to wait.
        self._proto = TrackableObjectGraph()

    @classmethod
    def from_names(
        cls, names: Iterable[str], separator: str, dialect: Dialect, ties: Mapping[str, str]
    ) -> SavedGraph:
        """Group names into a tree. `ties` has further names, each with the name that is stored."""
        graph = cls(dialect)
        graph.children.append({})
        graph._separator = separator
        for name in names:
            node = graph.nodes_by_name[name] = graph.make_path(name.split(separator))
            graph.attributes[node] = {keys.VARIABLE_VALUE: name}
        for name, stored in ties.items():
            *steps, last = name.split(separator)
            parent, node = graph.make_path(steps), graph.nodes_by_name[stored]
            if last not in graph.children[parent]:
                graph.link(parent, last, node)
                graph.tied |= {node}
        return graph

    @classmethod
    def from_proto(cls, proto: TrackableObjectGraph, subject: str) -> SavedGraph:
        graph = cls(TYPED_OBJECTS if proto.forms_version else OBJECTS)
        graph._proto = proto
        columns, attributes = columns_of(proto), graph.attributes
        edges = zip(columns.edge_names, columns.edge_nodes, strict=True)
        graph.children = children = [
            dict(itertools.islice(edges, count)) if count else NO_CHILDREN
            for count in columns.edge_counts
        ]
        for node, name, key in columns.attributes:
            if name != _NOT_STATE:
                attributes.setdefault(node, {})[name] = key
        for node in columns.with_slots_or_saver:
            whole = proto.nodes[node]
            if slots := list(map(SlotReference._make, map(_SLOT, whole.slot_variables))):
                graph.slots[node] = slots
            if (saver := whole.registered_saver).name:
                graph.savers[node] = saver.name, saver.object_name
        used = [0, *columns.edge_nodes]
        used += (node for slots in graph.slots.values() for v, _, s in slots for node in (v, s))
        if min(used) < 0 or max(used) >= len(children):
            raise CorruptCheckpointError(
                f"{subject}: its object graph is damaged: it has {len(children)} nodes "
                f"but refers to node {min(used) if min(used) < 0 else max(used)}"
            )
        if proto.forms_version:
            graph.forms = _parsed_forms(proto.forms_version, columns.forms, subject)
            graph.waiting_data = graph._children_named("waiting")
            graph.changed_data = graph._children_named("changed") | graph.waiting_data
        return graph

    def _children_named(self, field: str) -> frozenset[int]:
        """Return the nodes whose names their parents' forms have in `field`."""
        named = ((n, name) for n, each in self.forms.items() for name in getattr(each, field))
        return frozenset(self.children[n][name] for n, name in named if name in self.children[n])

    @functools.cached_property
    def variable_names(self) -> Mapping[int, str]:
        """By node, the name that each variable had. Unlike a key, it is not a path."""
        nodes = enumerate(self._proto.nodes)
        return {number: each.full_name for number, node in nodes for each in node.attributes}

    def edges_of(self, node: int) -> dict[str, int]:
        return NO_CHILDREN if node == NOWHERE else self.children[node]

    def copy(self) -> Self:
        graph = copy.copy(self)
        graph.children = [dict(edges) if edges else NO_CHILDREN for edges in self.children]
        graph.attributes, graph.savers = dict(self.attributes), dict(self.savers)
        graph.forms, graph.optional = dict(self.forms), dict(self.optional)
        graph.__dict__.pop("has_values", None)  # It grows with the graph, so it cannot be shared.
        graph.slots = {node: list(references) for node, references in self.slots.items()}
        return graph

    def changed(self) -> None:
        """Call this after editing edges."""
        self.__dict__.pop("has_values", None)
        self.forget_paths()
        if not self.dialect.has_objects:
            # A value that has not moved keeps the name that the file has for it.
            names = {name.replace(self._separator, "/"): name for name in self.nodes_by_name}
            paths = ((self.path(n), n) for n in self.attributes if n in self.origins)
            self.nodes_by_name = {names.get(path, path): n for path, n in paths}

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
        names = "".join(itertools.chain.from_iterable(self.children))
        return "/" in names or "." in names

    def add_node(self) -> int:
        self.children.append(NO_CHILDREN)
        return len(self.children) - 1

    def add_twin(self, node: int) -> int:
        """Add a node that has the children of `node`, which itself holds no value."""
        has_values, twin = self.has_values, self.add_node()
        has_values.append(has_values[node])
        self.children[twin] = dict(self.children[node])
        if node in self.forms:
            self.forms[twin] = self.forms[node]
        if node in self.optional:
            self.optional[twin] = self.optional[node]
        return twin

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

    def tensor_key(self, node: int) -> str | None:
        """Return the key of a node's value, if that is one tensor."""
        return self.attributes.get(node, {}).get(keys.VARIABLE_VALUE)

    def save_counter(self) -> int | None:
        return self.children[self.root].get(keys.SAVE_COUNTER)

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
        if not self.dialect.has_forms or node == NOWHERE or node in self.attributes:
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
