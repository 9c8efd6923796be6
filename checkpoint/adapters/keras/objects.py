"""The adapters of Keras's layers and optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from checkpoint.adapters.keras import foreign, members
from checkpoint.adapters.keras.variables import as_walked
from checkpoint.errors import MismatchError
from checkpoint.graph.matching.choice import Translator
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.protocol.adapter import Adapter, OptimizerAdapter
from checkpoint.tensor.regions import Shape


class LayerAdapter(Translator):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        return members.members_of(obj)

    def translate(self, obj: Any, graph: SavedGraph, node: int) -> Adapter:
        edges = graph.children[node]
        optimizer = getattr(obj, "optimizer", None)
        if isinstance(optimizer, keras.Optimizer) and not optimizer.built and obj.built:
            saved = edges.get("optimizer")
            if saved is not None and _was_built(optimizer, graph, saved):
                optimizer.build(obj.trainable_variables)  # As `load_model` does.
        if foreign.is_foreign(graph, node):
            return foreign.translate_layer(obj, graph, node)
        if not getattr(obj, "built", True):
            live = {*self.children(obj), *graph.children[node].keys() - graph.own_edges(node)}
            if any(graph.has_values[edges[name]] for name in edges.keys() - live - {"optimizer"}):
                raise foreign.not_built(obj)
        return self


class KerasOptimizerAdapter(OptimizerAdapter, Translator):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        return members.optimizer_members(obj)

    def translate(self, obj: Any, graph: SavedGraph, node: int) -> Adapter:
        if not obj.built and _was_built(obj, graph, node):
            raise MismatchError(
                f"the Keras optimizer {obj.name!r} has no variables yet to restore into. "
                "Call optimizer.build(model.trainable_variables) first"
            )
        if foreign.is_foreign(graph, node):
            return foreign.translate_optimizer(obj, graph, node) or _OneRestore()
        return _OneRestore()

    def variables(self, obj: Any) -> Iterable[Any]:
        return list(map(as_walked, members.trained_variables(obj)))

    def slots(self, obj: Any) -> Iterable[tuple[Any, str, Any]]:
        variables = self.variables(obj)
        return [
            (variable, name, as_walked(slot))
            for name, slots in members.slot_lists(obj).items()
            for variable, slot in zip(variables, slots, strict=True)
            if slot is not None
        ]

    def get_slot(self, obj: Any, variable: Any, name: str) -> Any:
        return next((s for v, n, s in self.slots(obj) if v is variable and n == name), None)

    def new_slot(
        self, obj: Any, variable: Any, name: str, dtype: np.dtype[Any], shape: Shape
    ) -> Any:
        kept = list(members.slot_lists(obj)) or "none"
        raise MismatchError(f"{type(obj).__name__} has no such slot; it has {kept}")

    def set_slot(self, obj: Any, variable: Any, name: str, slot: Any) -> None:
        """A slot is always one that the optimizer has, and it was assigned in place."""


class _OneRestore(KerasOptimizerAdapter):
    """Lists the slots of its optimizer once, and not once for each slot."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, str], Any] = {}

    def get_slot(self, obj: Any, variable: Any, name: str) -> Any:
        self._slots = self._slots or {(id(v), n): slot for v, n, slot in self.slots(obj)}
        return self._slots.get((id(variable), name))


def _was_built(optimizer: Any, graph: SavedGraph, node: int) -> bool:
    """Tell whether the saved optimizer has more than one that has not seen a variable yet."""
    beneath = list(graph.reach([node], {graph.root}))
    count = sum(each in graph.attributes for each in beneath)
    return any(each in graph.slots for each in beneath) or count > len(optimizer.variables)
