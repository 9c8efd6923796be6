"""The one matcher: it pairs live objects with saved nodes. It only reads the saved graph."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from operator import itemgetter
from typing import Any

from checkpoint.errors import CheckpointError, MismatchError, UnsavableError
from checkpoint.graph import keys
from checkpoint.graph.live import builtin
from checkpoint.graph.live.builtin import PLAIN_VALUE, VARIABLE, Refusal
from checkpoint.graph.live.children import Child, Lister
from checkpoint.graph.live.contents import CONTAINERS
from checkpoint.graph.matching.awaited import Awaited, awaited_by
from checkpoint.graph.matching.changed_data import going_back, takers
from checkpoint.graph.matching.choice import container_adapter_for
from checkpoint.graph.matching.pairs import GONE, Match, Pair, RootPair, WeakPair, weaken
from checkpoint.graph.matching.ties import is_loaded_later
from checkpoint.graph.nodes import SlotReference
from checkpoint.graph.saved.saved_graph import NOWHERE, SavedGraph
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapter, Kind, OptimizerAdapter, TensorAdapter, Translation
from checkpoint.values import document
from trackable import Variable
from trackable.variable import DEFAULT_NAME

# A saved slot whose variable has been matched: the variable's pair, the slot's name and its node.
_DueSlot = tuple[Pair, str, int]


class _Reference(weakref.ref[Any]):
    __slots__ = ("identity", "node")
    identity: int
    node: int


class Matcher:
    """Matches a graph at once, and then each object that is attached to it later."""

    def __init__(self, graph: SavedGraph) -> None:
        self.graph = graph
        self.first_pair: dict[int, Pair] = {}  # By the `id` of the live object.
        self._later_pairs: dict[tuple[int, int], Pair] = {}  # By that and the node.
        self._pairs_of_node: dict[int, list[Pair]] = collections.defaultdict(list)  # For slots.
        self._slots = dict(graph.slots)  # A `Translation` may list other slots than the file does.
        self._translations: dict[Pair, Translation] = {}  # Until the pair's children are matched.
        self._count = 0
        self._may_have_changed_data = graph.dialect.has_forms or graph.dialect.is_foreign
        self._own_root: Pair | None = None  # Of the two roots, the one whose children were saved.
        # The references to objects that have died. Their `id`s may since belong to others.
        self._dead: list[_Reference] = []

    @functools.cached_property
    def slots_of_variable(self) -> dict[int, list[tuple[int, str, int]]]:
        found: dict[int, list[tuple[int, str, int]]] = {}
        for optimizer, references in self._slots.items():
            for variable, name, slot in references:
                found.setdefault(variable, []).append((optimizer, name, slot))
        return found

    def match_root(self, owner: Any, root_name: str | None, lister: Lister) -> Match:
        """Pair `owner` with the root node, and its child `root_name` too, if there is one."""
        match = Match(self._count, lister)
        owner, adapter = lister.classify(owner, "keep")
        assert adapter is not None
        self._pair(match, ("", owner, adapter), self.graph.root, None, kind=RootPair)
        children = lister.children(owner, adapter)
        for child in children:
            if child[0] == root_name:
                self._pair(match, child, self.graph.root, match.pairs[0], kind=RootPair)
        roots = list(match.pairs)
        self._own_root = roots[-1]
        self._match_edges(match, roots[0], [child for child in children if child[0] != root_name])
        self._spread(match, 1)
        if len(roots) == 2:  # Only what neither of the two has is waiting, and it waits for both.
            ours, theirs = (match.waiting.pop(root, None) for root in roots)
            if ours and theirs:
                ours.edges = {name: n for name, n in ours.edges.items() if name in theirs.edges}
                match.waiting |= {} if ours.is_over else dict.fromkeys(roots, ours)
        return match

    def match_child(self, parent: Pair, awaited: Awaited, child: Child, lister: Lister) -> Match:
        """Pair an object that is being attached to `parent`."""
        while self._dead:
            dead = self._dead.pop()
            self.first_pair.pop(dead.identity, None)
            self._later_pairs.pop((dead.identity, dead.node), None)
        match = Match(self._count, lister)
        [node] = self._nodes_for(awaited.edges, [child])
        assert node is not None
        try:
            self._pair(match, child, node, parent)
            self._spread(match, 0)
        except BaseException:
            self.retract(match)
            raise
        return match

    def retract(self, match: Match) -> None:
        """Forget a match whose values could not be restored."""
        for pair in match.pairs:
            self.release(pair)
            self._translations.pop(pair, None)
            if pair in self._pairs_of_node.get(pair.node, ()):
                self._pairs_of_node[pair.node].remove(pair)

    def release(self, pair: Pair) -> None:
        """Keep a pair's path, but stop keeping its object alive."""
        if self.first_pair.get(id(pair.obj)) is pair:
            del self.first_pair[id(pair.obj)]
        self._later_pairs.pop((id(pair.obj), pair.node), None)
        pair.obj = None

    def loosen(self, pair: Pair) -> None:
        """Go on knowing a pair's object, but only while something else keeps it alive."""
        if pair.adapter.is_container:  # No weak reference can lead to one.
            self.release(pair)
        elif not isinstance(pair, WeakPair):
            with contextlib.suppress(TypeError):
                reference = _Reference(pair.obj, self._dead.append)
                reference.identity, reference.node = id(pair.obj), pair.node
                weaken(pair, reference)

    def _spread(self, match: Match, start: int) -> None:
        list_children = match.lister.children
        for pair in itertools.islice(match.pairs, start, None):  # The list grows as we go.
            obj, adapter = pair.obj, pair.adapter
            if adapter is not VARIABLE or type(obj) is not Variable or obj.__dict__:
                if isinstance(adapter, Refusal):
                    raise UnsavableError(f"{keys.shown(pair.path)}: {adapter.reason}")
                self._match_edges(match, pair, list_children(obj, adapter))
        self._match_slots(match)

    def _nodes_for(self, edges: dict[str, int], children: list[Child]) -> list[int | None]:
        """Return the saved node of each live child. None: there is none, and none beneath it."""
        if self.graph.dialect.has_objects:
            return list(map(edges.get, map(itemgetter(0), children)))
        return [self._node_by_name(edges.get(child[0], NOWHERE), child) for child in children]

    def _node_by_name(self, by_path: int, child: Child) -> int:
        """Among named tensors, a variable takes the one of its own name before that of its path."""
        _, obj, adapter = child
        own_name = adapter.variable_name(obj) if isinstance(adapter, TensorAdapter) else None
        # The user chose the path, but not the default name.
        if own_name is None or (own_name == DEFAULT_NAME and by_path in self.graph.attributes):
            return by_path
        return self.graph.nodes_by_name.get(own_name, by_path)

    def _match_edges(self, match: Match, parent: Pair, children: list[Child]) -> None:
        graph, first_pair, add = self.graph, self.first_pair, match.pairs.append
        edges, optional = graph.edges_of(parent.node), graph.optional.get(parent.node, ())
        if self._translations and (translation := self._translations.pop(parent, None)):
            edges, optional = _translated(edges, translation), {*optional, *translation.optional}
        if self._may_have_changed_data or match.lister.changed:
            children = self._with_changed_data(match, parent, edges, children)
        nodes = self._nodes_for(edges, children)
        for child, node in zip(children, nodes, strict=True):
            name, obj, adapter = child
            if node is None or node == NOWHERE:
                match.incomplete = True
                if name in optional:
                    match.optional.append(keys.join_path(parent.path, name))
                if node is None and (adapter.value_kind is not Kind.REFUSED or name in optional):
                    continue
                node = NOWHERE
            if adapter is VARIABLE and id(obj) not in first_pair:
                # Most children are variables. This does what `_pair` would, in less time.
                add(pair := Pair(self._count, obj, adapter, node, parent, name))
                first_pair[id(obj)] = pair
                self._count += 1
            else:
                self._pair(match, child, node, parent)
        if graph.dialect.has_objects and len(nodes) == len(edges) and None not in nodes:
            return
        if awaited := awaited_by(graph, edges, set(map(itemgetter(0), children))):
            match.waiting[parent] = awaited

    def _with_changed_data(
        self, match: Match, parent: Pair, edges: dict[str, int], children: list[Child]
    ) -> list[Child]:
        """Return the children to match with `edges`, and pair those that go back with nothing."""
        graph, lister = self.graph, match.lister
        if parent.node == NOWHERE or (parent.is_root and parent is not self._own_root):
            return children
        # An object that is attached later has no earlier self to go back to.
        is_whole_graph = match.pairs[0].is_root
        first = going_back(graph, parent, edges, children, lister) if is_whole_graph else {}
        for name, obj, _ in children if first else ():
            if name in first:
                adapter = builtin.plain_adapter(obj) if isinstance(obj, CONTAINERS) else PLAIN_VALUE
                match.pairs.append(pair := Pair(self._count, obj, adapter, NOWHERE, parent, name))
                match.first_values[pair] = first[name]
                self._count += 1
        taking = takers(graph, parent, edges, lister)
        if not (first or taking):
            return children
        return [
            *(c for c in children if c[0] not in first and c[0] not in taking),
            *taking.values(),
        ]

    def _ask_adapter(self, match: Match, pair: Pair) -> Translation | None:
        """Give the pair the adapter that its own chooses for the saved node."""
        try:
            chosen = pair.adapter.for_saved(pair.obj, SavedNode(self.graph, pair.node))
        except Exception as error:
            is_refusal = isinstance(error, MismatchError)
            if not is_refusal and isinstance(error, CheckpointError | MemoryError):
                raise
            cause = str(error) if is_refusal else f"{type(error).__name__}: {error}"
            raise MismatchError(f"{keys.shown(pair.path)}: {cause}") from error
        match.incomplete |= chosen is not pair.adapter  # It may list other children.
        if isinstance(chosen, Adapter):
            pair.adapter = chosen
            return None
        pair.adapter = chosen.adapter
        match.ignored.update(each.number for each in chosen.ignored)
        if chosen.slots is not None:
            slots = (SlotReference(v.number, name, s.number) for v, name, s in chosen.slots)
            self._slots[pair.node] = list(slots)
            vars(self).pop("slots_of_variable", None)
        return chosen

    def _pair(
        self,
        match: Match,
        child: Child,
        node: int,
        parent: Pair | None,
        variable: Pair | None = None,
        kind: type[Pair] = Pair,
    ) -> Pair | None:
        """Add a pair, unless the object has been met in a way that settles this edge too."""
        name, obj, adapter = child
        pair, translation = kind(self._count, obj, adapter, node, parent, name, variable), None
        if adapter.has_own_rules:
            match.has_own_rules = True
            translation = None if node == NOWHERE else self._ask_adapter(match, pair)
        elif adapter.is_plain or adapter.is_container:
            pair.adapter = container_adapter_for(obj, adapter, self.graph, node, match.lister)
        if adapter.stands_for is not None:
            obj = pair.obj = adapter.stands_for
        adapter = pair.adapter
        first = self.first_pair.setdefault(id(obj), pair) if adapter.has_identity else pair
        if first is not pair:
            assert parent is not None
            same = first if node in (first.node, NOWHERE) else None
            if same := self._later_pairs.get((id(obj), node), same):
                match.other_parents.setdefault(same, []).append((parent, name))
                return None
            has_value = first.node in self.graph.attributes or self.graph.is_data(first.node)
            taken = has_value and adapter.value_kind is not Kind.NONE
            if taken and not adapter.immutable:
                last = match.last_names.get(first, first)
                if match.includes(first) and is_loaded_later(pair, last, match.lister):
                    first.node, node, match.last_names[first] = node, first.node, pair
                match.tied.append((first, node))
                return None
            self._later_pairs[id(obj), node] = pair
            if adapter.is_container and adapter is first.adapter:
                match.copies.add(pair)
        if translation:
            self._translations[pair] = translation
        match.pairs.append(pair)
        self._count += 1
        return pair

    def _match_slots(self, match: Match) -> None:
        """Pair each slot whose variable and optimizer have now both been met."""
        optimizers = [pair for pair in match.pairs if pair.adapter.is_optimizer]
        due: dict[Pair, list[_DueSlot]] = collections.defaultdict(list)
        for pair in match.pairs if self._slots else ():
            for optimizer_node, name, slot in self.slots_of_variable.get(pair.node, ()):
                for optimizer in self._pairs_of_node[optimizer_node]:
                    if not match.includes(optimizer):
                        due[optimizer].append((pair, name, slot))
            if pair.node in self.slots_of_variable or pair.node in self._slots:
                self._pairs_of_node[pair.node].append(pair)
        for optimizer in optimizers:
            for variable_node, name, slot in self._slots.get(optimizer.node, ()):
                due[optimizer] += ((v, name, slot) for v in self._pairs_of_node[variable_node])
        for optimizer, slots in due.items():
            self._pair_saved_slots(match, optimizer, slots)
        for optimizer in optimizers:
            self._pair_other_live_slots(match, optimizer, due[optimizer])

    def _pair_saved_slots(self, match: Match, optimizer: Pair, slots: list[_DueSlot]) -> None:
        adapter = optimizer.adapter
        if not isinstance(adapter, OptimizerAdapter) or optimizer.obj is GONE:
            return
        variables = adapter.variables(optimizer.obj)
        allowed = None if variables is None else set(map(id, variables))
        for variable, name, node in slots:
            if allowed is None:
                has_value = variable.adapter.value_kind is not Kind.NONE
                is_variable = variable.obj is not None and variable.obj is not GONE and has_value
            else:
                is_variable = id(variable.obj) in allowed
            if not (is_variable and node in self.graph.attributes):
                continue
            slot = adapter.get_slot(optimizer.obj, variable.obj, name)
            plain = document.ATTRIBUTE in self.graph.attributes[node]
            slot_adapter = builtin.PLAIN_SLOT if plain else match.lister.slot_adapter(slot)
            pair = self._pair(match, (name, slot, slot_adapter), node, optimizer, variable)
            if pair and slot_adapter is builtin.PLAIN_SLOT and not plain:
                match.new_slots.add(pair)

    def _pair_other_live_slots(self, match: Match, optimizer: Pair, due: list[_DueSlot]) -> None:
        """A slot that is not saved beside its variable may still be found by its own name."""
        assert isinstance(optimizer.adapter, OptimizerAdapter)
        saved = {(id(variable.obj), name) for variable, name, _ in due}
        for variable, name, slot in optimizer.adapter.slots(optimizer.obj):
            if (id(variable), name) not in saved:
                match.incomplete = True
                child = name, slot, match.lister.slot_adapter(slot)
                [node] = self._nodes_for({}, [child])
                if node is not None and id(variable) in self.first_pair:
                    self._pair(match, child, node, optimizer, self.first_pair[id(variable)])


def _translated(edges: dict[str, int], translation: Translation) -> dict[str, int]:
    """Return a node's edges as the translation has them."""
    edges = dict(edges)
    for name, saved in translation.children.items():
        if name in edges and (saved is None or saved.number != edges[name]):
            edges[f"{name} (saved)"] = edges.pop(name)  # It must still be reported as unused.
        if saved is not None:
            edges[name] = saved.number
    return edges
