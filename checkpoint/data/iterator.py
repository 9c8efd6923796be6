"""`DatasetIterator`: a position in a `Dataset`."""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import os
import random
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from checkpoint.data.stages import Pipeline
from checkpoint.data.state import Resumable, StateReader, StateWriter
from checkpoint.errors import MismatchError, UnsavableError, UsageError, warn

Policy = Literal["warn", "ignore", "fail"]

_NAME = "Iterator::Dataset"
_VERSION = 1


class DatasetIterator(Resumable, Iterator[Any]):
    """An iterator over a `Dataset`. Its state is the definition, seeds, epoch and position."""

    def __init__(self, dataset: Pipeline, epoch: int = 0, external_state: Policy = "warn") -> None:
        if external_state not in ("warn", "ignore", "fail"):
            raise UsageError(
                f'external_state: expected "warn", "ignore" or "fail", found {external_state!r}'
            )
        self._dataset = dataset
        self._policy = external_state
        self._epoch = int(epoch)
        self._position = 0
        given = [s.definition["seed"] for s in dataset.stages if s.definition["stage"] == "shuffle"]
        self._seeds = [int.from_bytes(os.urandom(7)) if seed is None else seed for seed in given]

    def __next__(self) -> Any:
        length = self._dataset.length
        if length is not None and self._position >= length:
            raise StopIteration
        element = self._dataset.element(self._position, self._seeds, self._epoch)
        self._position += 1
        return element

    def save_state(self, writer: StateWriter) -> None:
        """Write the state, and apply `external_state` to each `map` that has state of its own."""
        for number, stage in enumerate(self._dataset.stages):
            if stage.definition["stage"] == "map" and self._policy != "ignore":
                self._apply_policy(
                    f"stage {number}, map({stage.definition['name']}),", *stage.payload
                )
        writer.write_scalar(_NAME, "version", _VERSION)
        writer.write_scalar(_NAME, "definition", json.dumps(self._dataset.definition()))
        writer.write_scalar(_NAME, "seeds", json.dumps(self._seeds))
        writer.write_scalar(_NAME, "epoch", self._epoch)
        writer.write_scalar(_NAME, "position", self._position)

    def _apply_policy(self, stage: str, function: Any, declared: bool | None) -> None:
        if any(map(_has_state, _referenced(function))) if declared is None else declared:
            problem = (
                f"{stage} depends on state that the iterator cannot save. If the checkpoint holds "
                "that state too, pass external_state=False to map"
            )
            if self._policy == "fail":
                raise UnsavableError(problem)
            warn(problem)

    def restore_state(self, reader: StateReader) -> None:
        """Resume from saved state. Raises if the state is that of another pipeline."""
        if not reader.contains(_NAME, "version"):
            raise MismatchError(
                "this is the position of a tf.data iterator or of another Resumable, which a "
                "Dataset cannot resume: it records the buffers and counters of that pipeline's "
                "own stages. Exclude the iterator to start the data afresh; StateReader shows "
                "what it holds"
            )
        if (version := reader.read_scalar(_NAME, "version")) != _VERSION:
            raise MismatchError(f"expected iterator state of version {_VERSION}, found {version}")
        saved = json.loads(reader.read_scalar(_NAME, "definition"))
        stages = itertools.zip_longest(self._dataset.definition(), saved, fillvalue="no stage")
        for number, (ours, theirs) in enumerate(stages):
            if ours != theirs:
                raise ValueError(
                    f"it is another pipeline: at stage {number} expected {ours}, found {theirs}"
                )
        seeds = [int(seed) for seed in json.loads(reader.read_scalar(_NAME, "seeds"))]
        epoch, position = (int(reader.read_scalar(_NAME, key)) for key in ("epoch", "position"))
        if len(seeds) != len(self._seeds) or position < 0:
            raise ValueError(f"position {position} with {len(seeds)} seeds is invalid")
        self._seeds, self._epoch, self._position = seeds, epoch, position


def _referenced(function: Any) -> list[Any]:
    """Return the objects that a function can reach in one step."""
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values(), *_referenced(function.func)]
    owner = getattr(function, "__self__", function)
    found = [owner, *(() if inspect.ismodule(owner) else getattr(owner, "__dict__", {}).values())]
    if inspect.isfunction(function) or inspect.ismethod(function):
        variables = inspect.getclosurevars(function)
        found += [*variables.nonlocals.values(), *variables.globals.values()]
        found += getattr(function, "__defaults__", None) or ()
        names = set(function.__code__.co_names)
        modules = {value.__name__ for value in found if inspect.ismodule(value)}
        if ("numpy" in modules and "random" in names and "default_rng" not in names) or (
            "torch" in modules and any(name.startswith("rand") for name in names)
        ):
            found.append(random)  # The function draws from a global generator.
    return found


def _has_state(value: Any) -> bool:
    generators = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
    return value is random or isinstance(value, generators) or hasattr(type(value), "manual_seed")
