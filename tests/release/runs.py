"""Runs that the release saved, in calls that it had. Changing one means new fixtures."""

import collections
import random
from typing import Any, NamedTuple

import numpy as np

from checkpoint import Checkpoint, CheckpointManager, GlobalRandomState
from checkpoint.data import Dataset


class Run(NamedTuple):
    make: Any  # Takes a seed, and returns a new Checkpoint.
    advance: Any
    state: Any  # Returns arrays by name, which the objects themselves give.


def make_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    return Checkpoint(
        python=random.Random(seed),
        generator=np.random.default_rng(seed),
        philox=np.random.Generator(np.random.Philox(seed)),
        legacy=np.random.RandomState(seed),
        everything=GlobalRandomState(),
        data=iter(Dataset.range(100).shuffle()),
        notes={"seen": collections.Counter(), "best": None},
    )


def draws(run):
    run.notes["seen"]["draws"] += 1
    return {
        "python": [run.python.getrandbits(32), random.getrandbits(32)],
        "numpy": [run.generator.integers(2**32), run.philox.integers(2**32)],
        "legacy": [run.legacy.randint(2**31), np.random.randint(2**31)],
        "data": [next(run.data), run.notes["seen"]["draws"]],
    }


RUNS = {"generators": Run(make_generators, draws, draws)}


def train_with_a_manager(folder, losses):
    run = Checkpoint(w=np.zeros(2), step=0)
    manager = CheckpointManager(run, folder, max_to_keep=2, keep_best=1)
    manager.restore_or_initialize()
    for loss in losses:
        run.w += loss
        run.step += 1
        manager.save(metric=loss)
    return manager


def check(run, prefix):
    """Restore into new objects, and compare them with what the release's objects held."""
    root = run.make(1)
    root.read(prefix).assert_consumed()
    found = run.state(root)
    with np.load(f"{prefix}-expected.npz") as expected:
        assert found.keys() == expected.keys()
        for name, value in found.items():
            np.testing.assert_array_equal(value, expected[name], name, strict=True)
