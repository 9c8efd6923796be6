"""Archives around other formats, and the files that are named but not read."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import shutil
import struct
import tarfile
import tempfile
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CorruptCheckpointError, TooLargeError, UsageError
from checkpoint.formats.common import tar_directory
from checkpoint.formats.wrappers import inflation
from tests.helpers import FIXTURES, digest, open_files

WRAPPED, FOREIGN = FIXTURES / "wrapped", FIXTURES / "foreign"
EXPECTED = json.loads((WRAPPED / "expected.json").read_text())
TORCH_FILE = gzip.decompress((WRAPPED / "net.pt.gz").read_bytes())
MEGABYTE = 1 << 20


def digests(tree, path=""):
    if isinstance(tree, np.ndarray):
        return {path: digest(tree)}
    items = tree.items() if isinstance(tree, dict) else ()
    return {k: v for n, x in items for k, v in digests(x, f"{path}/{n}".lstrip("/")).items()}


def loaded(path):
    return digests(checkpoint.load(path, framework="numpy"))


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def unzipped(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def tarred(members, format=tarfile.PAX_FORMAT):
    """A member is its bytes, or the type and the target of a link."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (member.type, member.linkname), data = data, b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


@pytest.fixture
def write(tmp_path):
    def write(data, name="file"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", EXPECTED)
def test_each_file_gives_what_its_own_library_loads(name, tmp_path):
    for given in WRAPPED / name, io.BytesIO((WRAPPED / name).read_bytes()):
        assert loaded(given) == EXPECTED[name]
    assert digests(checkpoint.load(WRAPPED / name, framework="numpy", mmap=True)) == EXPECTED[name]
    checkpoint.convert(WRAPPED / name, tmp_path / "out.safetensors")
    assert set(loaded(tmp_path / "out.safetensors").values()) >= set(EXPECTED[name].values())


@pytest.mark.parametrize("name", ["file.nemo", "folder.nemo", "old.nemo", "net.pt.gz", "net.pt2"])
def test_a_state_dict_in_a_wrapper_restores(name):
    def layer():
        return {"weight": np.zeros((2, 3), "f4"), "bias": np.zeros(2, "f4")}

    live = {"first": layer(), "second": layer(), "turned": np.zeros((3, 2), "f4")}
    Checkpoint(root=live).read(WRAPPED / name).assert_existing_objects_matched()
    expected = {k.replace(".", "/"): v for k, v in EXPECTED[name].items() if "constants" not in k}
    assert digests(live) == expected


def test_the_settings_of_stable_baselines_are_plain_data():
    settings = checkpoint.load(WRAPPED / "sac.zip", framework="numpy")["data"]
    assert settings == json.loads(unzipped(WRAPPED / "sac.zip")["data"])


def test_a_zip_that_was_packed_again_with_compression(write):
    for name in "sac.zip", "net.pt2", "mobile.ptl":
        packed = zipped(unzipped(WRAPPED / name), zipfile.ZIP_DEFLATED)
        assert loaded(write(packed)) == EXPECTED[name]


def test_the_earlier_layouts_of_pt2(write):
    oldest = {"serialized_state_dict.pt": TORCH_FILE, "serialized_constants.pt": b""}
    later = {"m/archive_format": "pt2", "m/models/model.json": "{}"}
    later |= {"m/data/weights/model.pt": TORCH_FILE, "m/data/constants/model.pt": b""}
    assert loaded(write(zipped(oldest))) == loaded(write(zipped(later))) == EXPECTED["net.pt.gz"]


@pytest.mark.parametrize(
    "path",
    [FOREIGN / "legacy.pth.tar", FOREIGN / "flax.msgpack", FOREIGN / "model.keras"]
    + [FIXTURES / "golden" / f"notes-v1.{ending}" for ending in ("npz", "safetensors", "pt")]
    + [WRAPPED / "sac.zip"],
    ids=lambda path: path.name,
)
def test_any_file_may_be_gzipped(path, write):
    assert loaded(write(gzip.compress(path.read_bytes()))) == loaded(path) != {}


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_long_names_in_each_kind_of_tar(format, write):
    members = {"x" * 95 + "/vocabulary": b"a", "y" * 95 + "/model_weights.ckpt": TORCH_FILE}
    assert loaded(write(tarred(members, format))) == EXPECTED["net.pt.gz"]


def test_a_model_parallel_nemo_archive_is_not_read_as_one_rank(write):
    members = {f"./mp_rank_0{rank}/model_weights.ckpt": TORCH_FILE for rank in (0, 1)}
    with pytest.raises(UsageError, match="several sets of weights .mp_rank_00.*mp_rank_01"):
        checkpoint.load(write(tarred(members)))


def test_every_file_is_closed(write, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    cut = write(gzip.compress(TORCH_FILE[:-100]))
    copies = shutil.copytree(WRAPPED, tmp_path / "wrapped")
    readers = [checkpoint.load_checkpoint(copies / name) for name in EXPECTED]
    assert open_files(copies) and open_files(scratch)
    for reader in readers:
        reader.close()
    with pytest.raises(CorruptCheckpointError, match="zip archive that was cut short"):
        checkpoint.load(cut)
    assert open_files(tmp_path) == []


def test_no_member_is_written_under_its_name(write, tmp_path, monkeypatch):
    (scratch := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(scratch)
    strays = {"../stray.pth": TORCH_FILE, f"{tmp_path}/absolute.pth": TORCH_FILE}
    paths = [
        write(gzip.compress(tarred(strays | {"model_weights.ckpt": TORCH_FILE})), "m.nemo"),
        write(zipped(unzipped(WRAPPED / "sac.zip") | strays, zipfile.ZIP_DEFLATED), "m.zip"),
    ]
    before = set(tmp_path.rglob("*"))
    for path in paths:
        with checkpoint.load_checkpoint(path):
            # On Windows a temporary file has a random name for as long as it is open.
            temporary = set(scratch.glob("tmp????????")) if os.name == "nt" else set()
            assert set(tmp_path.rglob("*")) - temporary == before


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_is_not_followed(kind, write):
    for target in str(write(TORCH_FILE, "outside.pt")), "inside.pt":
        members = {"inside.pt": TORCH_FILE, "model_weights.ckpt": (kind, target)}
        with pytest.raises(
            UsageError, match="'model_weights.ckpt' to be a plain file, found a link"
        ):
            checkpoint.load(write(tarred(members)))


def test_a_member_that_the_archive_lacks_is_not_looked_for_outside(write):
    with tarfile.open(WRAPPED / "folder.nemo") as archive:
        members = {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}
    write(members.pop("./model_weights/__0_0.distcp"), "__0_0.distcp")
    with pytest.raises(checkpoint.CheckpointNotFoundError, match="__0_0.distcp"):
        checkpoint.load(write(tarred(members)))


def refused(path, error, message):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            checkpoint.load(path)
        assert tracemalloc.get_traced_memory()[1] < 16 * MEGABYTE
    finally:
        tracemalloc.stop()


def deflated_zeros(megabytes):
    """After a full flush the same bytes can be repeated, so this takes no time."""
    packer = zlib.compressobj(wbits=-15)
    piece = packer.compress(bytes(MEGABYTE)) + packer.flush(zlib.Z_FULL_FLUSH)
    return piece * megabytes + packer.flush()


def zip_claiming(name, size, others):
    """Return a zip whose first member inflates to a gigabyte, and is said to have `size` bytes."""
    data = bytearray(zipped({name: deflated_zeros(1024)} | others))
    for method_at in 8, data.index(b"PK\x01\x02") + 10:
        struct.pack_into("<H", data, method_at, zipfile.ZIP_DEFLATED)
        struct.pack_into("<I", data, method_at + 14, size)
    return data


def test_a_gzip_stream_is_refused_as_soon_as_it_passes_the_limit(write):
    # It has no valid end, so reading on would find damage instead.
    path = write(gzip.compress(b"")[:10] + deflated_zeros(1024))
    refused(path, TooLargeError, "over 268,435,456 bytes once inflated.*Unpack it first")


def test_a_zip_member_that_states_too_much_is_not_inflated(write):
    path = write(zip_claiming("policy.pth", 1 << 30, {"data": "{}"}))
    refused(path, TooLargeError, "over 268,435,456 bytes once inflated")


@pytest.mark.parametrize("name", ["policy.pth", "archive/data.pkl"])
def test_a_zip_member_is_not_inflated_past_the_size_that_it_states(name, write):
    refused(write(zip_claiming(name, 100, {"data": "{}"})), CorruptCheckpointError, "Bad CRC")


def test_nested_compression_has_one_limit(write, monkeypatch):
    monkeypatch.setattr(inflation, "ALWAYS_ALLOWED", 3 * MEGABYTE)
    np.save(stream := io.BytesIO(), np.zeros(2 * MEGABYTE, np.uint8))
    assert checkpoint.load(write(gzip.compress(stream.getvalue()))).size == 2 * MEGABYTE
    twice = gzip.compress(gzip.compress(stream.getvalue(), 0))
    refused(write(twice), TooLargeError, "over 3,145,728 bytes once inflated")


def test_archives_nest_only_so_deep(write):
    data = TORCH_FILE
    for _ in range(4):
        data = tarred({"model_weights.ckpt": data})
    assert loaded(write(data)) == EXPECTED["net.pt.gz"]
    refused(write(gzip.compress(data)), TooLargeError, "over 4 nested archives")


def test_a_gzipped_pickle_does_only_the_work_of_its_stored_bytes(write, monkeypatch):
    monkeypatch.setattr("checkpoint.formats.pytorch.unpickler._FREE_OPERATIONS", 1000)
    data = b"\x80\x02" + b"N0" * 10_000 + b"K\x07."
    assert checkpoint.load(write(data)) == 7
    refused(write(gzip.compress(data)), TooLargeError, "its compressed pickle has over")


def test_the_limits_of_a_tar(write, monkeypatch):
    refused(write(tarred({"a" * 70_000: b""})), TooLargeError, "extended header has 70,0")
    monkeypatch.setattr(tar_directory, "MAX_MEMBERS", 2)
    refused(write(tarred(dict.fromkeys("abcde", b""))), TooLargeError, "over 2 members")


@pytest.mark.parametrize("name", EXPECTED)
def test_damage_is_still_called_damage(name, write):
    data = (WRAPPED / name).read_bytes()
    with pytest.raises(CorruptCheckpointError, match="cut short|is damaged, or holds several"):
        checkpoint.load(write(data[: len(data.rstrip(b"\0")) - 40]))
    tree = checkpoint.load(WRAPPED / name, framework="numpy")
    tree = tree.get("policy", tree.get("constants", tree))
    array = next(each for each in tree.values() if each.ndim == 1)
    at = len(data) // 2 if data.startswith(b"\x1f\x8b") else data.index(array.tobytes())
    with pytest.raises(CorruptCheckpointError, match="damaged"):
        checkpoint.load(write(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("model.onnx", "an ONNX model"),
        ("model.tflite", "a TFLite model"),
        ("model.gguf", "a GGUF model"),
        ("plain.joblib", "a joblib file"),
        ("zlib.joblib", "a joblib file"),
        ("gzip.joblib", "a joblib file"),
        ("graph.pb", "a protocol buffer"),
        ("package.pt", "an archive of torch.package"),
        (zipped({"a.txt": "a", "best.pt": TORCH_FILE}), "a zip archive of a.txt, best.pt"),
        (zipped({}), "a zip archive with nothing in it"),
        (tarred({"é.txt": b"a"}), "a tar archive of é.txt"),
        (gzip.compress(tarred({"a.txt": b"a"})), "a tar archive of a.txt"),
        (gzip.compress(b"some text"), "a gzip file of something that is no checkpoint"),
        (pickle.dumps({"w": np.ones(2)}, 0), "a pickle of protocol 0 or 1"),
        (pickle.dumps(np.ones(2), 1), "a pickle of protocol 0 or 1"),
        (bz2.compress(TORCH_FILE), "a bzip2 file"),
        (lzma.compress(TORCH_FILE), "an xz file"),
        (
            zipped({"m/data.pkl": pickle.dumps({}), "m/weights/0": b"1234"}),
            r"a torch archive with tensors outside its data.pkl \(m/weights/0\)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_whole_file_that_is_not_read_is_named_and_not_called_corrupt(content, named, write):
    data = (WRAPPED / "unread" / content).read_bytes() if isinstance(content, str) else content
    for name in "file", "model.safetensors", "model.npz":
        with pytest.raises(UsageError, match=f"{name} is {named}.*does not read"):
            checkpoint.load(write(data, name))


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype="f4").reshape(2, 3, 4),
        np.asfortranarray(np.arange(24, dtype=">i2").reshape(2, 3, 4)),
        np.array([1 + 2j], ">c8"),
        np.array(True),
        np.zeros((0, 3)),
        np.array([[b"a", b"bc"], [b"", b"d"]]).T,
    ],
    ids=lambda array: array.dtype.str,
)
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_file_is_its_array(array, version, write):
    np.lib.format.write_array(stream := io.BytesIO(), array, version)
    found = checkpoint.load(write(stream.getvalue()))
    assert (found.shape, found.tolist()) == (array.shape, array.tolist())
    assert array.dtype.kind == "S" or found.dtype == array.dtype.newbyteorder("=")


def test_an_npy_file_of_objects_is_read_as_data(tmp_path):
    np.save(tmp_path / "w.npy", np.array([np.arange(3.0), np.ones(1)], object))
    assert [each.tolist() for each in checkpoint.load(tmp_path / "w.npy")] == [[0, 1, 2], [1]]


def test_an_npy_file_that_is_cut_short_or_holds_records(tmp_path, write):
    np.save(tmp_path / "w.npy", np.ones(9))
    with pytest.raises(CorruptCheckpointError, match="cut short"):
        checkpoint.load(write((tmp_path / "w.npy").read_bytes()[:-1]))
    np.save(tmp_path / "w.npy", np.zeros(2, "i4,f4"))
    with pytest.raises(UsageError, match=r"is an \.npy array of \[\('f0'.*Use numpy.load"):
        checkpoint.load(tmp_path / "w.npy")


def test_a_dotted_name_is_excluded_as_the_warning_spells_it(tmp_path):
    saved = {"policy": {"w": np.ones(1)}, "policy.optimizer": {"m": np.ones(1)}}
    path = checkpoint.save(saved, tmp_path / "a.pt", format="torch")
    root = Checkpoint(policy={"w": (weight := np.zeros(1))})
    with pytest.warns(checkpoint.CheckpointWarning, match="has policy/optimizer"):
        root.read(path)
    weight[:] = 0
    root.read(path, exclude="policy/optimizer").assert_consumed()
    assert weight == 1
