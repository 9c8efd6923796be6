"""A manager with a mirror, and pruning beside it. test_model.py mixes these events at random."""

import contextlib
import gc
import itertools
import os
import shutil
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointWarning, StorageError, UsageError
from checkpoint.runs import mirror, pruning
from checkpoint.storage.remote import RemoteStorage
from tests.crashes import before_each_operation
from tests.helpers import QUICK, SEP, VALUE, damage
from tests.runs.live_run import prune_beside_a_live_run
from tests.runs.outages import outage, wait_for_copies


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    wait_for_copies()


def start(keep=1, resume=True, mask=0.0, **settings):
    root = Checkpoint(w=np.zeros(2), mask=np.full(2, mask))
    manager = CheckpointManager(root, "run", keep, **{"mirror": "copy", **settings})
    if resume:
        manager.restore_or_initialize()
    return manager


def save(manager, *values, **how):
    for value in values:
        manager.checkpoint.w[...] = value
        manager.save(**how)
        wait_for_copies()


def held(folder):
    """The weights in a folder's saves, by number."""
    names = [name.removesuffix(".index") for name in os.listdir(folder) if name.endswith(".index")]
    values = {int(n[5:]): checkpoint.load_variable(f"{folder}/{n}", "w" + VALUE)[0] for n in names}
    return {number: "nan" if np.isnan(value) else value for number, value in values.items()}


def away():
    return outage(os.path.abspath("copy"))


def test_a_copy_is_the_same_bytes_in_files_of_its_own():
    save(start(), 1, 2)
    assert held("run") == held("copy") == {2: 2}
    for name in "ckpt-2.index", "ckpt-2.data-00000-of-00001":
        with open(f"run/{name}", "rb") as original, open(f"copy/{name}", "rb") as copy:
            assert original.read() == copy.read()
        assert not os.path.samefile(f"run/{name}", f"copy/{name}")


def test_saves_wait_for_a_mirror_that_is_away_and_sync_makes_up_for_it():
    manager = start(keep_best=1)
    with away():
        for value, metric in (1, 5), (2, 0), (3, 5), (4, 5):
            save(manager, value, metric=metric)
        with pytest.raises(StorageError, match="copy.*the mount is away"):
            manager.sync()
    assert held("run") == {1: 1, 2: 2, 3: 3, 4: 4}
    assert manager.history[0].kept == ("not yet mirrored",)
    manager.sync()
    assert held("run") == held("copy") == {2: 2, 4: 4}


def test_failures_do_not_pile_up_in_a_long_outage():
    manager = start()
    with away():
        save(manager, 1)
        first = weakref.ref(manager._copying._last)
        save(manager, 2, 3)
    gc.collect()
    assert first() is None


def test_a_save_does_not_wait_for_the_last_copy():
    manager, may_copy, copy = start(), threading.Event(), mirror.copy_bundle
    with mock.patch.object(mirror, "copy_bundle", lambda *args: may_copy.wait(60) and copy(*args)):
        for value, number in (1, 1), (2, 2), (3, 1), (4, 3):
            manager.checkpoint.w[...] = value
            manager.save(number)
        assert held("run") == {1: 3, 2: 2, 3: 4}
        may_copy.set()
        manager.sync()
    assert held("run") == held("copy") == {3: 4}


def test_numbers_that_are_saved_again_while_they_are_copied():
    manager = start(keep=3)
    for value in range(60):
        manager.checkpoint.w[...] = value
        manager.save(value % 2)
    manager.sync()
    assert held("run") == held("copy") == {0: 58, 1: 59}
    assert [record.kept for record in manager.history] == [("latest",)] * 2


def test_a_resume_with_the_mirror_away():
    save(start(), 1)
    with away():
        with pytest.warns(CheckpointWarning, match="only the saves in run count"):
            assert start().checkpoint.w[0] == 1
        shutil.rmtree("run")
        with pytest.raises(StorageError, match="the mount is away"):
            start()
    assert start(resume=False).restore_or_initialize() == "copy/ckpt-1"


def test_sync_alone_deletes_nothing_that_an_unrestored_manager_found():
    save(start(keep=3, mirror=None), 1, 2, 3)
    manager = start(resume=False)
    with pytest.raises(UsageError, match="earlier run"):
        manager.save()
    manager.sync()
    assert held("run") == {1: 1, 2: 2, 3: 3}
    manager.restore_or_initialize()
    manager.sync()
    assert held("copy") == {3: 3}


def test_an_earlier_run_in_a_mirror_that_was_away_outlives_a_restart():
    save(start(keep=2), 1, 2, 3)
    shutil.rmtree("run")
    with away():
        save(start(resume=False), 10)
    manager = start()
    save(manager, 20)
    with pytest.raises(UsageError, match=rf"copy{SEP}ckpt-2 is kept for good \(earlier run\)"):
        manager.sync()
    assert held("copy") == {1: 10, 2: 2, 3: 3} and held("run")[2] == 20


def test_automatic_numbers_stay_above_a_best_save_that_only_the_mirror_has():
    manager = start(keep=3, keep_best=1)
    save(manager, 1, 2)
    save(manager, 3, metric=0)
    shutil.rmtree("run")
    manager = start(keep=3, resume=False)
    manager.checkpoint.restore("copy/ckpt-1")
    save(manager, 20)
    with away():
        with pytest.warns(CheckpointWarning, match="only the saves in run count"):
            manager = start()
        save(manager, 30)
    manager.sync()
    assert held("copy") == {3: 3, 5: 30}


