"""The one background queue, as the trainers use it: with two snapshots and actions that follow."""

import threading

import numpy as np
import pytest

import checkpoint
from checkpoint import CheckpointOptions
from checkpoint.integrations.data_writer import DataWriter


def held_by(gate, failure=None, done=None):
    def progress(*_):
        assert gate.wait(60)
        if failure:
            raise failure

    callbacks = [done.append] if done is not None else None
    return CheckpointOptions(
        enable_async=True, progress=progress, experimental_write_callbacks=callbacks
    )


def test_saves_and_actions_end_in_the_order_they_were_given(tmp_path):
    writer, done, first, second = DataWriter(2), [], threading.Event(), threading.Event()
    a, b, w = str(tmp_path / "a"), str(tmp_path / "b"), np.zeros(3)
    writer.save({"w": w}, a, held_by(first, done=done))
    writer.queue.then(lambda: done.append("between"), a)
    w += 1
    second.set()
    writer.save({"w": w}, b, held_by(second, done=done))
    w += 1
    assert done == []
    first.set()
    writer.queue.wait()
    assert done == [a, "between", b]
    assert [checkpoint.load(path)["w"][0] for path in (a, b)] == [0, 1]


def test_what_follows_a_failed_save_is_dropped_and_the_failure_is_raised_once(tmp_path):
    writer, done, gate = DataWriter(2), [], threading.Event()
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    writer.save({"w": np.ones(3)}, a, held_by(gate, OSError("full")))
    writer.save({"w": np.ones(3)}, b, held_by(gate, done=done))
    writer.queue.then(lambda: done.append("removed"), a)
    gate.set()
    with pytest.raises(OSError, match="full"):
        writer.queue.wait()
    writer.queue.then(lambda: done.append("later"), a)
    assert done == [b, "later"]


def test_a_second_snapshot_is_taken_only_while_the_first_is_in_use(prefix):
    writer = DataWriter(2)
    for _ in range(3):
        writer.save({"w": np.ones(3)}, prefix, CheckpointOptions(enable_async=True))
        writer.queue.wait()
    assert len(writer.queue._snapshots) == 1
    writer.queue.close()
    assert writer.queue._snapshots == []
