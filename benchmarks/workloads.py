"""The tensors that are saved. Each workload is a list of objects, each a dict of arrays."""

import numpy as np

from checkpoint import Checkpoint
from trackable import Trackable, Variable


def gpt2_shapes(copies=1):
    """GPT-2 small: 148 tensors, 498 MB."""
    d = 768
    norm = {"g": (d,), "b": (d,)}
    linears = [(d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)]
    block = [norm, norm, *({"w": shape, "b": shape[1:]} for shape in linears)]
    return [{"wte": (50257, d), "wpe": (1024, d)}, *block * 12, norm] * copies


def many_shapes(count=10_000):
    return [dict.fromkeys("abcd", (64,))] * (count // 4)


def one_tensor_shapes():
    return [{"w": (16384, 15259)}]  # 1 GB


def arrays(shapes, order="C"):
    """Different values everywhere, without the cost of drawing them all at random."""
    rng = np.random.default_rng(0)

    def make(shape):
        array = np.empty(shape, np.float32, order)
        rows, columns = rng.random(shape[0], np.float32), rng.random(shape[-1], np.float32)
        return np.add(rows.reshape(-1, *[1] * (len(shape) - 1)), columns, out=array)

    return [{name: make(shape) for name, shape in each.items()} for each in shapes]


def size(layers):
    return sum(array.nbytes for layer in layers for array in layer.values())


def holder(base, values):
    obj = base()
    for name, value in values.items():
        setattr(obj, name, value)
    return obj


def our_checkpoint(layers, wrap=Variable):
    objects = [holder(Trackable, {n: wrap(a) for n, a in layer.items()}) for layer in layers]
    return Checkpoint(layers=objects)
