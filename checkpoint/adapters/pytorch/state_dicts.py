"""Saving a module as its `state_dict` has it, and restoring one through `load_state_dict`."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from checkpoint.adapters.methods import StatePart
from checkpoint.adapters.pytorch import composites, dtensor, internals
from checkpoint.adapters.pytorch.module_rules import call, respelled
from checkpoint.adapters.pytorch.torch_tensors import (
    elements_of,
    give_data,
    to_torch,
    to_torch_like,
)
from checkpoint.protocol.adapter import Adapted, Adapter, SavedValues
from checkpoint.values.document import metadata_of
from trackable import Trackable


class _GroupAdapter(Adapter):
    """For the entries whose keys begin alike, which stand where a submodule would."""

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return _grouped(obj)


_GROUP = _GroupAdapter()


def children_of(module: Any) -> dict[str, Any]:
    """Return the module's state dict as objects that nest like submodules."""
    parameters = _named_parameters(module)
    real = {elements_of(tensor): tensor for tensor in [*module.buffers(), *parameters.values()]}
    entries = {}
    for key, value in call(module.state_dict, keep_vars=True).items():
        if not isinstance(value, torch.Tensor) or value.is_quantized or "_extra_state" in key:
            value = StatePart(
                functools.partial(composites.unpacked, value), _is_loaded_with_its_module
            )
        elif elements_of(value) in real:
            # Ties and slots depend on the tensor itself, not on a view.
            value = real[elements_of(value)]
        elif key in parameters and not composites.is_wrapper_subclass(type(value)):
            value = Adapted(value, stands_for=parameters[key])
        entries[respelled(module, key, as_key=False)] = value
    for prefix, each in module.named_modules():
        for name, value in vars(each).items():
            if isinstance(value, Trackable):
                key = f"{prefix}.{name}" if prefix else name
                entries[respelled(module, key, as_key=False)] = value
    return _grouped(entries)


def _is_loaded_with_its_module(_: Any) -> None:
    raise TypeError("an entry of a state dict is restored only along with its module")


def _grouped(entries: Mapping[str, Any]) -> dict[str, Any]:
    children: dict[str, Any] = {}
    for key, value in entries.items():
        head, dot, rest = key.partition(".")
        if dot and head not in entries:
            children.setdefault(head, Adapted({}, _GROUP)).obj[rest] = value
        else:  # Such as weight.scale beside weight.
            children[key] = value
    return children


def metadata(module: Any) -> dict[str, dict[str, Any]]:
    found = metadata_of(call(module.state_dict, keep_vars=True))
    return {respelled(module, key, as_key=False): entry for key, entry in found.items()}


def load(
    module: Any, saved: SavedValues, assume_live_versions: bool
) -> tuple[list[str], list[str]] | None:
    live: Mapping[str, Any] = {}
    with contextlib.suppress(Exception):  # It may be unable to tell its state before it has one.
        live = call(module.state_dict)
    values = {respelled(module, path, as_key=True): make for path, make in saved.values.items()}
    for path in saved.kept:
        key = respelled(module, path, as_key=True)
        if (kept := _live_entry(live, key)) is not None:
            values[key] = functools.partial(lambda value, _: copy.deepcopy(value), kept)
    state = collections.OrderedDict(_entries(values, live))
    versions = getattr(live, internals.METADATA, {}) if assume_live_versions else None
    setattr(state, internals.METADATA, versions or _saved_metadata(module, saved) or None)
    # torch copies nothing into a tensor on the meta device. This gives it memory to copy into.
    empty = {key: t for key, t in _named_tensors(module).items() if t.is_meta}
    for key, tensor in empty.items():
        if tensor.is_meta and (key in state or key not in live):
            give_data(tensor, torch.zeros_like(tensor, device="cpu"))
    # The state dict may have a kept tensor in a narrower type, so loading that would round it.
    kept_keys = {respelled(module, path, as_key=True) for path in saved.kept}
    tensors = _named_tensors(module) if kept_keys else {}
    put_back = remembered([tensors[key] for key in kept_keys & tensors.keys()], {})
    result = call(module.load_state_dict, state, strict=False)
    put_back()
    if not hasattr(result, "unexpected_keys"):
        return None
    missing, unused = result.missing_keys, result.unexpected_keys
    paths = functools.partial(map, functools.partial(respelled, module, as_key=False))
    return list(paths(missing)), list(paths(unused))


