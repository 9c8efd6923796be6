"""The one walk over live objects. It numbers them as TensorFlow does."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from checkpoint.errors import UnsavableError
from checkpoint.graph import keys
from checkpoint.graph.live.builtin import VARIABLE, Refusal
from checkpoint.graph.live.children import Child, Lister
from checkpoint.graph.live.contents import CONTAINERS
from checkpoint.graph.nodes import Edges, SlotReference, node_paths
from checkpoint.protocol.adapter import Adapter, Kind, OptimizerAdapter
from checkpoint.support.phrases import bullets
from trackable import Variable


class Walk:
    """Nodes in breadth-first order, then slots, as parallel lists indexed by node id."""

    def __init__(
        self,
        root: Any,
        adapter: Adapter,
        list_children: Callable[[Any, Adapter], list[Child]],
        lister: Lister,
        skip: Container[int] = (),
        asks_leaves: bool = False,
    ) -> None:
        """`skip` has the `id`s of objects to leave out.

        With `asks_leaves`, `list_children` may find children where the adapter has none.
        """
        self.lister = lister
        self.objects = objects = [root]
        self.adapters = adapters = [adapter]
        self.parents = parents = [-1]  # With `names`, the edge by which a node was first found.
        self.names = names = [""]
        self.edges: list[Edges] = []
        self.ids = ids = {id(root): 0}
        self.slots: dict[int, list[SlotReference]] = {}
        # (optimizer, variable) of the slots whose variable is not in the graph.
        self.stray_slots: list[tuple[int, Any]] = []
        self.attached: list[str] = []  # The names of the root's children that are not its own.
        optimizers, add_edges = [], self.edges.append
        for node, obj in enumerate(objects):  # It grows as we go.
            adapter = adapters[node]
            if adapter.is_optimizer:
                optimizers.append(node)
            is_variable = adapter is VARIABLE and type(obj) is Variable and not obj.__dict__
            is_leaf = adapter.is_leaf and not asks_leaves and "children" not in adapter.__dict__
            if (is_variable or is_leaf) and node:
                add_edges(())
                continue
            edges = []
            for name, child, found in list_children(obj, adapter):
                identity = id(child)
                child_id = ids.get(identity) if found.has_identity else None
                if child_id is not None and found is not adapters[child_id]:
                    # The same container can be configuration on one path and data on another.
                    # As data it needs a node of its own, which holds its plain values.
                    keeps = found.keeps_plain_values or found.value_kind is Kind.STATE
                    if keeps and isinstance(child, CONTAINERS) and lister.has_plain_values(child):
                        child_id = None
                if child_id is None:
                    if identity in skip:
                        continue
                    child_id = ids[identity] = len(objects)
                    objects.append(child)
                    adapters.append(found)
                    parents.append(node)
                    names.append(name)
                edges.append((name, child_id))
            add_edges(tuple(edges))
        self.first_slot = len(objects)
        for optimizer in optimizers:
            self._add_slots(optimizer)

    def _add_slots(self, optimizer: int) -> None:
        adapter = self.adapters[optimizer]
        assert isinstance(adapter, OptimizerAdapter)
        by_name: dict[str, dict[int, Any]] = collections.defaultdict(dict)
        node_of, first_slot = self.ids.get, self.first_slot
        for variable, name, slot in adapter.slots(self.objects[optimizer]):
            slots, node = by_name[name], node_of(id(variable), first_slot)
            if node < first_slot:
                slots[node] = slot
            elif id(variable) in self._substitutes:
                slots[self._substitutes[id(variable)]] = slot
            else:
                self.stray_slots.append((optimizer, variable))
        for name, slots in by_name.items():
            if variables := sorted(slots):
                nodes = self._slot_nodes(optimizer, name, list(map(slots.__getitem__, variables)))
                rows = zip(variables, itertools.repeat(name), nodes)
                references = map(tuple.__new__, itertools.repeat(SlotReference), rows)
                self.slots.setdefault(optimizer, []).extend(references)

    def _slot_nodes(self, optimizer: int, name: str, slots: list[Any]) -> Sequence[int]:
        start, adapter = len(self.objects), self.lister.common_slot_adapter(slots)
        new = dict(zip(map(id, slots), itertools.count(start)))
        # Nearly always they are tensors of one type, each of which is met for the first time.
        if adapter and len(new) == len(slots) and self.ids.keys().isdisjoint(new):
            nodes: Sequence[int] = range(start, start + len(slots))
            self.ids.update(new)
            self.objects += slots
            self.adapters += [adapter] * len(slots)
        else:
            nodes = list(map(self._slot_node, slots))
        count = len(self.objects) - start
        self.parents += [optimizer] * count
        self.names += [name] * count
        self.edges += [()] * count
        return nodes

    def _slot_node(self, slot: Any) -> int:
        adapter = self.lister.slot_adapter(slot)
        node = self.ids.get(id(slot)) if adapter.has_identity else None
        if node is None:
            node = self.ids[id(slot)] = len(self.objects)
            self.objects.append(slot)
            self.adapters.append(adapter)
        return node

    @functools.cached_property
    def _substitutes(self) -> dict[int, int]:
        """By the `id` of a variable, the node that is saved in its place."""
        adapters = enumerate(self.adapters)
        return {id(a.stands_for): node for node, a in adapters if a.stands_for is not None}

    def of(self, value: Any) -> Walk | None:
        """Walk a value that is outside this graph, or return None if it would be no node."""
        lister = type(self.lister)()
        obj, adapter = lister.classify(value, "ignore")
        return Walk(obj, adapter, lister.children, lister) if adapter else None

    def node_of(self, variable: Any) -> int | None:
        """Return the node of a variable, or of what is saved in its place."""
        return self.ids.get(id(variable), self._substitutes.get(id(variable)))

    def nodes_of(self, variables: Iterable[Any]) -> list[int]:
        """Like `node_of`, with -1 for those that are not in the graph."""
        nodes = list(map(self.ids.get, map(id, variables := list(variables))))
        if None in nodes:
            nodes = list(map(self.node_of, variables))
        return [-1 if node is None else node for node in nodes]

    def path(self, node: int) -> str:
        """Return one node's path. The paths of all nodes of a deep chain take quadratic memory."""
        if node >= self.first_slot:
            variable, optimizer = self._slot_owners[node]
            return keys.slot_path(self.path(variable), self.path(optimizer), self.names[node])
        names = []
        while node:
            names.append(self.names[node])
            node = self.parents[node]
        return "/".join(reversed(names))

    @functools.cached_property
    def _slot_owners(self) -> dict[int, tuple[int, int]]:
        owners: dict[int, tuple[int, int]] = {}
        for optimizer, references in self.slots.items():
            for variable, _, slot in references:
                owners.setdefault(slot, (variable, optimizer))
        return owners

    def paths(self, escaped: bool = False) -> list[str]:
        """Return the path of each node: escaped as in keys, or as users see it."""
        return node_paths(self.parents, self.names, self.first_slot, self.slots.items(), escaped)

    def check_savable(self) -> None:
        if Refusal in set(map(type, self.adapters)):
            refused = [(n, a) for n, a in enumerate(self.adapters) if isinstance(a, Refusal)]
            lines = [f"{keys.shown(self.path(node))}: {a.reason}" for node, a in refused]
            raise UnsavableError(bullets("", lines))
