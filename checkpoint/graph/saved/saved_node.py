"""`SavedNode`: what adapters see of a saved graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.values import document
from checkpoint.values.decoder import decode_metadata


@attrs.frozen(repr=False)
class SavedNode:
    """A read-only view of one saved object. Two views of the same node are equal."""

    _graph: SavedGraph
    #: The node's id in the saved graph.
    number: int

    def __repr__(self) -> str:
        return f"SavedNode({self._graph.path(self.number)!r})"

    def at(self, number: int) -> SavedNode:
        """Return another node of the same graph."""
        return SavedNode(self._graph, number)

    @property
    def root(self) -> SavedNode:
        """The root of the saved graph."""
        return self.at(self._graph.root)

    @property
    def children(self) -> dict[str, SavedNode]:
        """The saved children by name, without those that a `Checkpoint` attached to its root."""
        return {name: self.at(node) for name, node in self._graph.own_edges(self.number).items()}

    def descendants(self, *barred: SavedNode) -> list[SavedNode]:
        """Return this node and all beneath it, by paths that avoid the root and `barred`."""
        avoided = {self._graph.root, *(each.number for each in barred)}
        return list(map(self.at, sorted(self._graph.reach([self.number], avoided))))

    @property
    def slots(self) -> list[tuple[SavedNode, str, SavedNode]]:
        """An optimizer's slots, as (variable, slot name, slot)."""
        references = self._graph.slots.get(self.number, ())
        return [(self.at(variable), name, self.at(slot)) for variable, name, slot in references]

    @property
    def is_tensor(self) -> bool:
        """Whether the node's value is one tensor. A single number or string is saved as one too."""
        return self._graph.tensor_key(self.number) is not None

    @property
    def is_data(self) -> bool:
        """Whether it is plain data, or containers that hold only tensors and plain data."""
        is_document = document.ATTRIBUTE in self._graph.attributes.get(self.number, ())
        return is_document or self._graph.is_data(self.number)

    @property
    def is_object(self) -> bool:
        """Whether it is known to have been an object with an `Adapter`, such as a module."""
        return self._graph.kind_of(self.number) == "object"

    @property
    def is_untyped(self) -> bool:
        """Whether the file is an object graph that records no types, as TensorFlow's are."""
        return self._graph.dialect.is_untyped

    @property
    def has_values(self) -> bool:
        """Whether a value is saved at this node or beneath it."""
        return self._graph.has_values[self.number]

    @property
    def type_tag(self) -> str:
        """What the adapter's `type_tag` gave, or a container's class. "" if it is not known."""
        form = self._graph.forms.get(self.number)
        return form.type if form else ""

    @property
    def metadata(self) -> Mapping[str, Mapping[str, Any]]:
        """What the adapter's `metadata` gave, or the `_metadata` of a saved state dict."""
        form = self._graph.forms.get(self.number)
        return decode_metadata(form.metadata) if form else {}

    @property
    def variable_name(self) -> str:
        """The name that a variable had, or ""."""
        return self._graph.variable_names.get(self.number, "")

    @property
    def annotation(self) -> Any:
        """What another library's file says of the node besides its tensors, or None."""
        return self._graph.annotations.get(self.number)
