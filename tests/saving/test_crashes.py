import contextlib
import errno
import itertools
import os
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest

import checkpoint
from checkpoint import CheckpointError, CheckpointOptions
from tests import kill_trials
from tests.crashes import (
    NEW,
    OLD,
    SCENARIOS,
    Disk,
    before_each_operation,
    folders_left_by_a_kill,
    model,
    read_version,
)
from tests.helpers import ROOT, open_files, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="models Linux's file operations")
EACH = pytest.mark.parametrize("scenario", SCENARIOS, ids=repr)


def clean_listing(scenario, folder, *versions):
    for version in versions:
        scenario.save(folder, version)
    return sorted(os.listdir(folder))


@EACH
def test_a_kill_leaves_one_whole_save_and_the_next_save_tidies_up(scenario, tmp_path):
    clean = clean_listing(scenario, tmp_path / "clean", OLD, NEW, 3)
    folders = folders_left_by_a_kill(scenario, tmp_path)
    versions = [read_version(scenario.path(folder)) for folder in folders]
    assert versions == sorted(versions) and set(versions) == {OLD, NEW}
    for folder in folders:
        left = clean_listing(scenario, folder, 3)
        # `save` deletes no checkpoint, so the second one is there whole or not at all.
        assert left in (clean, [name for name in clean if not name.startswith("c-2")])
        assert read_version(scenario.path(folder)) == 3


@EACH
@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=repr
)
def test_a_failure_at_any_operation_keeps_a_save_and_leaves_no_litter(scenario, error, tmp_path):
    scenario.save(tmp_path / "old", OLD)
    before, failures = sorted(os.listdir(tmp_path / "old")), 0
    for stop in itertools.count():
        folder, count = shutil.copytree(tmp_path / "old", tmp_path / str(stop)), itertools.count()

        def fail(name, path, *args, stop=stop, count=count):
            cleaning = name in ("unlink", "rmdir") or (
                name == "open" and args[0] & 3 == os.O_RDONLY
            )
            if not cleaning and next(count) == stop:
                raise error

        try:
            with before_each_operation(fail):
                scenario.save(folder, NEW)
        except (checkpoint.StorageError, KeyboardInterrupt) as raised:
            failures += 1
            assert raised is error or (raised.errno == errno.ENOSPC and "No space" in str(raised))
        if next(count) <= stop:
            break
        assert not [name for name in os.listdir(folder) if name.startswith(".")]
        if read_version(scenario.path(folder)) == OLD and scenario.name not in ("save", "manager"):
            assert sorted(os.listdir(folder)) == before
    assert failures > 5 and open_files(tmp_path) == []


def test_a_real_size_limit(prefix, tmp_path):
    model(OLD).write(prefix)
    program = f"""
import resource, checkpoint, numpy
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
checkpoint.Checkpoint(a=numpy.ones(10**6)).write({prefix!r})
"""
    assert f"cannot write {prefix}: File too large" in python("-c", program, check=False).stderr
    assert read_version(prefix) == OLD and len(os.listdir(tmp_path)) == 2


def test_a_permission_error_is_one(prefix):
    def deny(name, *_):
        if name == "mkdir":
            raise PermissionError(errno.EACCES, "Permission denied")

    with before_each_operation(deny), pytest.raises(PermissionError, match="cannot write .*denied"):
        model(OLD).write(prefix)


def survives_power_cuts(scenario, tmp_path, without_sync=None):
    """Return whether every possible cut leaves a save, and the sizes of what was synced."""
    live, states, synced = tmp_path / "live", set(), []
    scenario.save(live, OLD)
    with contextlib.closing(Disk(live)) as disk:

        def observe(name, target, *_):
            states.update(disk.outcomes())
            if name == "fsync":
                synced.append(os.fstat(target).st_size)
                if len(synced) - 1 != without_sync:
                    disk.sync(target)
                return True

        with before_each_operation(observe):
            scenario.save(live, NEW)
        final = set(disk.outcomes())
    for number, state in enumerate(states | final):
        folder = tmp_path / f"cut-{number}"
        folder.mkdir()
        for name, content in state:
            (folder / name).write_bytes(content)
        try:
            with warnings.catch_warnings():  # Even a state file that must be worked around counts.
                warnings.simplefilter("error")
                version = read_version(scenario.path(folder) or folder / "none")
        except (CheckpointError, checkpoint.CheckpointWarning, ValueError):
            return False, synced
        if state in final and version != NEW:
            return False, synced
    return True, synced


