"""What `weights_only` drops and `average` leaves alone never follows from a user's names."""

import ml_dtypes
import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, MismatchError, average, convert, load, save_tensors
from tests.helpers import Node, adam_for, dense
from trackable import Variable

NAMES = [
    *("opt", "optim", "optimizer", "opt_state", "metrics", "_metrics", "keras_api", "up_scaler"),
    *(
        "scheduler",
        "rng",
        "callbacks",
        "loops",
        "param_groups",
        "Adam",
        "Momentum",
        "trainer_state",
    ),
]
SCALARS = ["step", "count", "lr", "learning_rate", "beta1_power", "best_loss", "epoch"]


def tree(fill):
    layers = {name: {"w": np.full(2, fill, "f4")} for name in NAMES}
    return layers | {name: np.array(fill, "f4") for name in SCALARS}


def flat(fill, separator):
    layers = {f"{name}{separator}w": np.full(2, fill, "f4") for name in NAMES}
    return layers | {name: np.array(fill, "f4") for name in SCALARS}


def objects(fill):
    items = tree(fill).items()
    return {k: Node(w=Variable(v["w"])) if k in NAMES else Variable(v) for k, v in items}


def npz(path, fill):
    np.savez(path + ".npz", **flat(fill, "."))
    return path + ".npz"


WRITERS = {
    "nested": lambda path, fill: checkpoint.save(tree(fill), path),
    "flat": lambda path, fill: checkpoint.save(flat(fill, "."), path),
    "names": lambda path, fill: save_tensors(path, flat(fill, "/")),
    "npz": npz,
    "handed": lambda path, fill: Checkpoint(**objects(fill)).save(path),
    "root": lambda path, fill: Checkpoint(Node(**objects(fill))).save(path),
    "child": lambda path, fill: Checkpoint(model=Node(**objects(fill))).save(path),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_weight_is_kept_and_averaged_whatever_its_name(write, prefix):
    average([write(prefix + "a", 1), write(prefix + "b", 3)], prefix + "mean")
    convert(prefix + "mean", prefix + ".safetensors", weights_only=True)
    found = {k.replace("/", "."): v.tolist() for k, v in load(prefix + ".safetensors").items()}
    assert found == {key: value.tolist() for key, value in flat(2, ".").items()}


def test_an_optimizer_is_known_under_any_name(prefix):
    def run(n):
        model = Node(layer=dense(n), gain=Variable(np.float32(n)), seen=Variable(n))
        helper = adam_for(model.gain, fill=n)
        helper.rate = Variable(np.float32(n))
        return Checkpoint(net=model, helper=helper, n=Variable(n))

    average([run(1).save(prefix + "a"), run(3).save(prefix + "b")], prefix)
    (mean := run(0)).restore(prefix).assert_consumed()
    assert (mean.net.gain, mean.helper.get_slot(mean.net.gain, "m"), mean.helper.rate) == (2, 2, 3)
    written = convert(prefix, prefix + ".npz", weights_only=True)
    assert set(written) == {"layer/kernel", "layer/bias", "gain", "seen"}


def test_a_models_own_integer_is_kept(prefix):
    path = Checkpoint(Node(a=dense(1), b=dense(1), step=Variable(np.int64(1)))).save(prefix)
    assert "step" in convert(path, prefix + ".npz", weights_only=True)


def test_tensorflow_1_names_a_slot_after_a_variable_that_is_there(prefix):
    weights = dict.fromkeys(["w", "w/ExponentialMovingAverage", "block/Adam"], np.ones(2))
    slots = dict.fromkeys(["w/Adam", "train/w/Adam_1", "training/SGD/w/momentum"], np.ones(2))
    scalars = dict.fromkeys(["beta1_power", "global_step", "training/SGD/iter"], 1)
    save_tensors(prefix, weights | slots | scalars)
    assert convert(prefix, prefix + ".npz", weights_only=True).keys() == weights.keys()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layer_of_float8_keeps_its_numbers_and_its_scale(dtype, prefix):
    layer = {"fc.weight": np.ones(2, ml_dtypes.float8_e4m3fn), "fc.s": np.float64([1 / 3])}
    checkpoint.save(layer | {"norm.weight": np.ones(2, "f2")}, prefix)
    convert(prefix, target := prefix + ".safetensors", dtype=dtype)
    found = load(target)
    assert found.pop("norm.weight").dtype.name == dtype
    assert {k: (v.dtype, v.tobytes()) for k, v in found.items()} == {
        k: (v.dtype, v.tobytes()) for k, v in layer.items()
    }
    with pytest.raises(MismatchError, match="narrower ones in fc.weight. They may be scaled"):
        average([prefix, prefix], prefix + "mean")


@pytest.mark.parametrize(("dtype", "large"), [("float16", 6e4), (ml_dtypes.bfloat16, 3e38)])
def test_a_mean_out_of_range_is_refused(dtype, large, prefix):
    paths = [save_tensors(f"{prefix}{n}", {"w": np.array([n], dtype)}) for n in (2, 1, large)]
    average(paths[:2], prefix, weights=[2, -1])
    assert load(prefix)["w"].tolist() == [3] and load(prefix)["w"].dtype == dtype
    with pytest.raises(MismatchError, match="^w.* 1 of its values"):
        average(paths[1:], prefix, weights=[-1, 2])
    assert load(prefix)["w"].tolist() == [3]
