"""The one matcher: it pairs live objects with saved nodes by following edges of equal name."""

from __future__ import annotations

import collections
import functools
from typing import Any, NamedTuple

from checkpoint.errors import UnsavableError
from checkpoint.graph import keys
from checkpoint.graph.live import builtin, plain_state
from checkpoint.graph.live.adapter import Adapter, Kind, OptimizerAdapter, TensorAdapter
from checkpoint.graph.live.builtin import VARIABLE, ContainerAdapter, Refusal
from checkpoint.graph.live.children import Child, Handed, Lister
from checkpoint.graph.saved.saved_graph import NO_CHILDREN, SavedGraph
from trackable import Variable
from trackable.variable import DEFAULT_NAME

NOWHERE = -1  # The node of an object that is searched for named variables, and matches nothing.


class Pair(NamedTuple):
    obj: Any
    adapter: Adapter
    node: int
    parent: int  # The position of the pair it was reached from, or -1.
    name: str
    variable: int = (
        -1
    )  # For a slot, the position of its variable's pair; `parent` is the optimizer.


class Match:
    """What one call of the matcher found. Numbers are positions in `Matcher.pairs`."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.lister = Lister()
        self.incomplete = False  # Some live object or slot has no saved counterpart.
        self.waiting: dict[int, dict[str, int]] = {}  # Saved edges without a live counterpart.
        self.other_parents: dict[int, list[tuple[int, str]]] = {}
        self.new_slots: list[int] = []
        # A live object that several saved nodes lead to. A container is copied if it must change.
        self.copies: set[int] = set()
        self.tied: list[tuple[int, int]] = []  # The pair that won, and the node that lost.


class Matcher:
    """Matches a graph at once, and then each object that is attached to it later."""

    def __init__(self, graph: SavedGraph) -> None:
        self.graph = graph
        self.pairs: list[Pair] = []
        self.first_pair: dict[int, int] = {}  # By the `id` of the live object.
        self._later_pairs: dict[tuple[int, int], int] = {}
        self._pairs_of_node: dict[int, list[int]] = collections.defaultdict(list)
        self._root_pairs = 1
        self.itemized: dict[int, Any] = {}  # Plain containers matched item by item, by `id`.

    @functools.cached_property
    def _slots_of_variable(self) -> dict[int, list[tuple[int, str, int]]]:
        found: dict[int, list[tuple[int, str, int]]] = {}
        for optimizer, references in self.graph.slots.items():
            for variable, name, slot in references:
                found.setdefault(variable, []).append((optimizer, name, slot))
        return found

    def match_root(self, owner: Any, root_name: str | None) -> Match:
        """Pair `owner` with the root node, and its child `root_name` too, if there is one."""
        match = Match(0)
        owner, adapter = match.lister.classify(owner, "keep")
        assert adapter is not None
        self._pair(match, ("", owner, adapter), self.graph.root, -1)
        children = match.lister.children(owner, adapter)
        for child in children:
            if child[0] == root_name:
                self._pair(match, child, self.graph.root, 0)
                self._root_pairs = 2
        self._match_edges(match, 0, [child for child in children if child[0] != root_name])
        self._spread(match, 1)
        if root_name is not None:  # Only what neither of the two has is waiting, and for both.
            theirs = match.waiting.get(1, {})
            shared = {n: c for n, c in match.waiting.pop(0, {}).items() if n in theirs}
            match.waiting.pop(1, None)
            if shared or self.graph.by_name is not None:
                match.waiting |= {0: shared, 1: shared}
        return match

    def match_child(self, parent: int, name: str, value: Any, node: int, keep: bool) -> Match:
        """Pair an object that is being attached to the pair `parent` with `node`."""
        match = Match(len(self.pairs))
        value, adapter = match.lister.classify(Handed(value) if keep else value, "ignore")
        if adapter is not None:
            if self.graph.by_name is not None:
                node = self._by_name(value, adapter, node)
            self._pair(match, (name, value, adapter), node, parent)
            self._spread(match, match.start)
        return match

    def retract(self, match: Match) -> None:
        """Forget a match whose values could not be restored."""
        for position, pair in enumerate(self.pairs[match.start :], match.start):
            self.release(position)
            if position in self._pairs_of_node.get(pair.node, ()):
                self._pairs_of_node[pair.node].remove(position)
        del self.pairs[match.start :]

    def release(self, position: int) -> None:
        """Keep a pair's path, but stop keeping its object alive."""
        pair = self.pairs[position]
        if self.first_pair.get(id(pair.obj)) == position:
            del self.first_pair[id(pair.obj)]
        self._later_pairs.pop((id(pair.obj), pair.node), None)
        self.pairs[position] = pair._replace(obj=None)

    def path(self, position: int) -> str:
        pair = self.pairs[position]
        if pair.variable >= 0:
            return keys.slot_path(self.path(pair.variable), self.path(pair.parent), pair.name)
        names = []
        while position >= self._root_pairs:
            names.append(self.pairs[position].name)
            position = self.pairs[position].parent
        return "/".join(reversed(names))

    def _spread(self, match: Match, position: int) -> None:
        pairs, list_children = self.pairs, match.lister.children
        while position < len(pairs):
            obj, adapter = pairs[position][:2]
            if adapter is not VARIABLE or type(obj) is not Variable or obj.__dict__:
                if isinstance(adapter, Refusal):
                    raise UnsavableError(f"{keys.shown(self.path(position))}: {adapter.reason}")
                self._match_edges(match, position, list_children(obj, adapter))
            position += 1
        self._match_slots(match)

    def _match_edges(self, match: Match, position: int, children: list[Child]) -> None:
        graph, pairs, first_pair = self.graph, self.pairs, self.first_pair
        node = pairs[position].node
        saved = NO_CHILDREN if node == NOWHERE else graph.children[node]
        by_name, new, found = graph.by_name is not None, tuple.__new__, 0
        for child in children:
            name, obj, adapter = child
            child_node = saved.get(name, NOWHERE)
            if child_node != NOWHERE:
                found += 1
            if by_name:
                child_node = self._by_name(obj, adapter, child_node)
            if child_node == NOWHERE:
                match.incomplete = True
                if not by_name and not isinstance(adapter, Refusal):
                    continue
            if adapter is VARIABLE and id(obj) not in first_pair:  # Most children.
                first_pair[id(obj)] = len(pairs)
                pairs.append(new(Pair, (obj, adapter, child_node, position, name, -1)))
            else:
                self._pair(match, child, child_node, position)
        if found < len(saved) or by_name:
            live = {child[0] for child in children}
            waiting = {
                name: child
                for name, child in saved.items()
                if name not in live and graph.has_values[child] and child != graph.root
            }
            if waiting or by_name:
                match.waiting[position] = waiting

    def _by_name(self, obj: Any, adapter: Adapter, by_path: int) -> int:
        assert self.graph.by_name is not None
        name = adapter._name(obj) if isinstance(adapter, TensorAdapter) else None
        if name == DEFAULT_NAME and by_path in self.graph.attributes:
            return by_path  # The user chose the path, but not this name.
        return by_path if name is None else self.graph.by_name.get(name, by_path)

    def _pair(self, match: Match, child: Child, node: int, parent: int, variable: int = -1) -> None:
        name, obj, adapter = child
        position = len(self.pairs)
        if adapter.keeps_plain_values or isinstance(adapter, builtin.PlainAdapter):
            adapter = self._as_saved(match, obj, adapter, node)
        if adapter._has_identity:
            first = self.first_pair.setdefault(id(obj), position)
            if first != position:
                earlier = self.pairs[first]
                same = first if node in (earlier.node, NOWHERE) else None
                same = self._later_pairs.get((id(obj), node), same)
                if same is not None:
                    match.other_parents.setdefault(same, []).append((parent, name))
                    return
                taken = earlier.node in self.graph.attributes and adapter._kind is not Kind.NONE
                if taken and not adapter.immutable:
                    match.tied.append((first, node))
                    return
                self._later_pairs[id(obj), node] = position
                if isinstance(adapter, ContainerAdapter) and adapter is earlier.adapter:
                    match.copies.add(position)
        self.pairs.append(Pair(obj, adapter, node, parent, name, variable))

    def _as_saved(self, match: Match, obj: Any, adapter: Adapter, node: int) -> Adapter:
        """A container with no tensors in it may have been saved as plain data or item by item."""
        if node == NOWHERE or not isinstance(obj, list | dict | tuple):
            return adapter
        frozen = isinstance(obj, tuple)
        plain = builtin.PLAIN_VALUE if frozen else builtin.PLAIN_CONTAINER
        if plain_state.ATTRIBUTE in self.graph.attributes.get(node, ()):
            is_data = isinstance(adapter, ContainerAdapter) and match.lister.is_plain(obj)
            return plain if is_data else adapter
        if adapter is plain and self.graph.children[node]:
            self.itemized[id(obj)] = obj
            mutable = builtin.DICTS if isinstance(obj, dict) else builtin.LISTS
            return (builtin.TUPLES if frozen else mutable)["keep"]
        return adapter

    def _match_slots(self, match: Match) -> None:
        """Pair each slot whose variable and optimizer have now both been met."""
        graph, pairs = self.graph, self.pairs
        added = range(match.start, len(pairs))
        kinds = {type(pair.adapter) for pair in pairs[match.start :]}
        optimizer_kinds = {kind for kind in kinds if issubclass(kind, OptimizerAdapter)}
        optimizers = [i for i in added if type(pairs[i].adapter) in optimizer_kinds]
        due: dict[int, list[tuple[int, str, int]]] = collections.defaultdict(list)
        for position in added if graph.slots else ():
            node = pairs[position].node
            for optimizer_node, name, slot in self._slots_of_variable.get(node, ()):
                for optimizer in self._pairs_of_node[optimizer_node]:
                    if optimizer < match.start:
                        due[optimizer].append((position, name, slot))
            if node in self._slots_of_variable or node in graph.slots:
                self._pairs_of_node[node].append(position)
        for optimizer in optimizers:
            for variable_node, name, slot in graph.slots.get(pairs[optimizer].node, ()):
                due[optimizer] += ((v, name, slot) for v in self._pairs_of_node[variable_node])
        for optimizer, slots in due.items():
            self._pair_slots(match, optimizer, slots)
        for optimizer in optimizers:
            self._check_live_slots(match, optimizer, due[optimizer])

    def _pair_slots(self, match: Match, optimizer: int, slots: list[tuple[int, str, int]]) -> None:
        obj, adapter = self.pairs[optimizer][:2]
        if not isinstance(adapter, OptimizerAdapter):
            return
        variables = adapter.variables(obj)
        allowed = None if variables is None else set(map(id, variables))
        for position, name, node in slots:
            variable, variable_adapter = self.pairs[position][:2]
            if variable is None or variable_adapter._kind is Kind.NONE:
                continue
            if (
                allowed is not None and id(variable) not in allowed
            ) or node not in self.graph.attributes:
                continue
            slot = adapter.get_slot(obj, variable, name)
            plain = plain_state.ATTRIBUTE in self.graph.attributes[node]
            slot_adapter = builtin.PLAIN_SLOT if plain else match.lister.slot_adapter(slot)
            if slot_adapter is builtin.PLAIN_SLOT and not plain:
                match.new_slots.append(len(self.pairs))
            self._pair(match, (name, slot, slot_adapter), node, optimizer, position)

    def _check_live_slots(
        self, match: Match, optimizer: int, due: list[tuple[int, str, int]]
    ) -> None:
        obj, adapter = self.pairs[optimizer][:2]
        assert isinstance(adapter, OptimizerAdapter)
        saved = {(id(self.pairs[variable].obj), name) for variable, name, _ in due}
        for variable, name, slot in adapter.slots(obj):
            if (id(variable), name) not in saved:
                match.incomplete = True
                if self.graph.by_name is not None and id(variable) in self.first_pair:
                    child = name, slot, match.lister.slot_adapter(slot)
                    node = self._by_name(slot, child[2], NOWHERE)
                    self._pair(match, child, node, optimizer, self.first_pair[id(variable)])
