"""What an optimizer keeps in attributes of its own, which torch's `state_dict` leaves out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from checkpoint.adapters.pytorch import internals
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.contents import CONTAINERS
from checkpoint.values.refill import refilled

# These say where a process runs, so another process must not be given them.
_PLACEMENT = re.compile(r"(.*_)?(rank|world_size|device|devices|device_id)")


class Attributes(NamedTuple):
    objects: dict[str, Any]  # Inner optimizers, schedulers and generators.
    data: dict[str, Any]
    unsavable: list[str]


def attributes_of(optimizer: Any) -> Attributes:
    found, lister = Attributes({}, {}, []), Lister()
    held = {
        name: value
        for name, value in vars(optimizer).items()
        if not (internals.OPTIMIZER_BOOKKEEPING.fullmatch(name) or _PLACEMENT.fullmatch(name))
    }
    inner = [each for each in _contents(held) if isinstance(each, torch.optim.Optimizer)]
    # An attribute may be only another name for what is saved anyway.
    known = {
        id(getattr(each, name, None))
        for each in [optimizer, *inner]
        for name in ("state", "param_groups", "defaults")
    }
    # An inner optimizer may train copies of the parameters, such as master weights in float32.
    copies = set().union(*map(_parameter_ids, inner))
    if copies:
        copies -= _parameter_ids(optimizer)
    for name, value in held.items():
        if id(value) in known and value is not None:
            continue
        contents = list(_contents(value))
        state = [each for each in contents if not isinstance(each, nn.Parameter | nn.Module)]
        tensors = [each for each in state if isinstance(each, torch.Tensor)]
        others = [each for each in state if not isinstance(each, torch.Tensor)]
        has_objects = any(lister.adapter_of(type(each)) for each in others)
        if has_objects or not copies.isdisjoint(map(id, contents)):
            found.objects[name] = value
        elif len(state) == len(contents) and lister.is_plain(others):
            found.data[name] = value
        elif tensors:
            found.unsavable.append(name)
    return found


def _parameter_ids(optimizer: Any) -> set[int]:
    return {id(each) for group in optimizer.param_groups for each in group["params"]}


def _contents(value: Any) -> Iterator[Any]:
    """Yield all that nested containers hold, keys included."""
    seen, queue = set(), [value]
    for item in queue:
        if not isinstance(item, CONTAINERS):
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            queue += [*item, *(item.values() if isinstance(item, dict) else ())]


def set_attributes(optimizer: Any, data: Mapping[str, Any]) -> None:
    for name, value in data.items():
        live: Any = vars(optimizer).get(name)
        are_tensors = isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor)
        if are_tensors and (live.dtype, live.shape) == (value.dtype, value.shape):
            live.data.copy_(value)  # Its slots may be views of it.
        else:
            vars(optimizer)[name] = refilled(live, value, set())
