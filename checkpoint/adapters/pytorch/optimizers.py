"""PyTorch optimizers, whose state is saved as the slots of their parameters."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from checkpoint.adapters.methods import MethodPair, StatePart
from checkpoint.adapters.pytorch import dtensor, internals, moments
from checkpoint.adapters.pytorch.composites import is_wrapper_subclass
from checkpoint.adapters.pytorch.optimizer_attributes import attributes_of, set_attributes
from checkpoint.adapters.pytorch.torch_tensors import TORCH_DTYPES, give_data
from checkpoint.errors import MismatchError, UnsavableError
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapter, OptimizerAdapter
from checkpoint.protocol.registry import by_class_name
from checkpoint.support.phrases import some_of
from checkpoint.tensor import dtypes
from checkpoint.tensor.regions import Shape
from checkpoint.values.refill import tuple_of
from trackable import Trackable


class CustomOptimizerAdapter(MethodPair):
    """For an optimizer with a `state_dict` of its own, such as a wrapper."""

    def __init__(self) -> None:
        super().__init__("state_dict", "load_state_dict")

    def trained_by(self, obj: Any) -> Iterable[Any]:
        return _trained_parameters(obj)

    def must_be_saved(self, obj: Any) -> bool:
        return True

    def with_state(self, obj: Any, state: Any) -> Any:
        pairs: moments.States = []
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # It may be of any form.
            pairs = moments.by_parameter(obj, state)
        # It may hold its state in shards, or in a wider type, so only the order can be judged.
        moments.check_order(pairs)
        return super().with_state(obj, state)


class _ThroughStateDict(MethodPair):
    def with_state(self, obj: Any, state: Any) -> Any:
        """A file has whole tensors, and torch would leave them so beside a sharded parameter."""
        _check_group_count(obj.param_groups, state["param_groups"])
        pairs = moments.by_parameter(obj, state)
        moments.check_state_dict(obj, pairs)
        for parameter, slots in pairs:
            if dtensor.local(parameter) is not parameter:
                for name, slot in slots.items():
                    if isinstance(slot, torch.Tensor) and name != "step":
                        slots[name] = dtensor.share_of(slot, parameter)
        return super().with_state(obj, state)

    def snapshot(self, obj: Any) -> Callable[[], object]:
        """Loading replaces the state and the groups. Loading the old ones would cast them."""
        attributes = dict(vars(obj))
        return functools.partial(vars(obj).update, attributes)


_THROUGH_STATE_DICT = _ThroughStateDict("state_dict", "load_state_dict")
_FOREIGN_MOMENTS = {
    **dict.fromkeys(["m", "momentums"], "exp_avg"),
    **dict.fromkeys(["v", "velocities"], "exp_avg_sq"),
}
_STATE_DICT = "hooked_state"
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class TorchOptimizerAdapter(OptimizerAdapter):
    casts_floats = True

    def must_be_saved(self, obj: Any) -> bool:
        return True

    def children(self, obj: Any) -> Mapping[Any, Any]:
        get, put = functools.partial(_settings, obj), functools.partial(_set_settings, obj)
        children = attributes_of(obj).objects | {"hyperparameters": StatePart(get, put)}
        if self._uses_state_dict(obj):
            load = functools.partial(_THROUGH_STATE_DICT.with_state, obj)
            children[_STATE_DICT] = StatePart(obj.state_dict, load)
        return children

    def _uses_state_dict(self, obj: Any) -> bool:
        """Hooks expect a state dict, so an optimizer with any is saved as that, not as slots."""
        return _has_hooks(obj)

    def for_saved(self, obj: Any, saved: SavedNode) -> Adapter:
        if saved.is_data:
            return _THROUGH_STATE_DICT
        has_state_dict = _STATE_DICT in saved.children
        if has_state_dict == _has_hooks(obj):
            return self
        return _AsSaved(has_state_dict)

    def trained_by(self, obj: Any) -> Iterable[Any]:
        return _trained_parameters(obj)

    def variables(self, obj: Any) -> Iterable[Any]:
        return [parameter for group in obj.param_groups for parameter in group["params"]]

    def groups(self, obj: Any) -> Iterable[Iterable[Any]]:
        return [group["params"] for group in obj.param_groups]

    def slots(self, obj: Any) -> Iterable[tuple[Any, str, Any]]:
        if self._uses_state_dict(obj):
            return []
        states = [(p, state) for p, state in obj.state.items() if isinstance(p, torch.Tensor)]
        return [(p, name, slot) for p, state in states for name, slot in state.items()]

    def get_slot(self, obj: Any, variable: Any, name: str) -> Any:
        slot = obj.state.get(variable, {}).get(name)
        if slot is not None or name == "step":
            return slot
        # A slot of a tensor subclass can be built only after the model of a live one.
        if name in _MOMENTS and hasattr(obj, internals.NEW_SLOT_METHOD):
            slot = getattr(obj, internals.NEW_SLOT_METHOD)(variable, name == "exp_avg")
        elif is_wrapper_subclass(type(variable)):
            slot = variable.detach()
        return slot if is_wrapper_subclass(type(slot)) else None

    def new_slot(
        self, obj: Any, variable: Any, name: str, dtype: np.dtype[Any], shape: Shape
    ) -> Any:
        if name in _FOREIGN_MOMENTS and type(obj) in (torch.optim.Adam, torch.optim.AdamW):
            raise MismatchError(
                f"torch's Adam calls this slot {_FOREIGN_MOMENTS[name]!r}. Use Recipe.from_keras, "
                "or a recipe with rename_slot and add_slot"
            )
        if problem := moments.objection(obj, variable, name, shape):
            raise MismatchError(problem)
        kind = TORCH_DTYPES[dtypes.BY_NAME[dtype.name]]
        device = "cpu" if variable.is_meta else variable.device
        if name == "step":
            return torch.empty(shape, dtype=kind, device="cpu")
        has_memory = not (nn.parameter.is_lazy(variable) or variable.is_meta)
        if has_memory and variable.shape == shape and not is_wrapper_subclass(type(variable)):
            return torch.empty_like(variable, dtype=kind)  # With its memory format and sharding.
        return torch.empty(shape, dtype=kind, device=device)

    def set_slot(self, obj: Any, variable: Any, name: str, slot: Any) -> None:
        # This comes after the groups' settings are restored, and those decide where `step` goes.
        if not isinstance(slot, torch.Tensor):
            # L-BFGS multiplies its history with the gradient, so the two need one type.
            is_history = isinstance(obj, torch.optim.LBFGS) and variable.is_floating_point()
            slot = _moved(slot, variable.device, variable.dtype if is_history else None)
        elif name == "step" and slot.device != variable.device and _counts_on_device(obj, variable):
            give_data(slot, slot.to(variable.device))
        obj.state[variable][name] = slot

    def slot_clearer(self, obj: Any, variable: Any, name: str) -> Callable[[], object]:
        def clear() -> None:
            del obj.state[variable][name]
            if not obj.state[variable]:
                del obj.state[variable]

        return clear

    def follows_cast(self, obj: Any, name: str) -> bool:
        return name != "step"


class _AsSaved(TorchOptimizerAdapter):
    """For an optimizer that had hooks when it was saved and has none now, or the other way."""

    def __init__(self, has_state_dict: bool) -> None:
        self._has_state_dict = has_state_dict

    def _uses_state_dict(self, obj: Any) -> bool:
        return self._has_state_dict


def _has_hooks(optimizer: Any) -> bool:
    return any(vars(optimizer).get(name) for name in internals.OPTIMIZER_HOOKS)


def _trained_parameters(optimizer: Any) -> list[Any]:
    """SGD without momentum keeps no sign of which of its parameters it has changed."""
    groups = getattr(optimizer, "param_groups", ())
    stateless = [g for g in groups if isinstance(optimizer, torch.optim.SGD) and not g["momentum"]]
    with_state = [each for each, state in getattr(optimizer, "state", {}).items() if state]
    return with_state + [parameter for group in stateless for parameter in group["params"]]


class AcceleratedAdapter(Adapter):
    is_wrapper = True

    def must_be_saved(self, obj: Any) -> bool:
        return True

    def inner(self, obj: Any) -> Any:
        return obj.optimizer


def is_accelerated(cls: type) -> bool:
    return bool(by_class_name({"accelerate.AcceleratedOptimizer": True}, cls))


def _counts_on_device(optimizer: Any, parameter: Any) -> bool:
    """torch keeps `step` on the CPU unless a kernel reads it."""
    groups = [g for g in optimizer.param_groups if g.get("fused") or g.get("capturable")]
    if len(groups) == len(optimizer.param_groups):
        return True
    return any(each is parameter for group in groups for each in group["params"])


def _moved(value: Any, device: Any, dtype: Any) -> Any:
    """Move the tensors in a slot of plain data, such as the history of L-BFGS."""
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype)
    if isinstance(value, list | collections.deque | dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _moved(value[key], device, dtype)
    elif isinstance(value, tuple):
        return tuple_of(type(value), [_moved(item, device, dtype) for item in value])
    return value


def _settings(optimizer: Any) -> dict[str, Any]:
    _, data, unsavable = attributes_of(optimizer)
    kind = type(optimizer).__name__
    if unsavable:
        raise UnsavableError(
            f"this {kind} keeps tensors in {some_of(unsavable)}, which cannot be saved. Keep them "
            "in its `state`, or give it a state_dict method. If they are no state, hand "
            "opt.state_dict() to Checkpoint when you save; the optimizer can restore from that"
        )
    return {
        "param_groups": [
            {name: value for name, value in group.items() if name not in ("params", "param_names")}
            for group in optimizer.param_groups
        ],
        "shapes": _group_shapes(optimizer),
        "state": {k: v for k, v in optimizer.state.items() if not isinstance(k, torch.Tensor)},
        **({"attributes": data} if data else {}),
    }


def _group_shapes(optimizer: Any) -> list[str]:
    """A digest of each group's parameters, by which groups that changed places are noticed."""
    return [
        _digest_of(tuple([p.shape for p in group["params"] if not _is_lazy(p)]))
        for group in optimizer.param_groups
    ]


