"""The names of the files in a `checkpoint-N` folder that hold tensors."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable

WHOLE, ADAPTER = "model.safetensors", "adapter_model.safetensors"
INDEX = WHOLE + ".index.json"
# An adapter's file lacks what else training changes, such as the statistics of a norm.
BESIDE_ADAPTERS = "outside_the_adapters.safetensors"
OPTIMIZER, SCHEDULER = "optimizer.pt", "scheduler.pt"
# With FSDP the Trainer resumes from these: files for a full state dict, folders for a sharded one.
FSDP_WEIGHTS, FSDP_OPTIMIZER = "pytorch_model_fsdp.bin", "optimizer.bin"
SHARDED_WEIGHTS, SHARDED_OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"

# These are patterns.
ANY_WEIGHTS, ANY_SHARD = "*.safetensors", "*-?????-of-?????.safetensors"
OTHER_STATE = (
    OPTIMIZER,
    FSDP_OPTIMIZER,
    SHARDED_OPTIMIZER,
    SCHEDULER,
    "scaler.pt",
    "rng_state*.pth",
)
LARGE = (ANY_WEIGHTS, OPTIMIZER, FSDP_WEIGHTS, FSDP_OPTIMIZER)
_WEIGHTS = (WHOLE, "model-?????-of-?????.safetensors", INDEX, ADAPTER, BESIDE_ADAPTERS)
_OWN = (*_WEIGHTS, FSDP_WEIGHTS, *OTHER_STATE)


def matches(name: str, *patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def is_own(path: str, adapters: Iterable[str]) -> bool:
    """Tell the Trainer's state from what a subclass or a callback saves beside it.

    `path` is relative to the folder. PEFT gives each of the model's `adapters` a folder.
    """
    folder, name = os.path.split(path)
    if folder in (SHARDED_WEIGHTS, SHARDED_OPTIMIZER):
        return True
    return (folder in adapters and name == ADAPTER) if folder else matches(name, *_OWN)
