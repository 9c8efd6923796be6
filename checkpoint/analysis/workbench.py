"""`Workbench`: what a recipe offers to a step that an adapter provides, such as `from_keras`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from checkpoint.analysis import ops
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.tensor.regions import Shape


class Workbench(Protocol):
    graph: SavedGraph

    def shape_of(self, node: int) -> Shape: ...

    def compute(self, op: ops.Op, inputs: Sequence[int], name: str) -> int:
        """Return a new node, to which no edge leads yet."""

    def add_slot(self, optimizer: int, variable: int, name: str, slot: int, follows: bool) -> None:
        """With `follows`, later steps do to the slot what they do to its variable."""
