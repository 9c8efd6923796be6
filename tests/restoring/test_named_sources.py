"""Live objects restored from checkpoints that have only names."""

import numpy as np
import pytest

from checkpoint import Checkpoint, CheckpointWarning, MismatchError, convert, diff, save_tensors
from tests.helpers import adam_for
from trackable import Variable


def full(value, size=2):
    return np.full(size, value, "f4")


def test_a_tuple_of_numbers_takes_a_group_of_names(prefix):
    root = Checkpoint(size=(0, 0))
    root.read(save_tensors(prefix, {"size/0": np.int64(3), "size/1": np.int64(4)}))
    assert root.size == (3, 4)


def test_a_value_moved_to_the_root_is_no_arrays_counterpart(prefix):
    root = Checkpoint(b=full(0))
    root.read(save_tensors(prefix, {"a": full(1), "b": full(2)}), rename={"a": ""})
    assert root.b.tolist() == [2, 2]


def test_a_newer_restore_ends_the_wait_of_a_named_value(tmp_path):
    root = Checkpoint(body=full(0))
    root.read(save_tensors(tmp_path / "old", {"body": full(1), "head": full(1, 5)}))
    root.read(Checkpoint(body=full(2), head=full(2)).write(tmp_path / "new"))
    with pytest.warns(CheckpointWarning, match="old has no value for head"):
        root.head = Variable(full(0))
    assert root.head[0] == 2


def test_a_variable_does_not_fit_an_optimizer(prefix):
    v = Variable(full(1))
    Checkpoint(v=v, x=adam_for(v)).write(prefix)
    with pytest.raises(MismatchError, match="x: expected a value"):
        Checkpoint(v=v, x=Variable(1.0)).read(prefix)


def test_a_folder_means_its_list_of_shards_before_any_other_file(prefix, tmp_path):
    convert(save_tensors(prefix, {"w": full(1)}), tmp_path / "hub" / "m.safetensors.index.json")
    np.savez(tmp_path / "hub" / "statistics.npz", x=full(0))
    assert diff(tmp_path / "hub", prefix) == []


def test_a_selection_leaves_the_names_of_the_other_tensors_as_they_are(tmp_path):
    np.savez(tmp_path / "a.npz", **{"enc.w": np.ones(2), "head.w": np.ones(2)})
    convert(tmp_path / "a.npz", tmp_path / "a.safetensors")
    root = Checkpoint(x=Variable(np.zeros(2), name="enc.w"))
    root.read(tmp_path / "a.safetensors", exclude="head").assert_consumed()
    assert root.x.numpy().tolist() == [1, 1]


def test_a_value_that_was_skipped_waits_for_a_variable_that_fits(prefix):
    save_tensors(prefix, {"body": np.ones(2), "head": np.ones(3)})
    root = Checkpoint(a=Variable(np.zeros(2), name="body"), b=Variable(np.zeros(5), name="head"))
    root.read(prefix, on_mismatch="skip")
    root.c = Variable(np.zeros(3), name="head")
    assert root.c.numpy().tolist() == [1, 1, 1]
