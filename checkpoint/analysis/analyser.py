"""`Analyser`: a graph of operations with a fact on each edge."""

from __future__ import annotations

import collections
import graphlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checkpoint.analysis.facts import UNKNOWN, FactConflict, TensorFact, unify
from checkpoint.analysis.ops import Constant, Input, Op
from checkpoint.analysis.overflow import computing
from checkpoint.errors import CheckpointError, MismatchError, UsageError
from checkpoint.support.phrases import some_of
from checkpoint.tensor import regions, tensors
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array

_MAX_KNOWN_VALUE = 1 << 12  # Elements. Larger values are computed only when they are asked for.


class Node(NamedTuple):
    name: str
    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Analyser:
    """Infers the dtypes, shapes and values in a graph of operations, forwards and backwards.

    Each edge is a tensor, named by a string. An edge that no node produces is an input.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.facts: dict[str, TensorFact] = {}
        self._producers: dict[str, Node] = {}
        self._touching: dict[str, list[Node]] = {}
        self._due: dict[int, Node] = {}  # By `id`, the nodes whose inference must run again.
        self._is_acyclic = True

    def add(
        self, op: Op, inputs: Sequence[str], outputs: Sequence[str], name: str | None = None
    ) -> None:
        """Add a node that applies `op` to the edges `inputs`. `name` labels it in messages."""
        node = Node(name or ", ".join(outputs), op, tuple(inputs), tuple(outputs))
        for edges, count in (node.inputs, op.input_count), (node.outputs, op.output_count):
            if len(edges) != count and (count is not None or not edges):
                raise UsageError(f"{node.name}: {op} cannot have the edges {edges}")
        for edge in node.outputs:
            if edge in self._producers or node.outputs.count(edge) > 1:
                raise UsageError(f"{node.name}: the edge {edge!r} is produced twice")
        # A cycle can close only through an edge that is already in use.
        self._is_acyclic &= not any(e in self._touching or e in node.inputs for e in node.outputs)
        self.nodes.append(node)
        self._due[id(node)] = node
        self._producers.update(dict.fromkeys(node.outputs, node))
        for edge in (*node.inputs, *node.outputs):
            self.facts.setdefault(edge, UNKNOWN)
            self._touching.setdefault(edge, []).append(node)

    @property
    def inputs(self) -> list[str]:
        """The edges that no node produces."""
        return [edge for edge in self.facts if edge not in self._producers]

    @property
    def outputs(self) -> list[str]:
        """The edges that no node uses."""
        used = {edge for node in self.nodes for edge in node.inputs}
        return [edge for edge in self._producers if edge not in used]

    def hint(self, edge: str, fact: TensorFact) -> None:
        """Add to what is known of an edge. `analyse` propagates it to the other edges."""
        known = self.facts.get(edge, UNKNOWN)
        try:
            self._learn(edge, unify(fact, known), {})
        except FactConflict as conflict:
            node = self._producers.get(edge)
            where = f"{node.name}: {node.op} gives" if node else f"{edge} is"
            raise FactConflict(f"{where} {known}, expected {fact}") from conflict

    def _learn(self, edge: str, fact: TensorFact, before: dict[str, TensorFact]) -> None:
        if self.facts.get(edge) != fact:
            before.setdefault(edge, self.facts.get(edge, UNKNOWN))
            self.facts[edge] = fact
            self._due.update((id(node), node) for node in self._touching.get(edge, ()))

    def analyse(self, hints: Mapping[str, TensorFact] | None = None) -> None:
        """Propagate facts both ways until nothing changes. A conflict undoes the whole call."""
        if not self._is_acyclic:
            self.plan(self.facts)
            self._is_acyclic = True
        due_before = dict(self._due)
        before = {edge: self.facts.get(edge, UNKNOWN) for edge in hints or {}}
        try:
            for edge, fact in (hints or {}).items():
                self.hint(edge, fact)
            while self._due:
                batch, self._due = self._due, {}
                for node in batch.values():
                    self._due.pop(id(node), None)
                    self._step(node, before)
        except FactConflict:
            self.facts.update(before)
            self._due = due_before
            raise

    def _step(self, node: Node, before: dict[str, TensorFact]) -> None:
        facts = self.facts
        inputs, outputs = [facts[e] for e in node.inputs], [facts[e] for e in node.outputs]
        try:
            for_inputs, for_outputs = node.op.infer(inputs, outputs)
            # Outputs go first, so that a conflict is reported in terms of the result.
            for edge, fact in zip(
                node.outputs + node.inputs, [*for_outputs, *for_inputs], strict=True
            ):
                self._learn(edge, unify(facts[edge], fact), before)
            if all(fact.value is not None for fact in inputs):
                self._learn_values(node, before)
        except FactConflict as conflict:
            given = f" of {', '.join(map(str, inputs[:4]))}" if inputs else ""
            raise FactConflict(f"{node.name}: {node.op}{given}: {conflict}") from None

    def _learn_values(self, node: Node, before: dict[str, TensorFact]) -> None:
        if not all(map(self.is_resolved, node.outputs)):
            return
        for edge in node.outputs:
            fact = self.facts[edge]
            if math.prod(fact.known_shape or ()) <= _MAX_KNOWN_VALUE:
                value = self._compute(
                    node, edge, [InMemory(self.facts[e].value) for e in node.inputs]
                )
                known = TensorFact(fact.dtype, fact.shape)
                known.value = value
                self._learn(edge, unify(fact, known), before)

    def is_resolved(self, edge: str) -> bool:
        """Tell whether the dtype and the whole shape of an edge are known."""
        fact = self.facts[edge]
        return fact.dtype is not None and fact.known_shape is not None

    def plan(self, outputs: Iterable[str] | None = None) -> list[Node]:
        """Return the nodes that `outputs` need, each after those it depends on."""
        needed: dict[int, Node] = {}  # By `id`, as in `sorter`: an operation may not be hashable.
        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        due = self._producers_of(self._wanted(outputs))
        for node in due:  # The list grows as we go.
            if id(node) not in needed:
                needed[id(node)] = node
                earlier = self._producers_of(node.inputs)
                sorter.add(id(node), *map(id, earlier))
                due += earlier
        try:
            return [needed[identity] for identity in sorter.static_order()]
        except graphlib.CycleError as error:
            names = [needed[identity].name for identity in reversed(error.args[1][1:])]
            raise UsageError(f"these nodes form a cycle: {some_of(names)}") from None

    def _producers_of(self, edges: Iterable[str]) -> list[Node]:
        return [self._producers[edge] for edge in edges if edge in self._producers]

    def _wanted(self, outputs: Iterable[str] | None) -> list[str]:
        wanted = self.outputs if outputs is None else list(outputs)
        if unknown := [edge for edge in wanted if edge not in self.facts]:
            raise UsageError(f"there is no edge {unknown[0]!r}")
        return wanted

    def simplify(self, outputs: Iterable[str] | None = None) -> None:
        """Analyse, turn each edge whose value is known into a constant, and drop what is unused."""
        self.analyse()
        wanted, nodes, facts = self._wanted(outputs), self.nodes, self.facts
        self._rebuild([], {})
        for node in nodes:
            if not node.outputs or any(facts[edge].value is None for edge in node.outputs):
                self.add(node.op, node.inputs, node.outputs, node.name)
                continue
            for edge in node.outputs:
                self.add(
                    Constant(facts[edge].value, facts[edge].dtype, facts[edge].dims),
                    [],
                    [edge],
                    node.name,
                )
        self.facts = facts
        needed = self.plan(wanted)
        edges = [*wanted, *(edge for node in needed for edge in node.inputs + node.outputs)]
        self._rebuild(needed, {edge: facts[edge] for edge in edges})

    def _rebuild(self, nodes: list[Node], facts: dict[str, TensorFact]) -> None:
        self.nodes, self.facts, self._producers, self._touching = [], facts, {}, {}
        for node in nodes:
            self.add(node.op, node.inputs, node.outputs, node.name)
        self._due = {}

    def run(
        self, inputs: Mapping[str, Any], outputs: Iterable[str] | None = None
    ) -> dict[str, Array]:
        """Compute `outputs` from arrays, whose dtypes and shapes become hints."""
        values = {edge: tensors.as_array(value, edge) for edge, value in inputs.items()}
        self.analyse({e: TensorFact(tensors.dtype_of(a), a.shape) for e, a in values.items()})
        wanted = self._wanted(outputs)
        plan = self.plan(wanted)
        uses = collections.Counter([*wanted, *(edge for node in plan for edge in node.inputs)])
        for edge in uses:
            if edge not in self._producers and edge not in values:
                if (known := self.facts[edge].value) is None:
                    raise UsageError(f"the input {edge!r} was not given")
                values[edge] = known
        for node in plan:
            given = [InMemory(values[edge]) for edge in node.inputs]
            values.update({e: self._compute(node, e, given) for e in node.outputs if uses[e]})
            uses.subtract(node.inputs)
            for edge in {edge for edge in node.inputs if not uses[edge]}:
                del values[edge]
        return {edge: values[edge] for edge in wanted}

    def pull(self, edge: str, open_input: Callable[[str], Input]) -> Input:
        """Return an edge as a tensor that fetches just what it needs, each time it is read."""
        node = self._producers.get(edge)
        if node is None:
            return open_input(edge)
        self.check_resolved(edge)

        def compute() -> Array:
            return self._compute(node, edge, [self.pull(each, open_input) for each in node.inputs])

        return _Computed(self.facts[edge].known_shape or (), compute)

    def check_resolved(self, edge: str) -> None:
        """Raise `MismatchError` unless all edges of the node that produces `edge` are resolved."""
        node = self._producers[edge]
        for each in (*node.outputs, *node.inputs):
            if not self.is_resolved(each):
                raise MismatchError(
                    f"{node.name}: {node.op} has {self.facts[each]}, and nothing settles the rest; "
                    "state the missing sizes or dtype"
                )

    def _compute(self, node: Node, edge: str, inputs: Sequence[Input]) -> Array:
        self.check_resolved(edge)
        outputs = [self.facts[each] for each in node.outputs]
        try:
            with computing(node.name):
                return np.asarray(node.op.compute(inputs, outputs, node.outputs.index(edge)))
        except CheckpointError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise FactConflict(
                f"{node.name}: {node.op} cannot give {self.facts[edge]}: {error}"
            ) from None


class _Computed:
    def __init__(self, shape: Shape, compute: Callable[[], Array]) -> None:
        self.shape = shape
        self._compute = compute

    def read(self, box: Box | None = None) -> Array:
        array = self._compute()
        return array if box is None else np.asarray(array[regions.index_of(box)])

    def chunks(self) -> Iterator[Array]:
        return tensors.chunks_of(self._compute())


class InMemory(_Computed):
    def __init__(self, array: Any) -> None:
        super().__init__(array.shape, lambda: array)
