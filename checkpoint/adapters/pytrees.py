"""Classes registered with JAX as pytrees. They can come from any package."""

from __future__ import annotations

import contextlib
import copy
import enum
import sys
from collections.abc import Mapping
from typing import Any

from checkpoint.protocol.adapter import Adapted, Adapter
from checkpoint.protocol.registry import registered_adapter
from checkpoint.values.config_types import atom_of, record_of
from trackable import Trackable


def is_pytree(cls: type) -> bool:
    tree_util = sys.modules.get("jax.tree_util")
    handled_as_is = issubclass(cls, Trackable) or (
        issubclass(cls, tuple) and hasattr(cls, "_fields")
    )
    return bool(tree_util and not handled_as_is and tree_util.is_tree_node(cls))


def deep_copy(like: Any) -> Any:
    """With `copy.deepcopy`, Flax's `State` would have bare arrays in the place of its variables."""
    copies = {}
    if jax := sys.modules.get("jax"):
        state = getattr(sys.modules.get("flax.nnx"), "State", ())
        with contextlib.suppress(TypeError, ValueError):  # JAX cannot sort keys of mixed types.
            for each in jax.tree.leaves(like, is_leaf=lambda each: isinstance(each, state)):
                if isinstance(each, state):
                    copies[id(each)] = jax.tree.map(copy.deepcopy, each)
                elif callable(each) and type(each).__module__.startswith(("jax.", "jaxlib.")):
                    copies[id(each)] = each  # A copy of an activation would be compiled again.
    return copy.deepcopy(like, copies)


class PytreeAdapter(Adapter):
    immutable = True
    keeps_plain_values = True

    def children(self, obj: Any) -> Mapping[Any, Any]:
        # A function among the leaves, such as an Equinox module's activation, is not state.
        items = _one_level(obj)[0].items()
        return {
            name: Adapted(child, self) if _holds_function(child) else child
            for name, child in items
            if not _is_function(child)
        }

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        children, structure = _one_level(obj)
        return structure.unflatten({**children, **replacements}.values())


def _one_level(obj: Any) -> tuple[dict[str, Any], Any]:
    flatten = sys.modules["jax.tree_util"].tree_flatten_with_path
    pairs, structure = flatten(obj, is_leaf=lambda child: child is not obj)
    children = {_name(key): child for (key,), child in pairs}
    if len(children) < len(pairs):
        raise TypeError(f"two children of this {type(obj).__name__} have the same name")
    return children, structure


def _is_function(child: Any) -> bool:
    return callable(child) and not (isinstance(child, Trackable) or registered_adapter(type(child)))


def _holds_function(child: Any) -> bool:
    """A list of layers may have activations among them, and is then read as a pytree too."""
    if type(child) not in (list, tuple, dict):
        return False
    items = child.values() if isinstance(child, dict) else child
    return any(
        _is_function(item) and not _is_data(item) if callable(item) else _holds_function(item)
        for item in items
    )


def _is_data(item: Any) -> bool:
    return bool(isinstance(item, enum.Enum) or record_of(type(item)) or atom_of(type(item)))


def _name(key: Any) -> str:
    return str(next((getattr(key, f) for f in ("name", "key", "idx") if hasattr(key, f)), key))
