"""Telling the modules that have rules of their own for a state dict, and calling on those."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from checkpoint.adapters.pytorch import internals
from checkpoint.protocol.registry import registered_adapter

# Class name -> the attribute that holds the real module. Importing these classes takes seconds.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_HIDES_ITSELF = "_checkpoint_wrapped_module"  # This one is not in the keys of a state dict.

# What these do to a state dict comes to the same as filling each tensor in place.
_HARMLESS = (
    *(f"torch.nn.modules.{name}" for name in ("module", "batchnorm", "instancenorm", "lazy")),
    "torch.distributed.",
    "torch._dynamo.",
    "torch.jit.",
)


def _is_custom(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    # A decorator gives its wrapper the module name of the function that it wraps.
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else "torch."
    if not home.startswith("torch."):
        return True
    return not str(getattr(function, "__module__", "")).startswith(_HARMLESS)


@functools.lru_cache(maxsize=4096)
def _overrides(cls: Any, methods: Sequence[str]) -> bool:
    return any(_is_custom(getattr(cls, name)) for name in methods)


def _has_own(module: Any, methods: Sequence[str], hooks: Sequence[str]) -> bool:
    held, cls = vars(module), module.__class__
    for name in hooks:
        if held.get(name) and any(map(_is_custom, held[name].values())):
            return True
    if _overrides(cls, methods):
        return True
    return not held.keys().isdisjoint(methods) and any(
        _is_custom(held[n]) for n in methods if n in held
    )


def saves_itself(module: Any) -> bool:
    return _has_own(module, internals.SAVE_METHODS, internals.SAVE_HOOKS)


def loads_itself(module: Any) -> bool:
    return _has_own(module, internals.LOAD_METHODS, internals.LOAD_HOOKS)


@functools.lru_cache(maxsize=4096)
def _wrapped_name(cls: Any) -> str | None:
    ours = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch."))
    return next((_WRAPPERS[name] for name in ours if name in _WRAPPERS), None)


def _looked_through(module: Any) -> str | None:
    """A wrapper leaves no step in paths, unless it has been given rules of its own."""
    name = _wrapped_name(module.__class__)
    return name if name and not (saves_itself(module) or loads_itself(module)) else None


def unwrapped(module: Any) -> Any:
    while name := _looked_through(module):
        module = internals.submodules(module)[name]
    return module


def _registered_wrapper(module: Any) -> str | None:
    """Return the name of the submodule that a user's adapter says this module stands for."""
    adapter = registered_adapter(type(module))
    inner = adapter.inner(module) if adapter and adapter.is_wrapper else None
    members = internals.submodules(module).items() if inner is not None else ()
    return next((name for name, each in members if each is inner), None)


def respelled(module: Any, name: str, *, as_key: bool) -> str:
    """Turn a dotted path into its key in the module's state dict, or such a key into its path."""
    steps, result = name.split(".") if name else [], []
    while steps and module is not None:
        wrapped = _looked_through(module) or _registered_wrapper(module)
        if wrapped and wrapped != _HIDES_ITSELF:
            steps = steps[1:] if steps[0] == wrapped else steps
            result += [wrapped] if as_key else []
        elif not wrapped:
            result.append(steps.pop(0))
        members, step = internals.submodules(module), wrapped or result[-1]
        module = members[step] if step in members else None  # noqa: SIM401 (It may be no dict.)
    return ".".join(result + steps)


def call(method: Callable[..., Any], *arguments: Any, **optional: Any) -> Any:
    """Leave out the keywords that an overriding method does not take."""
    parameters = inspect.signature(method).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return method(*arguments, **{k: v for k, v in optional.items() if takes_all or k in parameters})


@functools.lru_cache(maxsize=4096)
def is_fully_sharded(cls: Any) -> bool:
    return any(base.__name__ == "FSDPModule" for base in cls.__mro__)