def test_a_run_stays_turned_while_its_last_finite_save_is_out_of_reach():
    with pytest.warns(CheckpointWarning, match="w turned"):
        save(start(), 1, np.nan)
    shutil.rmtree("run")
    with pytest.warns(CheckpointWarning, match="last_finite_checkpoint is copy/ckpt-1"):
        save(start(), np.nan)
    with away():
        with pytest.warns(CheckpointWarning, match="only the saves|had turned"):
            manager = start()
        save(manager, np.nan)
    manager.sync()
    assert held("copy") == {1: 1, 4: "nan"} and manager.last_finite_checkpoint == "copy/ckpt-1"


def test_a_mask_does_not_turn_while_the_save_before_is_out_of_reach():
    save(start(mask=-np.inf), 1)
    shutil.rmtree("run")
    manager = start()
    with away():
        save(manager, 2)
    assert manager.last_finite_checkpoint == "run/ckpt-2"


def test_a_new_run_is_not_compared_with_an_earlier_one():
    save(start(), 1, checkpoint_number=100)
    manager = start(resume=False, mask=-np.inf)
    save(manager, 2)
    with pytest.warns(CheckpointWarning, match="^w turned.*last finite save, run/ckpt-1,"):
        save(manager, np.nan, np.nan)
    assert held("run") == held("copy") == {100: 1, 1: 2, 3: "nan"}


def test_a_save_that_the_comparison_finds_damaged_is_not_the_last_finite():
    manager = start(keep=2, mask=-np.inf, mirror=None)
    save(manager, 1, 2)
    damage("run/ckpt-2", "w" + VALUE)
    with pytest.warns(CheckpointWarning, match="last finite save, run/ckpt-1,"):
        save(manager, np.nan, np.nan)
    assert manager.last_finite_checkpoint == "run/ckpt-1"


def test_the_copy_of_a_damaged_last_finite_save_stays():
    manager = start(mask=-np.inf)
    save(manager, 1)
    damage("run/ckpt-1", "w" + VALUE)
    with pytest.warns(CheckpointWarning, match="turned NaN or infinite in run/ckpt-2$"):
        save(manager, np.nan, np.nan)
    assert manager.last_finite_checkpoint == "copy/ckpt-1"
    save(manager, 4)
    assert held("copy") == {4: 4} and manager.last_finite_checkpoint == "run/ckpt-4"


def test_a_damaged_save_is_not_copied_and_sync_says_so_until_there_is_a_newer():
    manager = start()
    save(manager, 1)
    with away():
        save(manager, 2)
    damage("run/ckpt-2", "w" + VALUE)
    for _ in range(2):
        with pytest.raises(checkpoint.CorruptCheckpointError, match=rf"run{SEP}ckpt-2"):
            manager.sync()
    assert held("copy") == {1: 1}
    save(manager, 3)
    manager.sync()
    assert held("copy") == {3: 3}


def test_a_mirror_that_was_emptied_is_filled_again():
    manager = start(keep_every=2)
    save(manager, 1, 2, 3, 4)
    shutil.rmtree("copy")
    save(manager, 5)
    assert held("copy") == {2: 2, 4: 4, 5: 5}


def folders_after_each_kill(tmp_path, action):
    """Yield inside a copy of the folders as they were before each operation of `action`."""
    stops, count = [], itertools.count()

    def copy(name, *_):
        if name in ("replace", "unlink") or (not QUICK and name != "open"):
            stops.append(stop := tmp_path / f"stop-{next(count)}")
            for folder in filter(os.path.isdir, ["run", "copy"]):
                shutil.copytree(folder, stop / folder)

    with before_each_operation(copy):
        action()
    for stop in stops:
        os.chdir(stop)
        yield


def test_a_kill_at_any_point_of_a_save_and_its_copy_leaves_nothing_behind(tmp_path):
    manager = start()
    save(manager, 1)
    for _ in folders_after_each_kill(tmp_path, lambda: save(manager, 2)):
        save(start(), 3, 4)
        assert list(held("run").values()) == list(held("copy").values()) == [4]
        assert len(os.listdir("run")) == len(os.listdir("copy")) == 4


def test_a_milestone_is_one_from_its_commit_on(tmp_path):
    manager, outcomes = start(keep_every=1, mirror=None), set()
    for _ in folders_after_each_kill(tmp_path, lambda: save(manager, 1)):
        outcomes.add(is_committed := bool(held("run")))
        save(start(mirror=None), 2, 3)
        assert (1 in held("run").values()) == is_committed
    assert outcomes == {False, True}


def test_pruning_plans_again_when_the_run_has_saved_meanwhile(ckpt):
    """A store has no lock that would keep a manager in another process waiting."""
    root = Checkpoint(w=np.zeros(2))
    manager = CheckpointManager(
        root, folder := f"memory://{os.path.basename(os.getcwd())}/run", None
    )
    save(manager, 1, 2, 3, 4)
    remove, removed = pruning.remove_bundle, []

    def remove_and_save_the_next(storage, prefix):
        remove(storage, prefix)
        removed.append(prefix)
        if len(removed) == 1:
            save(manager, 5, checkpoint_number=2)

    with (
        mock.patch.object(pruning, "remove_bundle", remove_and_save_the_next),
        mock.patch.object(RemoteStorage, "lock", lambda *_: contextlib.nullcontext()),
    ):
        report = ckpt("prune", folder, "--keep", 1, "--json")
    assert report["deleted"] == removed == [f"{folder}/ckpt-{n}" for n in (1, 3, 4)]
    assert manager.checkpoints == [f"{folder}/ckpt-2"]


@pytest.mark.parametrize("second", [None, "copy"])
def test_pruning_beside_a_live_run(ckpt, second):
    prune_beside_a_live_run(ckpt, "run", second, {}, 40)
