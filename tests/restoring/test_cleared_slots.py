import copy

import numpy as np
import pytest

from checkpoint import Checkpoint, CheckpointWarning
from trackable import Optimizer, Variable


@pytest.fixture
def run(prefix):
    run = Checkpoint(w=Variable(np.zeros(2)), opt=Optimizer())
    run.opt.add_slot(run.w, "saved").assign([1, 1])
    run.write(prefix)
    return run


@pytest.mark.parametrize("duplicate", [lambda run: run, copy.deepcopy])
def test_a_slot_that_was_made_since_the_save_starts_again(duplicate, run, prefix):
    run.opt.add_slot(run.w, "sum", 0.1).assign([9, 9])
    run.opt.add_slot(run.w, "average", np.ones(2)).assign([9, 9])
    run = duplicate(run)
    run.read(prefix).assert_consumed()
    assert run.opt.get_slot(run.w, "saved").numpy().tolist() == [1, 1]
    assert run.opt.get_slot(run.w, "sum").numpy().tolist() == [0.1, 0.1]
    assert run.opt.get_slot_names() == ["saved", "sum"]


def test_a_slot_that_was_never_used_is_missing_as_in_tensorflow(run, prefix):
    run.opt.add_slot(run.w, "sum", 0.1)
    with pytest.warns(CheckpointWarning, match="no value for w/.OPTIMIZER_SLOT/opt/sum"):
        run.read(prefix)


@pytest.mark.parametrize("left_out", ["opt", "w"])
def test_what_is_excluded_keeps_its_slots(left_out, run, prefix):
    run.step = 0
    run.write(prefix)
    slot = run.opt.add_slot(run.w, "sum").assign([9, 9])
    run.read(prefix, exclude=left_out)
    assert slot.numpy().tolist() == [9, 9]
