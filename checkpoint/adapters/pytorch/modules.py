"""PyTorch tensors, modules and optimizers."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from checkpoint.adapters.methods import MethodPair, StatePart
from checkpoint.adapters.pytorch import dtensor
from checkpoint.graph.live.adapter import Adapter, OptimizerAdapter, TensorAdapter, register_adapter
from checkpoint.graph.live.builtin import Refusal
from checkpoint.graph.live.plain_state import TENSOR_MAKERS
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, Lazy, Sliced
from trackable import Trackable

# torch's sub-byte types are packed or only placeholders, so they are not the same as ours.
_DTYPES = {
    getattr(torch, dtype.name): dtype
    for dtype in dtypes.ALL
    if hasattr(torch, dtype.name)
    and not dtype.name.endswith(("int2", "int4"))
    and not dtype.is_quantized
}
_TORCH_DTYPES = {dtype: theirs for theirs, dtype in _DTYPES.items()}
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
        return torch.from_numpy(array.view(f"i{dtype.size}")).view(_TORCH_DTYPES[dtype])
    return torch.from_numpy(array)


class TorchTensorAdapter(TensorAdapter):
    def layout(self, obj: Any) -> tuple[DType, Shape | None]:
        if obj.dtype not in _DTYPES or obj.layout is not torch.strided:
            raise TypeError(f"TensorFlow's format cannot hold {obj.layout} {obj.dtype}")
        if getattr(obj, "_fsdp_flattened", False):  # It looks whole, but is this rank's part.
            raise TypeError("FullyShardedDataParallel is not supported; use fully_shard")
        return _DTYPES[obj.dtype], None if nn.parameter.is_lazy(obj) else tuple(obj.shape)

    def value(self, obj: Any) -> Any:
        dtype, shape = self.layout(obj)
        if shape is None or obj.is_meta:
            raise ValueError("it has no data yet: run or restore the model first")
        if self._is_spread(obj):
            return self._own_parts(obj) if obj.numel() else np.empty(shape, dtype.dtype)
        view = self.memory(obj)
        return Lazy(functools.partial(to_numpy, obj), dtype, shape) if view is None else view

    def _own_parts(self, obj: Any) -> Sliced:
        parts = [
            (regions.extents_of(box), self.value(piece))
            for box, piece in dtensor.pieces(obj)
            if piece.numel()
        ]
        return Sliced(tuple(obj.shape), parts, [dtensor.replica(obj)] * len(parts))

    def _is_spread(self, obj: Any) -> bool:
        return dtensor.local(obj) is not obj

    def _boxes(self, obj: Any) -> Sequence[Box] | None:
        return [box for box, _ in dtensor.pieces(obj)] if self._is_spread(obj) else None

    def _with_parts(self, obj: Any, parts: Sequence[Array]) -> Any:
        if not self._is_spread(obj):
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

    def _tag(self, obj: Any) -> str:
        if self._is_spread(obj):
            raise TypeError("a DTensor cannot be saved inside plain data")
        return "torch"


# Class name -> the attribute that holds the real module. Importing these classes takes seconds.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def _unwrapped(module: Any) -> Any:
    for cls in type(module).__mro__:
        if cls.__name__ in _WRAPPERS and cls.__module__.startswith("torch."):
            return _unwrapped(module._modules[_WRAPPERS[cls.__name__]])
    return module


class _OwnFormat:
    """Stands for entries that a module adds to its state dict by other means than extra state."""


class ModuleAdapter(Adapter):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        module = _unwrapped(obj)
        if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
            module.reshard()  # After a forward pass it may hold gathered copies of its parameters.
        buffers = dict(module._buffers.items())
        for name in module._non_persistent_buffers_set:
            buffers.pop(name, None)
        children = dict(module._parameters.items()) | buffers | dict(module._modules.items())
        children |= {name: v for name, v in vars(module).items() if isinstance(v, Trackable)}
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            children["_extra_state"] = StatePart(module.get_extra_state, module.set_extra_state)
        if type(module)._save_to_state_dict is not nn.Module._save_to_state_dict:
            entries: dict[str, Any] = {}
            module._save_to_state_dict(entries, "", True)
            children |= {name: _OwnFormat() for name in entries if name not in children}
        if type(module).state_dict is not nn.Module.state_dict:
            known = set(map(id, nn.Module.state_dict(module, keep_vars=True).values()))
            for name, value in module.state_dict(keep_vars=True).items():
                if id(value) not in known and not name.endswith("_extra_state"):
                    children[name] = _OwnFormat()
        return children


class TorchOptimizerAdapter(OptimizerAdapter):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        get, put = functools.partial(_settings, obj), functools.partial(_set_settings, obj)
        return {"hyperparameters": StatePart(get, put)}

    def variables(self, obj: Any) -> Iterable[Any]:
        return [parameter for group in obj.param_groups for parameter in group["params"]]

    def slots(self, obj: Any) -> Iterable[tuple[Any, str, Any]]:
        states = [(p, state) for p, state in obj.state.items() if isinstance(p, torch.Tensor)]
        return [(p, name, slot) for p, state in states for name, slot in state.items()]

    def get_slot(self, obj: Any, variable: Any, name: str) -> Any:
        return obj.state.get(variable, {}).get(name)

    def new_slot(
        self, obj: Any, variable: Any, name: str, dtype: np.dtype[Any], shape: Shape
    ) -> Any:
        kind = _TORCH_DTYPES[dtypes.BY_NAME[dtype.name]]
        device = "cpu" if variable.is_meta else variable.device
        if name == "step":  # torch keeps it on the CPU unless a kernel reads it.
            on_device = any(g.get("fused") or g.get("capturable") for g in obj.param_groups)
            return torch.empty(shape, dtype=kind, device=device if on_device else "cpu")
        if not nn.parameter.is_lazy(variable) and not variable.is_meta and variable.shape == shape:
            return torch.empty_like(variable, dtype=kind)  # With its memory format and sharding.
        return torch.empty(shape, dtype=kind, device=device)

    def set_slot(self, obj: Any, variable: Any, name: str, slot: Any) -> None:
        obj.state[variable][name] = slot


def _settings(optimizer: Any) -> dict[str, Any]:
    return {
        "param_groups": [
            {name: value for name, value in group.items() if name not in ("params", "param_names")}
            for group in optimizer.param_groups
        ],
        "shapes": _group_shapes(optimizer),
        "state": {k: v for k, v in optimizer.state.items() if not isinstance(k, torch.Tensor)},
    }


def _group_shapes(optimizer: Any) -> list[str]:
    """A digest of each group's parameters, by which groups that changed places are noticed."""
    groups = [
        sorted(tuple(p.shape) for p in group["params"] if not nn.parameter.is_lazy(p))
        for group in optimizer.param_groups
    ]
    return [hashlib.sha256(repr(shapes).encode()).hexdigest()[:8] for shapes in groups]


