"""The adapters of Keras's layers and optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np

from checkpoint.adapters.keras import assets, foreign, foreign_optimizers, members, own_variables
from checkpoint.adapters.keras.variables import as_walked
from checkpoint.errors import MismatchError
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapter, OptimizerAdapter, Translation
from checkpoint.tensor.regions import Shape

_LORA_FACTORS = ("lora_kernel_b", "lora_embeddings_b")


class LayerAdapter(Adapter):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        return members.members_of(obj)

    def must_be_saved(self, obj: Any) -> bool:
        return isinstance(obj, keras.Layer)

    def metadata(self, obj: Any) -> Mapping[str, Mapping[str, Any]]:
        alpha = _lora_alpha(obj)
        return {} if alpha is None else {"": {"lora_alpha": alpha}}

    def for_saved(self, obj: Any, saved: SavedNode) -> Adapter | Translation:
        nodes, optimizer = saved.children, getattr(obj, "optimizer", None)
        is_unbuilt = isinstance(optimizer, keras.Optimizer) and not optimizer.built and obj.built
        if is_unbuilt and "optimizer" in nodes and _was_built(optimizer, nodes["optimizer"]):
            obj.optimizer.build(obj.trainable_variables)  # As `load_model` does.
        if foreign.is_foreign(saved):
            return foreign.translate_layer(obj, saved, KerasOptimizerAdapter(obj))
        if not getattr(obj, "built", True):
            others = nodes.keys() - {*self.children(obj), "optimizer", assets.NAME}
            if any(nodes[name].has_values for name in others):
                raise foreign.not_built(obj)
        _check_lora(obj, saved)
        part = assets.part_of(obj, is_saved=True) if assets.NAME in nodes else {}
        copies = {} if own_variables.NAME in nodes else own_variables.copies_in_store(obj)
        if part or copies:
            children = foreign.Listed({**self.children(obj), **part, **copies})
            return Translation(children, optional=list(copies))
        return self


def _lora_alpha(layer: Any) -> float | None:
    if not (getattr(layer, "lora_enabled", False) and hasattr(layer, "lora_rank")):
        return None
    return float(getattr(layer, "lora_alpha", layer.lora_rank))


def _check_lora(layer: Any, saved: SavedNode) -> None:
    """We save the update apart from the weight, so the live layer must add it in the same way."""
    nodes = saved.children
    factors = [name for name in _LORA_FACTORS if name in nodes and nodes[name].has_values]
    if not (factors and hasattr(layer, "enable_lora")):
        return
    live = _lora_alpha(layer)
    alpha = saved.metadata.get("", {}).get("lora_alpha", live)
    if live is None or live != alpha:
        raise MismatchError(
            f"the Keras layer {layer.name!r} was saved with a LoRA update"
            + (f" and lora_alpha={alpha!r:.40}" if alpha is not None else "")
            + (", but has no LoRA" if live is None else f", but has lora_alpha={live}")
            + ". Call enable_lora as it was called then, or exclude '**/lora_*' to drop the update"
        )


class KerasOptimizerAdapter(OptimizerAdapter):
    def __init__(self, model: Any = None) -> None:
        self._model = model  # With one, the slots of Keras 2 can be put into our order.

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return members.optimizer_members(obj)

    def must_be_saved(self, obj: Any) -> bool:
        return True

    def for_saved(self, obj: Any, saved: SavedNode) -> Adapter | Translation:
        if not obj.built and _was_built(obj, saved):
            raise MismatchError(
                f"the Keras optimizer {obj.name!r} has no variables yet to restore into. "
                "Call optimizer.build(model.trainable_variables) first"
            )
        if foreign.is_foreign(saved):
            return foreign_optimizers.translate_optimizer(obj, saved, _OneRestore(), self._model)
        return _OwnRestore()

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
        super().__init__()
        self._slots: dict[tuple[int, str], Any] = {}

    def get_slot(self, obj: Any, variable: Any, name: str) -> Any:
        self._slots = self._slots or {(id(v), n): slot for v, n, slot in self.slots(obj)}
        return self._slots.get((id(variable), name))


class _OwnRestore(_OneRestore):
    """For our own saves, which lack a slot only if it did not exist yet."""

    _unused: dict[tuple[int, str], Any] | None = None

    def slot_clearer(self, obj: Any, variable: Any, name: str) -> Callable[[], object] | None:
        if self._unused is None:  # Not every slot starts at zero, so a new optimizer must tell.
            twin = type(obj).from_config(obj.get_config())
            twin.build(members.trained_variables(obj))
            variables, fresh = list(self.variables(obj)), members.slot_lists(twin)
            self._unused = {
                (id(each), kind): functools.partial(slot.assign, first)
                for kind, slots in members.slot_lists(obj).items()
                for each, slot, first in zip(variables, slots, fresh.get(kind, ()), strict=False)
                if slot is not None
            }
        return self._unused.get((id(variable), name))


def _was_built(optimizer: Any, saved: SavedNode) -> bool:
    """Tell whether the saved optimizer has more than one that has not seen a variable yet."""
    beneath = saved.descendants()
    count = sum(each.is_tensor for each in beneath)
    return any(each.slots for each in beneath) or count > len(optimizer.variables)
