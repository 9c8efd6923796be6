"""A manager never deletes the only copy of values that a resume left in the file."""

import contextlib

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, CheckpointWarning
from tests.helpers import Node, dense

KEPT = r"ckpt-1 has .*ema \(2 values\).* kept for good"


def full_run(folder, **how):
    manager = CheckpointManager(Checkpoint(m=dense(1), ema=dense(2)), folder, 1, keep_best=1)
    return manager.save(**how)


def saves(folder):
    return sorted(path.stem for path in folder.glob("*.index"))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("metric", [None, 9])
def test_it_is_named_once_and_kept_by_every_later_manager(by_hand, background, metric, tmp_path):
    first = full_run(tmp_path, metric=metric)
    root = Checkpoint(m=dense(0))
    manager = CheckpointManager(
        root, tmp_path, 1, options=CheckpointOptions(enable_async=background)
    )
    root.restore(manager.latest_checkpoint) if by_hand else manager.restore_or_initialize()
    with pytest.warns(CheckpointWarning, match=KEPT):
        manager.save()
    manager.save()
    manager.sync()
    later = CheckpointManager(Checkpoint(m=dense(0)), tmp_path, 1, keep_best=0)
    assert later.restore_or_initialize().endswith("ckpt-3")
    later.save()
    assert saves(tmp_path) == ["ckpt-1", "ckpt-4"] and len(later.checkpoints) == 1
    Checkpoint(m=dense(0), ema=dense(0)).restore(first).assert_consumed()


def test_it_is_kept_if_the_process_dies_before_the_rotation(tmp_path, monkeypatch):
    full_run(tmp_path)
    manager = CheckpointManager(Checkpoint(m=dense(0)), tmp_path, 1)
    manager.restore_or_initialize()
    monkeypatch.setattr(manager._run.rotation, "rotate", lambda *_: None)
    with pytest.warns(CheckpointWarning, match=KEPT):
        manager.save()
    later = CheckpointManager(Checkpoint(m=dense(0)), tmp_path, 1)
    assert later.restore_or_initialize().endswith("ckpt-2")
    later.save()
    assert saves(tmp_path) == ["ckpt-1", "ckpt-3"]


def test_it_is_never_overwritten(tmp_path):
    full_run(tmp_path)
    manager = CheckpointManager(Checkpoint(m=dense(0)), tmp_path, 1)
    manager.restore_or_initialize(exclude="save_counter")
    with (
        pytest.warns(CheckpointWarning, match=KEPT),
        pytest.raises(ValueError, match="another number"),
    ):
        manager.save(1)
    assert manager.save().endswith("ckpt-2")


@pytest.mark.parametrize("how", ["exclude", "rename", "attach", "skip"])
def test_the_keywords_of_read_and_the_status(how, tmp_path):
    root = Checkpoint(m=dense(0))
    manager = CheckpointManager(root, tmp_path, 1)
    assert manager.restore_or_initialize(exclude="ema") is manager.restore_status is None
    full_run(tmp_path)
    if how in ("rename", "skip"):
        root.average = dense(0, 9 if how == "skip" else 3)
        manager.restore_or_initialize(rename={"ema": "average"}, on_mismatch="skip")
    else:
        manager.restore_or_initialize(exclude="ema" if how == "exclude" else None)
    if how == "attach":
        assert manager.restore_status.unused == ["ema/kernel", "ema/bias"]
        root.ema = dense(0)
    assert manager.restore_status.unused == []
    lost = pytest.warns(CheckpointWarning, match="has average/kernel, which new saves lack")
    with lost if how == "skip" else contextlib.nullcontext():
        manager.save()
    assert saves(tmp_path) == ["ckpt-1"] * (how == "skip") + ["ckpt-2"]


def test_a_warm_start_from_elsewhere_is_none_of_its_business(tmp_path):
    other = Checkpoint(m=dense(1), head=Node(w=np.ones(1))).write(tmp_path / "other" / "ckpt-1")
    manager = CheckpointManager(root := Checkpoint(m=dense(0)), tmp_path, 1)
    manager.save()
    root.read(other)
    manager.save()
    assert saves(tmp_path) == ["ckpt-2"] and checkpoint.list_variables(other)
