"""Undoing what a Keras object's own loading code did to it."""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from checkpoint.support.undo import Undo, noting_items

# The objects of these packages lead to the rest of the model or the process, or never change.
_FRAMEWORKS = {"keras", "tensorflow", "torch", "jax", "jaxlib", "logging", "threading"}


def snapshot(obj: Any) -> Undo:
    """Return a function that puts back the attributes and values of `obj` and of all it holds."""
    undo: list[Undo] = []
    queue, seen = [obj], {id(obj)}
    for each in queue:
        if step := _value_keeper(each):
            undo.append(step)
            continue
        if isinstance(each, dict | list | set | collections.deque):
            undo.append(noting_items(each))
        for item in _contents(each):
            if id(item) not in seen:
                seen.add(id(item))
                queue.append(item)
    return lambda: [step() for step in undo]


def variable_keeper(variables: Iterable[Any]) -> Undo:
    """Return a function that gives these variables their present values again."""
    undo = [step for step in map(_value_keeper, variables) if step]
    return lambda: [step() for step in undo]


def _value_keeper(obj: Any) -> Undo | None:
    tensorflow, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if isinstance(obj, keras.Variable):
        is_immutable = keras.backend.backend() == "jax"
        value = obj.value if is_immutable else np.array(keras.ops.convert_to_numpy(obj))
        return functools.partial(obj.assign, value)
    if isinstance(obj, np.ndarray) and obj.flags.writeable:
        return functools.partial(np.copyto, obj, obj.copy())
    if tensorflow and isinstance(obj, tensorflow.Variable):
        return functools.partial(obj.assign, obj.numpy())
    if torch and isinstance(obj, torch.Tensor):
        return functools.partial(obj.detach().copy_, obj.detach().clone())
    return None


def _contents(obj: Any) -> list[Any]:
    if isinstance(obj, dict):
        return [part for item in obj.items() for part in item]
    if isinstance(obj, list | tuple | set | collections.deque):
        return list(obj)
    if isinstance(obj, type | types.ModuleType | types.FunctionType | types.MethodType):
        return []
    torch = sys.modules.get("torch")
    is_part = isinstance(obj, keras.Layer | keras.Metric | keras.Optimizer) or (
        torch and isinstance(obj, torch.nn.Module)
    )
    is_opened = is_part or type(obj).__module__.partition(".")[0] not in _FRAMEWORKS
    return [vars(obj)] if is_opened and hasattr(obj, "__dict__") else []
