"""Tensors that are made of several: quantized and sparse ones, and subclasses such as torchao's."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from checkpoint.adapters.pytorch import internals
from checkpoint.errors import MismatchError
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapter
from checkpoint.values.traits import KeepsTraits, Traits, class_name

QUANTIZED, SPARSE = "torch:quantized", "torch:sparse"
SPARSE_LAYOUTS = {
    name: getattr(torch, name)
    for name in ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
}


def sparse_parts(tensor: Any) -> dict[str, Any]:
    data, layout = tensor.detach(), str(tensor.layout).removeprefix("torch.")
    if layout == "sparse_coo":
        indices, values = internals.sparse_indices(data), internals.sparse_values(data)
        held = {"indices": indices, "values": values, "is_coalesced": data.is_coalesced()}
    else:
        by_rows = layout.endswith("r")
        held = {
            "compressed_indices": data.crow_indices() if by_rows else data.ccol_indices(),
            "plain_indices": data.col_indices() if by_rows else data.row_indices(),
            "values": data.values(),
        }
    parts = {
        "layout": layout,
        **held,
        "size": tuple(tensor.shape),
        "requires_grad": tensor.requires_grad,
        "is_parameter": isinstance(tensor, torch.nn.Parameter),
    }
    sparse(parts)  # What would fail its checks must not be saved.
    return parts


def sparse(parts: Mapping[str, Any]) -> Any:
    """The indices are checked, because torch would follow them out of its memory."""
    layout, values, size = SPARSE_LAYOUTS[parts["layout"]], parts["values"], parts["size"]
    checks = {"check_invariants": not values.is_meta}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (.* beta state|invariant checks)")
        if layout is torch.sparse_coo:
            is_coalesced = parts.get("is_coalesced")
            tensor = torch.sparse_coo_tensor(
                parts["indices"], values, size, is_coalesced=is_coalesced, **checks
            )
        else:
            indices = parts["compressed_indices"], parts["plain_indices"]
            tensor = torch.sparse_compressed_tensor(*indices, values, size, layout=layout, **checks)
    needs_grad = bool(parts.get("requires_grad"))
    if parts.get("is_parameter"):
        return torch.nn.Parameter(tensor, needs_grad)
    return tensor.requires_grad_(needs_grad)


def quantized_parts(tensor: Any) -> dict[str, Any]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise TypeError(f"tensors of {tensor.dtype} cannot be saved")
    if tensor.qscheme() is torch.per_tensor_affine:
        scale = {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    else:
        scale = {
            "scale": tensor.q_per_channel_scales(),
            "zero_point": tensor.q_per_channel_zero_points(),
            "axis": tensor.q_per_channel_axis(),
        }
    return {"integers": tensor.int_repr(), **scale}


def quantized(parts: Mapping[str, Any]) -> Any:
    integers, scale, zero_point = parts["integers"], parts["scale"], parts["zero_point"]
    if "axis" not in parts:
        return internals.per_tensor_quantized(integers, scale, zero_point)
    # torch does not check this, and would read past the end of the scales.
    if not scale.shape == zero_point.shape == (integers.shape[parts["axis"]],):
        raise ValueError("a quantized tensor needs one scale for each channel")
    return internals.per_channel_quantized(integers, scale, zero_point, parts["axis"])


def unpacked(value: Any) -> Any:
    """Return the plain data in a `ScriptObject`, which is how a quantized RNN holds its weights."""
    if isinstance(value, torch.ScriptObject):
        return unpacked(value.__getstate__()[0])
    return type(value)(map(unpacked, value)) if type(value) in (list, tuple) else value


def packed_like(like: Any, data: Any) -> Any:
    """Undo `unpacked`. The classes and the layout are those of `like`, never the file's choice."""
    if isinstance(like, torch.ScriptObject):
        state, class_name = like.__getstate__()
        packed = torch.ScriptObject.__new__(torch.ScriptObject)
        packed.__setstate__((packed_like(state, data), class_name))
        return packed
    if type(like) in (list, tuple):
        return type(like)(packed_like(*pair) for pair in zip(like, data, strict=True))
    if isinstance(like, torch.Tensor) and like.shape != data.shape:
        raise ValueError(f"expected packed weights of {list(like.shape)}, found {list(data.shape)}")
    return data


def is_wrapper_subclass(cls: type) -> bool:
    """A DTensor says what it is made of too, but it is saved as the tensor that it stands for."""
    is_distributed = any(base.__module__.startswith("torch.distributed.") for base in cls.__mro__)
    is_made_of_parts = issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_flatten__")
    return is_made_of_parts and not is_distributed and cls.__name__ != "NestedTensor"


def inner_tensors(tensor: Any) -> dict[str, Any]:
    found = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: each for name, each in found.items() if isinstance(each, torch.Tensor)}


def subclass_like(like: Any, parts: Mapping[str, Any]) -> Any:
    """Return a tensor of the class and settings of `like`, made of `parts`."""
    if not is_wrapper_subclass(type(like)):
        raise ValueError("a tensor subclass was saved, and only a live one can say how to build it")
    ours = inner_tensors(like)
    expected, found = ({n: (t.dtype, *t.shape) for n, t in x.items()} for x in (ours, parts))
    if expected != found:
        raise ValueError(f"expected a {type(like).__name__} of {expected}, found {found}")
    names, context = like.__tensor_flatten__()
    inner = {n: parts[n].to(ours[n].device) if n in ours else getattr(like, n) for n in names}
    return type(like).__tensor_unflatten__(inner, context, like.shape, like.stride())


class SubclassAdapter(Adapter, KeepsTraits):
    """Its inner tensors are its children, so they are restored in place."""

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return inner_tensors(obj)

    def must_be_saved(self, obj: Any) -> bool:
        return issubclass(type(obj), torch.nn.Parameter)

    def type_tag(self, obj: Any) -> str:
        return type(obj).__name__

    def class_traits(self, obj: Any) -> Traits:
        return {"class": class_name(type(obj)), "parts_of": "torch"}

    def for_saved(self, obj: Any, saved: SavedNode) -> Adapter:
        name = type(obj).__name__
        if obj.is_meta:
            raise MismatchError(f"a {name} on the meta device cannot be given data")
        if saved.is_object and saved.type_tag != name:
            raise MismatchError(f"expected a {name}, found a {saved.type_tag or 'module'}")
        return self

    def parts(self, obj: Any) -> tuple[str, dict[str, Any]]:
        return "torch:subclass", inner_tensors(obj)
