"""Applying a recipe to a saved graph: its paths change, and its values become analyser edges."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from checkpoint.analysis import ops
from checkpoint.analysis.analyser import Analyser
from checkpoint.analysis.facts import TensorFact
from checkpoint.analysis.recipe import Recipe, Step
from checkpoint.errors import MismatchError, UsageError
from checkpoint.graph.keys import VARIABLE_VALUE
from checkpoint.graph.nodes import SlotReference
from checkpoint.graph.saved import edits
from checkpoint.graph.saved.patterns import Found, Pattern, steps_of
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.protocol.registry import RECIPE_STEPS
from checkpoint.support.phrases import natural
from checkpoint.tensor import floats
from checkpoint.tensor.regions import Shape

_EDGE_NUMBERS = itertools.count()
_MAX_CHAIN = 100  # Operations on one tensor.


class Application:
    """Changes `graph` in place. `fact_of` tells what the file's index says of a key.

    In a restore, `live` gives the live objects by path, breadth-first.
    """

    def __init__(
        self,
        graph: SavedGraph,
        fact_of: Callable[[str], TensorFact],
        live: Callable[[], Mapping[str, Any]] | None = None,
    ) -> None:
        self.analyser = Analyser()
        self._live = live
        self.graph = graph
        self._fact_of = fact_of
        self._depths: dict[str, int] = {}
        # Variable -> (optimizer, name) -> slot, and the slots that are shaped like their variable.
        self._slots: dict[int, dict[tuple[int, str], int]] = collections.defaultdict(dict)
        self._following: set[int] = set()
        for optimizer, references in graph.slots.items():
            for variable, name, slot in references:
                self._slots[variable][optimizer, name] = slot
                if self._is_tensor(slot) and self._is_tensor(variable):
                    shape = fact_of(self._key(variable)).dims
                    if shape and fact_of(self._key(slot)).dims == shape:
                        self._following.add(slot)

    def apply(self, recipe: Recipe) -> None:
        for number, step in enumerate(recipe.steps, 1):
            try:
                self._apply(step, f"step {number}")
            except (MismatchError, UsageError) as error:
                raise type(error)(f"recipe step {number}: {error}") from None
        self.analyser.analyse()

    def cast_floats(self, dtype: object) -> None:
        for node in filter(self._is_tensor, self.graph.value_nodes()):
            fact = self._fact_of(self._key(node))
            # A scalar saves no space, and may be a step count that a narrow float would freeze.
            if fact.dims and fact.dtype and fact.dtype.is_floating and fact.dtype != dtype:
                self._add(ops.Cast(dtype), [node], [node], self.graph.path(node))
        self.analyser.analyse()

    def shape_of(self, node: int) -> Shape:
        key = self._key(node)
        if self._depths.get(key):
            self.analyser.analyse()
            self.analyser.check_resolved(key)
        fact = self.analyser.facts[key] if self._depths.get(key) else self._fact_of(key)
        return fact.known_shape or ()

    def compute(self, op: ops.Op, inputs: Sequence[int], name: str) -> int:
        node = self.graph.add_node()
        self._add(op, inputs, [node], name)
        return node

    def add_slot(self, optimizer: int, variable: int, name: str, slot: int, follows: bool) -> None:
        self._slots[variable][optimizer, name] = slot
        self._following.update([slot] if follows else [])
        self.graph.slots.setdefault(optimizer, []).append(SlotReference(variable, name, slot))

    def _apply(self, step: Step, label: str) -> None:
        graph = self.graph
        patterns = [Pattern(text) for text in step.match]
        if step.name == "rename":
            edits.rename(graph, {step.match[0]: step.to[0]})
        elif step.name == "from_keras":
            if self._live is None:
                raise UsageError("from_keras needs live torch modules; give it to Checkpoint.read")
            live = self._live()  # The walk loads the adapters, which register the step.
            RECIPE_STEPS[step.name](self, live, *step.arguments)
        elif step.name in ("rename_slot", "add_slot"):
            optimizers = [x.node for x in self._find(patterns[0], step) if x.node in graph.slots]
            if not optimizers:
                raise MismatchError(
                    f"{step.name} {step.match[0]!r} matches no optimizer with slots"
                )
            change = self._rename_slot if step.name == "rename_slot" else self._add_slots
            for optimizer in optimizers:
                change(optimizer, step)
            graph.changed()
        elif step.op is None:
            edits.drop(graph, self._find(patterns[0], step))
        elif not step.to:
            found = self._find(patterns[0], step)
            self._untie(found)
            found = self._find(patterns[0], step)
            nodes = list(filter(self._is_tensor, graph.descendants(each.node for each in found)))
            if not nodes:
                raise MismatchError(f"{step.name} {step.match[0]!r} matches no tensor")
            scales = self._scales(nodes) if isinstance(step.op, ops.Cast) else {}
            for node in nodes:
                op = step.op
                if isinstance(op, ops.Cast) and node in scales:
                    op = ops.ScaledCast(op.dtype, graph.path(scales[node][0]))
                self._add_with_slots(op, [node], [node], f"{graph.path(node)} ({label})")
        else:
            self._regroup(step.op, step, patterns, label)

    def _scales(self, nodes: Sequence[int]) -> dict[int, list[int]]:
        """Return the tensors that may be scales, for those of `nodes` that are quantized floats."""

        def is_quantized(node: int) -> bool:
            key = self._key(node)
            dtype = (
                self.analyser.facts[key] if self._depths.get(key) else self._fact_of(key)
            ).dtype
            return bool(dtype and floats.is_quantized_float(dtype))

        def place(node: int) -> tuple[str, str]:
            holder, _, name = self.graph.path(node).replace(".", "/").rpartition("/")
            return holder, name

        quantized = list(filter(is_quantized, nodes))
        by_holder: dict[str, list[int]] = collections.defaultdict(list)
        for node in filter(self._is_tensor, self.graph.value_nodes()) if quantized else ():
            holder, name = place(node)
            by_holder[holder] += [node] if floats.names_a_scale(name) else []
        found = {}
        for node in quantized:
            holder, name = place(node)
            near = by_holder[holder] + by_holder[f"{holder}/{name}".lstrip("/")]
            found[node] = [each for each in near if each != node]
        return {node: scales for node, scales in found.items() if scales}

    def _rename_slot(self, optimizer: int, step: Step) -> None:
        old, new = step.arguments
        references = self.graph.slots[optimizer]
        names = sorted({each.slot_name for each in references})
        if old not in names or new in names:
            raise MismatchError(f"cannot rename the slot {old!r} to {new!r}: the slots are {names}")
        for i, (variable, name, slot) in enumerate(references):
            if name == old:
                references[i] = SlotReference(variable, new, slot)
                self._slots[variable][optimizer, new] = self._slots[variable].pop((optimizer, old))

    def _add_slots(self, optimizer: int, step: Step) -> None:
        """Give a new slot to each variable that has one of this optimizer."""
        name, source = step.arguments
        references = self.graph.slots[optimizer]
        if any(each.slot_name == name for each in references):
            raise MismatchError(f"{self.graph.path(optimizer)} already has the slot {name!r}")
        inputs = [found.node for found in self._find(Pattern(source), step)] if source else []
        if len(inputs) > 1 or not all(map(self._is_tensor, inputs)):
            raise MismatchError(f"add_slot: expected {source!r} to be one tensor")
        assert step.op is not None
        for variable in dict.fromkeys([each.original_variable_node_id for each in references]):
            op, follows = step.op, isinstance(step.op, ops.Constant) and step.op.shape is None
            if isinstance(op, ops.Constant) and follows:
                op = attrs.evolve(op, shape=self.shape_of(variable))
            self.add_slot(optimizer, variable, name, self.compute(op, inputs, name), follows)

    def _untie(self, found: list[Found]) -> None:
        """Give a matched tensor a node of its own if an object that is not matched holds it too."""
        graph = self.graph
        beneath = set(graph.descendants(each.node for each in found))
        matched = {(each.parent.node, each.name) for each in found if each.parent}
        edges = [
            (parent in beneath or (parent, name) in matched, parent, name, child)
            for parent in graph.origins
            for name, child in graph.children[parent].items()
            if child in beneath and self._is_tensor(child)
        ]
        tied = {
            child for is_matched, _, name, child in edges if not is_matched and not name.isdigit()
        }
        copies = {child: graph.add_node() for child in sorted(tied)}
        for is_matched, parent, name, child in edges if tied else ():
            if is_matched and child in tied:
                graph.attributes[copies[child]] = graph.attributes[child]
                graph.link(parent, name, copies[child])
        for node, twin in copies.items():  # Which of the two a live optimizer trains is unknown.
            for (optimizer, name), slot in self._slots[node].items():
                if slot in graph.attributes:
                    graph.attributes[copy := graph.add_node()] = graph.attributes[slot]
                    self.add_slot(optimizer, twin, name, copy, slot in self._following)
        if tied:
            graph.changed()

    def _find(self, pattern: Pattern, step: Step) -> list[Found]:
        found = pattern.find(self.graph)
        if not found:
            raise pattern.no_match(step.name, self.graph)
        return found

    def _regroup(self, op: ops.Op, step: Step, patterns: list[Pattern], label: str) -> None:
        """Make new tensors in the place of others. Matches with the same targets go together."""
        graph = self.graph
        self._untie([found for pattern in patterns for found in self._find(pattern, step)])
        groups: dict[tuple[tuple[str, ...], ...], list[list[Found]]] = {}
        if not patterns:
            groups[(tuple(steps_of(step.to[0])),)] = []
        for i, pattern in enumerate(patterns):
            for found in self._find(pattern, step):
                if not self._is_tensor(found.node):
                    raise MismatchError(
                        f"{step.name} takes tensors, but {found.path!r} is an object"
                    )
                targets = tuple(tuple(pattern.fill(to, found)) for to in step.to)
                groups.setdefault(targets, [[] for _ in patterns])[i].append(found)
        used: set[int] = set()
        made: list[tuple[tuple[str, ...], int]] = []
        for targets, matches in groups.items():
            names = ", ".join(map("/".join, targets))
            if not all(targets) or not all(matches):
                raise MismatchError(
                    f"{step.name} needs a path, and a match of each pattern, for {names!r}"
                )
            inputs = [node for each in matches for node in _in_natural_order(each)]
            outputs = [graph.add_node() for _ in targets]
            self._add_with_slots(op, inputs, outputs, f"{names} ({label})")
            used.update(inputs)
            made += zip(targets, outputs, strict=True)
        graph.remove(used)
        displaced: dict[int, int] = {}
        for target, node in made:
            edits.put(graph, target, node, displaced)
        edits.redirect_lists(graph, displaced)

    def _add_with_slots(self, op: ops.Op, inputs: list[int], outputs: list[int], name: str) -> None:
        graph = self.graph
        self._add(op, inputs, outputs, name)
        for place in list(self._slots[inputs[0]]) if inputs else ():
            slots = [self._slots[node].get(place, -1) for node in inputs]
            if not all(slot in graph.attributes for slot in slots):
                continue
            follows = self._following.issuperset(slots)
            results = slots if inputs == outputs else [graph.add_node() for _ in outputs]
            if follows:
                self._following.update(results)
                slot_op = attrs.evolve(op, value=0) if isinstance(op, ops.Pad) else op
                self._add(slot_op, slots, results, f"slot {place[1]} of {name}")
            for variable, slot in zip(outputs, results, strict=True):
                if follows:
                    self.analyser.add(
                        ops.SameShape(isinstance(op, ops.Cast)),
                        [self._key(variable), self._key(slot)],
                        [],
                        name,
                    )
                if inputs != outputs:
                    # A slot that is not shaped like its variable, such as a step count, is copied.
                    graph.attributes.setdefault(slot, graph.attributes[slots[0]])
                    self._slots[variable][place] = slot
                    graph.slots.setdefault(place[0], []).append(
                        SlotReference(variable, place[1], slot)
                    )

    def _add(self, op: ops.Op, inputs: Sequence[int], outputs: Sequence[int], name: str) -> None:
        keys = [self._key(node) for node in inputs]
        for key in keys:
            if key not in self._depths:
                self.analyser.hint(key, self._fact_of(key))
        depth = 1 + max((self._depths.setdefault(key, 0) for key in keys), default=0)
        if depth > _MAX_CHAIN:
            raise UsageError(f"{name}: a tensor can go through at most {_MAX_CHAIN} operations")
        # The zero byte keeps these names apart from the keys of stored tensors.
        edges = [f"{name} #{next(_EDGE_NUMBERS)}\0" for _ in outputs]
        self.analyser.add(op, keys, edges, name)
        for node, edge in zip(outputs, edges, strict=True):
            self.graph.attributes[node] = {VARIABLE_VALUE: edge}
            self._depths[edge] = depth

    def _is_tensor(self, node: int) -> bool:
        return VARIABLE_VALUE in self.graph.attributes.get(node, ())

    def _key(self, node: int) -> str:
        return self.graph.attributes[node][VARIABLE_VALUE]


def _in_natural_order(matches: list[Found]) -> list[int]:
    """layer_2 comes before layer_10."""
    return list(
        dict.fromkeys(found.node for found in sorted(matches, key=lambda f: natural(f.path)))
    )
