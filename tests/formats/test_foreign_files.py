"""Files of torch, Keras, Flax and Orbax, read in a process that has none of those."""

import argparse
import json
import os
import pickle
import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CorruptCheckpointError, StorageError
from checkpoint.storage import system
from tests.helpers import FIXTURES, digest, flip, open_files, python

FOREIGN = FIXTURES / "foreign"
EXPECTED = json.loads((FOREIGN / "expected.json").read_text())
OTHERS = os.environ.get("CHECKPOINT_CORPUS_OTHER")
REAL = sorted(Path(OTHERS).glob("*/expected.json")) if OTHERS else []
assert REAL or not OTHERS, "CHECKPOINT_CORPUS_OTHER has no checkpoints"


@pytest.mark.parametrize("name", EXPECTED)
def test_each_array_is_what_its_own_library_loads(name):
    before = open_files(FOREIGN)  # Values of another test may still wait for their objects.
    for path, expected in EXPECTED[name].items():
        assert digest(checkpoint.load_variable(FOREIGN / name, path)) == expected, path
    assert len(open_files(FOREIGN)) <= len(before)


@pytest.mark.parametrize("listing", REAL, ids=[each.parent.name for each in REAL])
def test_real_files_match_their_digests_with_no_framework_imported(listing):
    expected = json.loads(listing.read_text())
    program = """
import json, sys, checkpoint, numpy
from tests.helpers import digest
arrays = checkpoint.restore_tensors(sys.argv[1]).values()
checkpoint.load(sys.argv[1], framework="numpy")
assert not {"torch", "jax", "keras", "tensorflow"} & sys.modules.keys()
print(json.dumps([[a.dtype.name, a.shape, digest(a)] for a in arrays if hasattr(a, "dtype")]))
"""
    printed = python("-c", program, listing.parent / expected["file"]).stdout
    wanted = [[t["dtype"], t["shape"], t["sha256"]] for t in expected["tensors"].values()]
    assert wanted and not [each for each in wanted if each not in json.loads(printed)]


MORE = os.environ.get("CHECKPOINT_CORPUS_MORE")
MORE_REAL = sorted(Path(MORE).glob("*/expected.json")) if MORE else []
assert MORE_REAL or not MORE, "CHECKPOINT_CORPUS_MORE has no checkpoints"
THREE_WAYS = """
import contextlib, io, json, sys, warnings
sys.modules.update(dict.fromkeys(["torch", "jax", "keras", "tensorflow", "orbax", "deepspeed"]))
warnings.simplefilter("error")
import checkpoint, numpy
from checkpoint.cli.commands import main
from tests.helpers import digest

def arrays_in(value):
    if isinstance(value, numpy.ndarray | numpy.generic):
        return [[value.dtype.name, value.shape, digest(numpy.asarray(value))]]
    value = getattr(value, "__dict__", value) if not isinstance(value, dict) else value
    items = list(value.values()) if isinstance(value, dict) else value
    return sum(map(arrays_in, items), []) if isinstance(items, list | tuple) else []

source, target = sys.argv[1:]
with contextlib.redirect_stdout(io.StringIO()) as listing, contextlib.suppress(SystemExit):
    main(["ls", source, "--json"])
checkpoint.convert(source, target)
listed = [[t["dtype"], t["shape"]] for t in json.loads(listing.getvalue())["tensors"]]
print(json.dumps([listed, *map(arrays_in, map(checkpoint.load, [source, target]))]))
"""


@pytest.mark.parametrize("listing", MORE_REAL, ids=[each.parent.name for each in MORE_REAL])
def test_real_files_are_listed_loaded_and_converted_without_a_warning(listing, prefix):
    expected = json.loads(listing.read_text())
    done = python("-c", THREE_WAYS, listing.parent / expected["file"], prefix)
    listed, *loaded = json.loads(done.stdout)
    wanted = [[t["dtype"], t["shape"], t["sha256"]] for t in expected["tensors"].values()]
    assert wanted and done.stderr == ""
    assert [each for each in wanted if each[:2] not in listed] == []
    assert [each for arrays in loaded for each in wanted if each not in arrays] == []


