"""What a manager records of each save, and saving by the clock."""

import math
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import checkpoint
from checkpoint import CheckpointOptions, UsageError
from tests.helpers import FIXTURES
from tests.manager.test_manager import kept, manager_of, run
from trackable import Variable

NOTES = {"lr": 1e-3, "tags": ("a", "é"), 3: None, "worst": math.inf, "at": Path("data")}


def test_a_record_for_each_save(tmp_path):
    manager, start, notes = manager_of(tmp_path), time.time(), dict(NOTES)
    manager.save()
    manager.save(metric=0.5, notes=notes, options=CheckpointOptions(enable_async=True))
    notes.clear()
    manager.sync()
    first, second = manager_of(tmp_path).history
    assert (first.path, first.metric, first.notes) == (str(tmp_path / "ckpt-1"), None, None)
    assert (second.metric, second.notes, second.finite) == (0.5, NOTES, True)
    assert start <= first.time <= second.time <= time.time()
    assert second.size == sum(path.stat().st_size for path in tmp_path.glob("ckpt-2.*"))


@pytest.mark.parametrize("notes", [0, "", [], np.float32(0.25)], ids=repr)
def test_notes_may_be_any_plain_value(notes, tmp_path):
    (manager := manager_of(tmp_path)).save(notes=notes)
    assert repr(manager.history[0].notes) == repr(notes)


@pytest.mark.parametrize(
    ("notes", "error", "cause"),
    [
        ({"f": print}, checkpoint.UnsavableError, r"notes\['f'\]: .* cannot be saved"),
        ("x" * 70_000, UsageError, "notes: expected at most 65,536 bytes, found 70,002"),
    ],
    ids=["code", "large"],
)
def test_bad_notes_are_refused_before_anything_is_written(notes, error, cause, tmp_path):
    with pytest.raises(error, match=cause):
        manager_of(tmp_path).save(notes=notes)
    assert list(tmp_path.iterdir()) == []


def test_the_golden_notes_of_version_2(tmp_path):
    folder = shutil.copytree(FIXTURES / "golden" / "manager-notes-v2", tmp_path / "run")
    manager = checkpoint.CheckpointManager(checkpoint.Checkpoint(w=np.zeros(2)), folder, 1)
    assert [(r.path[-1], r.metric, r.notes, r.turned, r.kept) for r in manager.history] == [
        ("1", 9, {"lr": 0.1, "tags": ("a",)}, (), ("best",)),
        ("3", 3, None, (), ("milestone",)),
        ("4", 2, None, (), ("last finite",)),
        ("5", -math.inf, None, ("w",), ("latest",)),
    ]
    with pytest.warns(checkpoint.CheckpointWarning, match="last_finite_checkpoint is .*ckpt-4"):
        manager.restore_or_initialize()
    manager.save()
    assert kept(folder) == [1, 3, 4, 6]


def test_saves_of_version_1_show_with_what_is_known(tmp_path):
    folder = shutil.copytree(FIXTURES / "golden" / "manager-notes-v1", tmp_path / "run")
    history = manager_of(folder).history
    assert [(r.path[-1], r.finite, r.notes) for r in history] == [(n, None, None) for n in "123"]
    assert "best" in history[0].kept and history[0].metric is not None


@pytest.fixture
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_saving_by_the_clock(clock, tmp_path):
    manager, saved = manager_of(tmp_path, save_interval_secs=60), []
    for clock[0] in range(0, 200, 25):
        saved += clock * bool(manager.save())
    assert saved == [0, 75, 150] and manager.save(check_interval=False)
    resumed = manager_of(tmp_path, save_interval_secs=60)
    resumed.restore_or_initialize()
    assert resumed.save() is None
    clock[0] += 60
    assert resumed.save() == str(tmp_path / "ckpt-5")


def test_with_two_intervals_the_first_to_pass_counts(clock, tmp_path):
    step = Variable(0)
    manager = manager_of(
        tmp_path, None, step_counter=step, checkpoint_interval=4, save_interval_secs=60
    )
    for seconds in 1, 1, 1, 1, 1, 70, 1, 1, 1, 1:
        clock[0] += seconds
        manager.save(step)
        step.assign_add(1)
    assert kept(tmp_path) == [0, 4, 5, 9]


@pytest.mark.parametrize(
    "settings",
    [{"keep_every": 0}, {"keep_every": 2.5}, {"save_interval_secs": -1}, {"mirror": "."}],
)
def test_bad_settings(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=next(iter(settings))):
        run(manager_of(tmp_path, **settings))
