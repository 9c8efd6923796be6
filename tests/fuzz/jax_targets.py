"""Targets for Equinox's files and Orbax's aggregate file, and for numpy's rarer pickles."""

import pickle
import shutil

import numpy as np

from tests.fuzz.foreign_targets import use
from tests.fuzz.targets import target
from tests.helpers import FIXTURES

JAX = FIXTURES / "jax"


@target(lambda: [path.read_bytes() for path in sorted(JAX.glob("*.eqx"))])
def equinox(data, folder):
    (folder / "leaves").write_bytes(data)
    use(folder / "leaves")


@target(lambda: [path.read_bytes() for path in sorted(JAX.glob("*/7/default/checkpoint"))])
def orbax_aggregate(data, folder):
    """The file is read alone, and beside `_METADATA`."""
    for name in "aggregate", "bare":
        if not (folder / name).exists():
            shutil.copytree(JAX / name / "7" / "default", folder / name)
        (folder / name / "checkpoint").write_bytes(data)
    use(folder / ("aggregate" if len(data) % 2 else "bare"))


def numpy_seeds():
    record = np.dtype([("a", "u1"), ("b", [("c", "f4", (2,))])], align=True)
    arrays = [np.zeros((2, 3, 2), "f2").transpose(1, 0, 2), np.zeros(2, record)]
    arrays.append(np.ma.array([1, 2], mask=[0, 1]))
    arrays += [np.array(["ab"], "T")] if hasattr(np.dtypes, "StringDType") else []
    return [pickle.dumps(array, protocol) for array in arrays for protocol in (2, 5)]


@target(numpy_seeds)
def numpy_pickle(data, folder):
    (folder / "f.pkl").write_bytes(data)
    use(folder / "f.pkl")
