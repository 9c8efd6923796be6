"""What a step that is chosen by the live objects needs from the restore and from the recipe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from checkpoint.analysis import ops
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.tensor.regions import Shape


class Surroundings(NamedTuple):
    """Both take work to find, so they are functions."""

    live: Callable[[], Mapping[str, Any]]  # The live objects by path, breadth-first.
    full_names: Callable[[], Mapping[int, str]]  # By node, the names of TensorFlow's variables.


class Workbench(Protocol):
    graph: SavedGraph

    def shape_of(self, node: int) -> Shape: ...

    def compute(self, op: ops.Op, inputs: Sequence[int], name: str) -> int:
        """Return a new node, to which no edge leads yet."""

    def add_slot(self, optimizer: int, variable: int, name: str, slot: int, follows: bool) -> None:
        """With `follows`, later steps do to the slot what they do to its variable."""
