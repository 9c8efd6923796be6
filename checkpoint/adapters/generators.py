"""Random generators. Those with `get_state` and `set_state`, such as torch's, need nothing here."""

from __future__ import annotations

import importlib.util
import random
import sys
from typing import Any

import numpy as np

from checkpoint.adapters.methods import MethodPair
from checkpoint.errors import warn
from checkpoint.protocol.adapter import StateAdapter
from checkpoint.protocol.registry import register_builtin


class GlobalRandomState:
    """Stands for the global generators of `random`, numpy and, if it is imported, torch."""

    def get_state(self) -> dict[str, Any]:
        """Return the state of each global generator."""
        state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state().numpy()
            if torch.cuda.is_initialized():
                state["cuda"] = [each.numpy() for each in torch.cuda.get_rng_state_all()]
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` gave."""
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        # A program may import torch only later, and would then find it seeded at random.
        if "torch" in state and ("torch" in sys.modules or importlib.util.find_spec("torch")):
            torch = importlib.import_module("torch")
            torch.set_rng_state(torch.from_numpy(state["torch"]))
            _set_cuda_states(torch, state.get("cuda", []))


def _set_cuda_states(torch: Any, states: list[Any]) -> None:
    count = min(len(states), torch.cuda.device_count()) if states else 0
    if count < len(states):
        warn(
            f"the random state of {len(states)} CUDA devices was saved, and only {count} are here "
            "to take theirs"
        )
    if count:
        # Until CUDA starts, torch queues these calls, and it runs a queued seed after all others.
        torch.cuda.init()
    for device in range(count):
        torch.cuda.set_rng_state(torch.from_numpy(states[device]), device)


class _SeedSequenceAdapter(StateAdapter):
    def state(self, obj: np.random.SeedSequence) -> Any:
        entropy = np.array(obj.entropy, object).tolist()
        return {**obj.state, "entropy": entropy, "spawn_key": tuple(map(int, obj.spawn_key))}

    def with_state(self, obj: np.random.SeedSequence, state: Any) -> Any:
        np.random.SeedSequence.__init__(obj, **state)  # Its attributes are read-only.
        return obj


class _NumpyAdapter(StateAdapter):
    """A generator's seed sequence decides which children `spawn` gives next."""

    def state(self, obj: Any) -> Any:
        bits = getattr(obj, "bit_generator", obj)
        if isinstance(bits.seed_seq, np.random.SeedSequence):
            return {**bits.state, "seed_sequence": _SeedSequenceAdapter().state(bits.seed_seq)}
        return bits.state

    def with_state(self, obj: Any, state: Any) -> Any:
        bits, state = getattr(obj, "bit_generator", obj), dict(state)
        sequence = state.pop("seed_sequence", None)
        bits.state = state
        if sequence and isinstance(bits.seed_seq, np.random.SeedSequence):
            _SeedSequenceAdapter().with_state(bits.seed_seq, sequence)
        return obj


def register() -> None:
    register_builtin(np.random.SeedSequence, _SeedSequenceAdapter())
    register_builtin(np.random.Generator, _NumpyAdapter())
    register_builtin(np.random.BitGenerator, _NumpyAdapter())
    register_builtin(
        lambda cls: issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom),
        MethodPair("getstate", "setstate"),
    )
