"""Errors from the file system lose nothing, and are never taken for the absence of a file."""

import contextlib
import errno
import itertools
import json
import ntpath
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, StorageError
from checkpoint.storage import LocalStorage, local, pathnames, system
from tests import crashes
from tests.api.test_costs import calls_made_by
from tests.helpers import QUICK, continuing, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="models Linux's file operations")
READS = ["stat", "lstat", "fstat", "listdir", "pread", "preadv", "read", "readlink", "chmod"]
FAST = CheckpointOptions(durable=False)


def manager_of(folder, version=0, options=None):
    root = Checkpoint(w=np.full(3, version))
    return continuing(CheckpointManager(root, folder, 1, keep_best=1, options=options))


def check_faults(failing_at, new_folder, options=None, stride=1, code=None):
    """Fail each operation in turn, in a folder whose best save is 1 and whose last is 2.

    With a `stride`, only one operation in that many fails. Returns the number of errors raised,
    each of which must have the errno `code`, if that is given.
    """

    def resumed(folder):
        manager = manager_of(folder, options=options)
        assert manager.restore_or_initialize()
        return manager.checkpoint.w[0]

    def resume(manager):
        manager.restore_or_initialize()
        assert manager.checkpoint.w[0] == 2

    def look(manager):
        assert (manager.latest_checkpoint[-1], manager.best_checkpoint[-1]) == ("2", "1")
        assert len(manager.checkpoints) == 2
        assert checkpoint.latest_checkpoint(manager.directory, options=options)[-1] == "2"

    calls = [lambda m: m.save(3, metric=9), lambda m: m.save(2, metric=9), resume, look]
    failures = 0
    for call, saves in zip(calls, [True, True, False, False], strict=True):
        for stop in itertools.count(0, stride):
            manager = manager_of(folder := new_folder(), 3, options)
            allowed = {3} if saves else {2}
            with failing_at(stop) as fired:
                try:
                    call(manager)
                except StorageError as error:
                    assert fired and code in (None, error.errno), error
                    allowed, failures = allowed | {2}, failures + 1
            if not fired:
                break
            assert resumed(folder) in allowed
            manager.checkpoint.w[:] = 4
            manager.save(4, metric=9)
            assert [path[-1] for path in manager.checkpoints] == ["1", "4"] and resumed(folder) == 4
            best = checkpoint.restore_tensors(manager.best_checkpoint, options=options)
            assert best["w/.ATTRIBUTES/VARIABLE_VALUE"][0] == 1
    return failures


def fill(folder, options=None):
    for version in 1, 2:
        manager_of(folder, version, options).save(version, metric=version)
    return folder


@pytest.mark.parametrize("code", ["ESTALE", "ENOSPC", *([] if QUICK else ["EIO", "ETIMEDOUT"])])
def test_an_error_at_each_operation(code, folder_in_memory, monkeypatch):
    monkeypatch.setattr(crashes, "OPERATIONS", crashes.OPERATIONS + READS)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # It can still fail, and takes no time.
    model = fill(folder_in_memory / "model")

    def new_folder():
        shutil.rmtree(folder_in_memory / "run", ignore_errors=True)
        return shutil.copytree(model, folder_in_memory / "run")

    @contextlib.contextmanager
    def failing_at(stop):
        count, fired = itertools.count(), []

        def fail(*_):
            if next(count) == stop:
                fired.append(True)
                raise OSError(getattr(errno, code), code)

        with crashes.before_each_operation(fail):
            yield fired

    assert check_faults(failing_at, new_folder, code=getattr(errno, code)) > 200


def test_a_dangling_link_is_named(tmp_path):
    (tmp_path / "linked").symlink_to(tmp_path / "unmounted" / "run")
    for folder in tmp_path / "linked", tmp_path / "linked" / "deeper":
        with pytest.raises(
            StorageError, match="linked is a link to .*unmounted/run, which does not"
        ):
            manager_of(folder).restore_or_initialize()
    run = fill(tmp_path / "run")
    (run / "latest").symlink_to("gone")
    (run / "checkpoint").unlink()
    assert checkpoint.latest_checkpoint(run).endswith("ckpt-2")
    (data := run / "ckpt-2.data-00000-of-00001").unlink()
    data.symlink_to("../annex/object")
    with pytest.raises(StorageError, match="is a link to ../annex/object") as error:
        manager_of(run).restore_or_initialize()
    assert not isinstance(error.value, FileNotFoundError)


def test_a_manager_finishes_a_rotation_before_it_needs_the_room(tmp_path):
    def new():
        return continuing(CheckpointManager(Checkpoint(w=np.ones(3)), tmp_path, 1))

    def no_room_for_the_state(name, *paths):
        if name == "replace" and paths[1].endswith("/checkpoint"):
            raise OSError(errno.ENOSPC, "No space left")

    new().save(1)
    refused = pytest.raises(StorageError, match="cannot write .*/checkpoint: No space left")
    with crashes.before_each_operation(no_room_for_the_state), refused:
        new().save(2)
    seen = []
    look = CheckpointOptions(
        progress=lambda *_: seen.extend(p.name for p in tmp_path.glob("*.index"))
    )
    new().save(3, options=look)
    assert set(seen) == {"ckpt-2.index"}


