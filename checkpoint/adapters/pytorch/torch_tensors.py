"""PyTorch tensors."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from checkpoint.adapters.pytorch import composites, dtensor, internals
from checkpoint.adapters.pytorch.tensor_traits import TorchTraits
from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.tensor import dtypes
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.strides import SHARES_MEMORY, overlaps_itself
from checkpoint.tensor.tag import Tag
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


# TensorFlow has no such types, so their bits are stored as integers and the tag has the name.
_AS_BITS = {
    getattr(torch, name): getattr(torch, f"uint{8 * getattr(torch, name).itemsize}")
    for name in ("float8_e8m0fnu", "float4_e2m1fn_x2", "complex32")
    if hasattr(torch, name)
}
_BITS_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in _AS_BITS}

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}  # Carriers for the types that numpy itself lacks.


def _needs_carrier(dtype: DType) -> bool:
    return dtype.name.startswith(("bfloat", "float8"))


_ALSO_NUMPYS = {theirs for theirs, dtype in _DTYPES.items() if not _needs_carrier(dtype)}
_PLAIN_TYPES = (torch.Tensor, nn.Parameter)
_WHAT_A_TAG_SAYS = operator.attrgetter("__class__", "requires_grad", "dtype", "device")
_SMALL = 1 << 14  # Bytes.
_FETCHED_AT_ONCE = 1 << 25  # These bytes stay in memory for the whole save. The rest come singly.


def to_numpy(tensor: torch.Tensor) -> Array:
    """Return a view of a tensor on the CPU, and a copy of any other."""
    if type(tensor) in _PLAIN_TYPES and tensor.dtype in _ALSO_NUMPYS:
        return np.asarray(tensor.numpy(force=True))  # One call does all that follows.
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.dtype in _AS_BITS:
        tensor = tensor.view(_AS_BITS[tensor.dtype])
    dtype = _DTYPES[tensor.dtype]
    if _needs_carrier(dtype):
        tensor = tensor.view(_SAME_WIDTH[dtype.size])
    return np.asarray(tensor.numpy()).view(dtype.dtype)


def _fetch_small(tensors: Sequence[Any], arrays: list[Array | None]) -> None:
    """Fill in the small tensors on other devices. Each transfer makes the processor wait."""
    groups, budget = collections.defaultdict(list), _FETCHED_AT_ONCE
    for place, t in enumerate(tensors):
        if type(t) not in _PLAIN_TYPES or t.is_cpu or t.is_meta or hasattr(t, internals.FSDP1_MARK):
            continue
        if t.dtype in _DTYPES and t.layout is torch.strided and t.nbytes <= min(_SMALL, budget):
            groups[t.device, t.dtype].append((place, t))
            budget -= t.nbytes
    for group in groups.values():
        with torch.no_grad():
            joined, offset = to_numpy(torch.cat([t.reshape(-1) for _, t in group])), 0
        for place, t in group:
            arrays[place] = joined[offset : (offset := offset + t.numel())].reshape(t.shape)


def to_torch(array: Array) -> torch.Tensor:
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is not None and _needs_carrier(dtype):
        return torch.from_numpy(array.view(f"i{dtype.size}")).view(TORCH_DTYPES[dtype])
    return torch.from_numpy(array)


def to_torch_like(array: Array, like: torch.Tensor) -> torch.Tensor:
    """Like `to_torch`, but take bits for the type of `like` if that is stored as such."""
    tensor = to_torch(array)
    return tensor.view(like.dtype) if _AS_BITS.get(like.dtype) is tensor.dtype else tensor


def elements_of(tensor: Any) -> object:
    """Return what is equal for tensors that show the same memory in the same way."""
    is_plain = not hasattr(tensor, "__tensor_flatten__") and tensor.layout is torch.strided
    with contextlib.suppress(RuntimeError, ValueError):  # Not every tensor has an address.
        if is_plain and tensor.data_ptr():
            return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def give_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """The object stays the same, so that its class, its ties and an optimizer's references hold."""
    internals.swap_data(tensor, data.detach().requires_grad_(tensor.requires_grad))


@functools.lru_cache(maxsize=256)
def _tag_text(
    is_parameter: bool, needs_grad: bool, device: str | None, bit_type: str | None
) -> str:
    tag = Tag("torch").adding(
        is_parameter=is_parameter, needs_grad=needs_grad, device=device, bit_type=bit_type
    )
    return str(tag)


def _on_its_device(tensor: torch.Tensor, saved_device: str | None, like: Any) -> torch.Tensor:
    """Follow the live tensor, or else go where `torch.load` would, if this machine can."""
    if isinstance(like, torch.Tensor) and not like.is_meta:
        return tensor.to(like.device)
    if saved_device and not saved_device.startswith("meta"):
        with contextlib.suppress(RuntimeError, AssertionError, ImportError):
            return tensor.to(saved_device)
    return tensor