def _named_parameters(module: Any) -> dict[str, Any]:
    """A module may override the method to hide some, or without this keyword."""
    return dict(torch.nn.Module.named_parameters(module, remove_duplicate=False))


def _named_tensors(module: Any) -> dict[str, Any]:
    """Return the parameters and persistent buffers."""
    found = _named_parameters(module)
    for prefix, each in module.named_modules():
        for name, buffer in each.named_buffers(recurse=False):
            if name not in internals.non_persistent_buffers(each):
                found[f"{prefix}.{name}" if prefix else name] = buffer
    return found


def _live_entry(live: Mapping[str, Any], key: str) -> Any:
    """The key may go on to an inner tensor of a subclass."""
    if key in live or not key:
        return live.get(key)
    outer, _, name = key.rpartition(".")
    return getattr(_live_entry(live, outer), name, None)


def _entries(values: dict[str, Callable[[Any], Any]], live: Mapping[str, Any]) -> dict[str, Any]:
    def is_saved(key: str, like: Any) -> bool:
        if key in values or not composites.is_wrapper_subclass(type(like)):
            return key in values
        return all(is_saved(f"{key}.{n}", t) for n, t in composites.inner_tensors(like).items())

    def take(key: str, like: Any) -> Any:
        if key in values:
            return as_entry(values.pop(key)(like), like)
        inner = composites.inner_tensors(like).items()
        return composites.subclass_like(like, {n: take(f"{key}.{n}", t) for n, t in inner})

    entries = {key: take(key, like) for key, like in live.items() if is_saved(key, like)}
    return entries | {key: take(key, None) for key in list(values)}


def as_entry(value: Any, like: Any) -> Any:
    if isinstance(like, torch.ScriptObject):
        return composites.packed_like(like, value)
    if isinstance(value, np.ndarray) and not isinstance(like, np.ndarray):
        value = to_torch_like(value, like) if isinstance(like, torch.Tensor) else to_torch(value)
    elif isinstance(like, torch.Tensor) and isinstance(value, int | float):
        value = torch.tensor(value, dtype=like.dtype)
    if isinstance(value, torch.Tensor) and dtensor.local(like) is not like:
        value = dtensor.share_of(value, like)
    return value.detach() if isinstance(value, torch.Tensor) else value


def _saved_metadata(module: Any, saved: SavedValues) -> dict[str, dict[str, Any]]:
    by_path = {path: {"version": 1} for path, node in saved.holders.items() if node.is_object}
    by_path |= {path: copy.deepcopy(dict(entry)) for path, entry in saved.metadata.items()}
    # The extra step makes a path go through the wrappers that it ends at.
    keys = (respelled(module, f"{path}.?" if path else "?", as_key=True)[:-2] for path in by_path)
    return dict(zip(keys, by_path.values(), strict=True))


def remembered(tensors: Iterable[Any], memo: dict[int, Any]) -> Callable[[], None]:
    """Return the function that gives ordinary tensors their present values again, bit for bit."""
    ordinary = (t for t in tensors if elements_of(t) != id(t) and not t.is_quantized)
    pairs = [(tensor, copy.deepcopy(tensor.detach(), memo)) for tensor in ordinary]

    def put_back() -> None:
        for tensor, old in pairs:
            if (tensor.dtype, tensor.shape) == (old.dtype, old.shape):
                tensor.data.copy_(old)
            else:
                give_data(tensor, old)

    return put_back


def snapshot(module: Any) -> Callable[[], object]:
    """A state dict may have converted copies, so the module's own tensors are remembered too."""
    on_meta: Sequence[Any] = [t for t in _named_tensors(module).values() if t.is_meta]
    own = list(
        {id(t): t for t in [*_named_parameters(module).values(), *module.buffers()]}.values()
    )
    lazy = [(t, type(t), t.data) for t in own if torch.nn.parameter.is_lazy(t)]
    # With this, the two copies share the memory that they have in common.
    memo: dict[int, Any] = {}
    state = copy.deepcopy(call(module.state_dict), memo)
    put_back = remembered(own, memo)

    def undo() -> None:
        for tensor in on_meta:
            give_data(tensor, torch.empty_like(tensor, device="meta"))
        try:
            call(module.load_state_dict, state, strict=False)
        finally:
            put_back()
            for tensor, cls, data in lazy:
                tensor.data, tensor.__class__ = data, cls

    return undo