@pytest.mark.parametrize("shards", [None, 100])
def test_an_overwrite_keeps_the_mode(shards, tmp_path):
    def save(**how):
        prefix = Checkpoint(w=np.ones(30)).write(tmp_path / "c", CheckpointOptions(**how))
        checkpoint.convert(prefix, tmp_path / "c.npz")

    save()
    for path in tmp_path.iterdir():
        path.chmod(0o640)
    save(max_shard_size=shards)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_a_read_waits_for_a_file_servers_write_lease(prefix):
    holder = """
import fcntl, os, signal, sys
file = os.open(sys.argv[1], os.O_RDWR)
signal.signal(signal.SIGIO, lambda *_: fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK))
fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print("held", flush=True)
sys.stdin.read()
"""
    command = [sys.executable, "-c", holder, Checkpoint(n=1).write(prefix) + ".index"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"held\n"
        Checkpoint(n=0).read(prefix).assert_consumed()


def test_a_lock_that_proves_nothing_does_not_make_a_writer_dead(tmp_path):
    other = "import fcntl, sys, checkpoint; fcntl.flock = lambda *_: None\n"
    other += "checkpoint.Checkpoint(n=1).write(sys.argv[1])"
    meanwhile = CheckpointOptions(progress=lambda *_: python("-c", other, tmp_path / "b"))
    Checkpoint(n=0).read(Checkpoint(n=1).write(tmp_path / "a", meanwhile)).assert_consumed()


def test_another_machines_writer_counts_as_alive_for_an_hour(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "is_on_this_machine", lambda _: False)
    (staging := tmp_path / f".ckpt-staging-{'0' * 16}").mkdir()
    (staging / "owner").write_text("other")
    (staging / "writer").write_text(json.dumps(["another kernel", 1, 1, str(staging)]))
    Checkpoint(n=1).write(tmp_path / "c")
    assert staging.exists()
    for path in staging, *staging.iterdir():
        os.utime(path, (0, 0))
    Checkpoint(n=1).write(tmp_path / "c")
    assert not staging.exists()


@pytest.mark.parametrize("code", [errno.ENOTTY, errno.EIO])
def test_a_mount_on_macos_that_has_no_full_sync(code, tmp_path, monkeypatch):
    refusing = mock.Mock(fcntl=mock.Mock(side_effect=OSError(code, "no")))
    monkeypatch.setattr(system, "fcntl", refusing)
    monkeypatch.setattr(system, "sys", types.SimpleNamespace(platform="darwin"))
    outcome = (
        pytest.raises(OSError, match=rf"Errno {code}\b")
        if code == errno.EIO
        else contextlib.nullcontext()
    )
    with open(tmp_path / "file", "w") as file, outcome:
        system.sync(file.fileno())
    assert refusing.fcntl.called


def test_windows_paths(monkeypatch):
    windows = types.SimpleNamespace(**vars(os) | {"path": ntpath, "sep": "\\"})
    monkeypatch.setattr(pathnames, "os", windows)
    monkeypatch.setattr(local, "os", windows)
    assert pathnames.join("s3://bucket/run", "c") == "s3://bucket/run/c"
    assert pathnames.split("s3://bucket/a\\b") == ("s3://bucket", "a\\b")
    assert pathnames.join("C:\\run", "c") == "C:\\run\\c"
    for call in LocalStorage().make_folder, LocalStorage().names_in:
        with pytest.raises(OSError, match="the drive Z:. does not exist"):
            call("Z:\\run")
    # Everything above the storage joins paths through `pathnames`.
    sources = Path(checkpoint.__file__).parent.glob("*/**/*.py")
    users = {
        p.name for p in sources if p.parent.name != "storage" and "os.path.join(" in p.read_text()
    }
    # These join paths on this machine.
    of_the_trainer = {f"trainer_{name}.py" for name in ("folders", "objects", "saving", "weights")}
    assert users == {"save_plan.py", "orbax_folder.py", *of_the_trainer}


@pytest.mark.parametrize("metric", [None, 1])
def test_keeping_everything_costs_the_same_operations_at_each_save(metric, tmp_path, monkeypatch):
    monkeypatch.setattr(crashes, "OPERATIONS", crashes.OPERATIONS + READS)
    manager, costs = CheckpointManager(Checkpoint(n=1), tmp_path, None, options=FAST), []
    for count in 60, 240:
        for _ in range(count):
            manager.save(metric=metric)
        seen = []
        with crashes.before_each_operation(lambda *call, seen=seen: seen.append(call)):
            manager.save(metric=metric)
        assert ("listdir", str(tmp_path)) not in seen
        costs.append((len(seen), calls_made_by(lambda: manager.save(metric=metric))))
    # The state file names every save, so a little work in memory grows with their number.
    assert costs[0][0] == costs[1][0] and costs[1][1] < 1.5 * costs[0][1]
    assert len(CheckpointManager(Checkpoint(), tmp_path, None).checkpoints) == 304