class TorchTensorAdapter(TensorAdapter, TorchTraits):
    type_family = "torch"

    def must_be_saved(self, obj: Any) -> bool:
        return issubclass(type(obj), nn.Parameter)

    def is_frozen(self, obj: Any) -> bool:
        return issubclass(type(obj), nn.Parameter) and not obj.requires_grad and obj.grad is None

    def view_identity(self, obj: Any) -> object:
        if type(obj) is not torch.Tensor or obj.requires_grad or obj.is_conj() or obj.is_neg():
            return id(obj)
        return id(obj) if vars(obj) or obj.is_quantized else elements_of(obj)

    def layout(self, obj: Any) -> tuple[DType, Shape | None]:
        dtype = _DTYPES.get(_AS_BITS.get(obj.dtype, obj.dtype))
        if obj.is_quantized:
            raise TypeError("a quantized tensor is saved only as part of its module")
        if dtype is None or obj.layout is not torch.strided:
            raise TypeError(f"a checkpoint cannot hold {obj.layout} {obj.dtype}")
        # FSDP1's parameters look like whole tensors, but hold only this rank's part.
        if getattr(obj, internals.FSDP1_MARK, False):
            raise TypeError("FullyShardedDataParallel is not supported; use fully_shard")
        return dtype, None if nn.parameter.is_lazy(obj) else tuple(obj.shape)

    def objection(self, obj: Any, saved_tag: str | None) -> str | None:
        if saved_tag:
            bit_type = Tag.parse(saved_tag).bit_type
            if (bit_type or obj.dtype in _AS_BITS) and _BITS_BY_NAME.get(
                bit_type or ""
            ) is not obj.dtype:
                return f"expected {obj.dtype}, found {bit_type or 'unsigned integers'}"
        if obj.is_cpu or obj.is_meta or nn.parameter.is_lazy(obj):  # Its memory is checked anyway.
            return None
        return SHARES_MEMORY if overlaps_itself(obj.shape, obj.stride(), 1) else None

    def value(self, obj: Any) -> Any:
        dtype, shape = self.layout(obj)
        if shape is None or obj.is_meta:
            raise ValueError("it has no data yet: run or restore the model first")
        view = self.memory(obj)
        return Lazy(functools.partial(to_numpy, obj), dtype, shape) if view is None else view

    def values_in_bulk(self, objs: Sequence[Any]) -> Sequence[Array | None]:
        is_plain = set(map(type, objs)).issubset(_PLAIN_TYPES)
        if is_plain and not any(map(hasattr, objs, itertools.repeat(internals.FSDP1_MARK))):
            # torch refuses any tensor that is elsewhere or that numpy cannot show as it is.
            with contextlib.suppress(TypeError, RuntimeError), torch.no_grad():
                return list(map(torch.Tensor.numpy, objs))
        # These have no memory to show, and copies of them all must not be held at once.
        if any(map(torch.Tensor.is_conj, objs)) or any(map(torch.Tensor.is_neg, objs)):
            objs = [None if t.is_conj() or t.is_neg() else t for t in objs]
        arrays = [
            to_numpy(t)
            if type(t) in _PLAIN_TYPES and t.is_cpu and not hasattr(t, internals.FSDP1_MARK)
            else None
            for t in objs
        ]
        if any(array is None for array in arrays):
            _fetch_small(objs, arrays)
        return arrays

    def type_tags_in_bulk(self, objs: Sequence[Any]) -> Sequence[str]:
        # One pass, because each visit to a tensor is likely to miss the processor's cache.
        tags: dict[Any, str] = {}
        known, kinds = tags.get, zip(map(_WHAT_A_TAG_SAYS, objs), objs, strict=True)
        return [known(kind) or tags.setdefault(kind, self.type_tag(obj)) for kind, obj in kinds]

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
        tensor = to_torch_like(value, obj)
        if nn.parameter.is_lazy(obj):
            obj.materialize(tensor.shape)
        if obj.is_meta:
            give_data(obj, tensor)
        else:
            with torch.inference_mode(obj.is_inference()), torch.no_grad():
                obj.copy_(tensor)
        return obj

    def type_tag(self, obj: Any) -> str:
        if self.is_spread(obj):
            raise TypeError("a DTensor cannot be saved inside plain data")
        bit_type = str(obj.dtype).removeprefix("torch.") if obj.dtype in _AS_BITS else None
        device = None if obj.is_cpu else str(obj.device)
        return _tag_text(isinstance(obj, nn.Parameter), obj.requires_grad, device, bit_type)

    def rebuild(self, tag: str, value: Array, like: Any) -> Any:
        saved, tensor = Tag.parse(tag), to_torch(value)
        # A recipe may have cast the bits, or a float to integers.
        if saved.bit_type and _AS_BITS[_BITS_BY_NAME[saved.bit_type]] is tensor.dtype:
            tensor = tensor.view(_BITS_BY_NAME[saved.bit_type])
        tensor = _on_its_device(tensor, saved.device, like)
        needs_grad = saved.needs_grad and (tensor.is_floating_point() or tensor.is_complex())
        if saved.is_parameter:
            return nn.Parameter(tensor, needs_grad)
        return tensor.requires_grad_(needs_grad)

    def parts(self, obj: Any) -> tuple[str, dict[str, Any]] | None:
        if obj.layout in composites.SPARSE_LAYOUTS.values():
            return composites.SPARSE, composites.sparse_parts(obj)
        return (composites.QUANTIZED, composites.quantized_parts(obj)) if obj.is_quantized else None

    def from_parts(self, tag: str, parts: dict[str, Any], like: Any) -> Any:
        if tag == composites.QUANTIZED:
            return composites.quantized(parts)
        if tag == composites.SPARSE:
            return composites.sparse(parts)
        return composites.subclass_like(like, parts)


class NoneBufferAdapter(TorchTensorAdapter):
    """For a buffer that is None. It takes a tensor of any dtype and shape."""

    immutable = True
    has_identity = False

    def __init__(self, tag: str, neighbour: torch.Tensor | None) -> None:
        self._tag = tag
        self._neighbour = neighbour  # A tensor of the same module, whose device it goes to.

    def layout(self, obj: Any) -> tuple[Any, None]:
        return None, None

    def objection(self, obj: Any, saved_tag: str | None) -> None:
        return None

    def memory(self, obj: Any) -> None:
        return None

    def with_value(self, obj: Any, value: Array) -> Any:
        return self.rebuild(self._tag, value, self._neighbour).detach()
