"""Writes tests/fixtures/foreign with the real libraries. Run it with `python -m`.

expected.json has, for each file, the digest of every array that its own library loads from it.
"""

import argparse
import collections
import contextlib
import json
import os
import shutil
import tempfile
import warnings

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.helpers import FIXTURES, digest

FOLDER = FIXTURES / "foreign"


def torch_run():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    opt = torch.optim.Adam(model.parameters())
    model(torch.rand(4, 3)).square().sum().backward()
    opt.step()
    base = torch.arange(12.0).reshape(3, 4)
    return model, {
        "model": model.state_dict(),
        "optimizer": opt.state_dict(),
        "epoch": 3,
        "args": argparse.Namespace(lr=0.5, sizes=(3, 2)),
        "views": collections.OrderedDict(base=base, tie=base, turned=base.T, row=base[1, ::2]),
        "counts": np.arange(3, dtype=np.int16),
    }


def arrays_in(value, path=""):
    """Every array, by its path with slashes."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        pairs = (arrays_in(item, f"{path}/{name}".lstrip("/")) for name, item in items)
        return {key: array for each in pairs for key, array in each.items()}
    if isinstance(value, torch.Tensor):
        return {path: value.detach().numpy()}
    return {path: np.asarray(value)} if hasattr(value, "shape") else {}


def torch_files():
    model, run = torch_run()
    for name, as_zip in ("run.pt", True), ("legacy.pth.tar", False):
        torch.save(run, FOLDER / name, _use_new_zipfile_serialization=as_zip)
        yield name, arrays_in(torch.load(FOLDER / name, weights_only=False))
    torch.save(model, FOLDER / "module.pkl")
    yield (
        "module.pkl",
        arrays_in(torch.load(FOLDER / "module.pkl", weights_only=False).state_dict()),
    )
    state = {name: run[name] for name in ("model", "epoch")}
    # The metadata records the path that it was given.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        dcp.save(state, checkpoint_id="distributed", no_dist=True)
        shutil.copytree("distributed", FOLDER / "distributed")
    yield "distributed", arrays_in(state)


def keras_files():
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="head")], name="net")
    weights = {f"head/{each.name}": each.numpy() for each in model.weights}
    for name in "model.keras", "model.h5":
        model.save(FOLDER / name)
        yield name, weights


def jax_files():
    import flax.serialization
    import orbax.checkpoint as ocp

    tree = {"params": {"w": np.arange(6, dtype="f4").reshape(2, 3)}, "step": 7, "opt": [np.ones(2)]}
    (FOLDER / "flax.msgpack").write_bytes(flax.serialization.to_bytes(tree))
    yield "flax.msgpack", arrays_in(tree)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / "orbax", tree)
    (FOLDER / "orbax" / "commit_success.txt").write_text("")  # It names this machine's path.
    yield "orbax", arrays_in(tree)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    shutil.rmtree(FOLDER, ignore_errors=True)
    os.makedirs(FOLDER)
    expected = {
        name: {path: digest(array) for path, array in arrays.items()}
        for files in (torch_files, keras_files, jax_files)
        for name, arrays in files()
    }
    (FOLDER / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
