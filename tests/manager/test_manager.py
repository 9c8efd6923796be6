import math
import os
import shutil
import signal
import threading
import time

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointWarning, CorruptCheckpointError
from checkpoint.runs.rotation import Rotation
from checkpoint.runs.state_file import write_state
from checkpoint.storage import LocalStorage
from tests.helpers import FIXTURES, VALUE, Node, damage, needs_fork, python, symlink
from trackable import Variable


def manager_of(folder, max_to_keep=2, **kwargs):
    return CheckpointManager(Checkpoint(v=Variable(0)), folder, max_to_keep, **kwargs)


def run(manager, *metrics):
    for metric in metrics:
        manager.checkpoint.v.assign_add(1)
        manager.save(metric=metric)
    return manager


def kept(folder):
    return sorted(int(n.split("-")[-1][:-6]) for n in os.listdir(folder) if n.endswith(".index"))


def test_rotation_continues_across_restarts(tmp_path):
    calls = []
    first = manager_of(tmp_path, init_fn=lambda: calls.append(1))
    assert (first.restore_or_initialize(), first.latest_checkpoint, calls) == (None, None, [1])
    run(first, None, None, None)
    second = manager_of(tmp_path, init_fn=lambda: calls.append(2))
    assert second.restore_or_initialize() == str(tmp_path / "ckpt-3")
    assert run(second, None).checkpoints == [str(tmp_path / "ckpt-3"), str(tmp_path / "ckpt-4")]
    assert (second.checkpoint.v, calls, len(os.listdir(tmp_path))) == (4, [1], 6)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_two_and_the_last_one(sign, tmp_path):
    settings = {"max_to_keep": 1, "keep_best": 2, "best_mode": "min" if sign == 1 else "max"}
    run(manager_of(tmp_path, **settings), 5 * sign, sign, math.nan)
    restarted = manager_of(tmp_path, **settings)
    restarted.restore_or_initialize()
    run(restarted, 2 * sign, 4 * sign, 6 * sign)
    assert kept(tmp_path) == [2, 4, 6]
    assert restarted.best_checkpoint == str(tmp_path / "ckpt-2")


def test_the_golden_notes_of_version_1(tmp_path):
    golden = FIXTURES / "golden" / "manager-notes-v1"
    manager = manager_of(shutil.copytree(golden, tmp_path / "run"), 1, keep_best=2)
    assert manager.best_checkpoint.endswith("ckpt-1") and len(manager.checkpoints) == 3
    manager.restore_or_initialize()
    assert kept(run(manager, 0.75).directory) == [1, 4]


def test_a_saved_again_number_loses_its_old_metric(tmp_path):
    manager = run(manager_of(tmp_path, 3, keep_best=1), 1, 2)
    manager.save(1)
    assert manager.best_checkpoint.endswith("ckpt-2") and manager.latest_checkpoint.endswith(
        "ckpt-1"
    )


