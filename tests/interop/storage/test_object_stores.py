"""What is particular to object stores and web servers: requests, uploads and failures."""

import contextlib
import json
import threading
import time
import tracemalloc
from unittest import mock

import attrs
import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointOptions
from checkpoint.cli.commands import main
from checkpoint.opening.opener import open_source
from checkpoint.storage import WriteFile, s3_upload, spool, storage_for, system, uploads
from checkpoint.storage.remote import RemoteStorage
from tests.helpers import VALUE, python
from tests.interop.servers import SeaweedFS
from tests.interop.storage.proxy import proxy_for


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
    with s3.requests() as seen, pytest.raises(SystemExit, match="^0$"):
        main([*flags, "ls", prefix])
    fetched = [path for method, path in seen if method == "GET" and "list-type" not in path]
    assert fetched == ["/bucket/many/c.index"] and "10,001 tensors" in capsys.readouterr().out


def test_storage_options_go_before_or_after_the_command(s3, capsys):
    prefix = Checkpoint(w=np.ones(3)).write("s3://bucket/flags/c", s3.options)
    login = ["--storage-option", "key=dummy", "--storage-option", "secret=dummy"]
    rest = [f"--storage-option=endpoint_url={s3.endpoint}", "--storage-option=anon=False"]
    with pytest.raises(SystemExit, match="^0$"):
        main([*rest, "verify", prefix, "--json", *login])
    assert json.loads(capsys.readouterr().out)["tensors"] == 2
    with pytest.raises(SystemExit, match="^2$"):
        main(["ls", "nowhere", "--storage-option", "hunter2"])
    assert "NAME=VALUE" in (message := capsys.readouterr().err) and "hunter2" not in message


def test_a_read_asks_only_for_the_shards_that_it_needs(s3):
    tensors = {f"t{i:02}": np.full(100, i) for i in range(20)}
    sharded = attrs.evolve(s3.options, max_shard_size=800)
    prefix = checkpoint.save_tensors("s3://bucket/shards/c", tensors, options=sharded)
    with s3.requests() as seen:
        assert checkpoint.load_variable(prefix, "t07", s3.options)[0] == 7
    assert {path[-14:-9] for _, path in seen if ".data-" in path} == {"00000", "00007"}


def test_memory_is_bounded(seaweed):
    root = Checkpoint(w=np.ones(35 * 10**6))  # 280 MB
    small_shards = attrs.evolve(seaweed.options, max_shard_size=4 * 10**6)
    root.write("s3://bucket/memory/shards", small_shards)
    for call, name, limit in (
        (root.write, "c", 200e6),
        (root.read, "c", 200e6),
        (root.read, "shards", 200e6),
    ):
        tracemalloc.start()
        try:
            call(f"s3://bucket/memory/{name}", seaweed.options)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < limit and root.w.all()
        root.w[...] = 0


def test_parts_grow_so_that_their_number_stays_within_the_limit(s3, prefix, monkeypatch):
    monkeypatch.setattr(uploads, "PLANNED_PARTS", 2)
    source = checkpoint.save_tensors(prefix, {f"t{i}": np.ones(10**6) for i in range(10)})
    for name in "c", "c.npz", "c.pt", "c.safetensors":  # A conversion reads tensors as it goes.
        with s3.requests() as seen:
            checkpoint.convert(source, f"s3://bucket/parts/{name}", options=s3.options)
        assert 2 <= sum("partNumber" in path for _, path in seen) <= 3


def test_a_web_server_is_never_written_and_its_certificate_is_checked(web):
    Checkpoint(w=np.ones(3)).write("s3://bucket/public/c", web.options)
    url = f"{web.endpoint}/bucket/public/c"
    with pytest.raises(PermissionError, match="can only be read"):
        Checkpoint(w=np.zeros(3)).write(url, web.web_options)
    with pytest.raises(checkpoint.StorageError, match="certificate"):
        checkpoint.list_variables(url)


def test_wrong_credentials_are_not_taken_for_an_empty_folder(seaweed):
    Checkpoint(w=np.ones(3)).save("s3://bucket/private/c", seaweed.options)
    wrong = CheckpointOptions(storage_options=seaweed.settings | {"secret": "wrong"})
    manager = checkpoint.CheckpointManager(Checkpoint(), "s3://bucket/private", 1, options=wrong)
    with pytest.raises(PermissionError, match="cannot read s3://bucket/private"):
        manager.restore_or_initialize()


