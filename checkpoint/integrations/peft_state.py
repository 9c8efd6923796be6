"""What training changes in a PEFT model, under the names that PEFT's own files have."""

from __future__ import annotations

import sys
from typing import Any

from checkpoint.adapters.pytorch import dtensor
from checkpoint.errors import MismatchError
from checkpoint.support.phrases import some_of

PARTS = ("model", "other_adapters", "outside_the_adapters")
_PREFIX = "base_model.model."


def is_peft_model(model: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def has_added_adapter(model: Any) -> bool:
    """Tell whether it is a model of transformers with an adapter from `add_adapter`."""
    return not is_peft_model(model) and bool(getattr(model, "peft_config", None))


def state_of(model: Any) -> dict[str, Any]:
    get = sys.modules["peft"].get_peft_model_state_dict
    adapters = {name: get(model, adapter_name=name) for name in model.peft_config}
    (_, first), *others = adapters.items()
    parts = first, dict(others), _not_among(adapters, model)
    return {name: part for name, part in zip(PARTS, parts, strict=True) if part}


def outside_adapters(model: Any, active_only: bool = False) -> dict[str, Any]:
    """Return what training changes and `save_pretrained` leaves out, if it saves only adapters.

    With `active_only` the other adapters count as left out, as they are from FSDP's files.
    """
    if not (is_peft_model(model) or has_added_adapter(model)):
        return {}
    if is_peft_model(model):
        names = [model.active_adapter] if active_only else model.peft_config
    else:
        names = model.active_adapters()[:1]
    get = sys.modules["peft"].get_peft_model_state_dict
    # Left to itself, PEFT gathers shards, and asks the Hub whether the embeddings have changed.
    own = {name: dtensor.local(tensor) for name, tensor in model.state_dict().items()}
    adapters = {n: get(model, own, adapter_name=n, save_embedding_layers=False) for n in names}
    return _not_among(adapters, model)


def _not_among(adapters: dict[str, dict[str, Any]], model: Any) -> dict[str, Any]:
    """These are the statistics of a norm, and base weights that the user has set free."""
    saved = {_address(tensor) for adapter in adapters.values() for tensor in adapter.values()}
    for name, adapter in adapters.items():
        # PEFT saves a prompt encoder's output, and loads that into the encoder's embedding.
        if (prompt := adapter.get("prompt_embeddings")) is not None:
            embedding = model.prompt_encoder[name].embedding.weight
            saved |= {embedding.data_ptr()} if prompt.cpu().equal(embedding.cpu()) else set()
    frozen = {_address(each) for each in model.parameters() if not each.requires_grad}
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    trained = {name for name, _ in model.named_parameters()} | buffers
    # A state dict does not name the wrappers of activation checkpointing.
    trained = {name.replace("_checkpoint_wrapped_module.", "") for name in trained}
    return {
        name: tensor
        for name, tensor in model.state_dict().items()
        if name in trained and _address(tensor) not in saved and _address(tensor) not in frozen
    }


def _address(tensor: Any) -> int:
    return int(dtensor.local(tensor).data_ptr())


def set_outside(model: Any, outside: dict[str, Any], path: str) -> None:
    _refuse_differences(outside.keys() - model.state_dict().keys(), path)
    model.load_state_dict(as_sharded(model, outside), strict=False)


def as_sharded(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` with this rank's part in the place of each tensor that the model shards."""
    spread = {n: t for n, t in model.state_dict().items() if dtensor.local(t) is not t}
    return {n: dtensor.share_of(t, spread[n]) if n in spread else t for n, t in state.items()}


def set_added_adapter(model: Any, saved: dict[str, Any], path: str) -> None:
    adapter = {key.removeprefix(_PREFIX): tensor for key, tensor in saved.items()}
    _refuse_differences(adapter.keys() ^ model.get_adapter_state_dict().keys(), path)
    [name] = model.active_adapters()
    sys.modules["peft"].set_peft_model_state_dict(model, adapter, adapter_name=name)


def _refuse_differences(names: set[str], path: str) -> None:
    if names:
        raise MismatchError(f"only one of {path} and this PEFT model has {some_of(sorted(names))}")


def set_state(model: Any, state: dict[str, Any], path: str) -> None:
    live = state_of(model)

    def adapters_in(parts: dict[str, Any]) -> dict[str, Any]:
        return {next(iter(model.peft_config)): parts.get(PARTS[0], {}), **parts.get(PARTS[1], {})}

    def names_in(parts: dict[str, Any]) -> set[str]:
        return {f"{name}: {key}" for name, each in adapters_in(parts).items() for key in each}

    unknown = state.get(PARTS[2], {}).keys() - model.state_dict().keys()
    _refuse_differences(names_in(live) ^ names_in(state) | unknown, path)
    for name, adapter in adapters_in(state).items():
        sys.modules["peft"].set_peft_model_state_dict(model, adapter, adapter_name=name)
    model.load_state_dict(state.get(PARTS[2], {}), strict=False)
