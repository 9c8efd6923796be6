"""The graph of a checkpoint that has only named tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from checkpoint.graph import keys
from checkpoint.graph.saved.saved_graph import NOWHERE, Awaited, SavedGraph
from trackable.variable import DEFAULT_NAME


class NameGraph(SavedGraph):
    """The names grouped into a tree. A variable takes the tensor of its own name before its path's.

    Such a variable may be anywhere, so every live object is searched, whether it has a node or not.
    """

    has_objects = may_have_save_counter = False
    values_have_one_taker = True

    def __init__(self, names: Iterable[str], separator: str) -> None:
        super().__init__()
        self.children.append({})
        self._separator = separator
        self.nodes_by_name: dict[str, int] = {}
        for name in names:
            node = self.nodes_by_name[name] = self.make_path(name.split(separator))
            self.attributes[node] = {keys.VARIABLE_VALUE: name}

    def add_tie(self, name: str, stored: str) -> None:
        """Give the tensor `stored` another name."""
        *steps, last = name.split(self._separator)
        parent, node = self.make_path(steps), self.nodes_by_name[stored]
        if last not in self.children[parent]:
            self.link(parent, last, node)
            self.tied = self.tied | {node}

    def changed(self) -> None:
        super().changed()
        self.nodes_by_name = {self.path(n): n for n in self.attributes if n in self.origins}

    def counterparts(
        self, edges: dict[str, int], names: Iterable[str], variable_names: Iterable[str | None]
    ) -> list[int | None]:
        return [
            self._counterpart(edges.get(name, NOWHERE), own_name)
            for name, own_name in zip(names, variable_names, strict=True)
        ]

    def _counterpart(self, by_path: int, own_name: str | None) -> int:
        # The user chose the path, but not the default name.
        if own_name is None or (own_name == DEFAULT_NAME and by_path in self.attributes):
            return by_path
        return self.nodes_by_name.get(own_name, by_path)

    def awaited(self, node: int, live_names: Collection[str]) -> Awaited:
        by_path = super().awaited(node, live_names) if self.edges_of(node) else None
        return _AwaitedNames(self, by_path.edges if by_path else {})

    def deselect(self, nodes: set[int]) -> set[int]:
        # The values stay, because a selected variable may have one of their names. The live side
        # of the selection decides what is restored.
        return set() if self.may_have_spare_values else nodes


class SaverGraph(NameGraph):
    """The graph of TensorFlow's name-based files, which TensorFlow allows to have extra tensors."""

    may_have_spare_values = True


class _AwaitedNames(Awaited):
    """Any new child may be, or hold, a variable whose name is in the checkpoint."""

    takes_any_name = True
    graph: NameGraph
    _is_superseded = False

    @property
    def is_over(self) -> bool:
        return self._is_superseded

    def wants(self, name: str) -> bool:
        return True

    def yield_to(self, newer: Awaited) -> None:
        if isinstance(newer, _AwaitedNames):
            ours, theirs = self.graph.nodes_by_name, newer.graph.nodes_by_name
            self._is_superseded |= ours.keys() <= theirs.keys()
        else:
            super().yield_to(newer)