def test_preserving_every_n_hours_beside_the_best(tmp_path, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    for number, metric in enumerate([1, 5, 5, 5, 5, 0, 5], 1):
        manager = manager_of(tmp_path, 1, keep_checkpoint_every_n_hours=1, keep_best=1)
        manager.restore_or_initialize()
        now[0] += 1500
        manager.save(number, metric=metric)
    assert kept(tmp_path) == [3, 6, 7]
    assert [path[-1] for path in manager.checkpoints] == ["6", "7"]


def test_the_interval(tmp_path):
    step = Variable(0)
    manager = manager_of(
        tmp_path, None, step_counter=step, checkpoint_interval=3, checkpoint_name="a/b"
    )
    for _ in range(8):
        manager.save(step)
        step.assign_add(1)
    assert manager.save(step, check_interval=False) == os.path.join(tmp_path, "a/b-8")
    assert manager.save(step, check_interval=False) is None
    assert kept(tmp_path / "a") == [0, 3, 6, 8] and len(manager.checkpoints) == 4


def test_a_flipped_bit_falls_back_with_a_warning(tmp_path):
    damage(run(manager_of(tmp_path, keep_best=1), 3, 2, 1).latest_checkpoint, "v" + VALUE)
    manager = manager_of(tmp_path, keep_best=1)
    with pytest.warns(CheckpointWarning, match=r"from .*ckpt-2.*\n.*ckpt-3.*tensor 'v/.*checksum"):
        assert (
            manager.restore_or_initialize() == manager.best_checkpoint == str(tmp_path / "ckpt-2")
        )
    assert manager.checkpoint.v == 2
    run(manager, 0)
    assert manager_of(tmp_path).restore_or_initialize() == str(tmp_path / "ckpt-3")


def test_damage_to_a_value_that_would_wait_counts_too(tmp_path):
    saving = CheckpointManager(Checkpoint(m=Node(w=Variable(1))), tmp_path, 2)
    saving.save()
    damage(saving.save(), "m/w" + VALUE)
    with pytest.warns(CheckpointWarning, match="m/w"):
        assert (
            CheckpointManager(Checkpoint(m=Node()), tmp_path, 2).restore_or_initialize()[-1] == "1"
        )


@pytest.mark.parametrize("lost", ["ckpt-2.index", "ckpt-2.data-00000-of-00001"])
def test_a_missing_file_falls_back(lost, tmp_path):
    run(manager_of(tmp_path), None, None)
    os.remove(tmp_path / lost)
    with pytest.warns(CheckpointWarning, match="ckpt-2.* is missing"):
        assert manager_of(tmp_path).restore_or_initialize() == str(tmp_path / "ckpt-1")


def test_it_raises_if_none_is_whole(tmp_path):
    for path in run(manager_of(tmp_path), None, None).checkpoints:
        damage(path, "v" + VALUE)
    with pytest.raises(CorruptCheckpointError, match=r"is whole.*\n.*ckpt-2.*\n.*ckpt-1"):
        manager_of(tmp_path, init_fn=pytest.fail).restore_or_initialize()


def test_a_mismatch_never_falls_back(tmp_path):
    run(manager_of(tmp_path), None)
    CheckpointManager(Checkpoint(v=np.ones(2)), tmp_path, 2).save(2)
    with pytest.raises(checkpoint.MismatchError, match="ckpt-2"):
        manager_of(tmp_path).restore_or_initialize()


def test_a_lost_state_file_does_not_restart_the_run(tmp_path):
    run(manager_of(tmp_path), *[None] * 10)
    os.remove(tmp_path / "checkpoint")
    assert manager_of(tmp_path).restore_or_initialize() == str(tmp_path / "ckpt-10")


def test_damaged_notes_delete_nothing(tmp_path):
    run(manager_of(tmp_path, 1, keep_best=1), 1, 2)
    (tmp_path / "checkpoint.notes.json").write_text("{")
    manager = manager_of(tmp_path, 1, keep_best=1)
    with pytest.warns(CheckpointWarning, match="notes.json is damaged"):
        manager.save(3, metric=3)
    manager.save(4, metric=2)
    assert kept(tmp_path) == [1, 2, 4]


def test_two_managers_orphan_nothing(tmp_path):
    managers = manager_of(tmp_path), manager_of(tmp_path)
    for number in range(6):
        managers[number % 2].save(number)
    assert kept(tmp_path) == [4, 5] and managers[0].checkpoints == managers[1].checkpoints


def test_it_deletes_only_inside_its_own_folder(tmp_path):
    other, own = tmp_path / "other", tmp_path / "own"
    for number in range(3):
        checkpoint.save_tensors(other / f"x-{number}", {"n": 1})
    own.mkdir()
    symlink(own / "link", other)
    listed = [f"{other.as_posix()}/x-0", "../other/x-1", "link/x-2"]
    lines = [
        f'all_model_checkpoint_paths: "{p}" all_model_checkpoint_timestamps: 5' for p in listed
    ]
    (own / "checkpoint").write_text("\n".join(['model_checkpoint_path: "link/x-2"', *lines]))
    assert run(manager_of(own, 1), None, None).checkpoints == [str(own / "ckpt-2")]
    assert kept(other) == [0, 1, 2]


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"max_to_keep": 0},
            {"keep_best": 1.5},
            {"best_mode": "low"},
            {"checkpoint_name": "../c"},
        ),
        *({"checkpoint_interval": 2}, {"checkpoint_interval": 2, "step_counter": 0}),
    ],
)
def test_bad_settings(settings, tmp_path):
    with pytest.raises(ValueError, match=next(iter(settings))):
        manager_of(tmp_path, **settings)


def test_the_iterator_yields_each_new_checkpoint(tmp_path):
    manager, seen, timeouts = manager_of(tmp_path), [], []

    def on_timeout():
        timeouts.append(1)
        return len(timeouts) > 2 or not manager.save()

    for path in checkpoint.checkpoints_iterator(tmp_path, timeout=0.01, timeout_fn=on_timeout):
        seen.append(path)
    assert seen == [str(tmp_path / "ckpt-1"), str(tmp_path / "ckpt-2")]
    threading.Timer(0.05, manager.save).start()
    assert str(tmp_path / "ckpt-3") in checkpoint.checkpoints_iterator(tmp_path)


