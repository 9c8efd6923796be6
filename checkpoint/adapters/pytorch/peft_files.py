"""Restoring a model with PEFT's adapters from PEFT's own file, whose names lack the adapter's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from checkpoint.adapters.pytorch import internals, state_dicts
from checkpoint.adapters.pytorch.module_rules import unwrapped
from checkpoint.adapters.pytorch.torch_tensors import give_data
from checkpoint.errors import MismatchError
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapted, Adapter, SavedValues

# PEFT's files have this before the names even if the model is no `PeftModel`.
_PREFIX = "base_model.model."
# PEFT raises unless it is given a value for each tensor beneath these.
_REQUIRED = {"modules_to_save", "token_adapter"}

Steps = tuple[str, ...]


def loader_for(model: Any, saved: SavedNode) -> Adapter | None:
    """Return None unless the saved tensors have names that only PEFT gives to the model's."""
    if saved.is_object or not (adapters := _active_adapters(model)):
        return None
    leaves = _leaves_in(saved)
    names, keys = set(map(_name, leaves)), set(map(_bare, model.state_dict()))
    if any(_has_adapter(name, adapters[0]) for name in names & keys):
        return None  # It is a state dict.
    if not names & (_state_of(model, adapters[0]).keys() - keys):
        return None
    if len(adapters) > 1:
        raise MismatchError(
            f"the file has one adapter of PEFT's, and the model has {len(adapters)} active ones. "
            "Choose one with set_adapter"
        )
    return _Loader(adapters[0], leaves)


def _active_adapters(model: Any) -> list[str]:
    """The model inside a `PeftModel` has its configuration too, but no adapter of its own."""
    if isinstance(model, sys.modules["peft"].PeftModel):
        return list(model.active_adapters)
    return list(model.active_adapters()) if getattr(model, internals.HAS_ADAPTER, False) else []


def _bare(name: str) -> str:
    return name.removeprefix(_PREFIX)


def _name(steps: Steps) -> str:
    return _bare(".".join(steps))


def _has_adapter(key: str, adapter: str) -> bool:
    """Its name comes last, or before a tensor's. Further up it may be that of a module."""
    return adapter in key.split(".")[1:][-2:]


def _leaves_in(saved: SavedNode) -> dict[Steps, SavedNode]:
    """Those that were excluded are among them, with no value."""
    queue: list[tuple[Steps, SavedNode]] = [((), saved)]
    seen = {saved}
    for steps, node in queue:  # It grows as we go.
        children = ((name, child) for name, child in node.children.items() if child not in seen)
        for name, child in children:
            seen.add(child)
            queue.append(((*steps, name), child))
    return {steps: node for steps, node in queue if steps and not node.children}


def _state_of(model: Any, adapter: str) -> dict[str, Any]:
    """Return the model's own tensors, by the names that PEFT's file would have for them."""
    own = model.state_dict(keep_vars=True)
    with torch.no_grad():
        # Left to itself, PEFT asks the Hub whether the embeddings have changed.
        state = sys.modules["peft"].get_peft_model_state_dict(
            model, own, adapter_name=adapter, save_embedding_layers=False
        )
    return {_bare(name): tensor for name, tensor in state.items()}


def _move(tensors: Iterable[Any], device: str) -> None:
    for tensor in tensors:
        give_data(tensor, torch.zeros_like(tensor, device=device))


class _BranchAdapter(Adapter):
    def children(self, obj: Any) -> Mapping[Any, Any]:
        return dict(obj)


_BRANCH = _BranchAdapter()


class _Loader(Adapter):
    """The base model's weights are no part of such a file, so they do not count as missing."""

    loads_itself = casts_floats = True

    def __init__(self, adapter: str, leaves: dict[Steps, SavedNode]) -> None:
        self._adapter, self._leaves = adapter, leaves

    def _targets(self, model: Any) -> dict[str, Any]:
        own = {_bare(key): tensor for key, tensor in model.state_dict(keep_vars=True).items()}
        return own | _state_of(model, self._adapter)

    def children(self, obj: Any) -> Mapping[Any, Any]:
        """Each tensor stands where the file has it, so that it can be excluded or skipped."""
        targets, top = self._targets(unwrapped(obj)), dict[str, Any]()
        for steps in self._leaves:
            if isinstance(tensor := targets.get(_name(steps)), torch.Tensor):
                holder = top
                for step in steps[:-1]:
                    holder = holder.setdefault(step, Adapted({}, _BRANCH)).obj
                holder[steps[-1]] = tensor
        return top

    def load(self, obj: Any, saved: SavedValues) -> tuple[Sequence[str], Sequence[str]]:
        model, peft = unwrapped(obj), sys.modules["peft"]
        own, targets = model.state_dict(keep_vars=True), self._targets(model)
        expected, paths = _state_of(model, self._adapter), {_bare(p): p for p in saved.values}
        keys = {id(tensor): key for key, tensor in own.items()}
        absent = {n: keys[id(t)] for n, t in expected.items() if n not in paths and id(t) in keys}
        stand_ins = {name for name, key in absent.items() if _REQUIRED & set(key.split("."))}
        # torch copies nothing into a tensor on the meta device. This gives it memory to copy into.
        filled = {id(t) for t in [*expected.values(), *map(targets.get, paths)]}
        empty = [
            tensor
            for key, tensor in own.items()
            if getattr(tensor, "is_meta", False)
            and (id(tensor) in filled or key.startswith(f"prompt_encoder.{self._adapter}."))
        ]
        _move(empty, "cpu")
        prefix = _PREFIX if isinstance(model, peft.PeftModel) else ""
        state = {prefix + name: expected[name].detach().clone() for name in stand_ins}
        for name, path in paths.items():
            value = saved.values[path](like := targets.get(name))
            state[path if prefix else name] = state_dicts.as_entry(value, like)
        lacking, unexpected = peft.set_peft_model_state_dict(model, state, self._adapter)
        # PEFT may have converted other names to those that are absent.
        lacking = set(lacking)
        unfilled = {n: key for n, key in absent.items() if key in lacking or n in stand_ins}
        unfilled_ids = {id(own[key]) for key in unfilled.values()}
        _move([tensor for tensor in empty if id(tensor) in unfilled_ids], "meta")
        in_the_file = set(map(_name, self._leaves))
        unused = {*map(_bare, unexpected), *map(self._as_in_the_file, unexpected)} - expected.keys()
        return (
            [key for name, key in unfilled.items() if name not in in_the_file],
            [path for name, path in paths.items() if name in unused],
        )

    def _as_in_the_file(self, key: str) -> str:
        before, _, after = f"{_bare(key)}.".rpartition(f".{self._adapter}.")
        return f"{before}.{after}".strip(".")

    def snapshot(self, obj: Any) -> Callable[[], object]:
        """The base model may be too large to copy."""
        names = set(map(_name, self._leaves))
        tensors = unwrapped(obj).state_dict(keep_vars=True).items()
        changing = [t for k, t in tensors if self._adapter in k.split(".") or _bare(k) in names]
        on_meta = [tensor for tensor in changing if getattr(tensor, "is_meta", False)]
        put_back = state_dicts.remembered(changing, {})

        def undo() -> None:
            _move(on_meta, "meta")
            put_back()

        return undo
