"""The one walk over live objects. It numbers them as TensorFlow does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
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
    ) -> None:
        """`skip` has the `id`s of objects to leave out."""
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
        optimizers = []
        for node, obj in enumerate(objects):  # It grows as we go.
            adapter = adapters[node]
            if adapter is VARIABLE and type(obj) is Variable and not obj.__dict__ and node:
                self.edges.append(())
                continue
            if adapter.is_optimizer:
                optimizers.append(node)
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
            self.edges.append(tuple(edges))
        self.first_slot = len(objects)
        for optimizer in optimizers:
            self._add_slots(optimizer)

    def _add_slots(self, optimizer: int) -> None:
        adapter = self.adapters[optimizer]
        assert isinstance(adapter, OptimizerAdapter)
        by_name: dict[str, dict[int, Any]] = {}
        for variable, name, slot in adapter.slots(self.objects[optimizer]):
            slots = by_name.setdefault(name, {})
            if self.ids.get(id(variable), self.first_slot) < self.first_slot:
                slots[self.ids[id(variable)]] = slot
            elif id(variable) in self._substitutes:
                slots[self._substitutes[id(variable)]] = slot
            else:
                self.stray_slots.append((optimizer, variable))
        for name, slots in by_name.items():
            for variable_id, slot in sorted(slots.items()):
                found = self.lister.slot_adapter(slot)
                node = self.ids.get(id(slot)) if found.has_identity else None
                if node is None:
                    node = self.ids[id(slot)] = len(self.objects)
                    self.objects.append(slot)
                    self.adapters.append(found)
                    self.parents.append(optimizer)
                    self.names.append(name)
                    self.edges.append(())
                self.slots.setdefault(optimizer, []).append(SlotReference(variable_id, name, node))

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
