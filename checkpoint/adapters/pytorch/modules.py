"""PyTorch modules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from checkpoint.adapters.methods import StatePart
from checkpoint.adapters.pytorch import internals
from checkpoint.graph.live.adapter import Adapter
from trackable import Trackable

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
            return _unwrapped(internals.submodules(module)[_WRAPPERS[cls.__name__]])
    return module


class OwnFormat:
    """Stands for entries that a module adds to its state dict by other means than extra state."""


class ModuleAdapter(Adapter):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        module = _unwrapped(obj)
        if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
            module.reshard()  # After a forward pass it may hold gathered copies of its parameters.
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
        if internals.save_method(type(module)) is not internals.save_method(nn.Module):
            entries: dict[str, Any] = {}
            internals.save_method(module)(entries, "", True)
            children |= {name: OwnFormat() for name in entries if name not in children}
        if type(module).state_dict is not nn.Module.state_dict:
            known = set(map(id, nn.Module.state_dict(module, keep_vars=True).values()))
            for name, value in module.state_dict(keep_vars=True).items():
                if id(value) not in known and not name.endswith("_extra_state"):
                    children[name] = OwnFormat()
        return children
