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

# These are patterns.
ANY_WEIGHTS, ANY_SHARD = "*.safetensors", "*-?????-of-?????.safetensors"
OTHER_STATE = (OPTIMIZER, SCHEDULER, "scaler.pt", "rng_state*.pth")
_OWN = (WHOLE, "model-?????-of-?????.safetensors", INDEX, ADAPTER, BESIDE_ADAPTERS, *OTHER_STATE)


def matches(name: str, *patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def is_own(path: str, adapters: Iterable[str]) -> bool:
    """Tell the Trainer's state from what a subclass or a callback saves beside it.

    `path` is relative to the folder. PEFT gives each of the model's `adapters` a folder.
    """
    folder, name = os.path.split(path)
    return (folder in adapters and name == ADAPTER) if folder else matches(name, *_OWN)
