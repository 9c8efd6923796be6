"""Writes tests/fixtures/tensorflow with TensorFlow: `python -m tests.interop.make_fixtures`."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.helpers import FIXTURES
from tests.interop.peer import THEIRS

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


def objects(folder):
    model, layer, opt = THEIRS.Node(), THEIRS.Node(), THEIRS.Optimizer()
    layer.kernel = tf.Variable(np.full((3, 2), 1.5, np.float32), name="kernel")
    layer.bias = tf.Variable(np.full(2, -1.5, np.float32), name="bias")
    model.layers, model.note = [layer], tf.Variable("é")
    opt.add_slot(layer.kernel, "m").assign(np.full((3, 2), 2, np.float32))
    opt.add_slot(layer.kernel, "v").assign(np.full((3, 2), 20, np.float32))
    tf.train.Checkpoint(model=model, opt=opt).write(f"{folder}/objects")


def slices(folder):
    arguments = {
        "tensor_names": ["grid", "grid", "step", "words"],
        "data": [GRID[2:], GRID[:2], np.int64(-7), ["a", "", "é" * 100]],
    }
    specs = ["4 6 2,2:-", "4 6 0,2:0,6", "", ""]
    tf.raw_ops.SaveSlices(filename=f"{folder}/v1", shapes_and_slices=specs, **arguments)
    arguments["tensors"] = arguments.pop("data")
    tf.raw_ops.SaveV2(prefix=f"{folder}/sliced", shape_and_slices=specs, **arguments)


def iterator(folder):
    batches = iter(tf.data.Dataset.range(10).shuffle(4, seed=1))
    for _ in range(3):
        next(batches)
    tf.train.Checkpoint(data=batches).write(f"{folder}/iterator")


def main(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for make in objects, slices, iterator:
        make(folder)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else FIXTURES / "tensorflow")
