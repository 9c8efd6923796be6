"""One contract for every backend."""

import itertools
import time
from typing import NamedTuple

import attrs
import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from checkpoint.storage import storage_for
from tests.helpers import VALUE

WRITABLE = ["local", "s3", "seaweed", "gs"]
_names = itertools.count()


class Place(NamedTuple):
    folder: str
    options: CheckpointOptions


def places(request, tmp_path):
    """A new folder with an awkward name: how to write to it, and how to read it."""
    if request.param == "local":
        return [Place(str(tmp_path / "lr[0.1] é"), CheckpointOptions())] * 2
    server, path = request.getfixturevalue(request.param), f"bucket/{next(_names)}/lr[0.1] é"
    place = Place(f"{server.scheme}://{path}", server.options)
    if request.param == "web":
        return place, Place(f"{server.endpoint}/{path}", server.web_options)
    return place, place


@pytest.fixture(params=WRITABLE)
def place(request, tmp_path):
    return places(request, tmp_path)[0]


@pytest.fixture(params=[*WRITABLE, "web"])
def both_ways(request, tmp_path):
    return places(request, tmp_path)


def test_reading(both_ways):
    (written, writing), (folder, options) = both_ways
    big = np.random.default_rng(0).random((3000, 1000))
    sharded = attrs.evolve(writing, max_shard_size=10**7)
    Checkpoint(big=big, small=np.arange(3), note="é").save(f"{written}/c", sharded)
    assert checkpoint.latest_checkpoint(folder, options=options) == f"{folder}/c-1"
    for path in folder, f"{folder}/c-1", f"{folder}/c-1.index":
        root = Checkpoint(big=np.zeros_like(big, order="F"), small=np.zeros(3, int), note="")
        root.restore(path, options).assert_consumed()
        assert np.array_equal(root.big, big) and (root.small[2], root.note) == (2, "é")
    with checkpoint.load_checkpoint(folder, options=options) as reader:
        assert np.array_equal(reader.get_slice("big" + VALUE, np.s_[1200:1300]), big[1200:1300])
    with pytest.raises(checkpoint.CheckpointNotFoundError, match="no checkpoint at"):
        root.read(f"{folder}/c-2", options)


def test_damage_changes_nothing(both_ways):
    (written, writing), (folder, options) = both_ways
    Checkpoint(a=np.ones(3), b=np.ones(10**6)).write(f"{written}/c", writing)
    storage, data = storage_for(written, writing), f"{written}/c.data-00000-of-00001"
    whole = storage.read_bytes(data, 10**8)
    root = Checkpoint(a=np.zeros(3), b=np.zeros(10**6))
    damaged = whole[: 10**6] + b"damage" + whole[10**6 + 6 :]
    for content, cause in (damaged, "checksum"), (whole[:-9], "bytes"), (None, "is missing"):
        storage.remove(data)
        if content:
            storage.write_bytes(data, content)
        with pytest.raises(checkpoint.CheckpointError, match=cause):
            root.read(f"{folder}/c", options)
        assert not root.a.any() and not root.b.any()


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


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_one_file_takes_the_place_of_a_prefix(place, format):
    folder, options = place
    big = np.random.default_rng(0).random(3 * 10**6)
    Checkpoint(n=1).write(f"{folder}/c", options)
    checkpoint.save({"big": big, "n": 2}, f"{folder}/c", options, format=format)
    assert storage_for(folder, options).names_in(folder) == ["c"]
    loaded = checkpoint.load(f"{folder}/c", mmap=True, options=options)
    assert loaded["n"] == 2 and np.array_equal(loaded["big"], big)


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
