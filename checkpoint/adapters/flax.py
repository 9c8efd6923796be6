"""Flax NNX objects, which are mutable and are restored in place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flax import nnx

from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapted, Adapter, Translation
from checkpoint.protocol.registry import register_builtin


class ObjectAdapter(Adapter):
    def must_be_saved(self, obj: Any) -> bool:
        return isinstance(obj, nnx.Module)

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return {
            name: child for name, child in vars(obj).items() if not name.startswith("_pytree__")
        }


class VariableAdapter(Adapter):
    keeps_plain_values = True

    def must_be_saved(self, obj: Any) -> bool:
        return True

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return {"value": obj.get_raw_value()}

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        obj.set_raw_value(replacements["value"])
        return obj

    def for_saved(self, obj: Any, saved: SavedNode) -> Adapter | Translation:
        """A pure dict has each variable's value in the place of the variable."""
        if "value" in saved.children or not saved.has_values:
            return self
        return Translation(_BARE_VARIABLE, {"value": saved})


class _BareVariableAdapter(VariableAdapter):
    keeps_plain_values = False  # The node's plain data is for the child, not for the variable.

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return {"value": Adapted(obj.get_raw_value())}


_BARE_VARIABLE = _BareVariableAdapter()

register_builtin(nnx.Pytree, ObjectAdapter())
register_builtin(nnx.Variable, VariableAdapter())