@EACH
def test_a_power_cut_loses_nothing(scenario, tmp_path):
    assert survives_power_cuts(scenario, tmp_path)[0]


@pytest.mark.parametrize(
    "scenario",
    [s for s in SCENARIOS if s.name in ("1-to-1", "3-to-1", "v1", "1-to-1-without-links")],
    ids=repr,
)
def test_each_fsync_is_needed(scenario, tmp_path):
    with_every_sync, sizes = survives_power_cuts(scenario, tmp_path)
    assert with_every_sync
    spare = [i for i in range(len(sizes)) if survives_power_cuts(scenario, tmp_path / str(i), i)[0]]
    assert len(sizes) >= 2 and spare == [i for i, size in enumerate(sizes) if size == 0]


def test_without_durable_nothing_is_synced(tmp_path):
    seen, manager = [], checkpoint.CheckpointManager(model(1), tmp_path / "new", 1)
    with before_each_operation(lambda name, *_: seen.append(name)):
        for number in 1, 1, 2:
            manager.save(number, options=CheckpointOptions(durable=False))
    assert "replace" in seen and "fsync" not in seen


def test_a_reader_gets_one_save_wherever_a_writer_comes_between(prefix):
    for stop in range(4):
        model(OLD).write(prefix, CheckpointOptions(max_shard_size=9000))
        count = itertools.count()

        def overwrite(*_, stop=stop, count=count):
            if next(count) == stop:
                model(NEW).write(prefix, CheckpointOptions(max_shard_size=9000))

        with before_each_operation(overwrite):
            assert read_version(prefix) == NEW


def test_a_save_spares_a_live_writers_files(tmp_path):
    def other_save(*_):
        python("-c", f"from tests.crashes import *; model(5).write({str(tmp_path / 'c')!r})")

    model(NEW).write(tmp_path / "c", CheckpointOptions(progress=other_save))
    assert read_version(tmp_path / "c") == NEW and len(os.listdir(tmp_path)) == 2


def test_real_kills(tmp_path):
    command = [sys.executable, "-m", "tests.kill_trials", "60", str(tmp_path)]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    # Kills that all came between two saves would prove nothing.
    assert "60 kills, 0 lost" in printed and "; 0 left files in staging" not in printed


@pytest.mark.parametrize("writer", ["overwrite", "manager"])
def test_a_reader_against_two_writers(writer, tmp_path):
    path, seen = kill_trials.WRITERS[writer][1](tmp_path), set()
    kill_trials.WRITERS[writer][0](tmp_path, 0)
    program = "import sys; from tests.kill_trials import *\n"
    program += f"write, folder = WRITERS[{writer!r}][0], Path({str(tmp_path)!r})\n"
    program += "for n in range(int(sys.argv[1]), 120, 2): write(folder, n)"
    writers = [subprocess.Popen([sys.executable, "-c", program, i], cwd=ROOT) for i in "12"]
    try:
        while any(process.poll() is None for process in writers):
            seen.add(kill_trials.restored_version(path))
    finally:
        codes = [process.wait() for process in writers]
    assert codes == [0, 0] and len(seen) > 3
    indexes = sorted(name for name in os.listdir(tmp_path) if name.endswith(".index"))
    if writer == "manager":  # Nothing is orphaned.
        listed = checkpoint.get_checkpoint_state(tmp_path).all_model_checkpoint_paths
        assert (
            indexes == sorted(os.path.basename(p) + ".index" for p in listed) and len(listed) == 2
        )


def test_a_file_cut_in_place_during_a_restore_is_an_error_and_no_crash(prefix):
    program = f"""
import os, subprocess, numpy as np, checkpoint
root, data = checkpoint.Checkpoint(a=np.ones(10**7)), {prefix!r} + ".data-00000-of-00001"
for _ in range(5):
    root.write({prefix!r}, checkpoint.CheckpointOptions(durable=False))
    cutter = subprocess.Popen(["sh", "-c", f"sleep 0.1; : > {{data}}"])
    try:
        while True:
            root.read({prefix!r})
    except checkpoint.CorruptCheckpointError as error:
        assert "cut short" in str(error) or "empty" in str(error), error
    cutter.wait()
"""
    python("-c", program)


def test_a_file_cut_after_it_was_opened(prefix):
    reader = checkpoint.load_checkpoint(checkpoint.save_tensors(prefix, {"a": np.ones(10**7)}))
    os.truncate(prefix + ".data-00000-of-00001", 100)
    with pytest.raises(checkpoint.CorruptCheckpointError, match="cut short"):
        reader.get_tensor("a")
