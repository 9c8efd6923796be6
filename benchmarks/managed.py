"""A manager's saves, with and without the check for NaN and infinity."""

import collections
import contextlib
import tempfile
from unittest import mock

from benchmarks import contenders, measure, workloads
from checkpoint import CheckpointManager, CheckpointOptions
from checkpoint.formats.bundle import writer


def _times(layers, rounds, **options):
    """Return the median time of the call to `save`, by whether it checks."""
    root, samples = contenders.Ours(layers).root, collections.defaultdict(list)
    for counts, checks in measure.in_rotation([True, False], 3 * rounds):
        unchecked = mock.patch.object(writer, "FiniteCheck", lambda: None)
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.nullcontext() if checks else unchecked,
        ):
            chosen = CheckpointOptions(durable=False, **options)
            manager = CheckpointManager(root, folder, 1, options=chosen)
            time = measure.timed_save(lambda _, m=manager: m.save(), folder, workloads.size(layers))
            manager.sync()
        samples[checks] += [time] * counts
    return measure.medians(samples)


def finiteness(results, rounds):
    layers = workloads.arrays(workloads.gpt2_shapes())
    blocking, pause = _times(layers, rounds), _times(layers, rounds, enable_async=True)
    label = "A manager's large save, unsynced: with the check for NaN / without"
    results.at_most(label, blocking[True] / blocking[False], 1.15, shown=True)
    results.note(
        "The same for the pause of a background save", pause[True] / pause[False], shown=True
    )