def _set_settings(optimizer: Any, settings: dict[str, Any]) -> None:
    live, saved = optimizer.param_groups, settings["param_groups"]
    if len(live) != len(saved):
        raise ValueError(f"expected {len(live)} parameter groups, found {len(saved)}")
    shapes = _group_shapes(optimizer)
    if shapes != settings["shapes"] and sorted(shapes) == sorted(settings["shapes"]):
        raise ValueError("the parameter groups were saved in another order")
    for group, values in zip(live, saved, strict=True):
        # A new release of torch, or a scheduler, adds settings on one side only.
        ours = group.keys() - values.keys() - {"params", "param_names", "initial_lr"}
        if ours and (theirs := values.keys() - group.keys() - {"initial_lr"}):
            raise ValueError(
                f"it is another optimizer: expected {sorted(ours)}, found {sorted(theirs)}"
            )
        for name, value in values.items():
            if isinstance(group.get(name), torch.Tensor):  # A captured graph may refer to it.
                group[name].data.copy_(torch.as_tensor(value))
            else:
                group[name] = value
    optimizer.state.update(settings["state"])


def _is_ordinary_optimizer(cls: Any) -> bool:
    # One with a `state_dict` of its own, such as a wrapper, is saved through that.
    return (
        issubclass(cls, torch.optim.Optimizer)
        and cls.state_dict is torch.optim.Optimizer.state_dict
    )


register_adapter(torch.Tensor, TorchTensorAdapter())
register_adapter(nn.Module, ModuleAdapter())
register_adapter(torch.Generator, MethodPair("get_state", "set_state"))
register_adapter(_is_ordinary_optimizer, TorchOptimizerAdapter())
register_adapter(_OwnFormat, Refusal("it is no parameter, buffer or extra state of its module"))
TENSOR_MAKERS["torch"] = to_torch
