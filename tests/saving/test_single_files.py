"""`save` writes one file of another library's format, and `load` takes it back whole."""

import collections
import gzip
import io
import json
import os
import pathlib
import subprocess
import sys
import threading
import zipfile

import ml_dtypes
import numpy as np
import pytest

import checkpoint
from checkpoint import (
    Checkpoint,
    CheckpointError,
    CheckpointOptions,
    CorruptCheckpointError,
    StorageError,
    UnsavableError,
    UsageError,
)
from checkpoint.data import Dataset
from checkpoint.formats.common import notes
from checkpoint.saving import value_file
from tests.api.test_save_and_load import Point, described
from tests.helpers import (
    FIXTURES,
    NUMERIC,
    QUICK,
    Node,
    adam_for,
    dense,
    flip,
    python,
    random_array,
)

FORMATS = ["safetensors", "torch", "npz"]
each_format = pytest.mark.parametrize("format", FORMATS)
FAST = CheckpointOptions(durable=False)
GOLDEN = {
    "safetensors": FIXTURES / "golden" / "notes-v1.safetensors",
    "torch": FIXTURES / "golden" / "notes-v1.pt",
    "npz": FIXTURES / "golden" / "notes-v1.npz",
}


def mixed():
    tied = np.arange(3, dtype=np.float32)
    return {
        "model": collections.OrderedDict([("a.weight", tied), ("b.weight", tied)]),
        "epoch": 3,
        "name": "é",
        "folder": pathlib.Path("a/b"),
        "point": Point(1, np.int16(2)),
        "words": np.array(["a", "bc"]),
        "complex": np.array([1 + 2j]),
        "nibbles": np.array([-8, 7]).astype(ml_dtypes.int4),
    }


def large():
    """These cross the writer's windows, and one is not in the stored order."""
    numbers = np.arange(3_000_000, dtype=np.float32)
    return {"a": numbers, "small": np.arange(3), "b": (numbers + 1).reshape(1000, -1).T}


@pytest.mark.parametrize(
    ("name", "format", "start"),
    [
        ("m.safetensors", None, b'{"'),
        ("M.SAFETENSORS", None, b'{"'),
        ("best", None, b'{"'),
        ("model.ckpt", None, b'{"'),
        ("m.npz", None, b"w.npy"),
        ("m.pt", "safetensors", b'{"'),
        ("m.safetensors", "torch", b"archive/data.pkl"),
        ("best", "npz", b"w.npy"),
    ],
)
def test_exactly_one_file_in_the_format_that_was_asked_for(name, format, start, tmp_path):
    path = checkpoint.save({"w": np.ones(2)}, tmp_path / name, format=format)
    assert path == str(tmp_path / name) and os.listdir(tmp_path) == [name]
    assert start in (tmp_path / name).read_bytes()[:50]
    assert checkpoint.load(path)["w"].tolist() == [1, 1]


@pytest.mark.parametrize("name", ["m.pt", "m.pth", "m.pth.tar", "m.bin"])
def test_without_torch_its_names_get_advice(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match="torch is not installed. End it in .safetensors"):
        checkpoint.save({"w": np.ones(2)}, tmp_path / name)
    checkpoint.save({"w": np.ones(2)}, tmp_path / name, format="torch")
    assert checkpoint.load(tmp_path / name)["w"].tolist() == [1, 1]


@each_format
def test_every_dtype_and_size_comes_back(format, prefix):
    rng = np.random.default_rng(0)
    arrays = {
        f"{dtype} {shape}": random_array(rng, dtype, shape)
        for dtype in [*NUMERIC, "string"]
        for shape in [(), (0, 2), (2, 3)]
    }
    value = arrays | large() | mixed()
    checkpoint.save(value, prefix, FAST, format=format)
    for mmap in False, True:
        assert described(checkpoint.load(prefix, mmap=mmap)) == described(value)


@each_format
def test_the_golden_files(format):
    """`checkpoint.save(mixed(), path, format=format)` wrote each."""
    loaded = checkpoint.load(GOLDEN[format])
    assert described(loaded) == described(mixed())
    assert loaded["model"]["a.weight"] is loaded["model"]["b.weight"]


@each_format
def test_values_too_large_for_the_notes_go_among_the_tensors(format, prefix, monkeypatch):
    monkeypatch.setattr(notes, "_MAX_INLINE", 10)
    checkpoint.save(mixed(), prefix, FAST, format=format)
    assert described(checkpoint.load(prefix)) == described(mixed())


