"""Stores, web servers and mounts that fail, lag or promise less than a disk."""

import contextlib
import itertools
import os
import subprocess
import sys
import time

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, StorageError
from checkpoint.storage import remote, s3_upload
from tests.helpers import QUICK, VALUE, continuing
from tests.interop.servers import FileTransfer
from tests.interop.storage.proxy import proxy_for
from tests.storage.test_faults import check_faults, fill


def through(proxy, server):
    return CheckpointOptions(storage_options=server.settings | {"endpoint_url": proxy.endpoint})


def test_a_503_at_each_request(seaweed):
    model = fill("s3://bucket/faults/model", seaweed.options)
    files = seaweed.fs.cat(seaweed.fs.ls(model))
    names = itertools.count()

    def new_folder():
        folder = f"bucket/faults/{next(names)}"
        seaweed.fs.pipe({f"{folder}/{os.path.basename(p)}": data for p, data in files.items()})
        return f"s3://{folder}"

    @contextlib.contextmanager
    def failing_at(stop):
        count, fired = itertools.count(), []

        def rule(*request):
            if next(count) == stop:
                fired.append(request)
                return 503

        proxy.rule = rule
        yield fired
        proxy.rule = lambda *_: None

    with proxy_for(seaweed) as proxy:
        stride = 3 if QUICK else 1
        assert check_faults(failing_at, new_folder, through(proxy, seaweed), stride) > 30


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("store", ["s3", "seaweed"])
def test_an_index_put_that_arrives_after_its_retry(store, which, request):
    server, path = request.getfixturevalue(store), f"s3://bucket/late/{which}"
    held, puts = [], itertools.count()

    def hold(method, path, forward):
        if method == "PUT" and path.endswith(".index") and next(puts) == which:
            held.append(forward)
            return "drop"

    with proxy_for(server) as proxy:
        Checkpoint(w=np.ones(3)).write(path, server.options)
        proxy.rule = hold
        Checkpoint(w=np.full(3, 2)).write(path, through(proxy, server))
        Checkpoint(w=np.full(4, 3)).write(path, server.options)
        assert held[0]()[0] == 412
    assert checkpoint.load_variable(path, "w" + VALUE, options=server.options).tolist() == [3] * 4


def test_all_parts_but_the_last_are_one_size(s3, monkeypatch):
    monkeypatch.setattr(s3_upload, "_PART_SIZE", 6 << 20)
    sizes, call = [], s3_upload._Multipart._call

    def record(self, method, *args, **kwargs):
        sizes.extend([len(kwargs["Body"])] if method == "upload_part" else [])
        return call(self, method, *args, **kwargs)

    monkeypatch.setattr(s3_upload._Multipart, "_call", record)
    tensors = {f"w{i}": np.ones(700_001 + 99_999 * i, np.float32) for i in range(6)}
    for name in "c", "c.safetensors":
        sizes.clear()
        source = checkpoint.save_tensors("memory://parts/c", tensors)
        checkpoint.convert(source, f"s3://bucket/parts/{name}", options=s3.options)
        assert len(sizes) == 4 and set(sorted(sizes)[1:]) == {6 << 20}


@pytest.fixture
def site(s3, monkeypatch):
    """A proxy in front of a public folder, `bucket/site`, that holds one save."""
    monkeypatch.setattr(remote, "_RETRY_PAUSES", (0, 0))
    public = s3.settings | {"s3_additional_kwargs": {"ACL": "public-read"}}
    options = CheckpointOptions(storage_options=public)
    continuing(CheckpointManager(Checkpoint(n=7), "s3://bucket/site", 1, options=options)).save(1)
    with proxy_for(s3) as proxy:
        yield proxy


@pytest.mark.parametrize("fault", [503, 429, "drop"])
def test_a_web_read_retries(site, fault):
    count, root = itertools.count(), Checkpoint(n=0)
    site.rule = lambda *_: fault if next(count) % 3 == 0 else None
    root.restore(f"{site.endpoint}/bucket/site").assert_consumed()
    assert root.n == 7
    site.rule = lambda *_: fault
    cause = "disconnected" if fault == "drop" else rf"\b{fault}\b"
    with pytest.raises(StorageError, match=f"cannot read .*/bucket/site/.*{cause}") as error:
        CheckpointManager(root, f"{site.endpoint}/bucket/site", 1).restore_or_initialize()
    assert not isinstance(error.value, FileNotFoundError)


