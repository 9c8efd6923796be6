"""What one object contributes to a save: attributes for its node, and tensors by key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from checkpoint.errors import CheckpointError, UnsavableError
from checkpoint.graph import keys
from checkpoint.graph.live.builtin import PLAIN_VALUE
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.hooks import hooks_of
from checkpoint.graph.live.registered_savers import SAVERS, registered_saver_of
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.nodes import Attribute
from checkpoint.protocol.adapter import Adapter, Kind, StateAdapter, TensorAdapter
from checkpoint.tensor import tensors
from checkpoint.tensor.tensors import Tensor
from checkpoint.values import document, encoder
from checkpoint.values.stored_tensor import stored_tensor
from trackable.variable import DEFAULT_NAME


class Values(NamedTuple):
    attributes: tuple[Attribute, ...]
    tensors: dict[str, Tensor]


def values_of(obj: Any, adapter: Adapter, object_name: str) -> Values:
    label = keys.shown(object_name)
    try:
        return _BY_KIND[adapter.value_kind](obj, adapter, object_name, label)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise UnsavableError(f"{label}: getting its state raised {error!r}") from error


def _named(object_name: str, named: dict[str, Any], full_name: str = "") -> Values:
    prefix = object_name + keys.ATTRIBUTES
    return Values(
        tuple((name, full_name, prefix + name) for name in named),
        {prefix + name: tensor for name, tensor in named.items()},
    )


def _of_tensor(obj: Any, adapter: TensorAdapter, object_name: str, label: str) -> Values:
    named = {keys.VARIABLE_VALUE: stored_tensor(obj, adapter, label)}
    return _named(object_name, named, adapter.variable_name(obj) or DEFAULT_NAME)


def _of_state(obj: Any, adapter: StateAdapter, object_name: str, label: str) -> Values:
    if adapter is PLAIN_VALUE and (scalar := document.as_scalar(obj)) is not None:
        return _named(object_name, {keys.VARIABLE_VALUE: scalar}, DEFAULT_NAME)
    return _named(object_name, encoder.encode(adapter.state(obj), label, Lister()))


def _of_hooks(obj: Any, adapter: Adapter, object_name: str, label: str) -> Values:
    hooks = hooks_of(obj, object_name)
    return Values(
        tuple((name, "", key) for name, key in hooks.attributes),
        {key: tensors.as_tensor(value, key) for key, value in hooks.values.items()},
    )


def _of_python_state(obj: Any, adapter: Adapter, object_name: str, label: str) -> Values:
    state = obj.serialize()
    if not isinstance(state, str | bytes):
        raise UnsavableError(
            f"{label}: expected str or bytes from serialize(), found {type(state).__name__}"
        )
    return _named(object_name, {keys.PYTHON_STATE: np.array(state, object)})


_BY_KIND: dict[Kind, Callable[[Any, Any, str, str], Values]] = {
    Kind.TENSOR: _of_tensor,
    Kind.STATE: _of_state,
    Kind.HOOKS: _of_hooks,
    Kind.PYTHON_STATE: _of_python_state,
    **dict.fromkeys((Kind.NONE, Kind.REFUSED), lambda *_: Values((), {})),
}


def value_nodes(walk: Walk) -> list[int]:
    """Return the nodes that a save would store a value for."""
    nodes = []
    for node, (obj, adapter) in enumerate(zip(walk.objects, walk.adapters, strict=True)):
        has_value = adapter.value_kind is not Kind.NONE
        if adapter.value_kind is Kind.HOOKS:
            has_value = bool(hooks_of(obj, "").attributes)
        if has_value or (SAVERS and registered_saver_of(obj)):
            nodes.append(node)
    return nodes
