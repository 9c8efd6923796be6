"""PyTorch modules. One with no rules of its own for a state dict is read and filled in place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from checkpoint.adapters.methods import StatePart
from checkpoint.adapters.pytorch import internals, state_dicts
from checkpoint.adapters.pytorch.module_rules import loads_itself, saves_itself, unwrapped
from checkpoint.adapters.pytorch.torch_tensors import VacantBufferAdapter
from checkpoint.graph.form import Form
from checkpoint.graph.live.negotiation import Given, Loader, Negotiator, Saved
from checkpoint.protocol.adapter import Adapter
from trackable import Trackable


class ModuleAdapter(Negotiator):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        module = unwrapped(obj)
        if not saves_itself(module):
            return _members(module)
        for each in module.modules():
            _reshard(each)
        return state_dicts.children_of(module)

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        super().with_children(unwrapped(obj), replacements)
        return obj

    def form(self, obj: Any) -> str:
        module = unwrapped(obj)
        if saves_itself(module):
            return Form("object", metadata=state_dicts.metadata(module)).text()
        return _form_of_version(internals.module_version(module))

    def for_saved(self, obj: Any, saved: Saved) -> Adapter:
        module = unwrapped(obj)
        if saves_itself(module):
            # Version 0.1 saved the members themselves. Load hooks expect what save hooks made.
            return _MEMBERS_ONLY if saved.predates_forms else _LOADERS[False]
        return _LOADERS[saved.predates_forms] if loads_itself(module) else self

    def vacancy(self, obj: Any, name: str, saved: Form | None) -> Adapter | None:
        module = unwrapped(obj)
        is_none = dict(internals.buffers(module).items()).get(name, True) is None
        # A norm that was told to keep no statistics would begin to use them.
        is_wanted = getattr(module, "track_running_stats", True)
        if not (is_none and is_wanted) or name in internals.non_persistent_buffers(module):
            return None
        neighbour = next(module.parameters(), next(module.buffers(), None))
        return VacantBufferAdapter(saved.type if saved else "torch", neighbour)

    def left_without_data(self, obj: Any) -> Iterable[str]:
        module = unwrapped(obj)
        # The submodules of one that saves itself are not visited on their own.
        for prefix, each in module.named_modules() if saves_itself(module) else [("", module)]:
            for name in sorted(internals.non_persistent_buffers(each)):
                if getattr(getattr(each, name, None), "is_meta", False):
                    yield "/".join([*filter(None, prefix.split(".")), name])


class _MembersOnlyAdapter(ModuleAdapter):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        return _members(unwrapped(obj))


class _LoaderAdapter(ModuleAdapter, Loader):
    def __init__(self, assume_live_versions: bool) -> None:
        self._assume_live_versions = assume_live_versions

    def load(self, obj: Any, given: Given) -> tuple[Sequence[str], Sequence[str]] | None:
        return state_dicts.load(unwrapped(obj), given, self._assume_live_versions)

    def snapshot(self, obj: Any) -> Callable[[], object]:
        return state_dicts.snapshot(unwrapped(obj))


_MEMBERS_ONLY = _MembersOnlyAdapter()
_LOADERS = {assume: _LoaderAdapter(assume) for assume in (False, True)}


@functools.lru_cache(maxsize=64)
def _form_of_version(version: Any) -> str:
    is_default = version == 1 or not isinstance(version, int | float | str)
    return Form("object", metadata={} if is_default else {"": {"version": version}}).text()


def _reshard(module: Any) -> None:
    if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
        module.reshard()  # After a forward pass it may hold gathered copies of its parameters.


def _members(module: Any) -> dict[str, Any]:
    _reshard(module)
    buffers = dict(internals.buffers(module).items())
    for name in internals.non_persistent_buffers(module):
        buffers.pop(name, None)
    children = (
        dict(internals.parameters(module).items())
        | buffers
        | dict(internals.submodules(module).items())
    )
    children |= {name: v for name, v in vars(module).items() if isinstance(v, Trackable)}
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        children["_extra_state"] = StatePart(module.get_extra_state, module.set_extra_state)
    return children