def test_a_query_goes_with_every_request_and_403_is_no_first_run(site):
    site.rule = lambda _, path, __: None if path.endswith("?token=a.b") else 403
    for path in "site", "site/ckpt-1", "site/ckpt-1.index":
        assert (
            checkpoint.load_variable(f"{site.endpoint}/bucket/{path}?token=a.b", "n" + VALUE) == 7
        )
    with pytest.raises(StorageError, match="403"):
        CheckpointManager(
            Checkpoint(n=0), f"{site.endpoint}/bucket/site", 1
        ).restore_or_initialize()


def test_a_scheme_with_a_host_a_login_and_real_folders(tmp_path):
    with FileTransfer(tmp_path).running() as server:
        url = f"ftp://dummy:dummy@127.0.0.1:{server.port}/new/run"
        manager = CheckpointManager(root := Checkpoint(w=np.ones(3)), url, 1)
        manager.save(1)
        for _ in range(2):
            root.w += 1
            manager.save(2)
        CheckpointManager(fresh := Checkpoint(w=np.zeros(3)), url, 1).restore_or_initialize()
    assert fresh.w[0] == 3 == checkpoint.load_variable(tmp_path / "new/run", "w" + VALUE)[0]
    assert len(os.listdir(tmp_path / "new/run")) == 4


def test_an_unknown_store_takes_new_names_and_refuses_an_overwrite():
    class Unknown(MemoryFileSystem):
        protocol, store, pseudo_dirs = "unknown", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("unknown://"))

    fsspec.register_implementation("unknown", Unknown, clobber=True)
    root = Checkpoint(w=np.ones(3))
    manager = CheckpointManager(root, "unknown://run", 1)
    manager.save()
    newest = manager.save()
    root.w += 1
    with pytest.raises(checkpoint.UsageError, match="unknown:// is not known to replace a file"):
        root.write(newest)
    assert checkpoint.load(newest)["w"][0] == 1
    root.write(newest, checkpoint.CheckpointOptions(durable=False))
    assert checkpoint.load(newest)["w"][0] == 2


@contextlib.contextmanager
def rclone_mount(folder, mode):
    mount, behind = folder / "mount", folder / "behind"
    mount.mkdir(), behind.mkdir()
    command = ["rclone", "mount", behind, mount, "--config", os.devnull, "--vfs-cache-mode", mode]
    command += ["--cache-dir", folder / "cache", "--vfs-write-back", "200ms"]
    with subprocess.Popen(command, stderr=sys.stderr) as rclone:
        try:
            while not os.path.ismount(mount):
                assert rclone.poll() is None
                time.sleep(0.05)
            yield mount, behind
        finally:
            subprocess.run(["fusermount3", "-uz", mount], check=False)
            rclone.terminate()


@pytest.mark.parametrize("mode", ["off", "minimal", "writes", "full"])
def test_an_rclone_mount(mode, tmp_path):
    def value_in(folder):
        root = Checkpoint(w=np.zeros(3_000_000), n=0)
        CheckpointManager(root, folder, 2).restore_or_initialize()
        assert (root.w == root.n).all()
        return root.n

    def names_in(folder):  # rclone cannot remove a staging folder that it is still uploading to.
        return sorted(name for name in os.listdir(folder) if not name.startswith(".ckpt-staging"))

    with rclone_mount(tmp_path, mode) as (mount, behind):
        manager = CheckpointManager(root := Checkpoint(w=np.zeros(3_000_000), n=0), mount, 2)
        for root.n, number in enumerate([1, 2, 2, 3, 4], 1):
            root.w[:] = root.n
            options = CheckpointOptions(enable_async=number == 3)
            manager.save(number, options=options)
            manager.sync()
            assert value_in(mount) == root.n
        checkpoint.convert(mount, mount / "w.safetensors", weights_only=True)
        with checkpoint.load_checkpoint(mount / "w.safetensors") as reader:
            deadline = time.monotonic() + 60
            while names_in(behind) != names_in(mount):
                assert time.monotonic() < deadline, os.listdir(behind)
                time.sleep(0.2)
            time.sleep(1)  # The last upload has a name by now, but may not be whole.
            assert (reader.get_tensor("w") == 5).all()  # An upload does not count as a change.
        assert value_in(mount) == value_in(behind) == 5 and len(names_in(mount)) == 7
