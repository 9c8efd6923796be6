"""Restoring a model with PEFT's adapters from PEFT's own file, whose names lack the adapter's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from checkpoint.adapters.pytorch import state_dicts
from checkpoint.adapters.pytorch.module_rules import unwrapped
from checkpoint.errors import MismatchError
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.protocol.adapter import Adapter, SavedValues

# PEFT's files have this before the names even if the model is no `PeftModel`.
_PREFIX = "base_model.model."


def loader_for(model: Any, saved: SavedNode) -> Adapter | None:
    """Return None unless the saved tensors have names that only PEFT gives to the model's."""
    active = model.active_adapters
    adapters = list(active() if callable(active) else active)
    names, keys = _names_in(saved), set(map(_bare, model.state_dict()))
    if not adapters or not names & (_state_of(model, adapters[0]).keys() - keys):
        return None
    if len(adapters) > 1:
        raise MismatchError(
            f"the file has one adapter of PEFT's, and the model has {len(adapters)} active ones. "
            "Choose one with set_adapter"
        )
    return _Loader(adapters[0], names)


def _bare(name: str) -> str:
    return name.removeprefix(_PREFIX)


def _names_in(saved: SavedNode) -> set[str]:
    queue, seen = [("", saved)], {saved}
    for path, node in queue:  # It grows as we go.
        children = ((name, child) for name, child in node.children.items() if child not in seen)
        for name, child in children:
            seen.add(child)
            queue.append((f"{path}.{name}" if path else name, child))
    return {_bare(path) for path, node in queue if node.is_tensor}


def _state_of(model: Any, adapter: str) -> dict[str, Any]:
    # Left to itself, PEFT asks the Hub whether the embeddings have changed.
    state = sys.modules["peft"].get_peft_model_state_dict(
        model, adapter_name=adapter, save_embedding_layers=False
    )
    return {_bare(name): tensor for name, tensor in state.items()}


class _Loader(Adapter):
    """The base model's weights are no part of such a file, so they do not count as missing."""

    loads_itself = casts_floats = True

    def __init__(self, adapter: str, names: set[str]) -> None:
        self._adapter, self._names = adapter, names

    def children(self, obj: Any) -> Mapping[Any, Any]:
        return state_dicts.children_of(unwrapped(obj))

    def load(self, obj: Any, saved: SavedValues) -> tuple[Sequence[str], Sequence[str]]:
        model, peft = unwrapped(obj), sys.modules["peft"]
        expected, paths = _state_of(model, self._adapter), {_bare(p): p for p in saved.values}
        live = {_bare(key): tensor for key, tensor in model.state_dict().items()} | expected
        prefix = _PREFIX if isinstance(model, peft.PeftModel) else ""
        keys = {name: path if prefix else name for name, path in paths.items()}
        state = {
            keys[name]: state_dicts.as_entry(saved.values[path](live.get(name)), live.get(name))
            for name, path in paths.items()
        }
        result = peft.set_peft_model_state_dict(model, state, adapter_name=self._adapter)
        missing, unexpected = (set(map(self._as_in_the_file, each)) for each in result)
        return (
            [prefix + name for name in expected if name in missing and name not in paths],
            [path for name, path in paths.items() if name in unexpected and name not in expected],
        )

    def _as_in_the_file(self, key: str) -> str:
        return ".".join(step for step in _bare(key).split(".") if step != self._adapter)

    def snapshot(self, obj: Any) -> Callable[[], object]:
        """The base model may be too large to copy."""
        tensors = unwrapped(obj).state_dict(keep_vars=True).items()
        changing = (
            t for k, t in tensors if self._adapter in k.split(".") or _bare(k) in self._names
        )
        return state_dicts.remembered(changing, {})
