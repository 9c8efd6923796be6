"""Keras variables, on each backend."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from checkpoint.protocol.adapter import Adapter, TensorAdapter
from checkpoint.tensor import dtypes
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, Lazy


@functools.cache
def _jax_adapter() -> TensorAdapter:
    adapter: TensorAdapter = importlib.import_module("checkpoint.adapters.jax").ArrayAdapter()
    return adapter


def _sharded_array(variable: Any) -> Any:
    """Return the variable's value if that is a JAX array on several devices, and else None."""
    if keras.backend.backend() != "jax" or vars(variable).get("_value", True) is None:
        return None
    array = variable.value
    return array if len(array.sharding.device_set) > 1 else None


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
            return _jax_adapter().value(obj.value)
        return Lazy(
            lambda: keras.ops.convert_to_numpy(obj), dtypes.find_dtype(obj.dtype), tuple(obj.shape)
        )

    def is_spread(self, obj: Any) -> bool:
        # One process can save a variable that each has all of, as under data parallelism.
        array = _sharded_array(obj)
        return array is not None and not (array.is_fully_addressable or array.is_fully_replicated)

    def local_parts(self, obj: Any) -> Iterable[tuple[Box, Any, int, int]]:
        return _jax_adapter().local_parts(obj.value)

    def local_regions(self, obj: Any) -> Sequence[Box] | None:
        array = _sharded_array(obj)
        return None if array is None else _jax_adapter().local_regions(array)

    def with_parts(self, obj: Any, parts: Sequence[Array]) -> Any:
        array = _sharded_array(obj)
        value = parts[0] if array is None else _jax_adapter().with_parts(array, parts)
        return self.with_value(obj, value)

    def with_value(self, obj: Any, value: Array) -> Any:
        obj.assign(value)
        if self._after_assigning:
            self._after_assigning()
        return obj


class _CounterAdapter(VariableAdapter):
    """For seeds and step counts, to which each backend and version gives another integer type."""

    def layout(self, obj: Any) -> tuple[Any, Shape | None]:
        return None, tuple(obj.shape)

    def with_parts(self, obj: Any, parts: Sequence[Array]) -> Any:
        return super().with_parts(obj, [np.asarray(part).astype(str(obj.dtype)) for part in parts])


COUNTER = _CounterAdapter()


def adapter_for_backend() -> Adapter:
    if keras.backend.backend() != "torch":
        return VariableAdapter()
    from checkpoint.adapters.keras.on_torch import AsParameter

    return AsParameter()


def as_walked(variable: Any) -> Any:
    """Return the object that stands for a variable in the graph."""
    return variable.value if keras.backend.backend() == "torch" else variable
