"""Writes tests/fixtures/jax with the real libraries. Run it with `python -m` and one part's name.

Each part needs its own environment. These versions wrote the files:

- `equinox`: equinox 0.13.8 and jax 0.10.2
- `aggregate`: orbax-checkpoint 0.4.8 and jax 0.4.23
- `bare`: orbax-checkpoint 0.2.6 and jax 0.4.13
"""

import json
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "jax"


def equinox():
    import equinox as eqx

    tree = {
        "weight": jnp.arange(6.0).reshape(2, 3),
        "half": jnp.array([0.5, 3], jnp.bfloat16),
        "turned": np.arange(6, dtype=">i2").reshape(2, 3).T,
        "sizes": (3, 2),
        "name": "mlp",
    }
    eqx.tree_serialise_leaves(FOLDER / "tree.eqx", tree)
    with open(FOLDER / "header.eqx", "wb") as file:
        file.write(json.dumps({"width": 3, "note": "x" * 600}).encode() + b"\n")
        eqx.tree_serialise_leaves(file, tree)


def orbax_run(name):
    import orbax.checkpoint as ocp

    tree = {
        "dense": {"kernel": np.arange(6.0).reshape(2, 3), "bias": np.array([1, 2], np.int32)},
        "layers": [np.ones(1), (np.full(1, 2.0), None)],
        "step": 7,
        "name": "mlp",
    }
    kinds = jax.tree_util.tree_map(lambda leaf: ocp.SaveArgs(aggregate=np.ndim(leaf) < 2), tree)
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    manager = ocp.CheckpointManager(FOLDER / name, ocp.PyTreeCheckpointer())
    manager.save(7, tree, save_kwargs={"save_args": kinds})
    print(manager.restore(7))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    equinox() if sys.argv[1] == "equinox" else orbax_run(sys.argv[1])
