"""safetensors and npz files that are odd or damaged, and the text files that we parse."""

import io
import json
import struct
import zipfile

import numpy as np
import pytest

import checkpoint
from checkpoint import CheckpointError, CorruptCheckpointError, UsageError, restore_tensors
from checkpoint.analysis import Recipe
from checkpoint.cli.commands import main
from tests.tools.test_losses import header


def safetensors(path, entries, data):
    fields = "dtype", "shape", "data_offsets"
    text = json.dumps({k: dict(zip(fields, v, strict=True)) for k, v in entries.items()}).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def test_the_weight_map_decides_between_shards(tmp_path):
    for name, byte in ("a", b"\1"), ("b", b"\2"):
        entries = {"w": ("U8", [1], [0, 1]), name: ("U8", [1], [1, 2])}
        safetensors(tmp_path / f"{name}.safetensors", entries, byte * 2)
    index = tmp_path / "m.safetensors.index.json"
    for shard, value in ("a", 1), ("b", 2):
        weight_map = {"a": "a.safetensors", "b": "b.safetensors", "w": f"{shard}.safetensors"}
        index.write_text(json.dumps({"weight_map": weight_map}))
        assert restore_tensors(index)["w"] == value
    for weight_map, cause in (
        ({"a": "b.safetensors"}, "lists 'a', which is not in the shard"),
        ({"a": "a.safetensors", "b": "b.safetensors"}, "which shard's 'w' counts"),
    ):
        index.write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(CorruptCheckpointError, match=cause):
            restore_tensors(index)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"a": ("U8", [2], [0, 2]), "b": ("U8", [2], [1, 3])}, "'a' and 'b' overlap"),
        ({"\ud800": ("U8", [1], [0, 1])}, "not valid text"),
    ],
)
def test_a_header_that_safetensors_refuses(entries, message, tmp_path):
    with pytest.raises(CorruptCheckpointError, match=message):
        restore_tensors(safetensors(tmp_path / "x.safetensors", entries, bytes(3)))


@pytest.mark.parametrize(
    ("code", "size"),
    {"F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "F8_E8M0": 8, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}.items(),
)
def test_the_narrow_dtypes_survive_conversions(code, size, tmp_path):
    data = bytes(range(size))
    source = safetensors(tmp_path / "a.safetensors", {"w": (code, [2, 4], [0, size])}, data)
    checkpoint.convert(source, tmp_path / "objects", "objects")
    checkpoint.convert(tmp_path / "objects", result := tmp_path / "b.safetensors")
    assert header(result)["w"] == header(source)["w"] and result.read_bytes().endswith(data)


def test_an_unreadable_member_blocks_only_itself(tmp_path):
    entries = {"w": ("U8", [1], [0, 1]), "odd": ("F3", [1], [1, 2])}
    np.savez(tmp_path / "x.npz", w=np.ones(1), odd={"a": 1})
    for path in safetensors(tmp_path / "x.safetensors", entries, b"\1\1"), tmp_path / "x.npz":
        assert (
            checkpoint.load_variable(path, "w") == 1 and len(checkpoint.list_variables(path)) == 2
        )
        assert list(checkpoint.convert(path, tmp_path / "out", exclude="odd")) == ["w"]
        with pytest.raises(UsageError, match="cannot read 'odd': .*(F3|object)"):
            checkpoint.convert(path, tmp_path / "out")


def test_no_flipped_bit_in_an_npz_member_gives_other_values(tmp_path):
    values, path = np.arange(2100, dtype="f4").reshape(30, 70), tmp_path / "x.npz"
    np.savez(path, w=values)
    assert np.array_equal(restore_tensors(path)["w"], values)
    whole = path.read_bytes()
    start = whole.index(b"\x93NUMPY")
    for bit in range(start * 8, (start + 140) * 8):
        data = bytearray(whole)
        data[bit // 8] ^= 1 << bit % 8
        path.write_bytes(data)
        with pytest.raises(CorruptCheckpointError, match="x.npz.*'w'"):
            restore_tensors(path)


@pytest.mark.parametrize(
    ("content", "method", "message"),
    [
        (b"\x93NUMPY\2\0" + struct.pack("<I", 1 << 30), zipfile.ZIP_DEFLATED, "header claims"),
        (b"\x93NUMPY\1\0\x2f\0{'descr':(),'fortran_order':False,'shape':(1,)}", 0, "cannot read"),
    ],
)
def test_a_malformed_npz_member(content, method, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w", method) as archive:
        archive.writestr("a.npy", content)
    with pytest.raises(CorruptCheckpointError, match=message):
        restore_tensors(tmp_path / "x.npz")


@pytest.mark.parametrize("name", ["a.npy", "archive/data.pkl"])
@pytest.mark.parametrize(("at", "value", "cause"), [(8, 12, "another method"), (6, 1, "encrypted")])
def test_a_zip_member_that_is_not_read_is_told_from_damage(name, at, value, cause, tmp_path):
    np.save(good := io.BytesIO(), np.ones(1))
    with zipfile.ZipFile(path := tmp_path / "x", "w") as archive:
        archive.writestr(name, good.getvalue())
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + at + 2] = value
    path.write_bytes(data)
    with pytest.raises(CorruptCheckpointError, match="stored in another way than it says"):
        restore_tensors(path)
    data[at] = value  # Now the member's own header agrees with the directory.
    path.write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        restore_tensors(path)


def test_verify_takes_an_unreadable_member_for_no_damage(tmp_path, capsys):
    np.savez(path := tmp_path / "x.npz", w=np.ones(1), odd=np.zeros(2, "f4,i2"))
    with pytest.raises(SystemExit) as done:
        main(["verify", str(path), "--salvage", str(tmp_path / "rest")])
    assert done.value.code == 0 and "whole, 2 tensors, 1 not checked" in capsys.readouterr().out
    assert list(restore_tensors(tmp_path / "rest")) == ["w"]


@pytest.mark.parametrize("text", ["a." * 9999 + "a=1", "[" + '"a b" . ' * 9999 + "a]"], ids=len)
def test_a_recipe_with_an_endless_key(text):
    with pytest.raises(CheckpointError, match="dotted parts"):
        Recipe.from_toml(text)


def test_a_state_file_with_an_endless_line(tmp_path):
    (tmp_path / "checkpoint").write_bytes(b'model_checkpoint_path: "' + b"\\a" * 10**6)
    with pytest.raises(CorruptCheckpointError, match="has a line of over"):
        checkpoint.get_checkpoint_state(tmp_path)
