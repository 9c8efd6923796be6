"""Which saves a new one may replace, and which stay for good."""

import shutil
import signal

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, UsageError
from tests.helpers import files, symlink
from tests.manager.test_manager import kept, manager_of, run
from trackable import Variable


def finished(folder, count=5, **settings):
    return run(manager_of(folder, **settings), *[None] * count)


def test_a_forgotten_resume_deletes_nothing_and_is_refused_where_the_numbers_meet(tmp_path, caplog):
    finished(tmp_path)
    fresh = run(manager_of(tmp_path), None, None, None)
    assert kept(tmp_path) == [2, 3, 4, 5]
    assert len(caplog.messages) == 1 and "are kept for good: " in caplog.messages[0]
    before = files(tmp_path)
    for number in None, 5:
        with pytest.raises(
            UsageError, match="ckpt-. is from an earlier run.*restore_or_init.*empty"
        ):
            fresh.save(number)
    assert files(tmp_path) == before and fresh.checkpoint.save_counter == 3


def test_they_are_still_safe_once_the_script_is_mended(tmp_path):
    finished(tmp_path)
    run(manager_of(tmp_path), None)
    mended = manager_of(tmp_path)
    assert mended.restore_or_initialize() == str(tmp_path / "ckpt-1")
    run(mended, *[None] * 5)
    assert kept(tmp_path) == [4, 5, 7, 8]
    assert [each.kept for each in mended.history[:2]] == [("earlier run",)] * 2
    with pytest.raises(UsageError, match="ckpt-4 has the values of an earlier run"):
        mended.save(4)


def test_a_refused_first_save_can_be_followed_by_a_resume(tmp_path):
    finished(tmp_path, 2)
    manager = manager_of(tmp_path)
    with pytest.raises(UsageError, match="ckpt-1 is from an earlier run"):
        manager.save()
    manager.restore_or_initialize()
    assert kept(run(manager, None).directory) == [2, 3]


def test_a_restore_that_failed_or_came_from_elsewhere_is_no_resume(tmp_path):
    finished(tmp_path / "run", 2)
    manager = CheckpointManager(Checkpoint(v=np.zeros(3)), tmp_path / "run", 1)
    with pytest.raises(checkpoint.MismatchError, match="ckpt-2"):
        manager.restore_or_initialize()
    for base in tmp_path / "other" / "ckpt-1", tmp_path / "run" / "pretrained":
        manager.checkpoint.read(Checkpoint(v=np.ones(3)).write(base))
    manager.save(10)
    assert kept_numbers(tmp_path / "run") == [1, 2, 10]


def kept_numbers(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("ckpt-*.index"))


@pytest.mark.parametrize("spelling", ["run", "./run/ckpt-5", "link/ckpt-4.index"])
def test_any_restore_from_the_folder_is_a_resume(spelling, tmp_path, monkeypatch):
    finished(tmp_path / "run")
    if "link" in spelling:
        symlink(tmp_path / "link", "run")
    monkeypatch.chdir(tmp_path)
    root = Checkpoint(v=Variable(0))
    root.restore(spelling)
    manager = CheckpointManager(root, tmp_path / "run", 2)
    manager.save(6)
    manager.save(7)
    assert kept(tmp_path / "run") == [6, 7]


def test_a_checkpoint_knows_its_own_saves_under_a_new_manager(tmp_path):
    root = Checkpoint(v=Variable(0))
    for _ in range(4):
        CheckpointManager(root, tmp_path, 2).save()
    assert kept(tmp_path) == [3, 4]


def test_an_emptied_folder_starts_over(tmp_path):
    finished(tmp_path / "run", 2)
    manager = manager_of(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    assert kept(run(manager, None, None, None).directory) == [2, 3]


def test_the_save_before_an_exit_takes_a_free_number(tmp_path):
    finished(tmp_path, 2)
    with pytest.raises(SystemExit, match="^143$"), checkpoint.SaveOnSignal(manager_of(tmp_path)):
        signal.raise_signal(signal.SIGTERM)
    assert kept(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("loss", [0.93, 2.0, np.float32(1), np.array(3.0), Variable(1.0), "4"])
def test_only_an_integer_is_a_number(loss, tmp_path):
    with pytest.raises(UsageError, match=r"expected an integer, found .*save\(metric="):
        manager_of(tmp_path).save(loss)
    assert kept(tmp_path) == []


def test_milestones_stay_for_good_with_their_records(tmp_path):
    manager = run(manager_of(tmp_path, 1, keep_every=3), 7, 6, 1, 4, 3, 2)
    assert kept(tmp_path) == [3, 6] and manager.checkpoints == [str(tmp_path / "ckpt-6")]
    later = manager_of(tmp_path, 1)  # It has never heard of milestones.
    later.checkpoint.restore(f"{tmp_path}/ckpt-3")
    run(later, None, None, None)
    assert kept(tmp_path) == [3, 6, 7] and later.best_checkpoint == str(tmp_path / "ckpt-3")
    assert [(each.metric, each.kept) for each in later.history] == [
        (1, ("milestone",)),
        (2, ("milestone",)),
        (None, ("latest",)),
    ]