def test_a_server_that_is_killed_mid_upload(tmp_path):
    with SeaweedFS(tmp_path).running() as server:
        server.fs.retries = 1
        prefix = Checkpoint(w=np.ones(10**7)).write("s3://bucket/c", server.options)

        def kill(done, total):
            if done > total / 2 and server.process.poll() is None:
                assert server.fs.call_s3("list_multipart_uploads", Bucket="bucket")["Uploads"]
                server.kill()

        newer = Checkpoint(w=np.full(10**7, 2.0))
        with pytest.raises(checkpoint.StorageError, match="cannot write s3://bucket/c"):
            newer.write(prefix, attrs.evolve(server.options, progress=kill))
        for folder in "s3://bucket", f"{server.endpoint}/bucket":  # It is not taken for empty.
            with pytest.raises(checkpoint.StorageError, match="connect"):
                checkpoint.latest_checkpoint(
                    folder, options=server.options if "s3:" in folder else None
                )
        server.start()
        assert (checkpoint.load_variable(prefix, "w" + VALUE, server.options) == 1).all()
        deadline = time.monotonic() + 60
        while True:  # For a while after a restart, SeaweedFS may have no volume to write to.
            try:
                newer.write(prefix, server.options)
                break
            except checkpoint.StorageError as error:
                assert "internal error" in str(error) and time.monotonic() < deadline
                time.sleep(1)
        assert (checkpoint.load_variable(prefix, "w" + VALUE, server.options) == 2).all()


@pytest.mark.parametrize(
    "name, late_put", [("c", 0), ("c", 1), ("m.safetensors.index.json", 0)], ids=str
)
def test_an_index_that_arrives_after_its_put_timed_out(s3, prefix, name, late_put):
    target, put, puts = f"s3://bucket/late{late_put}/{name}", s3_upload._put_if_unchanged, []

    def upload(value):
        source = checkpoint.save_tensors(prefix, {"w": [value]})
        checkpoint.convert(source, target, options=s3.options)

    def timing_out(fs, path, data):
        if ".index" in path:
            puts.append((fs, path, data))
            if len(puts) > late_put:
                raise TimeoutError
        put(fs, path, data)

    upload(1)
    refused = pytest.raises(checkpoint.StorageError, match=f"cannot write {target}: TimeoutError")
    with mock.patch.object(s3_upload, "_put_if_unchanged", timing_out), refused:
        upload(2)
    put(*puts[-1])
    assert checkpoint.diff(prefix, target, s3.options) == []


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
    with open_source("s3://bucket/w.safetensors", s3.options) as source:
        upload(2)
        with pytest.raises(checkpoint.StorageError, match="replaced"):
            source.read("w")


def test_a_small_file_that_is_replaced_is_never_cut_to_its_old_size(s3):
    storage, path = storage_for("s3://", s3.options), "s3://bucket/replaced"
    storage.write_bytes(path, b"old")
    opened = storage.open(path)
    storage.write_bytes(path, b"new and longer")
    with pytest.raises(checkpoint.StorageError, match="replaced"):
        opened.read(0, 3)
    with mock.patch.object(storage, "open", return_value=opened):
        assert storage.read_bytes(path, 100) == b"new and longer"


def test_a_background_save_is_finished_at_exit(s3):
    settings = s3.settings | {"endpoint_url": f"http://localhost:{s3.port}"}  # A name to look up.
    program = f"""
import time
from checkpoint import *
slowly = lambda *_: time.sleep(0.5)
options = CheckpointOptions(storage_options={settings}, enable_async=True, progress=slowly)
Checkpoint(n=7).write("s3://bucket/at-exit/c", options)
"""
    python("-c", program)
    assert checkpoint.load_variable("s3://bucket/at-exit/c", "n" + VALUE, s3.options) == 7


def test_a_merge_into_another_spelling_of_an_input(s3):
    parts = [checkpoint.save_tensors(f"memory://parts/{name}", {name: 1}) for name in "ab"]
    with pytest.raises(ValueError, match="one storage"):
        checkpoint.merge_checkpoints(parts, "s3://bucket/merged", options=s3.options)
    merged = checkpoint.merge_checkpoints(parts, "MEMORY:///parts/a")
    assert checkpoint.list_variables(merged) == [("a", []), ("b", [])]


def test_doubled_slashes_name_the_same_folder(s3):
    manager = checkpoint.CheckpointManager(
        Checkpoint(n=1), "s3://bucket//slashes//", 1, options=s3.options
    )
    assert [manager.save(), manager.save()][1] == "s3://bucket/slashes/ckpt-2"
    latest = checkpoint.latest_checkpoint("S3://bucket/slashes//", options=s3.options)
    assert latest == manager.restore_or_initialize() and len(s3.fs.ls("bucket/slashes")) == 4


