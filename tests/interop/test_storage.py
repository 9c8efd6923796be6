"""One contract for every backend, and what is particular to a real S3 server and a web server."""

import contextlib
import itertools
import os
import re
import socket
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from checkpoint.cli.commands import main
from checkpoint.storage import storage_for
from checkpoint.storage.remote import RemoteStorage
from checkpoint.surgery.contents import open_any
from tests.helpers import VALUE
from tests.interop.ranks import free_port

_names = itertools.count()


class Server:
    def __init__(self, log):
        self.port, self.log = free_port(), log
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        with open(log, "w") as output:
            self.process = subprocess.Popen(command, stderr=output, stdout=output)
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.settings = {"endpoint_url": self.endpoint, "key": "dummy", "secret": "dummy"}
        self.settings["config_kwargs"] = {"retries": {"max_attempts": 0}, "read_timeout": 20}
        self.options = CheckpointOptions(storage_options=self.settings)
        for _ in range(600):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                break
            time.sleep(0.1)
        self.fs = storage_for("s3://", self.options).fs
        self.fs.mkdir("bucket")

    @contextlib.contextmanager
    def requests(self):
        seen, start = [], len(self.log.read_text())
        yield seen
        seen += re.findall(r"(GET|HEAD|PUT|POST|DELETE) (\S+)", self.log.read_text()[start:])


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3") / "log")
    yield server
    server.process.kill()
    server.process.wait()


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    """A new folder with an awkward name, and the options that reach it."""
    if request.param == "local":
        return str(tmp_path / "lr[0.1] é"), CheckpointOptions()
    return f"s3://bucket/{next(_names)}/lr[0.1] é", request.getfixturevalue("s3").options


def test_the_storage_interface(place):
    folder, options = place
    storage, path = storage_for(folder, options), f"{folder}/a[1]"
    assert (storage.names_in(folder), storage.is_file(path), storage.is_folder(folder)) == (
        [],
        False,
        False,
    )
    with pytest.raises(FileNotFoundError):
        storage.open(path)
    storage.make_folder(folder)
    with storage.create(path) as file:
        file.write(0, b"abc", memoryview(b"def"))
    storage.copy(path, f"{folder}/b")
    storage.write_bytes(f"{folder}/empty", b"")
    opened, buffer = storage.open(path), bytearray(2)
    opened.read_into(4, memoryview(buffer))
    assert (opened.size, opened.read(1, 2), buffer, opened.replaced()) == (6, b"bc", b"ef", False)
    assert storage.is_folder(folder) and abs(storage.modified(path) - time.time()) < 600
    storage.remove(path)
    storage.remove(path)
    assert opened.replaced() and sorted(storage.names_in(folder)) == ["b", "empty"]


def test_overwriting_merging_and_converting(place):
    folder, options = place
    big = np.random.default_rng(0).random(5 * 10**6)  # Three parts of an upload.
    for n in 1, 2:
        Checkpoint(big=big * n, n=n).write(f"{folder}/c", options)
    assert sorted(storage_for(folder, options).names_in(folder)) == [
        "c.data-00000-of-00001",
        "c.index",
    ]
    root = Checkpoint(big=big * 0, n=0)
    root.read(folder, options).assert_consumed()
    assert root.n == 2 and np.array_equal(root.big, big * 2)
    parts = [
        checkpoint.save_tensors(f"{folder}/{name}", {name: [1]}, options=options) for name in "ab"
    ]
    merged = checkpoint.merge_checkpoints(parts, f"{folder}/m", options=options)
    for name, format in ("m.npz", None), ("m.safetensors", None), ("m1", "v1"):
        checkpoint.convert(merged, f"{folder}/{name}", format, options=options)
        assert checkpoint.diff(merged, f"{folder}/{name}", options) == []


def test_a_manager_trains_rotates_and_resumes(place):
    folder, options = place
    for losses in (5, 1, 3), (4, 6):
        run = Checkpoint(w=np.zeros(2))
        manager = CheckpointManager(run, folder, 1, keep_best=1, options=options)
        manager.restore_or_initialize()
        for loss in losses:
            run.w += 1
            manager.save(metric=loss)
    assert run.w[0] == 5 and manager.checkpoints == [f"{folder}/ckpt-2", f"{folder}/ckpt-5"]
    assert len(storage_for(folder, options).names_in(folder)) == 6


