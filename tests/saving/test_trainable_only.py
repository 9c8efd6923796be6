"""Small files without the frozen weights."""

import numpy as np
import pytest

import checkpoint
from checkpoint import (
    Checkpoint,
    CheckpointManager,
    CheckpointOptions,
    CheckpointWarning,
    MismatchError,
)
from tests.docs import ROOT
from trackable import Optimizer, Trackable, Variable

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
    with pytest.warns(CheckpointWarning, match="lacks net/base"):
        assert len(checkpoint.convert(prefix, tmp_path / "x.npz")) == 3
    for path in prefix, GOLDEN:
        fresh = model()
        assert Checkpoint(net=fresh).read(path).assert_consumed().skipped == ["net/base"]
        assert fresh.head.numpy().min() == fresh.mean.numpy().min() == fresh.step.numpy() == 7


def test_another_base_model_is_refused():
    other = model(base=1)
    with pytest.raises(MismatchError, match="net/base: .* Load the base model first"):
        Checkpoint(net=other).read(GOLDEN)
    assert not other.head.numpy().any()
    assert Checkpoint(net=other).read(GOLDEN, on_mismatch="skip").skipped == ["net/base"]
    Checkpoint(net=other).read(GOLDEN, exclude="net/base")


def test_data_does_not_say_what_is_frozen(prefix):
    with pytest.raises(ValueError, match="needs a Checkpoint of the live model"):
        checkpoint.save({"w": np.ones(2)}, prefix, CheckpointOptions(trainable_only=True))


def test_a_frozen_weight_that_changes_or_that_was_trained_is_saved_from_then_on(tmp_path):
    options = CheckpointOptions(trainable_only=True)
    manager = CheckpointManager(saver := Checkpoint(net=model()), tmp_path, 1, options=options)
    manager.save()
    saver.net.base.assign_add(np.ones_like(saver.net.base))
    saver.net.head.assign_add(np.ones((2, 2))).trainable = False
    manager.save()
    manager.save()
    assert [path.stem for path in tmp_path.glob("*.index")] == ["ckpt-3"]
    Checkpoint(net=(fresh := model())).restore(tmp_path).assert_consumed()
    assert fresh.base[0, 0] == fresh.head[0, 0] == 1


def test_a_weight_that_has_slots_is_saved_also_by_a_resumed_run_without_them(prefix):
    options = CheckpointOptions(trainable_only=True)
    saver, resumed = Checkpoint(net=model(head=7.0), opt=Optimizer()), Checkpoint(net=model())
    saver.opt.add_slot(saver.net.head, "momentum")
    saver.net.head.trainable = resumed.net.head.trainable = False
    resumed.read(saver.write(prefix, options))
    saved = checkpoint.load(resumed.write(prefix, options))["net"]
    assert saved["head"].min() == 7 and saved.get("base") is None


@pytest.mark.parametrize("first_is_whole", [True, False])
def test_a_manager_keeps_the_save_that_has_or_names_the_base(tmp_path, first_is_whole):
    options = CheckpointOptions(trainable_only=True)
    first = CheckpointManager(Checkpoint(net=model(base=1)), tmp_path, 1)
    first.save(options=None if first_is_whole else options)
    manager = CheckpointManager(Checkpoint(net=model()), tmp_path, 1, options=options)
    manager.restore_or_initialize(on_mismatch="skip")
    with pytest.warns(CheckpointWarning, match="net/base.*kept for good"):
        manager.save()
    manager.save()
    assert sorted(path.stem for path in tmp_path.glob("*.index")) == ["ckpt-1", "ckpt-3"]


def test_a_weight_that_is_attached_later_is_compared_too():
    net = model()
    del net.base
    status = Checkpoint(net=net).read(GOLDEN)
    with pytest.raises(MismatchError, match="net/base: .* Load the base model first"):
        net.base = model(1).base
    net.base = model().base
    assert status.assert_consumed().skipped == ["net/base"]


def test_diff_and_average_see_another_base(prefix, tmp_path):
    Checkpoint(net=model(1, 7.0)).write(prefix, CheckpointOptions(trainable_only=True))
    assert [(each.path, each.kind) for each in checkpoint.diff(prefix, GOLDEN)] == [
        ("net/base", "base")
    ]
    with pytest.raises(MismatchError, match="different base models"):
        checkpoint.average([prefix, GOLDEN], tmp_path / "mean")
