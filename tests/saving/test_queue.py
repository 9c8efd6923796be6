"""The one background queue, as the trainers use it: with two snapshots and actions that follow."""

import multiprocessing
import threading

import numpy as np
import pytest

import checkpoint
from checkpoint import CheckpointOptions
from checkpoint.api.session import Session
from checkpoint.integrations.data_writer import DataWriter
from checkpoint.saving import save_plan
from checkpoint.saving.background import Task
from tests.helpers import needs_fork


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


def test_a_save_that_never_started_frees_no_snapshot_that_is_in_use(tmp_path, monkeypatch):
    writer, gate, write = DataWriter(2), threading.Event(), save_plan.write_bundle
    monkeypatch.setattr(save_plan, "write_bundle", lambda *a: gate.wait(60) and write(*a))

    def save(n):
        options = CheckpointOptions(enable_async=True)
        writer.save({"w": np.full(1 << 18, n)}, str(tmp_path / str(n)), options)

    def interrupt(_):
        raise KeyboardInterrupt

    save(1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Task, "start", interrupt)
        save(2)
    save(3)
    gate.set()
    writer.queue.wait()
    assert [set(checkpoint.load(tmp_path / name)["w"]) for name in "13"] == [{1}, {3}]


def test_a_save_from_inside_another_leaves_that_its_value(tmp_path, monkeypatch):
    writer, options, save = DataWriter(), CheckpointOptions(), Session.save

    def save_with_a_signal(*args):
        monkeypatch.undo()
        writer.save({"n": 2}, str(tmp_path / "inner"), options)
        save(*args)

    monkeypatch.setattr(Session, "save", save_with_a_signal)
    writer.save({"n": 1}, str(tmp_path / "outer"), options)
    assert [checkpoint.load(tmp_path / name) for name in ("outer", "inner")] == [{"n": 1}, {"n": 2}]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@needs_fork
def test_a_failure_is_logged_at_once_and_is_not_a_forked_childs(prefix, caplog):
    writer, gate = DataWriter(), threading.Event()
    gate.set()
    writer.save({"w": np.ones(3)}, prefix, held_by(gate, OSError("full")))
    writer.queue.join()
    assert "A background save failed" in caplog.text
    child = multiprocessing.get_context("fork").Process(
        target=writer.save, args=({"n": 1}, prefix, CheckpointOptions())
    )
    child.start()
    child.join()
    assert checkpoint.load(prefix) == {"n": 1}
    with pytest.raises(OSError, match="full"):
        writer.queue.wait()
