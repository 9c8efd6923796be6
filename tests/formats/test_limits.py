"""Input past a limit is too large and not damaged, and no writer commits what a reader refuses."""

import json
import math
import os
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

import checkpoint
from checkpoint import (
    Checkpoint,
    CheckpointManager,
    CorruptCheckpointError,
    TooLargeError,
    UnsavableError,
)
from checkpoint.formats import tree
from checkpoint.formats.bundle import index
from checkpoint.formats.common import notes, weight_map
from checkpoint.formats.pytorch import layouts, unpickler
from checkpoint.formats.safetensors import seal
from tests.helpers import files, open_files
from trackable import Variable

FORMATS = ["torch", "safetensors", "npz", "objects"]
MANY = {f"weight{number}": np.ones(2) for number in range(50)}


def nested(wrap, depth, value):
    for _ in range(depth):
        value = wrap(value)
    return value


def doubled(levels):
    return pickle.dumps(nested(lambda v: {(0,): v, (1,): v}, levels, [np.ones(1), "x"]), 2)


def torch_zip(path, data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("archive/data.pkl", data)
    return path


def assert_too_large(path, cause):
    message = f"{path.name}(?!.*(corrupt|damage)).* is too large to read: .*{cause}"
    with pytest.raises(TooLargeError, match=message):
        checkpoint.load(path)
    assert not open_files(path.parent)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".", "levels of nesting; the limit is 100"),
        (b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.", "levels of nesting; the limit is 100"),
        (b"\x81\xa1a" * 200 + b"\0", "levels of nesting; the limit is 100"),
        (doubled(40), r"each shared part repeated, has over [\d,]+ values"),
        (b"\x80\x02})" + b"2\x86" * 60 + b"Ns.", r"each shared part repeated, has over [\d,]+ val"),
    ],
    ids=["deep lists", "deep key", "deep msgpack", "doubled values", "doubled key"],
)
def test_a_small_file_that_stands_for_too_much(content, cause, tmp_path):
    (tmp_path / "big").write_bytes(content)
    assert_too_large(tmp_path / "big", cause)


def test_only_a_compressed_pickle_has_a_limit_on_its_size_and_operations(tmp_path, monkeypatch):
    monkeypatch.setattr(unpickler, "_FREE_OPERATIONS", 100)
    value = {"buffer": [([0.5] * 27, step % 4, False) for step in range(500)]}
    data = pickle.dumps([None] * 50_000, 2)
    packed = torch_zip(tmp_path / "packed", data, zipfile.ZIP_DEFLATED)
    assert_too_large(packed, r"pickle has over [\d,]+ operations")
    monkeypatch.setattr(layouts, "_MAX_INFLATED_PICKLE", 1000)
    assert_too_large(packed, f"has {len(data):,} bytes once inflated; the limit is 1,000")
    assert checkpoint.load(torch_zip(tmp_path / "zip", pickle.dumps(value, 2))) == value
    (tmp_path / "bare").write_bytes(pickle.dumps(value, 4))
    assert checkpoint.load(tmp_path / "bare") == value


def test_a_length_in_a_pickle_reserves_no_memory(tmp_path):
    (tmp_path / "f").write_bytes(b"\x80\x04B" + struct.pack("<I", 1 << 30) + b"x.")
    tracemalloc.start()
    try:
        with pytest.raises(CorruptCheckpointError, match="ends early"):
            checkpoint.load(tmp_path / "f")
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


def test_a_table_whose_keys_are_whole_boards(tmp_path):
    table = {"q": {(move, *[0] * 361): move / 2 for move in range(20)}}
    assert checkpoint.load(torch_zip(tmp_path / "f", pickle.dumps(table, 2))) == table


def test_a_buffer_that_is_mostly_still_empty_pays_for_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "_FREE_VALUES", 0)
    data = pickle.dumps({"agent": {"replay_memory": [np.ones(1), *[None] * 2000]}}, 2)
    first, *rest = checkpoint.load(torch_zip(tmp_path / "f", data))["agent"]["replay_memory"]
    assert first.tolist() == [1] and rest == [None] * 2000


@pytest.mark.parametrize("odd", [math.nan, -math.inf, 2**53 + 1, -(10**400), -0.0, True], ids=type)
def test_a_list_of_numbers_keeps_those_that_json_would_not(odd, tmp_path):
    value = {"numbers": [0.0, odd, 0]}
    ours = checkpoint.save(value, tmp_path / "ours")
    for path in ours, torch_zip(tmp_path / "theirs", pickle.dumps(value, 2)):
        assert repr(checkpoint.load(path)) == repr(value)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("leaf", [7, np.full(1, 7)], ids=type)
@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {"a": v}])
def test_each_depth_is_refused_or_given_back(wrap, leaf, format, tmp_path):
    for depth in 99, 100, 101, 102, 300:
        value, path = nested(wrap, depth, leaf), tmp_path / str(depth) / "f"
        try:
            checkpoint.save(value, path, format=format)
        except UnsavableError as error:
            assert depth > 99 and "nested over 100" in str(error) and not path.parent.exists()
        else:
            assert checkpoint.load(path) == value


