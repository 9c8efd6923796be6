"""An incremental save shares only with its own series, and holds no bytes of another run."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager
from checkpoint.integrations.data_writer import DataWriter
from checkpoint.runs.save_folder import SaveFolder, Staged
from tests.saving.test_incremental import INCREMENTAL, assert_holds, largest

PRIVATE = b"only for the first customer"


def values(note=b"", size=100):
    return {"base": np.arange(1e5), "note": np.frombuffer(note.ljust(size), np.uint8).copy()}


def holds_private_bytes(prefix):
    files = list(Path(prefix).parent.glob(Path(prefix).name + ".*"))
    assert files
    return any(PRIVATE in file.read_bytes() for file in files)


def is_alone(prefix):
    return largest(prefix).stat().st_nlink == 1 and not holds_private_bytes(prefix)


NEIGHBOURS = [("private", "public"), ("a/model", "b/model"), ("a/state", "b/state")]
NUMBERED = [("seed-1", "seed-2"), ("seed-1/model", "seed-2/model"), ("model", "model")]


@pytest.mark.parametrize("first, second", NEIGHBOURS + NUMBERED)
@pytest.mark.parametrize("method", ["write", "save"])
def test_two_checkpoints_share_nothing(tmp_path, first, second, method):
    old = getattr(Checkpoint(**values(PRIVATE)), method)(tmp_path / first, INCREMENTAL)
    (tmp_path / "witness").hardlink_to(largest(old))
    assert is_alone(getattr(Checkpoint(**values()), method)(tmp_path / second, INCREMENTAL))


@pytest.mark.parametrize("first, second", NEIGHBOURS)
def test_one_checkpoint_has_a_series_for_each_name(tmp_path, first, second):
    saver = Checkpoint(**values())
    names = [f"{first}-1", f"{second}-1", f"{first}-2"]
    one, other, two = (saver.write(tmp_path / name, INCREMENTAL) for name in names)
    assert is_alone(other) and largest(one).samefile(largest(two))


@pytest.mark.parametrize("size", [100, 300_000])
@pytest.mark.parametrize("pattern", ["customer-{}", "customer-{}/model"])
def test_what_write_writes_has_no_old_values(tmp_path, pattern, size):
    saver = Checkpoint(**(live := values(PRIVATE, size)))
    for number in range(5):
        if number == 3:
            live["note"][:] = 0
        last = saver.write(tmp_path / pattern.format(number), INCREMENTAL)
        assert holds_private_bytes(last) == (number < 3)
    assert largest(last).stat().st_nlink > 1
    assert_holds(last, live)


@pytest.mark.parametrize(
    "save",
    [
        lambda value, path: checkpoint.save(value, path, INCREMENTAL, format="objects"),
        lambda value, path: checkpoint.save_tensors(path, value, options=INCREMENTAL),
    ],
)
def test_a_function_shares_with_its_numbered_saves_in_one_folder(tmp_path, save):
    names = "run-1/step-1", "run-2/step-1", "run-1/step-2"
    for name, note in zip(names, (PRIVATE, b"", b""), strict=True):
        save(values(note, 300_000) | {"head": np.ones(40_000)}, tmp_path / name)
    assert is_alone(tmp_path / names[1]) and is_alone(tmp_path / names[2])
    save(values(b"", 300_000) | {"head": np.ones(40_000)}, tmp_path / "run-1/step-3")
    assert largest(tmp_path / "run-1/step-3").samefile(largest(tmp_path / names[2]))


@pytest.mark.parametrize("restores", [False, True])
def test_a_manager_shares_nothing_with_another_folder(tmp_path, restores):
    saver = Checkpoint(**(live := values(PRIVATE)))
    first = CheckpointManager(saver, tmp_path / "fold-1", 3, options=INCREMENTAL).save()
    if restores:
        saver.restore(first)
    live["note"][:] = 0
    assert is_alone(CheckpointManager(saver, tmp_path / "fold-2", 3, options=INCREMENTAL).save())


def test_a_manager_shares_nothing_with_saves_that_it_has_not_resumed(tmp_path):
    CheckpointManager(Checkpoint(**values(PRIVATE)), tmp_path, 3, options=INCREMENTAL).save()
    manager = CheckpointManager(Checkpoint(**values()), tmp_path, 3, options=INCREMENTAL)
    assert is_alone(manager.save(7))


def test_a_resume_passes_on_no_bytes_that_the_resumed_save_carried(tmp_path):
    CheckpointManager(Checkpoint(**values(PRIVATE)), tmp_path, 3).save()
    manager = CheckpointManager(Checkpoint(**values()), tmp_path, 3, options=INCREMENTAL)
    manager.restore_or_initialize(exclude="note")
    second, third = manager.save(), manager.save()
    assert not holds_private_bytes(second) and largest(second).samefile(largest(third))


def test_a_save_that_another_run_has_overwritten_leaves_the_series(tmp_path):
    saver = Checkpoint(**values())
    Checkpoint(**values(PRIVATE)).write(saver.save(tmp_path / "ckpt", INCREMENTAL))
    assert is_alone(saver.save(tmp_path / "ckpt", INCREMENTAL))


def test_a_copy_beside_the_run_stays_its_own(tmp_path):
    saver = Checkpoint(**values())
    first = saver.write(tmp_path / "step-1/state", INCREMENTAL)
    shutil.copytree(tmp_path / "step-1", tmp_path / "step-2", copy_function=shutil.copy)
    assert largest(saver.write(tmp_path / "step-3/state", INCREMENTAL)).samefile(largest(first))
    assert is_alone(tmp_path / "step-2/state")


def test_a_trainer_shares_with_its_own_saves_and_the_one_that_it_resumed_there(tmp_path):
    writer = DataWriter()

    def save(name, note=b""):
        target = SaveFolder.at(tmp_path / name, None)
        writer.save_into(Staged(target), values(note), INCREMENTAL)
        return target

    first, last = save("run/epoch=0.ckpt", PRIVATE), save("run/last.ckpt", PRIVATE)
    assert largest(first.prefix).samefile(largest(last.prefix))
    writer.start_run()
    assert is_alone(save("run/epoch=0-v1.ckpt").prefix)
    writer.start_run(resumed=last)
    assert is_alone(save("fork/epoch=1.ckpt").prefix)
    assert largest(save("run/epoch=1.ckpt").prefix).samefile(largest(last.prefix))
