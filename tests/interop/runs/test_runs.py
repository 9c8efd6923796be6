"""TensorFlow after our crashes, and its manager beside ours."""

import os
import time

import pytest
import tensorflow as tf

import checkpoint
from tests.crashes import NEW, OLD, SCENARIOS, arrays, folders_left_by_a_kill, version_of
from tests.interop.peer import tf_restore
from trackable import Variable


@pytest.mark.parametrize("scenario", SCENARIOS, ids=repr)
def test_tensorflow_reads_a_whole_save_after_a_kill_at_any_operation(scenario, tmp_path):
    versions = []
    for folder in folders_left_by_a_kill(scenario, tmp_path):
        has_state = scenario.name in ("save", "manager")
        path = tf.train.latest_checkpoint(str(folder)) if has_state else scenario.path(folder)
        versions.append(version_of(tf_restore(path, key, "int64") for key in arrays(0)))
    assert versions == sorted(versions) and set(versions) == {OLD, NEW}


def manager(side, folder, **settings):
    if side == "ours":
        return checkpoint.CheckpointManager(
            checkpoint.Checkpoint(v=Variable(0)), folder, **settings
        )
    return tf.train.CheckpointManager(
        tf.train.Checkpoint(v=tf.Variable(0)), str(folder), **settings
    )


@pytest.mark.parametrize("hours", [None, 1])
@pytest.mark.parametrize("turns", [["ours"] * 4, ["ours", "theirs"] * 2, ["theirs", "ours"] * 2])
def test_any_order_of_turns_leaves_the_folder_tensorflow_would(turns, hours, tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    results = []
    for name, sides in ("mixed", turns), ("alone", ["theirs"] * 4):
        now[0] = 1.7e9 + 0.123456
        for side in sides:
            each = manager(
                side, tmp_path / name, max_to_keep=2, keep_checkpoint_every_n_hours=hours
            )
            each.restore_or_initialize()
            for _ in range(3):
                now[0] += 1000.1
                each.checkpoint.v.assign_add(1)
                each.save()
        assert each.checkpoint.v.numpy() == 12
        results.append({n: (tmp_path / name / n).read_bytes() for n in os.listdir(tmp_path / name)})
    del results[0]["checkpoint.notes.json"]
    assert results[0] == results[1]


def test_metrics_survive_a_turn_of_tensorflows(tmp_path):
    ours = manager("ours", tmp_path, max_to_keep=1, keep_best=1)
    ours.save(metric=1)
    ours.save(metric=2)
    theirs = manager("theirs", tmp_path, max_to_keep=5)
    assert theirs.restore_or_initialize() == ours.latest_checkpoint
    theirs.save()
    ours.restore_or_initialize()
    ours.save(metric=3)
    assert ours.checkpoints == [f"{tmp_path}/ckpt-1", f"{tmp_path}/ckpt-4"]
