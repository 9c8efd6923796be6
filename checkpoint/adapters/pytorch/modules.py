"""PyTorch modules. One with no rules of its own for a state dict is read and filled in place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from checkpoint.adapters.methods import StatePart
from checkpoint.adapters.pytorch import internals, state_dicts
from checkpoint.adapters.pytorch.module_rules import (
    is_fully_sharded,
    loads_itself,
    saves_itself,
    unwrapped,
)
from checkpoint.adapters.pytorch.torch_tensors import NoneBufferAdapter
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapted, Adapter, SavedValues
from trackable import Trackable

_PRETRAINED = {"transformers.modeling_utils": "PreTrainedModel", "peft.peft_model": "PeftModel"}
_STILL_ON_META = (
    "still on the meta device, because buffers that are not persistent are not saved. "
    "Compute them again"
)


class ModuleAdapter(Adapter):
    casts_floats = takes_last_value = True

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

    def must_be_saved(self, obj: Any) -> bool:
        return True

    def metadata(self, obj: Any) -> Mapping[str, Mapping[str, Any]]:
        module = unwrapped(obj)
        found = state_dicts.metadata(module) if saves_itself(module) else _version(module)
        if _is_pretrained(module.__class__):
            from checkpoint.adapters.pytorch.pretrained import note_of

            found[""] = {**found.get("", {"version": 1}), "pretrained": note_of(module)}
        return found

    def for_saved(self, obj: Any, saved: SavedNode) -> Adapter:
        module = unwrapped(obj)
        if _is_pretrained(module.__class__) and getattr(module, "peft_config", None):
            from checkpoint.adapters.pytorch.peft_files import loader_for

            if loader := loader_for(module, saved):
                return loader
        has_save_rules, none_buffers = saves_itself(module), _none_buffers(module, saved)
        if has_save_rules or none_buffers or loads_itself(module):
            return _Restorer(module, has_save_rules, saved.is_untyped, none_buffers)
        return self

    def unrestorable(self, obj: Any) -> Mapping[str, str]:
        module = unwrapped(obj)
        # The submodules of one that saves itself are not visited on their own.
        modules = module.named_modules() if saves_itself(module) else [("", module)]
        return {
            "/".join([*filter(None, prefix.split(".")), name]): _STILL_ON_META
            for prefix, each in modules
            for name in sorted(internals.non_persistent_buffers(each))
            if getattr(getattr(each, name, None), "is_meta", False)
        }


class _Restorer(ModuleAdapter):
    """Restores one module for which filling the tensors that it has is not enough."""

    def __init__(
        self, module: Any, has_save_rules: bool, is_untyped: bool, none_buffers: dict[str, Adapted]
    ) -> None:
        # A file without types has the members themselves, and load hooks expect what save hooks
        # made. Nor does it have the modules' versions, so the live ones are assumed.
        self._by_members = has_save_rules and is_untyped
        self._assumes_live_versions = is_untyped
        self._none_buffers = none_buffers
        self.loads_itself = not is_untyped if has_save_rules else loads_itself(module)

    def children(self, obj: Any) -> Mapping[Any, Any]:
        own = _members(unwrapped(obj)) if self._by_members else super().children(obj)
        return {**own, **self._none_buffers}

    def load(self, obj: Any, saved: SavedValues) -> tuple[Sequence[str], Sequence[str]] | None:
        return state_dicts.load(unwrapped(obj), saved, self._assumes_live_versions)

    def snapshot(self, obj: Any) -> Callable[[], object]:
        return state_dicts.snapshot(unwrapped(obj))


def _version(module: Any) -> dict[str, dict[str, Any]]:
    version = internals.module_version(module)
    is_default = version == 1 or not isinstance(version, int | float | str)
    return {} if is_default else {"": {"version": version}}


@functools.lru_cache(maxsize=4096)
def _is_pretrained(cls: Any) -> bool:
    return any(_PRETRAINED.get(base.__module__) == base.__name__ for base in cls.__mro__)


def _none_buffers(module: Any, saved: SavedNode) -> dict[str, Adapted]:
    """Return the buffers that are None, and for which a tensor was saved."""
    names = [name for name, buffer in internals.buffers(module).items() if buffer is None]
    # A norm that was told to keep no statistics would begin to use them.
    if not names or not getattr(module, "track_running_stats", True):
        return {}
    neighbour, nodes = next(module.parameters(), next(module.buffers(), None)), saved.children
    return {
        name: Adapted(None, NoneBufferAdapter(nodes[name].type_tag or "torch", neighbour))
        for name in names
        if name in nodes and nodes[name].is_tensor
        if name not in internals.non_persistent_buffers(module)
    }


def _reshard(module: Any) -> None:
    if is_fully_sharded(module.__class__):
        module.reshard()  # After a forward pass it may hold gathered copies of its parameters.


@functools.lru_cache(maxsize=256)
def _has_trackable_type(types: frozenset[type]) -> bool:
    return any(issubclass(each, Trackable) for each in types)


def _members(module: Any) -> dict[str, Any]:
    _reshard(module)
    children = dict(internals.parameters(module).items())
    for name, buffer in internals.buffers(module).items():
        if name not in internals.non_persistent_buffers(module):
            children[name] = buffer
    children.update(internals.submodules(module).items())
    held = vars(module)
    if _has_trackable_type(frozenset(map(type, held.values()))):
        children |= {name: value for name, value in held.items() if isinstance(value, Trackable)}
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        children["_extra_state"] = StatePart(module.get_extra_state, module.set_extra_state)
    return children