def test_sigterm_saves_at_the_next_step_boundary(tmp_path):
    program = f"""
import os, signal
from checkpoint import *
run = Checkpoint(a=0, b=0)
manager = CheckpointManager(run, {str(tmp_path)!r}, 1, options=CheckpointOptions(enable_async=True))
with SaveOnSignal(manager) as guard:
    for step in range(1, 9):
        run.a = step
        if step == 4:
            signal.raise_signal(signal.SIGTERM)
        run.b = step
        guard.step_done()
"""
    assert python("-c", program, check=False).returncode == 128 + signal.SIGTERM
    root = Checkpoint(a=0, b=0)
    root.restore(tmp_path)
    assert (root.a, root.b) == (4, 4)


def test_the_signal_handler_is_put_back(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with checkpoint.SaveOnSignal(manager_of(tmp_path)) as guard:
        guard.step_done()
    assert signal.getsignal(signal.SIGTERM) == before and os.listdir(tmp_path) == []


def test_automatic_numbers_never_overwrite_a_ranked_save(tmp_path):
    manager = run(manager_of(tmp_path, 1, keep_best=2), 1, 2, 8, 9)
    manager.checkpoint.restore(manager.best_checkpoint)
    assert manager.save(metric=50).endswith("ckpt-3") and manager.checkpoint.save_counter == 3
    with pytest.raises(SystemExit, match="^143$"), checkpoint.SaveOnSignal(manager) as guard:
        signal.raise_signal(signal.SIGTERM)
        guard.step_done(1)
    assert kept(tmp_path) == [1, 2, 4]


def test_the_folder_remembers_how_the_best_are_kept(tmp_path):
    run(manager_of(tmp_path, 1, keep_best=1, best_mode="max"), 0.9, 0.5)
    forgetful = manager_of(tmp_path, 1)
    forgetful.restore_or_initialize()
    forgetful.save(3, metric=0.2)
    assert kept(tmp_path) == [1, 3] and forgetful.best_checkpoint.endswith("ckpt-1")
    CheckpointManager(forgetful.checkpoint, tmp_path, 1, keep_best=0).save(4)
    assert kept(tmp_path) == [4]


def test_a_damaged_save_pushes_out_no_whole_one(tmp_path):
    damage(run(manager_of(tmp_path, keep_best=1), 2, 1).latest_checkpoint, "v" + VALUE)
    manager = manager_of(tmp_path)
    with pytest.warns(CheckpointWarning, match=r"from .*ckpt-1.*\n.*ckpt-2.*checksum"):
        manager.restore_or_initialize()
    manager.save(5, metric=3)
    assert manager_of(tmp_path).checkpoints == [str(tmp_path / "ckpt-1"), str(tmp_path / "ckpt-5")]


def test_a_save_that_died_before_it_was_listed_keeps_its_place_and_metric(tmp_path, monkeypatch):
    manager = run(manager_of(tmp_path, 5, keep_best=1), 1, 2)
    os.utime(tmp_path / "ckpt-1.index", (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(Rotation, "rotate", lambda *_: None)
        manager.save(1, metric=50)
    assert manager.best_checkpoint.endswith("ckpt-2") and manager.latest_checkpoint.endswith("-1")
    manager.checkpoint.write(tmp_path / "ckpt-9")  # As another library's manager would.
    write_state(LocalStorage(), str(tmp_path), ["ckpt-9"], [time.time()])
    assert manager.checkpoints == [str(tmp_path / "ckpt-1"), str(tmp_path / "ckpt-9")]
    assert manager.latest_checkpoint.endswith("ckpt-9")


def test_a_failed_background_save_does_not_cancel_the_last_one(tmp_path):
    manager = manager_of(tmp_path, step_counter=Variable(0), checkpoint_interval=5)

    def fail(*_):
        raise OSError("full")

    manager.save(options=checkpoint.CheckpointOptions(enable_async=True, progress=fail))
    with pytest.warns(CheckpointWarning, match="full"), pytest.raises(SystemExit, match="^143$"):  # noqa: SIM117
        with checkpoint.SaveOnSignal(manager):
            signal.raise_signal(signal.SIGTERM)
    assert len(manager.checkpoints) == 1


@needs_fork
def test_a_forked_worker_still_ends_on_sigterm(tmp_path):
    program = f"""
import os, signal
from checkpoint import *
with SaveOnSignal(CheckpointManager(Checkpoint(), {str(tmp_path)!r}, 1)):
    if os.fork() == 0:
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    print(os.wait()[1])
"""
    assert int(python("-c", program).stdout) == signal.SIGTERM
