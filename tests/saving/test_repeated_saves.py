"""A save uses again what the one before worked out, and must notice every change."""

import gc
import random
import weakref

import numpy as np
import pytest

from checkpoint import Adapter, Checkpoint, CheckpointOptions, register_adapter
from checkpoint.formats.bundle import table_layout
from checkpoint.graph import serialization
from tests.helpers import QUICK, Node, files
from trackable import Optimizer, Variable

FAST = CheckpointOptions(durable=False)


def check_random_changes(children, changes, seed, steps, folder):
    """After each change, the old `Checkpoint`'s files must be those of a new one."""
    rng, root = random.Random(seed), Checkpoint(**children)
    for step in range(steps):
        for change in (chosen := rng.sample(changes, rng.randrange(3))):
            change(rng)
        root.write(folder / "kept" / "c", CheckpointOptions(durable=False, enable_async=step % 2))
        root.sync()
        last, table_layout._last[:] = table_layout._last[:], []
        Checkpoint(**children).write(folder / "fresh" / "c", FAST)
        table_layout._last[:] = last
        assert files(folder / "kept") == files(folder / "fresh"), (step, chosen)


class Hooked(Node):
    def _serialize_to_tensors(self):
        return {name: np.ones(2) for name in self.names}


def some_array(rng):
    shape = rng.choice([(), (0,), (3,), (2, 2), (20_000,)])
    return np.full(shape, rng.randrange(3), rng.choice(["f4", "f8", "i1", ">f4", "?"]))


@pytest.mark.parametrize("seed", range(3 if QUICK else 10))
def test_the_files_are_those_of_a_first_save(seed, tmp_path):
    layers = [Node(w=Variable(np.ones(3)), b=np.zeros(2), count=0) for _ in range(60)]
    opt, data, hooked = Optimizer(), {"losses": []}, Hooked(names=("a",))

    def on_a_layer(change):
        return lambda rng: change(rng.choice(layers), rng)

    def add_slot(layer, rng):
        if isinstance(layer.w, Variable):
            slotted.append(layer.w)
            opt.add_slot(layer.w, rng.choice("mv"))

    slotted = []  # A variable with slots must stay in the graph.
    changes = [
        on_a_layer(lambda layer, rng: np.asarray(layer.w).fill(rng.random())),
        on_a_layer(lambda layer, rng: setattr(layer, "b", some_array(rng))),
        on_a_layer(lambda layer, rng: vars(layer).update(w=Variable(some_array(rng)))),
        on_a_layer(lambda layer, rng: vars(layer).update({rng.choice("xyz"): some_array(rng)})),
        on_a_layer(lambda layer, rng: vars(layer).pop(rng.choice("xyz"), None)),
        on_a_layer(lambda layer, rng: vars(layer).update(b=vars(layer).pop("b"))),
        on_a_layer(lambda layer, rng: object.__setattr__(layer.w, "_value", some_array(rng))),
        on_a_layer(lambda layer, rng: setattr(layer.w, "name", rng.choice("pq"))),
        on_a_layer(lambda layer, rng: setattr(layer.w, "extra", Variable(1))),
        on_a_layer(lambda layer, rng: setattr(layer, "w", rng.choice(layers).w)),
        on_a_layer(lambda layer, rng: setattr(layer, "count", rng.randrange(2))),
        on_a_layer(lambda layer, rng: setattr(layer, "b", np.array(["text" * rng.randrange(3)]))),
        on_a_layer(
            lambda layer, _: setattr(layer, "_serialize_to_tensors", lambda: {"k": np.ones(1)})
        ),
        on_a_layer(add_slot),
        lambda rng: rng.shuffle(layers),
        lambda rng: data["losses"].append(rng.random()),
        lambda rng: setattr(hooked, "names", tuple(rng.sample("abc", rng.randrange(3)))),
    ]
    children = {"data": data, "hooked": hooked, "layers": layers, "opt": opt, "slotted": slotted}
    check_random_changes(children, changes, seed, 40, tmp_path)


def test_an_unchanged_graph_is_laid_out_once(prefix, monkeypatch):
    root = Checkpoint(layers=[Node(w=Variable(np.ones(3))) for _ in range(200)], step=0)
    root.write(prefix, FAST)
    monkeypatch.setattr(serialization, "fill_object_graph_proto", pytest.fail)
    monkeypatch.setattr(table_layout, "encode_table", pytest.fail)
    root.step += 1
    root.layers[7].w.assign_add(np.ones(3))
    root.write(prefix + "-2", FAST)
    root.layers[7].w.assign(np.zeros(3))
    root.read(prefix + "-2").assert_consumed()
    assert root.layers[7].w.numpy().tolist() == [2, 2, 2]


@pytest.mark.parametrize("in_background", [False, True])
def test_no_dropped_model_is_kept_alive(in_background, prefix):
    root = Checkpoint(model=Node(w=Variable(np.ones(3)), b=np.zeros(10_000)))
    root.write(prefix, CheckpointOptions(enable_async=in_background))
    root.sync()
    alive = [weakref.ref(each) for each in (root.model, np.asarray(root.model.w), root.model.b)]
    root.model = None
    gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_an_adapter_may_be_given_its_children_method_when_it_is_made(tmp_path):
    class Box:
        def __init__(self, value):
            self.array = np.full(2, value)

    class ByFunction(Adapter):
        def __init__(self, children):
            self.children = children

    register_adapter(Box, ByFunction(vars))
    path = Checkpoint(box=Box(1.0)).write(tmp_path / "c", FAST)
    Checkpoint(box=(box := Box(0.0))).read(path).assert_consumed()
    assert box.array.tolist() == [1, 1]
