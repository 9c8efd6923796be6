"""An iterator that is given for a list acts like that list."""

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, CheckpointWarning
from tests.helpers import VALUE, damage


@pytest.mark.parametrize("how", [{"exclude": "head"}, {"include": "body"}])
def test_a_selection_outlasts_a_damaged_save(how, tmp_path):
    manager = CheckpointManager(Checkpoint(body=np.ones(2), head=np.ones(2)), tmp_path, 2)
    manager.save()
    damage(manager.save(), "body" + VALUE)
    run = Checkpoint(body=np.zeros(2), head=np.zeros(2))
    with pytest.warns(CheckpointWarning, match="resuming from .*ckpt-1"):
        CheckpointManager(run, tmp_path, 2).restore_or_initialize(
            **{keyword: iter([name]) for keyword, name in how.items()}
        )
    assert run.body.all() and not run.head.any()


def test_the_sources_and_weights_of_a_mean(prefix):
    paths = (checkpoint.save_tensors(f"{prefix}{n}", {"w": [n]}) for n in (1.0, 4.0))
    checkpoint.average(paths, prefix, weights=iter([2, 1]))
    assert checkpoint.load(prefix)["w"] == [2]


def test_write_callbacks_run_for_each_save(prefix):
    calls = []
    options = CheckpointOptions(experimental_write_callbacks=iter([calls.append]))
    assert [Checkpoint(n=n).write(prefix, options) for n in (1, 2)] == calls
