"""Targets for the files of torch, Keras, Flax and Orbax. Importing this adds them to `TARGETS`."""

import io
import pickle
import shutil
import zipfile

import numpy as np

import checkpoint
from tests.fuzz.targets import SEPARATOR, accepted, read_everything, refuse_unless, target
from tests.helpers import FIXTURES

FOREIGN = FIXTURES / "foreign"


def use(path):
    refuse_unless(all, [accepted(read_everything, path), accepted(checkpoint.load, path)])


def members(name):
    with zipfile.ZipFile(FOREIGN / name) as archive:
        return {each.rpartition("/")[2]: archive.read(each) for each in archive.namelist()}


def use_with(folder, name, files):
    """Use a copy of a fixture's folder in which some files have other content."""
    if not (folder / name).exists():
        shutil.copytree(FOREIGN / name, folder / name)
    for inner, data in files.items():
        (folder / name / inner).write_bytes(data)
    use(folder / name)


STORAGES = {name: data for name, data in members("run.pt").items() if name.isdigit()}


@target(lambda: [members(name)["data.pkl"] for name in ("run.pt", "module.pkl")])
def torch_pickle(data, folder):
    """The pickle of a zip that has the storages which the seeds name."""
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("a/data.pkl", data)
        for name, stored in STORAGES.items():
            file.writestr(f"a/data/{name}", stored.ljust(64, b"\0"))
    (folder / "zip.pt").write_bytes(archive.getvalue())
    use(folder / "zip.pt")


def torch_seeds():
    arrays = [np.arange(4).reshape(2, 2).T, np.array(["ab"]), np.float32(1), {1, (2, b"x")}]
    files = [(FOREIGN / name).read_bytes() for name in ("legacy.pth.tar", "module.pkl")]
    return [*files, pickle.dumps(arrays, 2), pickle.dumps(arrays, 5)]


@target(torch_seeds)
def torch_file(data, folder):
    (folder / "f.pt").write_bytes(data)
    use(folder / "f.pt")


@target(lambda: [(FOREIGN / "distributed" / ".metadata").read_bytes()])
def torch_distributed(data, folder):
    use_with(folder, "distributed", {".metadata": data})


@target(lambda: [(FOREIGN / "flax.msgpack").read_bytes()])
def flax(data, folder):
    (folder / "f.msgpack").write_bytes(data)
    use(folder / "f.msgpack")


def keras_seeds():
    archive = members("model.keras")
    both = archive["model.weights.h5"] + SEPARATOR + archive["config.json"]
    return [(FOREIGN / "model.h5").read_bytes(), both]


@target(keras_seeds)
def keras(data, folder):
    """An HDF5 file and, for an archive, its configuration."""
    weights, is_archive, config = data.partition(SEPARATOR)
    (folder / "k").write_bytes(weights)
    if is_archive:
        with zipfile.ZipFile(folder / "k", "w") as file:
            file.writestr("config.json", config)
            file.writestr("model.weights.h5", weights)
    use(folder / "k")


@target(lambda: [(FOREIGN / "orbax" / "_METADATA").read_bytes()])
def orbax(data, folder):
    use_with(folder, "orbax", {"_METADATA": data})
