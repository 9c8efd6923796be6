"""A part of a checkpoint never passes for the whole, and a note never for a tensor."""

import io
import json
import shutil
import zipfile

import numpy as np
import pytest

import checkpoint
from checkpoint import (
    Checkpoint,
    CheckpointNotFoundError,
    CheckpointOptions,
    CorruptCheckpointError,
    convert,
    load,
)
from tests.helpers import FIXTURES, Node


def sharded(folder, stem="model", fill=1):
    source = checkpoint.save_tensors(
        folder.parent / "source", dict.fromkeys("ab", np.full(4, fill))
    )
    index = folder / f"{stem}.safetensors.index.json"
    convert(source, index, options=CheckpointOptions(max_shard_size=32))
    return index


def test_a_shard_stands_for_all_that_its_index_lists(tmp_path):
    for fill in 1, 2:  # The second time, the shards have other names.
        sharded(tmp_path / "m", fill=fill)
        shards = list((tmp_path / "m").glob("*.safetensors"))
        assert len(shards) == 2
        for shard in shards:
            assert {key: value[0] for key, value in load(shard).items()} == {"a": fill, "b": fill}


def test_a_shard_that_no_index_lists_is_refused(tmp_path):
    index = sharded(folder := tmp_path / "m")
    first, second = sorted(folder.glob("*.safetensors"))
    stale = shutil.copy(first, folder / "model-00001-of-00003.safetensors")
    with pytest.raises(CheckpointNotFoundError, match="one of 3 shards, and no index"):
        load(stale)
    for each in index, second, stale:
        each.unlink()
    for path in first, folder:
        with pytest.raises(CheckpointNotFoundError, match="one of 2 shards, and no index"):
            load(path)
    assert list(load(first.rename(folder / "model-00001-of-00001.safetensors"))) == ["a"]


def test_a_single_file_beside_an_index(tmp_path):
    single = checkpoint.save_tensors(tmp_path / "single", {"a": np.full(4, 2)})
    for stem in "model", "ours":
        sharded(tmp_path / stem, stem)
        convert(single, tmp_path / stem / f"{stem}.safetensors")
    assert load(tmp_path / "model")["a"][0] == 2
    with pytest.raises(CheckpointNotFoundError, match="name the file to read"):
        load(tmp_path / "ours")


@pytest.mark.parametrize("name", ["arrays.npz", "run.pt", "model.keras"])
def test_damage_to_a_zips_directory_changes_nothing_or_is_refused(name, tmp_path):
    path = tmp_path / name
    if name == "arrays.npz":
        np.savez(path, weight=np.ones(2), bias=np.zeros(2))
    else:
        pytest.importorskip("h5py" if name == "model.keras" else "numpy")
        shutil.copy(FIXTURES / "foreign" / name, path)
    whole, expected = path.read_bytes(), checkpoint.list_variables(path)
    members = zipfile.ZipFile(path).namelist()
    start = whole.index(b"PK\x01\x02")
    for position in range(start, min(start + 260, len(whole))):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8 if name != "arrays.npz" else 1
        path.write_bytes(damaged)
        try:
            found = checkpoint.list_variables(path)
        except CorruptCheckpointError:
            continue
        assert [key for key, _ in found] == [key for key, _ in expected], position
        assert zipfile.ZipFile(path).namelist() == members, position


@pytest.mark.parametrize("kind", ["comment", "padded", "zip64"])
def test_odd_zips_that_numpy_reads_are_whole(kind, tmp_path, monkeypatch):
    if kind == "zip64":
        monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
    np.savez(buffer := io.BytesIO(), é=np.ones(2), b=np.zeros(2))
    if kind == "comment":
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.comment = b"x" * 500
    (path := tmp_path / "a.npz").write_bytes(buffer.getvalue() + bytes(512 * (kind == "padded")))
    with np.load(path) as theirs:
        assert list(load(path)) == list(theirs) == ["é", "b"]


def test_an_orbax_step_of_a_release_that_wrote_no_commit_file(tmp_path):
    for step in "1", "2":
        shutil.copytree(FIXTURES / "foreign" / "orbax", tmp_path / step)
        (tmp_path / step / "commit_success.txt").unlink()
    assert checkpoint.latest_checkpoint(tmp_path) == str(tmp_path / "2")
    (tmp_path / "2" / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    assert checkpoint.latest_checkpoint(tmp_path) == str(tmp_path / "1")


def test_a_note_is_a_tie_only_for_a_live_value_of_its_name(tmp_path):
    entry = {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}
    text = json.dumps({"__metadata__": {"kind": "table", "head.w": "table"}, "table": entry})
    path = tmp_path / "in.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text.encode() + b"\1\2")
    copy = tmp_path / "copy.safetensors"
    assert list(load(path)) == list(convert(path, copy)) == ["table"]
    for each in path, copy:
        model = Node(table=np.zeros(2, "u1"), out=Node(w=np.zeros(2, "u1")))
        Checkpoint(model).read(each, rename={"head": "out"}).assert_consumed()
        assert model.table.tolist() == model.out.w.tolist() == [1, 2]
