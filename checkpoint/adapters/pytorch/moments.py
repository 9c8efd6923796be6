"""Whether an optimizer's saved state fits its parameters. torch itself does not look."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from checkpoint.tensor.regions import Shape

States = Sequence[tuple[Any, Any]]  # Each parameter with its slots by name.

_FACTORED_AXES = {"row_var": -1, "col_var": -2}  # Adafactor keeps a mean over each of these.
# The slots of torch's optimizers that have an element for each element of their parameter.
_ELEMENTWISE = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"}
    | {"acc_delta", "grad_avg", "sum", "ax", "prev", "step_size", "variance"}
)


def objection(optimizer: Any, parameter: Any, name: str, shape: Shape) -> str | None:
    """Return why a slot cannot have this shape. Only torch's own update rules are known."""
    is_known = type(optimizer).step.__module__.startswith("torch.optim.")
    is_flat = isinstance(optimizer, torch.optim.LBFGS)  # It keeps one vector for all parameters.
    if not is_known or is_flat or not shape or torch.nn.parameter.is_lazy(parameter):
        return None
    expected = list(parameter.shape)
    if name in _FACTORED_AXES and len(expected) > 1:
        expected[_FACTORED_AXES[name]] = 1
    elif name not in _ELEMENTWISE:
        return None  # A subclass or a hook may keep more.
    return None if expected == list(shape) else f"expected {expected}, found {list(shape)}"


def by_parameter(optimizer: Any, state: Mapping[str, Any]) -> States:
    """Pair each parameter with the slots that a state dict has in its position."""
    ours = (p for group in optimizer.param_groups for p in group["params"])
    theirs = (number for group in state["param_groups"] for number in group["params"])
    return [(p, state["state"].get(n, {})) for p, n in zip(ours, theirs, strict=False)]


def _tensors(states: States) -> Iterator[tuple[int, Any, str, torch.Tensor]]:
    for number, (parameter, slots) in enumerate(states):
        for name, slot in slots.items() if isinstance(slots, Mapping) else ():
            if isinstance(slot, torch.Tensor) and not torch.nn.parameter.is_lazy(parameter):
                yield number, parameter, name, slot


def check_state_dict(optimizer: Any, states: States) -> None:
    for number, parameter, name, slot in _tensors(states):
        problem = objection(optimizer, parameter, name, tuple(slot.shape))
        if problem := problem or _overflow(parameter, name, slot):
            raise ValueError(f"{name} of parameter {number}: {problem}")
    check_order(states)


def check_order(states: States) -> None:
    """Refuse slots that have the shapes of the parameters, but in another order."""
    shapes: dict[str, list[tuple[Shape, Shape]]] = collections.defaultdict(list)
    for _, parameter, name, slot in _tensors(states):
        shapes[name].append((tuple(parameter.shape), tuple(slot.shape)))
    for name, pairs in shapes.items():
        ours, theirs = zip(*pairs, strict=True)
        if ours != theirs and sorted(ours) == sorted(theirs):
            raise ValueError(f"{name} was saved for the parameters in another order")


def _overflow(parameter: Any, name: str, slot: torch.Tensor) -> str | None:
    """torch casts all state but `step` to the type of its parameter."""
    are_floats = parameter.is_floating_point() and slot.is_floating_point()
    if name == "step" or not are_floats or slot.element_size() == 1:
        return None
    if torch.finfo(slot.dtype).max <= torch.finfo(parameter.dtype).max:
        return None
    lost = int((slot.isfinite() & ~slot.to(parameter.dtype).float().isfinite()).sum())
    return (
        f"expected values that {parameter.dtype} can hold, found {lost:,} beyond it"
        if lost
        else None
    )
