"""A manager whose mirror is on a real S3 server, and pruning there."""

import json
import shutil
import time

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, CheckpointWarning
from tests.helpers import VALUE, python
from tests.interop.servers import SeaweedFS
from tests.runs.live_run import prune_beside_a_live_run


def start(folder, mirror, options, size=2, **settings):
    root = Checkpoint(w=np.zeros(size), mask=np.full(2, -np.inf))
    return CheckpointManager(root, folder, 1, mirror=mirror, options=options, **settings)


def save(manager, value, **how):
    manager.checkpoint.w[...] = value
    manager.save(**how)


def numbers(names):
    return sorted(int(n.rpartition("-")[2][:-6]) for n in map(str, names) if n.endswith(".index"))


def in_bucket(server, mirror):
    return numbers(server.fs.ls(mirror, refresh=True))


@pytest.mark.parametrize("server", ["s3", "seaweed"])
def test_copies_rotate_and_a_run_goes_on_without_its_disk(server, request, tmp_path):
    server, folder, mirror = request.getfixturevalue(server), tmp_path / "run", "s3://bucket/mirror"
    settings = {"size": 1_500_000, "keep_every": 4}  # A copy has several parts.
    manager = start(folder, mirror, server.options, keep_best=1, **settings)
    assert manager.restore_or_initialize() is None
    for step in range(1, 7):
        save(manager, step, metric=abs(step - 2), notes={"step": step})
    with pytest.warns(CheckpointWarning, match="w turned"):
        save(manager, np.nan)
    save(manager, np.nan)
    save(manager, np.nan)
    manager.sync()
    assert numbers(folder.iterdir()) == in_bucket(server, mirror) == [2, 4, 6, 8, 9]
    assert len(server.fs.ls(mirror, refresh=True)) == 2 * 5 + 2

    shutil.rmtree(folder)
    with pytest.raises(checkpoint.UsageError, match=f"{mirror}/ckpt-2 is from an earlier run"):
        start(folder, mirror, server.options, **settings).save(2)
    manager = start(folder, mirror, server.options, **settings)
    with pytest.warns(CheckpointWarning, match=f"last_finite_checkpoint is {mirror}/ckpt-6"):
        assert manager.restore_or_initialize() == f"{mirror}/ckpt-9"
    assert manager.best_checkpoint == f"{mirror}/ckpt-2"
    assert [record.notes for record in manager.history[:3]] == [{"step": n} for n in (2, 4, 6)]
    manager.checkpoint.restore(manager.last_finite_checkpoint, server.options)
    assert (manager.checkpoint.w == 6).all()
    assert manager.save() == f"{folder}/ckpt-7"
    manager.sync()
    assert in_bucket(server, mirror) == [2, 4, 7, 8]


def test_a_server_that_is_killed_and_started_again(tmp_path):
    folder, mirror = tmp_path / "run", "s3://bucket/mirror"
    (tmp_path / "server").mkdir()
    with SeaweedFS(tmp_path / "server").running() as server:
        server.fs.retries = 1
        manager = start(folder, mirror, server.options, size=1_500_000, keep_every=2)
        save(manager, 1)
        manager.sync()
        save(manager, 2)
        server.kill()  # The copy is under way.
        save(manager, 3)
        save(manager, 4)
        with pytest.raises(checkpoint.StorageError, match=mirror):
            manager.sync()
        assert numbers(folder.iterdir()) == [2, 3, 4]
        server.start()
        deadline = time.monotonic() + 60
        while True:  # For a while after a restart, SeaweedFS may have no volume to write to.
            try:
                manager.sync()
                break
            except checkpoint.StorageError as error:
                assert "internal error" in str(error) and time.monotonic() < deadline
                time.sleep(1)
        assert numbers(folder.iterdir()) == in_bucket(server, mirror) == [2, 4]
        for n in 2, 4:
            copy = checkpoint.load_variable(f"{mirror}/ckpt-{n}", "w" + VALUE, server.options)
            assert (copy == n).all()


PROGRAM = """
import json, sys
import numpy as np
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions

folder, mirror, settings, in_background = json.loads(sys.argv[1])
options = CheckpointOptions(storage_options=settings, enable_async=in_background)
manager = CheckpointManager(Checkpoint(w=np.ones(3)), folder, 1, mirror=mirror, options=options)
manager.save()
manager.save()
"""


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("secret", ["dummy", "not-the-secret"])
def test_the_exit_status_tells_of_the_last_copy(seaweed, tmp_path, secret, in_background):
    mirror, settings = f"s3://bucket/{tmp_path.name}", seaweed.settings | {"secret": secret}
    arguments = json.dumps([str(tmp_path), mirror, settings, in_background])
    done = python("-c", PROGRAM, arguments, check=False)
    if secret == "dummy":
        assert (done.returncode, done.stderr) == (0, "")
        assert numbers(tmp_path.iterdir()) == in_bucket(seaweed, mirror) == [2]
        written = list(seaweed.fs.cat(seaweed.fs.ls(mirror, refresh=True)).values())
    else:
        assert done.returncode == 1 and f"the background save of {mirror} failed" in done.stderr
        assert numbers(tmp_path.iterdir()) == [1, 2]
        written = [done.stderr.encode()]
    written += [path.read_bytes() for path in tmp_path.iterdir()]
    assert not any(word.encode() in data for data in written for word in ("dummy", secret))


def test_wrong_credentials_are_not_taken_for_an_empty_mirror(seaweed, tmp_path):
    wrong = CheckpointOptions(storage_options=seaweed.settings | {"secret": "not-the-secret"})
    with pytest.raises(PermissionError, match="cannot read s3://bucket/locked") as raised:
        start(tmp_path, "s3://bucket/locked", wrong).restore_or_initialize()
    assert "not-the-secret" not in str(raised.value)


def test_pruning_beside_a_live_run(seaweed, ckpt):
    settings = {name: seaweed.settings[name] for name in ("endpoint_url", "key", "secret")}
    prune_beside_a_live_run(ckpt, "s3://bucket/pruned", None, settings, 24)
