"""PyTorch tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from checkpoint.adapters.pytorch import dtensor
from checkpoint.graph.live.adapter import TensorAdapter
from checkpoint.tensor import dtypes
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, Lazy

# torch's sub-byte types are packed or only placeholders, so they are not the same as ours.
_DTYPES = {
    getattr(torch, dtype.name): dtype
    for dtype in dtypes.ALL
    if hasattr(torch, dtype.name)
    and not dtype.name.endswith(("int2", "int4"))
    and not dtype.is_quantized
}


TORCH_DTYPES = {dtype: theirs for theirs, dtype in _DTYPES.items()}


_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}  # Carriers for the types that numpy itself lacks.


def _needs_carrier(dtype: DType) -> bool:
    return dtype.name.startswith(("bfloat", "float8"))


def to_numpy(tensor: torch.Tensor) -> Array:
    """Return a view of a tensor on the CPU, and a copy of any other."""
    dtype = _DTYPES[tensor.dtype]
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if _needs_carrier(dtype):
        tensor = tensor.view(_SAME_WIDTH[dtype.size])
    return np.asarray(tensor.numpy()).view(dtype.dtype)


def to_torch(array: Array) -> torch.Tensor:
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is not None and _needs_carrier(dtype):
        return torch.from_numpy(array.view(f"i{dtype.size}")).view(TORCH_DTYPES[dtype])
    return torch.from_numpy(array)


class TorchTensorAdapter(TensorAdapter):
    type_family = "torch"

    def layout(self, obj: Any) -> tuple[DType, Shape | None]:
        if obj.dtype not in _DTYPES or obj.layout is not torch.strided:
            raise TypeError(f"TensorFlow's format cannot hold {obj.layout} {obj.dtype}")
        # FSDP1's parameters look like whole tensors, but hold only this rank's part.
        if getattr(obj, "_fsdp_flattened", False):
            raise TypeError("FullyShardedDataParallel is not supported; use fully_shard")
        return _DTYPES[obj.dtype], None if nn.parameter.is_lazy(obj) else tuple(obj.shape)

    def value(self, obj: Any) -> Any:
        dtype, shape = self.layout(obj)
        if shape is None or obj.is_meta:
            raise ValueError("it has no data yet: run or restore the model first")
        view = self.memory(obj)
        return Lazy(functools.partial(to_numpy, obj), dtype, shape) if view is None else view

    def local_parts(self, obj: Any) -> Iterable[tuple[Box, Any, int, int]]:
        return [
            (box, self.value(piece), *dtensor.replica(obj)) for box, piece in dtensor.pieces(obj)
        ]

    def is_spread(self, obj: Any) -> bool:
        return dtensor.local(obj) is not obj

    def local_regions(self, obj: Any) -> Sequence[Box] | None:
        return [box for box, _ in dtensor.pieces(obj)] if self.is_spread(obj) else None

    def with_parts(self, obj: Any, parts: Sequence[Array]) -> Any:
        if not self.is_spread(obj):
            return self.with_value(obj, parts[0])
        for (_, piece), part in zip(dtensor.pieces(obj), parts, strict=True):
            self.with_value(piece, part)
        self.after_fill(obj)
        return obj

    def memory(self, obj: Any) -> Array | None:
        if nn.parameter.is_lazy(obj) or not obj.is_cpu or obj.is_conj() or obj.is_neg():
            return None
        return to_numpy(dtensor.local(obj))

    def after_fill(self, obj: Any) -> None:
        if not obj.is_inference():  # A pending backward pass must notice the change.
            torch.autograd.graph.increment_version(obj)

    def with_value(self, obj: Any, value: Array) -> Any:
        tensor = to_torch(value)
        if nn.parameter.is_lazy(obj):
            obj.materialize(tensor.shape)
        if obj.is_meta:
            # The object stays the same, so that ties and an optimizer's references hold.
            real = (
                nn.Parameter(tensor, obj.requires_grad) if isinstance(obj, nn.Parameter) else tensor
            )
            vars(real).update(vars(obj))
            torch.utils.swap_tensors(obj, real)
        else:
            with torch.inference_mode(obj.is_inference()), torch.no_grad():
                obj.copy_(tensor)
        return obj

    def type_tag(self, obj: Any) -> str:
        if self.is_spread(obj):
            raise TypeError("a DTensor cannot be saved inside plain data")
        return "torch"

    def rebuild(self, tag: str, value: Array, like: Any) -> Any:
        return to_torch(value)
