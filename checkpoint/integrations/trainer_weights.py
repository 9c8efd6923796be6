"""The weights in the Trainer's own files that the Trainer itself would not bring back."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any

import torch

from checkpoint.api.save_and_load import load
from checkpoint.errors import MismatchError
from checkpoint.formats.format import library
from checkpoint.integrations import peft_state
from checkpoint.opening.opener import opened
from checkpoint.support.phrases import some_of

# An adapter's file lacks what else training changes, such as the statistics of a norm.
BESIDE_ADAPTERS = "outside_the_adapters.safetensors"
_ADAPTER, _WHOLE = "adapter_model.safetensors", "model.safetensors"


def unwrapped(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def load_weights(trainer: Any, folder: str, load_as_stock: Callable[[], None]) -> None:
    model = unwrapped(trainer)

    def holds(name: str) -> bool:
        return os.path.isfile(os.path.join(folder, name))

    if holds(_ADAPTER) and peft_state.has_added_adapter(model):  # The Trainer cannot load it.
        adapter = load(os.path.join(folder, _ADAPTER), framework="torch")
        peft_state.set_added_adapter(model, adapter, folder)
    elif any(map(holds, [_WHOLE, _WHOLE + ".index.json"])) and _has_other_names(model, folder):
        _load_converted(model, folder)
    else:
        load_as_stock()
    if holds(BESIDE_ADAPTERS):
        outside = load(os.path.join(folder, BESIDE_ADAPTERS), framework="torch")
        peft_state.set_outside(model, outside, folder)


def _has_other_names(model: Any, folder: str) -> bool:
    """`save_pretrained` renames or splits some weights, and the Trainer's resume skips those."""
    if not isinstance(model, library("transformers", "transformers", folder).PreTrainedModel):
        return False
    with opened(folder) as source:
        return bool(source.tensors.keys() - model.state_dict().keys())


def _load_converted(model: Any, folder: str) -> None:
    floats = (each.dtype for each in model.state_dict().values() if each.is_floating_point())
    with torch.random.fork_rng(devices=[]):
        saved, found = type(model).from_pretrained(
            folder,
            config=copy.deepcopy(model.config),
            dtype=max(floats, key=lambda dtype: dtype.itemsize),
            output_loading_info=True,
        )
    if missing := sorted(found["missing_keys"]):
        raise MismatchError(f"{folder} does not fit this model: it lacks {some_of(missing)}")
    model.load_state_dict(saved.state_dict())