def test_a_chain_of_objects_loads_at_any_length(tmp_path):
    chain = nested(lambda inner: Checkpoint(next=inner), 1500, np.full(1, 7))
    for path in chain.write(tmp_path / "prefix"), checkpoint.save(chain, tmp_path / "f.npz"):
        assert nested(lambda outer: outer["next"], 1500, checkpoint.load(path)).tolist() == [7]
    with pytest.raises(UnsavableError, match="f.pt would be too large .* recursion limit"):
        checkpoint.save(chain, tmp_path / "f.pt", format="torch")
    assert not (tmp_path / "f.pt").exists()


def test_a_conversion_may_nest_deeper_than_its_source_could(tmp_path):
    source = torch_zip(tmp_path / "source", pickle.dumps({"a": {"w": np.ones(1)}}, 2))
    checkpoint.convert(source, path := tmp_path / "f.pt", rename={"a": "/".join("a" * 120)})
    loaded = checkpoint.load(path, framework="numpy")
    assert nested(lambda outer: outer["a"], 120, loaded)["w"].tolist() == [1]


def test_notes_of_any_size_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(notes, "MAX_SIZE", 10)
    assert checkpoint.load(checkpoint.save({"a": 1}, tmp_path / "f", format="torch")) == {"a": 1}


@pytest.mark.parametrize(
    ("module", "constant", "name"),
    [
        (index, "MAX_INDEX_SIZE", "prefix"),
        (seal, "MAX_HEADER", "f.safetensors"),
        (weight_map, "_MAX_SIZE", "f.safetensors.index.json"),
    ],
)
def test_reader_and_writer_have_one_limit(module, constant, name, tmp_path, monkeypatch):
    np.savez(source := tmp_path / "source.npz", **MANY)
    checkpoint.convert(source, path := tmp_path / "out" / name)
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    monkeypatch.setattr(module, constant, 500)
    assert_too_large(path, r"has [\d,]+ bytes; the limit is 500")
    with pytest.raises(UnsavableError, match=r"too large .* has [\d,]+ bytes; the limit is 500"):
        checkpoint.convert(source, path.with_name("new" + name))
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before


def test_a_header_length_that_leads_nowhere_is_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(seal, "MAX_HEADER", 500)
    (tmp_path / "f.safetensors").write_bytes(struct.pack("<Q", 600) + b"{}" + bytes(1000))
    with pytest.raises(CorruptCheckpointError, match="no whole safetensors header"):
        checkpoint.load(tmp_path / "f.safetensors")


def test_a_resume_stops_at_a_save_that_is_too_large(tmp_path, monkeypatch):
    root = Checkpoint(w=Variable(1.0))
    manager = CheckpointManager(root, tmp_path, max_to_keep=2)
    older = manager.save()
    root.many = MANY
    newer = manager.save()
    before = files(newer)
    monkeypatch.setattr(index, "MAX_INDEX_SIZE", os.path.getsize(older + ".index"))
    fresh = Checkpoint(w=Variable(0.0))
    with pytest.raises(TooLargeError, match=os.path.basename(newer)):
        CheckpointManager(fresh, tmp_path, max_to_keep=2).restore_or_initialize()
    assert fresh.w.numpy() == 0 and files(newer) == before


def test_long_names_in_an_npz_file(tmp_path):
    path = checkpoint.save({"k" * 600: np.ones(1)}, tmp_path / "f", format="npz")
    assert list(checkpoint.load(path)) == ["k" * 600]
    source = checkpoint.save({"k" * 70_000: np.ones(1)}, tmp_path / "c", format="objects")
    with pytest.raises(UnsavableError, match="name has 70,004 bytes; the limit is 65,535"):
        checkpoint.convert(source, tmp_path / "f.npz")
    assert not (tmp_path / "f.npz").exists()


def test_strings_keep_their_width_or_are_refused(tmp_path):
    full = np.array([b"a" * 9000] * 2000)
    loaded = checkpoint.load(checkpoint.save([full], tmp_path / "f"))[0]
    assert loaded.dtype == full.dtype and (loaded == full).all()
    with pytest.raises(UnsavableError, match="padded would be too large .* 24,000,000 bytes"):
        checkpoint.save({"padded": np.array(["a"] * 2000, "U3000")}, tmp_path / "g")


def test_what_one_tensor_may_claim(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("unwritten", (1 << 30,), "u1", chunks=(1 << 10,))
    assert_too_large(tmp_path / "f.h5", "1,073,741,824 bytes; the limit is 16,777,216")
    np.savez(tmp_path / "f.npz", wide=np.zeros(1, [(f"field{n}", "u1") for n in range(1000)]))
    assert_too_large(tmp_path / "f.npz", r"header has [\d,]+ bytes; the limit is 10,000")
    header = json.dumps({"t": {"dtype": "U8", "shape": [1] * 65, "data_offsets": [0, 1]}}).encode()
    (tmp_path / "f.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\0")
    assert_too_large(tmp_path / "f.safetensors", "65 axes; the limit is 64")
