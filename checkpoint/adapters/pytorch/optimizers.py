"""PyTorch optimizers, whose state is saved as the slots of their parameters."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from checkpoint.adapters.methods import StatePart
from checkpoint.adapters.pytorch.torch_tensors import TORCH_DTYPES
from checkpoint.graph.live.adapter import OptimizerAdapter
from checkpoint.tensor import dtypes
from checkpoint.tensor.regions import Shape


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
        kind = TORCH_DTYPES[dtypes.BY_NAME[dtype.name]]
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
            # A captured CUDA graph may refer to this tensor, so it is updated in place.
            if isinstance(group.get(name), torch.Tensor):
                group[name].data.copy_(torch.as_tensor(value))
            else:
                group[name] = value
    optimizer.state.update(settings["state"])


def is_ordinary_optimizer(cls: Any) -> bool:
    # One with a `state_dict` of its own, such as a wrapper, is saved through that.
    return (
        issubclass(cls, torch.optim.Optimizer)
        and cls.state_dict is torch.optim.Optimizer.state_dict
    )
