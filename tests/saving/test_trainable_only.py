"""Small files without the frozen weights."""

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointOptions, CheckpointWarning, MismatchError
from tests.docs import ROOT
from trackable import Trackable, Variable

GOLDEN = ROOT / "tests" / "fixtures" / "golden" / "forms-v1-frozen"


def model(base=0, head=0.0):
    net = Trackable()
    net.base = Variable(np.arange(base, base + 600_000, dtype="f4").reshape(-1, 3), trainable=False)
    net.head = Variable(np.full((2, 2), head, "f4"))
    net.mean, net.step = Variable([head] * 2, trainable=False), Variable(head, trainable=False)
    return net


@pytest.mark.parametrize("background", [False, True])
def test_frozen_weights_are_left_out_and_counters_are_not(prefix, tmp_path, background):
    saver = Checkpoint(net=model(head=7.0))
    saver.write(prefix, CheckpointOptions(trainable_only=True, enable_async=background))
    saver.sync()
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 2000
    assert {"head", "mean", "step"} <= checkpoint.load(prefix)["net"].keys()
    assert list(checkpoint.convert(prefix, tmp_path / "x.npz")) == [
        "net/head",
        "net/mean",
        "net/step",
    ]
    for path in prefix, GOLDEN:
        fresh = model()
        assert Checkpoint(net=fresh).read(path).assert_consumed().skipped == ["net/base"]
        assert fresh.head.numpy().min() == fresh.mean.numpy().min() == fresh.step.numpy() == 7


def test_another_base_model_is_named():
    other = model(base=1)
    with pytest.raises(MismatchError, match="another base model: net/base"):
        Checkpoint(net=other).read(GOLDEN, on_missing="raise")
    assert not other.head.numpy().any()
    with pytest.warns(CheckpointWarning, match="another base model: net/base"):
        assert Checkpoint(net=other).read(GOLDEN).missing == ["net/base"]
    Checkpoint(net=other).read(GOLDEN, exclude="net/base")


def test_data_does_not_say_what_is_frozen(prefix):
    with pytest.raises(ValueError, match="needs a Checkpoint of the live model"):
        checkpoint.save({"w": np.ones(2)}, prefix, CheckpointOptions(trainable_only=True))


def test_a_frozen_weight_that_changes_or_that_was_trained_is_named(prefix):
    saver, options = Checkpoint(net=model()), CheckpointOptions(trainable_only=True)
    saver.write(prefix, options)
    saver.net.base.assign_add(np.ones_like(saver.net.base))
    saver.net.head.trainable = False
    with pytest.warns(CheckpointWarning, match="leaves out net/base, net/head"):
        saver.write(prefix, options)