@functools.lru_cache(maxsize=16)
def _digest_of(shapes: tuple[torch.Size, ...]) -> str:
    return hashlib.sha256(repr(sorted(map(tuple, shapes))).encode()).hexdigest()[:8]


def _is_lazy(parameter: Any) -> bool:
    return type(parameter) is not nn.Parameter and nn.parameter.is_lazy(parameter)


def _check_group_count(live: Sequence[Any], saved: Sequence[Any]) -> None:
    if len(live) != len(saved):
        advice = (
            "If the run added groups, repeat its add_param_group calls before the restore"
            if len(live) < len(saved)
            else "Restore first, and then add the new groups with add_param_group"
        )
        raise ValueError(f"expected {len(live)} parameter groups, found {len(saved)}. {advice}")


def _set_settings(optimizer: Any, settings: dict[str, Any]) -> None:
    live, saved = optimizer.param_groups, settings["param_groups"]
    _check_group_count(live, saved)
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
    for key in [key for key in optimizer.state if not isinstance(key, torch.Tensor)]:
        del optimizer.state[key]
    optimizer.state.update(settings["state"])
    set_attributes(optimizer, settings.get("attributes", {}))


def is_ordinary_optimizer(cls: Any) -> bool:
    return (
        issubclass(cls, torch.optim.Optimizer)
        and cls.state_dict is torch.optim.Optimizer.state_dict
    )


def is_custom_optimizer(cls: Any) -> bool:
    is_optimizer = issubclass(cls, torch.optim.Optimizer) and not issubclass(cls, Trackable)
    return is_optimizer and not is_ordinary_optimizer(cls)
