"""A mapped function's generators are either in the save, or the save is refused."""

import functools
import itertools
import random
from random import gauss

import numpy as np
import pytest

from checkpoint import Checkpoint, CheckpointOptions, GlobalRandomState, PerRank, UnsavableError
from checkpoint.data import Dataset

RNG = np.random.default_rng(0)


def jitter(n, rng=RNG):
    return n + rng.random()


class Noise:
    def __call__(self, n):
        return np.random.rand()


@pytest.mark.parametrize(
    ("function", "holder"),
    [
        (jitter, RNG),
        (jitter, RNG.bit_generator),
        (lambda n: jitter(n + 1), {"a": [RNG]}),
        (lambda n: [RNG.random() for _ in range(2)], RNG),
        (functools.partial(lambda rng, n: rng.random(), RNG), PerRank(RNG)),
        (lambda n: random.random(), GlobalRandomState()),
        (lambda n: gauss(0, 1), GlobalRandomState()),
        (Noise(), PerRank(GlobalRandomState())),
    ],
)
@pytest.mark.parametrize("wrap", [lambda x: x, PerRank])
@pytest.mark.parametrize("is_async", [False, True])
def test_it_resumes_exactly_or_is_refused(function, holder, wrap, is_async, prefix):
    data, options = iter(Dataset.range(9).map(function)), CheckpointOptions(enable_async=is_async)
    with pytest.raises(UnsavableError, match=r"stage 1, map\(.*\), uses a .* Add "):
        Checkpoint(data=wrap(data), other=np.random.default_rng()).write(prefix, options)
    run = Checkpoint(data=wrap(data), rng=holder)
    next(data)
    run.write(prefix, options)
    expected = list(data)
    run.read(prefix).assert_consumed()
    assert list(data) == expected and len(expected) == 8


@pytest.mark.parametrize(
    "function",
    [
        lambda n: np.random.default_rng(n).random(),
        lambda n: np.random.RandomState(n).rand(),
        lambda n: random.Random(int(n)).random(),
        np.sqrt,
        str,
    ],
)
def test_what_follows_from_the_element_is_no_state(function, prefix):
    run = Checkpoint(data=iter(Dataset.range(3).map(function)))
    run.write(prefix)
    expected = list(run.data)
    run.read(prefix)
    assert list(run.data) == expected


def test_a_run_goes_on_after_a_false_refusal(prefix):
    calls = itertools.count()

    def counted(n):
        next(calls)
        return n

    run = Checkpoint(data=iter(Dataset.range(3).map(counted)))
    next(run.data)
    with pytest.raises(UnsavableError, match='uses a count .* external_state = "ignore"'):
        run.write(prefix)
    run.data.external_state = "ignore"
    resumed = Checkpoint(data=iter(Dataset.range(3).map(counted, external_state=False)))
    resumed.read(run.write(prefix))
    assert list(resumed.data) == [1, 2]
