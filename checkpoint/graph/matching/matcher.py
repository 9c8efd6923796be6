"""The one matcher: it pairs live objects with the nodes that the saved graph offers for them."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from operator import itemgetter
from typing import Any

from checkpoint.errors import UnsavableError
from checkpoint.graph import keys
from checkpoint.graph.live import builtin
from checkpoint.graph.live.builtin import VARIABLE, ContainerAdapter, Refusal
from checkpoint.graph.live.children import Child, Handed, Lister
from checkpoint.graph.live.negotiation import Negotiator, Substitute
from checkpoint.graph.matching.choice import adapter_for
from checkpoint.graph.matching.pairs import GONE, Match, Pair, RootPair, WeakPair, weaken
from checkpoint.graph.saved.dotted_names import align
from checkpoint.graph.saved.saved_graph import NOWHERE, Awaited, SavedGraph
from checkpoint.protocol.adapter import Kind, OptimizerAdapter, TensorAdapter
from checkpoint.values import document
from trackable import Variable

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
        self._count = 0
        # The references to objects that have died. Their `id`s may since belong to others.
        self._dead: list[_Reference] = []

    @functools.cached_property
    def _slots_of_variable(self) -> dict[int, list[tuple[int, str, int]]]:
        found: dict[int, list[tuple[int, str, int]]] = {}
        for optimizer, references in self.graph.slots.items():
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
        self._match_edges(match, roots[0], [child for child in children if child[0] != root_name])
        self._spread(match, 1)
        if len(roots) == 2:  # Only what neither of the two has is waiting, and it waits for both.
            ours, theirs = (match.waiting.pop(root, None) for root in roots)
            if ours and theirs:
                ours.edges = {name: n for name, n in ours.edges.items() if name in theirs.edges}
                match.waiting |= {} if ours.is_over else dict.fromkeys(roots, ours)
        return match

    def match_child(
        self, parent: Pair, awaited: Awaited, name: str, value: Any, keep: bool, lister: Lister
    ) -> Match:
        """Pair an object that is being attached to `parent`. With `keep`, plain values count."""
        while self._dead:
            dead = self._dead.pop()
            self.first_pair.pop(dead.identity, None)
            self._later_pairs.pop((dead.identity, dead.node), None)
        match = Match(self._count, lister)
        value, adapter = lister.classify(Handed(value) if keep else value, "ignore")
        if adapter is not None:
            [node] = self._counterparts(awaited.edges, [(name, value, adapter)])
            assert node is not None
            try:
                self._pair(match, (name, value, adapter), node, parent)
                self._spread(match, 0)
            except BaseException:
                self.retract(match)
                raise
        return match

    def retract(self, match: Match) -> None:
        """Forget a match whose values could not be restored."""
        for pair in match.pairs:
            self.release(pair)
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
        if isinstance(pair.adapter, ContainerAdapter):  # No weak reference can lead to one.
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

    def _counterparts(self, edges: dict[str, int], children: list[Child]) -> list[int | None]:
        return self.graph.counterparts(
            edges, map(itemgetter(0), children), map(_variable_name, children)
        )

    def _match_edges(self, match: Match, parent: Pair, children: list[Child]) -> None:
        first_pair, add = self.first_pair, match.pairs.append
        edges, names = self.graph.edges_of(parent.node), set(map(itemgetter(0), children))
        has_them_all = names.issuperset(edges)
        if not has_them_all:
            align(self.graph, parent.node, names)
        nodes = self._counterparts(edges, children) if children else []
        for child, node in zip(children, nodes, strict=True):
            name, obj, adapter = child
            if node is None or node == NOWHERE:
                match.incomplete = True
                if name in self.graph.unstored.get(parent.node, ()):
                    match.unstored.append(keys.join_path(parent.path, name))
                if node is None and not isinstance(adapter, Refusal):
                    continue
                node = NOWHERE
            if adapter is VARIABLE and id(obj) not in first_pair:
                # Most children are variables. This does what `_pair` would, in less time.
                add(pair := Pair(self._count, obj, adapter, node, parent, name))
                first_pair[id(obj)] = pair
                self._count += 1
            else:
                self._pair(match, child, node, parent)
        if has_them_all and self.graph.has_objects:
            return
        if awaited := self.graph.awaited(parent.node, names):
            match.waiting[parent] = awaited
            if isinstance(parent.adapter, Negotiator):
                self._fill_vacancies(match, parent, parent.adapter, awaited.edges)

    def _fill_vacancies(
        self, match: Match, parent: Pair, adapter: Negotiator, edges: dict[str, int]
    ) -> None:
        for name, node in list(edges.items()):
            is_tensor = keys.VARIABLE_VALUE in self.graph.attributes.get(node, ())
            if is_tensor and (
                found := adapter.vacancy(parent.obj, name, self.graph.forms.get(node))
            ):
                self._pair(match, (name, None, found), edges.pop(name), parent)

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
        if type(adapter) is not builtin.TrackableAdapter:
            adapter = adapter_for(obj, adapter, self.graph, node, match.lister)
            if isinstance(child[2], Negotiator):
                match.negotiated = True
                match.incomplete |= adapter is not child[2]  # It may list other children.
            obj = adapter.variable if isinstance(adapter, Substitute) else obj
        pair = kind(self._count, obj, adapter, node, parent, name, variable)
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
                match.tied.append((first, node))
                return None
            self._later_pairs[id(obj), node] = pair
            if isinstance(adapter, ContainerAdapter) and adapter is first.adapter:
                match.copies.add(pair)
        match.pairs.append(pair)
        self._count += 1
        return pair

    def _match_slots(self, match: Match) -> None:
        """Pair each slot whose variable and optimizer have now both been met."""
        graph = self.graph
        kinds = {type(pair.adapter) for pair in match.pairs}  # isinstance on an ABC is slow.
        optimizer_kinds = {kind for kind in kinds if issubclass(kind, OptimizerAdapter)}
        optimizers = [pair for pair in match.pairs if type(pair.adapter) in optimizer_kinds]
        due: dict[Pair, list[_DueSlot]] = collections.defaultdict(list)
        for pair in match.pairs if graph.slots else ():
            for optimizer_node, name, slot in self._slots_of_variable.get(pair.node, ()):
                for optimizer in self._pairs_of_node[optimizer_node]:
                    if not match.includes(optimizer):
                        due[optimizer].append((pair, name, slot))
            if pair.node in self._slots_of_variable or pair.node in graph.slots:
                self._pairs_of_node[pair.node].append(pair)
        for optimizer in optimizers:
            for variable_node, name, slot in graph.slots.get(optimizer.node, ()):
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
                [node] = self._counterparts({}, [child])
                if node is not None and id(variable) in self.first_pair:
                    self._pair(match, child, node, optimizer, self.first_pair[id(variable)])


def _variable_name(child: Child) -> str | None:
    _, obj, adapter = child
    return adapter.variable_name(obj) if isinstance(adapter, TensorAdapter) else None
