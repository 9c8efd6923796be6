import argparse
import collections
import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import checkpoint
from checkpoint import Checkpoint, CheckpointError
from tests.helpers import FIXTURES, Node, adam_for, bits, corpus, dense, expected_of
from trackable import Variable

FAST = checkpoint.CheckpointOptions(durable=False)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class State:
    step: int
    weights: np.ndarray


def described(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value).__name__, bits(value)
    if isinstance(value, dict):
        return type(value).__name__, [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value).__name__, list(map(described, value))
    return type(value).__name__, repr(value)


ARRAYS = [np.arange(3.0), np.array(2), np.array(1.5, "f4"), np.zeros((0, 2)), np.array(["é", "ab"])]
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=2)
    | st.binary(max_size=2)
    | st.sampled_from([np.float32(1), np.int64(2), 1j, range(3)])
    | st.sampled_from(ARRAYS).map(np.copy)
)
KEYS = st.sampled_from(["a", "b.c", "d/e", "", "0", "root", "save_counter", 1, 2])
NESTINGS = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.lists(inner, max_size=2).map(collections.deque)
        | st.builds(Point, inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict)
    ),
    max_leaves=6,
)


@settings(max_examples=500)
@given(value=NESTINGS)
def test_what_save_wrote_comes_back_with_its_own_types(value, tmp_path_factory):
    path = checkpoint.save(value, tmp_path_factory.getbasetemp() / "nesting", FAST)
    assert described(checkpoint.load(path)) == described(value)


def test_tensors_have_their_names_and_a_checkpoint_takes_them(prefix):
    checkpoint.save({"w": np.arange(2), "step": 3, "layer": dense(1)}, prefix)
    assert checkpoint.load_variable(prefix, "layer/bias").tolist() == [-1, -1]
    live = Checkpoint(w=np.zeros(2, int), step=0, layer=dense(0))
    live.read(prefix).assert_consumed()
    assert (live.step, live.w[1], live.layer.kernel[0, 0]) == (3, 1, 1)


def test_a_class_that_load_does_not_have_becomes_a_record(prefix):
    checkpoint.save({"s": State(1, np.ones(2)), "args": argparse.Namespace(lr=0.1)}, prefix)
    loaded = pickle.loads(pickle.dumps(checkpoint.load(prefix)))
    assert loaded["args"] == argparse.Namespace(lr=0.1)
    assert type(loaded["s"]).__name__ == "State" and loaded["s"].step == loaded["s"]["step"] == 1
    checkpoint.save(loaded, prefix + "-again")
    assert checkpoint.diff(prefix, prefix + "-again") == []


def test_like_gives_a_new_tree_and_is_untouched(prefix):
    checkpoint.save(State(4, np.ones(2)), prefix)
    like = State(0, np.zeros(2))
    loaded = checkpoint.load(prefix, like=like)
    assert type(loaded) is State and (loaded.step, loaded.weights.tolist()) == (4, [1, 1])
    assert like.step == 0 and not like.weights.any()
    with pytest.raises(checkpoint.MismatchError, match="absent"):
        checkpoint.load(prefix, like={"step": 0, "weights": np.zeros(2), "absent": np.zeros(1)})
    checkpoint.save((1, np.ones(1)), prefix)
    assert checkpoint.load(prefix, like=(0, np.zeros(1))) == (1, 1)


def test_objects_with_cycles_slots_and_attached_children(prefix):
    model = Node(layers=[dense(1), dense(2)], rate=Variable(np.float32(0.5)))
    model.layers[0].owner, model.head = model, model.layers[1]
    Checkpoint(model, opt=adam_for(model.head.bias, fill=1), step=3).write(prefix)
    data = checkpoint.load(prefix)
    assert set(data) == {"layers", "rate", "head", "opt", "step"} and data["step"] == 3
    assert data["head"] is data["layers"][1] and set(data["layers"][0]) == {"kernel", "bias"}
    assert bits(data["rate"]) == bits(np.float32(0.5))
    assert data["opt"]["slots"]["head.bias"]["v"].tolist() == [10, 10]
    assert set(checkpoint.load(prefix, include="rate")) == {"rate"}
    assert checkpoint.load(prefix, exclude="layers/0")["layers"][0] is None


def leaves(value):
    if isinstance(value, dict | list):
        held = value.values() if isinstance(value, dict) else value
        return [leaf for item in held for leaf in leaves(item)]
    return [] if value is None else [value]


def assert_nothing_is_left_out(path):
    def content(value):
        return repr(bits(value.encode() if isinstance(value, str) else value))

    loaded = set(map(content, leaves(checkpoint.load(path))))
    stored = checkpoint.restore_tensors(path)
    assert stored and not [
        k for k, v in stored.items() if content(v) not in loaded and "OBJECT_GRAPH" not in k
    ]


@pytest.mark.parametrize("name", ["objects", "sliced", "iterator", "v1"])
def test_tensorflows_files_load_whole(name):
    assert_nothing_is_left_out(FIXTURES / "tensorflow" / name)


@corpus("tf", "keras", "saved", "v1", "v2")
def test_real_tensorflow_files_load_whole(folder):
    assert_nothing_is_left_out(expected_of(folder)[0])


def test_wrong_arguments(prefix):
    with pytest.raises(CheckpointError, match="a/f: function has no saved form"):
        checkpoint.save({"a": {"f": lambda: 1}}, prefix)
    with pytest.raises(CheckpointError, match='incremental cannot apply; give format="objects"'):
        checkpoint.save(1, prefix, checkpoint.CheckpointOptions(incremental=True))
    with pytest.raises(CheckpointError, match="found 'tf'"):
        checkpoint.load(prefix, framework="tf")


def test_diff_selects_renames_and_knows_an_export(prefix, tmp_path):
    model = Node(a=dense(1), b=dense(2))
    model.c = Node(kernel=model.a.kernel)
    Checkpoint(model=model, opt=adam_for(model.a.bias)).write(prefix)
    checkpoint.convert(prefix, whole := tmp_path / "whole.npz")
    checkpoint.convert(prefix, weights := tmp_path / "w.safetensors", weights_only=True)
    assert checkpoint.diff(prefix, whole) == checkpoint.diff(whole, prefix) == []
    assert checkpoint.diff(prefix, weights, include="model") == []
    assert checkpoint.diff(weights, prefix, exclude="opt") == []
    assert {each.kind for each in checkpoint.diff(prefix, weights)} == {"only in first"}
    model.b.bias += 1
    Checkpoint(net=model).write(other := tmp_path / "other")
    [found] = checkpoint.diff(prefix, other, rename={"model": "net"}, exclude="opt")
    assert (found.path, found.kind, found.changed) == ("net/b/bias", "values", 2)