@each_format
def test_names_that_are_spelled_alike_stay_apart(format, prefix):
    names = ["a.b", "a/b", "", "value", "__metadata__", "checkpoint.notes", "x\0y", "x?y"]
    value = {name: np.full(1, i) for i, name in enumerate(names)} | {"a": {"b": np.zeros(2)}}
    checkpoint.save(value, prefix, FAST, format=format)
    assert described(checkpoint.load(prefix)) == described(value)


def test_numpy_reads_our_npz(tmp_path):
    checkpoint.save(arrays := large(), tmp_path / "large.npz")
    assert all(np.array_equal(np.load(tmp_path / "large.npz")[k], v) for k, v in arrays.items())
    checkpoint.save(plain := {"fc.w": np.ones(2), "b": np.zeros(1)}, tmp_path / "plain.npz")
    assert np.load(tmp_path / "plain.npz").files == ["fc.w", "b"]
    assert described(checkpoint.load(tmp_path / "plain.npz")) == described(plain)
    checkpoint.save(mixed(), tmp_path / "mixed.npz")
    theirs = np.load(tmp_path / "mixed.npz")
    assert (theirs["epoch"], theirs["name"], theirs["words"].tolist()) == (3, "é", ["a", "bc"])
    assert theirs["model/a.weight"].tolist() == theirs["model/b.weight"].tolist() == [0, 1, 2]
    checkpoint.save({"w": np.ones(1), "loss": np.float32(0.5)}, tmp_path / "loss.npz")
    assert set(theirs := np.load(tmp_path / "loss.npz")) == {"w", "loss", "checkpoint.notes"}
    assert theirs["loss"] == 0.5


def test_an_npz_that_numpy_has_written_again_is_numpys(tmp_path):
    checkpoint.save(mixed(), path := tmp_path / "m.npz")
    np.savez(path, **dict(np.load(path)) | {"model/b.weight": np.float32([7, 8, 9])})
    assert checkpoint.load(path)["model/b.weight"].tolist() == [7, 8, 9]


@each_format
def test_a_flipped_bit_gives_an_error_or_the_right_values(format):
    value = {"w": np.arange(2.0), "none": np.zeros(0), "path": pathlib.Path("a"), "n": 1}
    checkpoint.save(value, file := io.BytesIO(), format=format)
    data, errors = file.getvalue(), 0
    for offset in range(len(data)):
        for bit in [offset % 8] if QUICK else range(8):
            damaged = bytearray(data)
            damaged[offset] ^= 1 << bit
            try:
                loaded = checkpoint.load(io.BytesIO(damaged))
            except CorruptCheckpointError:
                errors += 1
            else:
                assert described(loaded) == described(value), (offset, bit)
    assert errors > len(data) // 3


@each_format
@pytest.mark.parametrize("mmap", [False, True])
def test_damage_in_a_large_tensor_is_named(format, mmap, prefix):
    checkpoint.save(large(), prefix, FAST, format=format)
    with open(prefix, "r+b") as file:
        file.seek(5_000_000)
        file.write(b"?")
    with pytest.raises(CorruptCheckpointError, match="'a'"):
        checkpoint.load(prefix, mmap=mmap)


def test_a_mapped_load_of_a_prefix_is_checked_too(prefix):
    Checkpoint(w=np.arange(3e6)).write(prefix, FAST)
    flip(f"{prefix}.data-00000-of-00001", 20_000_000)
    with pytest.raises(CorruptCheckpointError, match="tensor 'w/.* fails its checksum"):
        checkpoint.load(prefix, mmap=True)