def test_an_overwrite_is_whole_before_each_change_to_the_bucket(s3):
    prefix, seen = "s3://bucket/steps/c", []
    checkpoint.save_tensors(prefix, {"a": 1, "b": 1}, options=s3.options)

    def looking(method):
        def wrapper(*args):
            seen.append(
                [int(v) for v in checkpoint.restore_tensors(prefix, options=s3.options).values()]
            )
            return method(*args)

        return wrapper

    with contextlib.ExitStack() as patches:
        for name in "create", "copy", "remove":
            method = looking(getattr(RemoteStorage, name))
            patches.enter_context(mock.patch.object(RemoteStorage, name, method))
        checkpoint.save_tensors(prefix, {"a": 2, "b": 2}, options=s3.options)
    assert seen == [[1, 1]] * 3 + [[2, 2]] * 4


def test_requests_of_ls_and_of_many_small_variables(s3, capsys):
    prefix = Checkpoint(v=[np.full(64, i, "f4") for i in range(10_000)]).write(
        "s3://bucket/many/c", s3.options
    )
    root = Checkpoint(v=[np.zeros(64, "f4") for _ in range(10_000)])
    with s3.requests() as seen:
        root.read(prefix, s3.options)
    assert root.v[-1][0] == 9999 and 2 < len(seen) < 50
    flags = [
        f"--storage-option={name}={s3.settings[name]}" for name in ("endpoint_url", "key", "secret")
    ]
    with s3.requests() as seen, pytest.raises(SystemExit, match="0"):
        main([*flags, "ls", prefix])
    fetched = [path for method, path in seen if method == "GET" and "list-type" not in path]
    assert fetched == ["/bucket/many/c.index"] and "10,001 tensors" in capsys.readouterr().out


def test_a_web_server_is_read_and_never_written(s3):
    options = CheckpointOptions(
        storage_options=s3.settings | {"s3_additional_kwargs": {"ACL": "public-read"}}
    )
    big = np.arange(10**6)
    Checkpoint(big=big).save("s3://bucket/public/c", options)
    for url in f"{s3.endpoint}/bucket/public/c-1", f"{s3.endpoint}/bucket/public":
        assert np.array_equal(checkpoint.load_variable(url, "big" + VALUE), big)
    with pytest.raises(PermissionError, match="can only be read"):
        Checkpoint(big=big).write(f"{s3.endpoint}/bucket/public/c-1")


def test_a_server_that_is_killed_mid_upload(tmp_path):
    """Its objects live in its memory, so the last look at them is taken just before it dies."""
    server, prefix, last = Server(tmp_path / "log"), "s3://bucket/c", []
    server.fs.retries = 1
    try:
        Checkpoint(w=np.ones(3)).write(prefix, server.options)

        def kill(done, total):
            if done > total / 2 and not last:
                last.append(checkpoint.load_variable(prefix, "w" + VALUE, server.options).tolist())
                assert server.fs.call_s3("list_multipart_uploads", Bucket="bucket")["Uploads"]
                os.kill(server.process.pid, 9)

        options = CheckpointOptions(storage_options=server.settings, progress=kill)
        with pytest.raises(checkpoint.StorageError, match="cannot write s3://bucket/c"):
            Checkpoint(w=np.zeros(10**7)).write(prefix, options)
        assert last == [[1, 1, 1]]
    finally:
        server.process.kill()
        server.process.wait()


def test_an_interrupted_upload_is_aborted(s3):
    prefix = Checkpoint(w=np.ones(3)).write("s3://bucket/interrupted/c", s3.options)

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Checkpoint(w=np.zeros(10**7)).write(
            prefix, CheckpointOptions(storage_options=s3.settings, progress=interrupt)
        )
    assert not s3.fs.call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads")
    assert checkpoint.load_variable(prefix, "w" + VALUE, s3.options).sum() == 3
    assert len(s3.fs.ls("bucket/interrupted")) == 2


def test_safetensors_replaced_during_a_read_is_an_error(s3, prefix):
    def upload(value):
        source = checkpoint.save_tensors(prefix, {"w": np.full(10**6, value)})
        checkpoint.convert(source, "s3://bucket/w.safetensors", options=s3.options)

    upload(1)
    with open_any("s3://bucket/w.safetensors", s3.options) as source:
        upload(2)
        with pytest.raises(checkpoint.StorageError, match="replaced"):
            source.read("w")
