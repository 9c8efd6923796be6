"""What training changes in a PEFT model, under the names that PEFT's own files have."""

from __future__ import annotations

import sys
from typing import Any

from checkpoint.errors import MismatchError
from checkpoint.support.phrases import some_of

PARTS = ("model", "other_adapters", "outside_the_adapters")


def is_peft_model(model: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def state_of(model: Any) -> dict[str, Any]:
    get = sys.modules["peft"].get_peft_model_state_dict
    first, *others = adapters = [get(model, adapter_name=name) for name in model.peft_config]
    saved = {tensor.data_ptr() for adapter in adapters for tensor in adapter.values()}
    frozen = {
        parameter.data_ptr() for parameter in model.parameters() if not parameter.requires_grad
    }
    # PEFT leaves these out: the statistics of a norm, and base weights that the user set free.
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    trained = {name for name, _ in model.named_parameters()} | buffers
    outside = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if name in trained and tensor.data_ptr() not in saved and tensor.data_ptr() not in frozen
    }
    parts = first, dict(zip(list(model.peft_config)[1:], others, strict=True)), outside
    return {name: part for name, part in zip(PARTS, parts, strict=True) if part}


def set_state(model: Any, state: dict[str, Any], path: str) -> None:
    live = state_of(model)

    def adapters_in(parts: dict[str, Any]) -> dict[str, Any]:
        return {next(iter(model.peft_config)): parts.get(PARTS[0], {}), **parts.get(PARTS[1], {})}

    def names_in(parts: dict[str, Any]) -> set[str]:
        return {f"{name}: {key}" for name, each in adapters_in(parts).items() for key in each}

    unknown = state.get(PARTS[2], {}).keys() - model.state_dict().keys()
    if different := sorted(names_in(live) ^ names_in(state) | unknown):
        raise MismatchError(f"only one of {path} and this PEFT model has {some_of(different)}")
    for name, adapter in adapters_in(state).items():
        sys.modules["peft"].set_peft_model_state_dict(model, adapter, adapter_name=name)
    model.load_state_dict(state.get(PARTS[2], {}), strict=False)