def test_notes_of_a_newer_release_are_named(prefix, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(notes, "VERSION", 2)
        checkpoint.save(mixed(), prefix)
    with pytest.raises(CorruptCheckpointError, match="expected notes of version 1, found 2"):
        checkpoint.load(prefix)


def test_a_header_that_another_tool_has_written_again_is_that_tools(tmp_path):
    data = pathlib.Path(checkpoint.save({"w": np.ones(2), "epoch": 3}, tmp_path / "m")).read_bytes()
    header = json.loads(data[8:-16])
    text = json.dumps(header, separators=(",", ":")).encode()
    (tmp_path / "m").write_bytes(len(text).to_bytes(8, "little") + text + np.zeros(2).tobytes())
    assert described(checkpoint.load(tmp_path / "m")) == described({"w": np.zeros(2)})
    checkpoint.convert(tmp_path / "m", tmp_path / "again.safetensors")
    assert described(checkpoint.load(tmp_path / "again.safetensors")) == described(
        {"w": np.zeros(2)}
    )


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_a_whole_run_resumes_from_one_file(format, tmp_path):
    def run(fill):
        model = Node(layer=dense(fill))
        rng, batches = np.random.default_rng(fill), iter(Dataset.range(9).shuffle(seed=1))
        opt = adam_for(model.layer.kernel, fill=fill)
        return Checkpoint(model=model, opt=opt, rng=rng, batches=batches, epoch=fill, best=[0.5])

    old, new = run(2), run(0)
    next(old.batches), old.rng.random()
    prefix = old.save(tmp_path / "run" / "ckpt")
    checkpoint.convert(prefix, tmp_path / "one", format)
    new.restore(tmp_path / "one").assert_consumed()
    assert checkpoint.diff(new.write(tmp_path / "again"), prefix) == []
    assert (next(new.batches), new.rng.random()) == (next(old.batches), old.rng.random())
    assert checkpoint.diff(tmp_path / "one", prefix) == []


class Pipe(io.RawIOBase):
    """It cannot seek, and takes only a part of each write."""

    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data[: 1 << 20]
        return min(len(data), 1 << 20)


@each_format
def test_a_file_object_gets_the_bytes_that_a_path_would(format, prefix):
    value = mixed() | large()
    checkpoint.save(value, prefix, FAST, format=format)
    checkpoint.save(value, pipe := Pipe(), format=format)
    assert pipe.data == pathlib.Path(prefix).read_bytes()
    (file := io.BytesIO(b"before" + pipe.data)).seek(len("before"))
    assert described(checkpoint.load(file)) == described(value)
    program = "import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read())"
    with subprocess.Popen([sys.executable, "-c", program, prefix], stdout=subprocess.PIPE) as cat:
        live = Checkpoint(small=np.zeros(3, int))
        live.read(cat.stdout, include="small")
    assert live.small.tolist() == [0, 1, 2]


def test_several_torch_saves_in_one_file_object_are_refused():
    file = io.BytesIO()
    for n in 1, 2:
        checkpoint.save(n, file, format="torch")
    with pytest.raises(CorruptCheckpointError, match="several saves one after the other"):
        checkpoint.load(io.BytesIO(file.getvalue()))


def test_a_compressed_file_object(tmp_path):
    with gzip.open(tmp_path / "m.gz", "wb") as file:
        checkpoint.save(mixed(), file)
    with gzip.open(tmp_path / "m.gz") as file:
        assert described(checkpoint.load(file)) == described(mixed())


@pytest.mark.parametrize("name", ["run.pt", "model.keras", "module.pkl"])
def test_other_libraries_files_load_from_a_file_object(name):
    path = FIXTURES / "foreign" / name
    with open(path, "rb") as file:
        loaded = checkpoint.load(file, framework="numpy")
    assert described(loaded) == described(checkpoint.load(path, framework="numpy"))


def test_mistakes_with_file_objects_are_named(prefix):
    checkpoint.save(1, file := io.BytesIO())
    with pytest.raises(UsageError, match=r"at its end; call seek\(0\) first"):
        checkpoint.load(file)
    with open(prefix, "w") as text, pytest.raises(UsageError, match='add "b" to its mode'):
        checkpoint.save(1, text)
    with open(prefix, "rb") as reading, pytest.raises(StorageError, match="not opened for that"):
        checkpoint.save(1, reading)
    with pytest.raises(StorageError, match="has been closed"):
        checkpoint.load(reading)
    with pytest.raises(UsageError, match="the format objects needs a path"):
        checkpoint.save(1, file, format="objects")


def test_a_tensor_that_changes_between_the_two_passes_of_a_stream_is_refused():
    class Meddling(io.BytesIO):
        def write(self, data):
            value["a"][-1] += 1
            return super().write(data)

    value = large()
    with pytest.raises(UnsavableError, match="a changed while it was being written"):
        checkpoint.save(value, Meddling())


def test_a_file_and_a_prefix_of_one_name_replace_each_other(prefix, tmp_path):
    Checkpoint(n=1).write(prefix)
    checkpoint.save({"n": 2}, prefix)
    assert os.listdir(tmp_path) == ["ckpt"] and checkpoint.load(prefix) == {"n": 2}
    Checkpoint(n=3).write(prefix)
    assert "ckpt" not in os.listdir(tmp_path) and checkpoint.load(prefix) == {"n": 3}


def test_the_new_file_is_read_if_its_writer_died_before_deleting_the_prefix(prefix, monkeypatch):
    Checkpoint(n=1).write(prefix)
    monkeypatch.setattr(value_file, "remove_prefix", lambda *_: None)
    checkpoint.save({"n": 2}, prefix)
    assert checkpoint.load(prefix) == {"n": 2} and checkpoint.load(prefix + ".index") == {"n": 1}


def test_another_programs_index_is_left_alone(prefix):
    pathlib.Path(prefix + ".index").write_bytes(b"IxF2" * 100)
    checkpoint.save({"n": 2}, prefix)
    assert os.path.exists(prefix + ".index") and checkpoint.load(prefix) == {"n": 2}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a pipe in a folder")
def test_only_a_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    for name, words in ("pipe", "a device, a pipe or a socket"), ("folder", "a folder"):
        with pytest.raises(StorageError, match=f"cannot write .*{name}: it is {words}"):
            checkpoint.save(1, tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["folder", "pipe"]


@each_format
def test_a_background_save_has_the_values_of_its_call(format, prefix):
    value, may_end = large(), threading.Event()
    options = CheckpointOptions(enable_async=True, progress=lambda *_: may_end.wait(60))
    checkpoint.save(value, prefix, options, format=format)
    value["a"][:] = 0
    assert not os.path.exists(prefix)
    may_end.set()
    assert np.array_equal(checkpoint.load_variable(prefix, "a"), large()["a"])
    checkpoint.sync()


def test_a_background_failure_is_raised_once_and_the_exit_waits(tmp_path):
    checkpoint.save(1, tmp_path, CheckpointOptions(enable_async=True))
    with pytest.raises(StorageError, match="it is a folder"):
        checkpoint.sync()
    checkpoint.sync()
    program = "import checkpoint as c; c.save(7, 'n', c.CheckpointOptions(enable_async=True))"
    python("-c", program, cwd=tmp_path)
    assert checkpoint.load(tmp_path / "n") == 7


@pytest.mark.parametrize("format", ["safetensors", "torch", "objects"])
def test_a_mapped_load_gives_private_views_that_outlast_an_overwrite(format, prefix):
    checkpoint.save({"w": np.arange(1e6)}, prefix, FAST, format=format)
    mapped = checkpoint.load(prefix, mmap=True)["w"]
    assert (type(mapped.base).__name__ == "mmap") == (os.name != "nt")  # There it is read.
    mapped[0] = -1
    assert checkpoint.load(prefix)["w"][0] == 0
    checkpoint.save({"w": np.zeros(1)}, prefix, FAST, format=format)
    assert (mapped[0], mapped[-1]) == (-1, 999_999)


def test_a_zip_with_more_members_than_its_small_records_can_count(tmp_path):
    from checkpoint.formats.common.zip_writer import Member, write_zip
    from checkpoint.storage import LocalStorage
    from checkpoint.support.workers import Workers

    with LocalStorage(durable=False).create(str(tmp_path / "many.zip")) as file:
        write_zip(file, [Member(str(n), b"%d" % n) for n in range(66_000)], Workers())
    with zipfile.ZipFile(tmp_path / "many.zip") as archive:
        assert len(archive.namelist()) == 66_000 and archive.read("65999") == b"65999"


def test_habits_get_the_result_or_the_advice(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    assert checkpoint.save({"n": 1}, "~/m") == f"{tmp_path}/m"
    assert checkpoint.load("~/m", "cpu", weights_only=False) == {"n": 1}
    for call, words in [
        (lambda: checkpoint.save("m", {"n": 1}), r"swapped: the order is save\(value, path\)"),
        (lambda: CheckpointOptions(progress=True), "progress: expected a function"),
        (lambda: Checkpoint(n=0).read("~/m", strict=False), 'give on_missing="ignore"'),
        (lambda: Checkpoint(n=0).read("~/m", map_location="cpu"), "device of the live one"),
        (lambda: checkpoint.load("~/m", like={"n": 0}, mmap=True), "`mmap` cannot apply"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            call()
