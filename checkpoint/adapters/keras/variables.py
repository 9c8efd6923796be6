"""Keras variables, on each backend."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from checkpoint.protocol.adapter import Adapter, TensorAdapter
from checkpoint.tensor import dtypes
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array, Lazy


class VariableAdapter(TensorAdapter):
    def __init__(self, after_assigning: Callable[[], object] | None = None) -> None:
        self._after_assigning = after_assigning

    def must_be_saved(self, obj: Any) -> bool:
        return True

    def is_frozen(self, obj: Any) -> bool:
        # Counters and running statistics are not trainable either, but they do change. So only
        # what has the shape of a weight counts.
        return not obj.trainable and len(obj.shape) > 1

    def layout(self, obj: Any) -> tuple[Any, Shape | None]:
        return str(obj.dtype), tuple(obj.shape)

    def value(self, obj: Any) -> Any:
        # Asking Keras for a value that is not there gives a newly initialized one.
        if vars(obj).get("_value", True) is None:
            raise TypeError(
                "this Keras variable has no value now. While `fit` runs on JAX, save its model too"
            )
        if keras.backend.backend() == "jax":
            return (
                importlib.import_module("checkpoint.adapters.jax").ArrayAdapter().value(obj.value)
            )
        return Lazy(
            lambda: keras.ops.convert_to_numpy(obj), dtypes.find_dtype(obj.dtype), tuple(obj.shape)
        )

    def with_value(self, obj: Any, value: Array) -> Any:
        obj.assign(value)
        if self._after_assigning:
            self._after_assigning()
        return obj


class _CounterAdapter(VariableAdapter):
    """For seeds and step counts, to which each backend and version gives another integer type."""

    def layout(self, obj: Any) -> tuple[Any, Shape | None]:
        return None, tuple(obj.shape)

    def with_value(self, obj: Any, value: Array) -> Any:
        return super().with_value(obj, np.asarray(value).astype(str(obj.dtype)))


COUNTER = _CounterAdapter()


def adapter_for_backend() -> Adapter:
    if keras.backend.backend() != "torch":
        return VariableAdapter()
    from checkpoint.adapters.keras.on_torch import AsParameter

    return AsParameter()


def as_walked(variable: Any) -> Any:
    """Return the object that stands for a variable in the graph."""
    return variable.value if keras.backend.backend() == "torch" else variable
