"""Calls as code that was written for TensorFlow makes them."""

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint
from trackable import SaveableObject, SaveSpec, Variable


def test_a_child_may_be_called_check_and_a_shape_is_plain_data(prefix):
    variable = Variable(np.zeros((2, 3)))
    Checkpoint(check=Variable(3), shape=variable.shape).write(prefix)
    fresh = Checkpoint(check=Variable(0), shape=None)
    status = fresh.read(prefix).assert_consumed()
    status.run_restore_ops()
    status.initialize_or_restore()
    assert fresh.check.numpy() == 3 and fresh.shape == (2, 3)


def test_two_slices_of_one_tensor_in_one_call(prefix):
    checkpoint.save_tensors(prefix, {"w": np.arange(6)})
    first, second = checkpoint.restore_tensors(prefix, ["w"], slices={"w": ["6 0,2", "6 4,2"]})["w"]
    assert first.tolist() == [0, 1] and second.tolist() == [4, 5]


def test_any_pattern_finds_the_shards_of_a_v1_checkpoint(tmp_path):
    for number, name in enumerate("ab"):
        checkpoint.save_tensors(tmp_path / f"part_{number}", {name: np.float32(number)}, "v1")
    for pattern in "part_*", "part_?":
        assert checkpoint.restore_tensors(tmp_path / pattern) == {"a": 0, "b": 1}


def test_a_maker_takes_saveables(prefix):
    class Counter(SaveableObject):
        def __init__(self, count):
            super().__init__(None, [SaveSpec(np.int64(count), "", "count")], "counter")

        def restore(self, restored_tensors, restored_shapes):
            self.count = int(restored_tensors[0])

    path, fresh = checkpoint.CheckpointMaker([Counter(4)]).save(prefix), Counter(0)
    checkpoint.CheckpointMaker([fresh]).restore(path)
    assert fresh.count == 4


def test_init_from_checkpoint_refuses_scopes(prefix):
    checkpoint.save_tensors(prefix, {"scope/w": np.zeros(1)})
    with pytest.raises(ValueError, match="give the variables themselves"):
        checkpoint.init_from_checkpoint(prefix, {"scope/": "scope/"})