def test_a_missing_bucket_is_no_first_run(s3):
    manager = checkpoint.CheckpointManager(Checkpoint(n=1), "s3://typo/run", 1, options=s3.options)
    for call in manager.restore_or_initialize, manager.save:
        with pytest.raises(checkpoint.StorageError, match="the bucket does not exist"):
            call()


def test_a_restore_downloads_once_and_without_room_twice(s3, monkeypatch):
    values = {"c": np.arange(3e6), "f": np.ones((900, 900), order="F"), "small": np.ones(3)}
    prefix, fetch, sizes = (
        Checkpoint(**values).write("s3://bucket/once/c", s3.options),
        RemoteStorage.fetch,
        [],
    )

    def counting(*arguments, **keywords):
        sizes.append(len(data := fetch(*arguments, **keywords)))
        return data

    monkeypatch.setattr(RemoteStorage, "fetch", counting)
    monkeypatch.setattr(system, "is_in_memory", lambda _: False)
    for times in 1, 2:
        fresh = {name: np.zeros_like(each) for name, each in values.items()}
        sizes.clear()
        Checkpoint(**fresh).read(prefix, s3.options)
        assert all(np.array_equal(fresh[name], values[name]) for name in values)
        assert sum(sizes) == pytest.approx(times * sum(v.nbytes for v in values.values()), rel=0.01)
        monkeypatch.setattr(spool, "_LEAVE_FREE", 1 << 60)


def test_parts_are_on_their_way_side_by_side(s3):
    together = threading.Barrier(3, timeout=20)

    def wait_for_the_others(method, path, forward):
        if "partNumber" in path:
            together.wait()

    with proxy_for(s3) as proxy:
        proxy.rule = wait_for_the_others
        options = CheckpointOptions(storage_options=s3.settings | {"endpoint_url": proxy.endpoint})
        checkpoint.save_tensors("s3://bucket/together/c", {"w": np.arange(3e6)}, options=options)
    assert checkpoint.load_variable("s3://bucket/together/c", "w", s3.options)[-1] == 3e6 - 1


@pytest.mark.parametrize("kind", ["s3", "gs"])
def test_an_incremental_save_copies_inside_the_store(kind, request, monkeypatch):
    server, sent = request.getfixturevalue(kind), []
    options, store = attrs.evolve(server.options, incremental=True), WriteFile.store
    run = Checkpoint(base=np.arange(1e5), head=np.zeros(9))
    manager = checkpoint.CheckpointManager(run, f"{kind}://bucket/shared", 1, options=options)
    manager.save()
    monkeypatch.setattr(
        WriteFile, "store", lambda f, at, p: sent.extend(map(len, p)) or store(f, at, p)
    )
    for _ in range(3):
        run.head += 1
        last = manager.save()
    assert 0 < sum(sent) < 3000 and manager.checkpoints == [last]
    found = checkpoint.load(last, options=server.options)
    assert found["base"][-1] == 1e5 - 1 and found["head"][0] == 3


@pytest.mark.parametrize("kind", ["s3", "gs"])
def test_an_incremental_save_in_a_store_shares_only_with_its_series(kind, request, monkeypatch):
    server, sent = request.getfixturevalue(kind), []
    options, store = attrs.evolve(server.options, incremental=True), WriteFile.store
    monkeypatch.setattr(
        WriteFile, "store", lambda f, at, p: sent.extend(map(len, p)) or store(f, at, p)
    )

    def uploads_the_base(save):
        sent.clear()
        save()
        return sum(sent) >= 800_000

    def manager():
        run = Checkpoint(base=np.arange(1e5), head=np.zeros(9))
        return checkpoint.CheckpointManager(run, f"{kind}://bucket/series", 3, options=options)

    assert uploads_the_base(manager().save)
    assert uploads_the_base(lambda: manager().save(7))
    (resumed := manager()).restore_or_initialize()
    assert not uploads_the_base(resumed.save)
    one, other = (manager().checkpoint for _ in range(2))
    assert uploads_the_base(lambda: one.write(f"{kind}://bucket/step-1/m", options))
    assert uploads_the_base(lambda: other.write(f"{kind}://bucket/step-2/m", options))
    assert not uploads_the_base(lambda: one.write(f"{kind}://bucket/step-3/m", options))