@pytest.mark.parametrize("name", EXPECTED)
def test_every_command_takes_every_format_whatever_its_name(name, ckpt, tmp_path):
    path = tmp_path / "renamed.ckpt"
    (shutil.copytree if (FOREIGN / name).is_dir() else shutil.copy)(FOREIGN / name, path)
    first = next(iter(EXPECTED[name]))
    assert ckpt("ls", path, "--json")["tensors"] and ckpt("tree", path, "--json")["nodes"]
    assert ckpt("show", path, first, "--json")["values"] and "digraph" in ckpt(
        "graph", path, "--format", "dot"
    )
    has_checksums = name in ("run.pt", "module.pkl", "model.keras", "distributed")
    assert ("has no checksums" not in ckpt("verify", path)) == has_checksums
    ckpt("convert", path, tmp_path / "ours")
    ckpt("average", path, path, "-o", tmp_path / "mean")
    for copy in "ours", "mean":
        assert "No differences" in ckpt("diff", path, tmp_path / copy)
    ckpt("convert", path, tmp_path / "w.safetensors", "--weights-only")
    kinds = {each.kind for each in checkpoint.diff(path, tmp_path / "w.safetensors")}
    assert kinds <= {"only in first"}


@pytest.mark.parametrize("name", ["run.pt", "legacy.pth.tar"])
def test_plain_values_ties_and_views(name, ckpt):
    run = checkpoint.load(FOREIGN / name)
    assert run["epoch"] == 3 and run["args"] == argparse.Namespace(lr=0.5, sizes=(3, 2))
    assert run["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)
    assert list(run["optimizer"]["state"]) == [0, 1, 2, 3]
    assert run["views"]["tie"] is run["views"]["base"] and run["views"]["row"].tolist() == [4, 6]
    assert checkpoint.load_variable(FOREIGN / name, "args.sizes") == (3, 2)
    assert "Namespace(lr=0.5" in ckpt("show", FOREIGN / name, "args")
    assert ckpt("show", FOREIGN / name, "args", "--json")["value"] == {"lr": 0.5, "sizes": [3, 2]}
    live = Checkpoint(epoch=0, views={"turned": np.zeros((4, 3), "f4")})
    live.read(FOREIGN / name, on_unused="ignore")
    assert live.epoch == 3 and live.views["turned"][0].tolist() == [0, 4, 8]


class Own:
    def __init__(self):
        self.weights = np.arange(3)

    def __setstate__(self, state):
        raise AssertionError("the class was used")


class Command:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_nothing_that_a_pickle_names_is_called_or_imported(protocol, tmp_path):
    data = {"a": Command(os.system, "touch called"), "b": Own(), "w": np.ones(2, "f4")}
    (tmp_path / "f.pkl").write_bytes(pickle.dumps(data, protocol))
    program = """
import sys, checkpoint
events = []
watched = "os.system", "pickle.find_class"
sys.addaudithook(lambda event, _: event in watched and events.append(event))
data = checkpoint.load("f.pkl")
assert not events and not any(name.startswith("tests") for name in sys.modules)
print(data["a"], type(data["b"]).__name__, data["b"].weights, data["w"])
"""
    printed = python("-c", program, cwd=tmp_path).stdout
    assert re.fullmatch(
        r"\w+.system\(args=\('touch called',\)\) \S+Own \[0 1 2\] \[1. 1.\]\n", printed
    )
    assert os.listdir(tmp_path) == ["f.pkl"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"), "ends early"),
        ((FOREIGN / "legacy.pth.tar").read_bytes()[:-9], "cut short"),
        ((FOREIGN / "run.pt").read_bytes()[:-99], "cut short"),
        ((FOREIGN / "flax.msgpack").read_bytes()[:-9], "cut short"),
        ((FOREIGN / "model.h5").read_bytes()[:-999], "truncated"),
        (
            re.sub(
                b"(?s)(GCOL.{12}).{16}", rb"\1" + bytes(16), (FOREIGN / "model.h5").read_bytes()
            ),
            "heap",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_with_their_name_and_the_cause(content, cause, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(CorruptCheckpointError, match=f"bad.*{cause}"):
        checkpoint.load(tmp_path / "bad")
    assert not open_files(tmp_path)


def test_a_flipped_bit_in_a_zip_names_the_tensor_and_changes_nothing(tmp_path):
    path = Path(shutil.copy(FOREIGN / "run.pt", tmp_path))
    flip(path, path.read_bytes().index(np.arange(12, dtype="f4").tobytes()) + 44)
    for name, shape in ("base", (3, 4)), ("row", (2,)):
        live = Checkpoint(epoch=0, views={name: np.zeros(shape, "f4")})
        with pytest.raises(CorruptCheckpointError, match=f"views/{name}"):
            live.read(path, on_unused="ignore")
        assert live.epoch == 0 and not live.views[name].any()
    assert checkpoint.load(path, exclude="views")["epoch"] == 3


def test_a_zip_that_was_packed_again_still_reads(tmp_path):
    with (
        zipfile.ZipFile(FOREIGN / "run.pt") as old,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert checkpoint.diff(FOREIGN / "run.pt", tmp_path / "packed.pt") == []


def test_hdf5_links_and_external_data_are_not_followed(tmp_path):
    (tmp_path / "raw").write_bytes(b"secret!!")
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["x"] = np.arange(4)
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("fine", data=np.arange(4), compression="gzip")
        file["link"] = h5py.ExternalLink(tmp_path / "other.h5", "x")
        file.create_dataset("stored", (8,), "u1", external=[(str(tmp_path / "raw"), 0, 8)])
        layout = h5py.VirtualLayout((4,), "i8")
        layout[:] = h5py.VirtualSource(str(tmp_path / "other.h5"), "x", (4,))
        file.create_virtual_dataset("virtual", layout)
    for name in "link", "stored", "virtual":
        with pytest.raises(checkpoint.UsageError, match=f"{name}.*not (followed|opened)"):
            checkpoint.load_variable(tmp_path / "f.h5", name)
    assert checkpoint.load(tmp_path / "f.h5", include="fine")["fine"].tolist() == [0, 1, 2, 3]


def test_a_shard_list_names_only_files_beside_it(tmp_path):
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "../run.pt"}}))
    with pytest.raises(CorruptCheckpointError, match="is not a file name"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [
        ("model.h5", "h5py", "keras"),
        ("flax.msgpack", "msgpack", "flax"),
        ("orbax", "tensorstore", "orbax"),
    ],
)
def test_a_missing_library_is_named_with_its_extra(name, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(checkpoint.CheckpointError, match=rf"{package}: pip install .*\[{extra}\]"):
        checkpoint.load(FOREIGN / name)


def write_version(path, value):
    """Write a file without checksums, whose one large tensor is full of `value`."""
    array = np.full((600, 500), value, np.float32)
    if path.suffix == ".safetensors":
        checkpoint.convert(checkpoint.save_tensors(path.with_name("c"), {"w": array}), path)
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("w", data=array, chunks=(60, 50) if "chunks" in path.name else None)
    return path


@pytest.mark.parametrize("name", ["m.safetensors", "m.h5", "chunks.h5"])
@pytest.mark.parametrize("replace", [shutil.copyfile, system.replace])
def test_an_open_file_never_gives_the_values_of_its_successor(name, replace, tmp_path):
    old, new = write_version(tmp_path / name, 1), write_version(tmp_path / f"new-{name}", 2)
    os.utime(old, (1, 1))  # The clock of some file systems ticks only every few milliseconds.
    with checkpoint.load_checkpoint(old) as reader:
        replace(str(new), str(old))
        if replace is system.replace:
            assert (reader.get_tensor("w") == 1).all()
        else:
            with pytest.raises(StorageError, match=f"{name}.*written to after it was opened"):
                reader.get_tensor("w")
