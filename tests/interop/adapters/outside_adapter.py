"""An adapter for torch modules that uses only what docs/extending.md describes."""

import copy
from collections import OrderedDict

import numpy as np
import torch
from torch import nn

import checkpoint
from checkpoint import Adapted

EXTRA = "_extra_state"
METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
HOOKS = ("_state_dict_pre", "_state_dict", "_load_state_dict_pre", "_load_state_dict_post")


class Outside:
    """Marks the module classes to serve, because a registration cannot be undone."""


class Wrapper(Outside, nn.Module):
    def __init__(self, wrapped):
        super().__init__()
        self.wrapped = wrapped


def register():
    checkpoint.register_adapter(
        lambda cls: issubclass(cls, Outside) and not issubclass(cls, Wrapper), ModuleAdapter()
    )
    checkpoint.register_adapter(Wrapper, WrapperAdapter())


def overrides(module, name):
    return name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name)


def has_rules(module):
    hooked = any(getattr(module, f"{name}_hooks") for name in HOOKS)
    return hooked or any(overrides(module, name) for name in METHODS)


def join(*steps):
    return ".".join(filter(None, steps))


def respell(module, path, for_torch):
    """Adds or drops the wrappers' steps, which torch's keys have and saved paths do not."""
    steps = []
    for step in path.split("."):
        if isinstance(module, Wrapper) and not for_torch:
            module = module.wrapped
            continue
        while isinstance(module, Wrapper):
            steps.append("wrapped")
            module = module.wrapped
        steps.append(step)
        module = getattr(module, "_modules", {}).get(step)
    return join(*steps)


def as_torch(value):
    """A file that records no types gives numpy arrays."""
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def set_data(tensor, data):
    if tensor.is_meta == data.is_meta:
        tensor.data = data
    else:
        is_parameter = isinstance(tensor, nn.Parameter)
        other = nn.Parameter(data, tensor.requires_grad) if is_parameter else data
        torch.utils.swap_tensors(tensor, other)


class WrapperAdapter(checkpoint.Adapter):
    is_wrapper = True

    def inner(self, obj):
        return obj.wrapped


class ExtraStateAdapter(checkpoint.StateAdapter):
    has_identity = False  # Its object is the module, which already has a node of its own.

    def state(self, obj):
        return obj.get_extra_state()

    def with_state(self, obj, state):
        obj.set_extra_state(state)
        return obj


class BranchAdapter(checkpoint.Adapter):
    has_identity = False

    def children(self, obj):
        return obj


class ModuleAdapter(checkpoint.Adapter):
    def __init__(self, empty=()):
        self.empty = empty

    def children(self, obj):
        if has_rules(obj):
            return state_dict_tree(obj)
        buffers = {
            k: v for k, v in obj._buffers.items() if k not in obj._non_persistent_buffers_set
        }
        children = obj._parameters | buffers | {name: Adapted(None) for name in self.empty}
        if overrides(obj, "get_extra_state"):
            children[EXTRA] = Adapted(obj, ExtraStateAdapter())
        return children | obj._modules

    def with_children(self, obj, replacements):
        for name, value in replacements.items():
            setattr(obj, name, as_torch(value))
        return obj

    def metadata(self, obj):
        if not has_rules(obj):
            return {"": {"version": obj._version}}
        facts = getattr(obj.state_dict(), "_metadata", {})
        return {respell(obj, path, False): value for path, value in facts.items()}

    def for_saved(self, obj, saved):
        if has_rules(obj):
            return LoadingAdapter()
        empty = {name for name, buffer in obj._buffers.items() if buffer is None}
        return ModuleAdapter((empty - obj._non_persistent_buffers_set) & set(saved.children))

    def must_be_saved(self, obj):
        return bool(obj.state_dict())

    def unrestorable(self, obj):
        # A module that loads itself answers for its submodules, which are not its children.
        modules = obj.named_modules() if has_rules(obj) else [("", obj)]
        return {
            respell(obj, join(path, name), False).replace(".", "/"): "left on the meta device"
            for path, module in modules
            for name in module._non_persistent_buffers_set
            if getattr(module._buffers.get(name), "is_meta", False)
        }


def state_dict_tree(module):
    parameters = dict(module.named_parameters(remove_duplicate=False))
    tree = {}
    for key, value in module.state_dict(keep_vars=True).items():
        *steps, name = respell(module, key, False).split(".")
        branch = tree
        for step in steps:
            branch = branch.setdefault(step, {})
        if name == EXTRA or not torch.is_tensor(value):
            branch[name] = Adapted(value)
        elif parameters.get(key, value) is not value:
            branch[name] = Adapted(value, stands_for=parameters[key])
        else:
            branch[name] = value

    def wrap(branch):
        return {
            name: Adapted(wrap(child), BranchAdapter()) if isinstance(child, dict) else child
            for name, child in branch.items()
        }

    return wrap(tree)


class LoadingAdapter(ModuleAdapter):
    loads_itself = True

    def snapshot(self, obj):
        state = copy.deepcopy(obj.state_dict())
        tables = [(t, dict(t)) for m in obj.modules() for t in (m._parameters, m._buffers)]
        tensors = [t for t in (*obj.parameters(), *obj.buffers()) if not nn.parameter.is_lazy(t)]
        copies = [(t, t.data, t.data.clone()) for t in tensors]

        def put_back():
            # A state dict may be rounded, so it serves only for state that is not in tensors.
            obj.load_state_dict(state)
            for table, entries in tables:
                table.update(entries)
            for tensor, memory, values in copies:
                set_data(tensor, memory.copy_(values))

        return put_back

    def load(self, obj, saved):
        live = obj.state_dict(keep_vars=True)
        state = OrderedDict()
        state._metadata = {}
        for path, make in saved.values.items():
            key = respell(obj, path, True)
            if getattr(live.get(key), "is_meta", False):  # torch would copy nothing into it.
                set_data(live[key], torch.empty_like(live[key], device="cpu"))
            value = make(live.get(key))
            state[key] = value if key.endswith(EXTRA) else as_torch(value)
        for holder in saved.holders:
            # The built-in adapter leaves version 1 out of the file.
            state._metadata.setdefault(respell(obj, holder, True), {"version": 1})
        for path, facts in saved.metadata.items():
            state._metadata[respell(obj, path, True)] = dict(facts)
        # Hooks expect every key, but a converted copy would round the parameter that is kept.
        kept = {respell(obj, path, True) for path in saved.kept} & set(live)
        state.update({key: live[key] for key in kept})
        exact = [(p, p.data.clone()) for key, p in obj.named_parameters() if key in kept]
        result = obj.load_state_dict(state, strict=False)
        for parameter, values in exact:
            parameter.data.copy_(values)
        return [[respell(obj, key, False) for key in keys] for keys in result]
