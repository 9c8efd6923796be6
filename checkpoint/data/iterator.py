"""`DatasetIterator`: a position in a `Dataset`."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator
from typing import Any, Literal

from checkpoint.data.outside_state import unsaved_state
from checkpoint.data.stages import Pipeline
from checkpoint.data.state import Resumable, StateReader, StateWriter
from checkpoint.errors import MismatchError, UnsavableError, UsageError, warn
from checkpoint.graph.live.current_save import is_saving

Policy = Literal["warn", "ignore", "fail"]

_NAME = "Iterator::Dataset"
_VERSION = 1


class DatasetIterator(Resumable, Iterator[Any]):
    """An iterator over a `Dataset`. Its state is the definition, seeds, epoch and position."""

    def __init__(self, dataset: Pipeline, epoch: int = 0, external_state: Policy = "fail") -> None:
        self._dataset = dataset
        self.external_state = external_state
        self._epoch = int(epoch)
        self._position = 0
        given = [s.definition["seed"] for s in dataset.stages if s.definition["stage"] == "shuffle"]
        self._seeds = [int.from_bytes(os.urandom(7)) if seed is None else seed for seed in given]

    @property
    def external_state(self) -> Policy:
        """What a save does about a `map` whose state it lacks. It can be changed at any time."""
        return self._policy

    @external_state.setter
    def external_state(self, policy: Policy) -> None:
        if policy not in ("warn", "ignore", "fail"):
            raise UsageError(
                f'external_state: expected "warn", "ignore" or "fail", found {policy!r}'
            )
        self._policy = policy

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
            if stage.definition["stage"] == "map" and self._policy != "ignore" and is_saving():
                self._apply_policy(
                    f"stage {number}, map({stage.definition['name']}),", *stage.payload
                )
        writer.write_scalar(_NAME, "version", _VERSION)
        writer.write_scalar(_NAME, "definition", json.dumps(self._dataset.definition()))
        writer.write_scalar(_NAME, "seeds", json.dumps(self._seeds))
        writer.write_scalar(_NAME, "epoch", self._epoch)
        writer.write_scalar(_NAME, "position", self._position)

    def _apply_policy(self, stage: str, function: Any, declared: bool | None) -> None:
        found = unsaved_state(function) if declared is None else None
        if found or declared:
            problem = (
                f"{stage} uses {found or 'state that the iterator cannot save. Save that yourself'}"
                ". If nothing is lost, pass external_state=False to map, or set "
                'external_state = "ignore" on this iterator and save again'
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
