"""A run whose values turn NaN or infinite keeps its last finite save."""

import os
import re

import ml_dtypes
import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, CheckpointWarning
from checkpoint.runs.rotation import Rotation
from checkpoint.tensor import dtypes
from checkpoint.tensor.finite import finite_test
from tests.manager.test_manager import kept

WINDOW = 1 << 22


def manager_of(folder, max_to_keep=2, options=None, **values):
    run = Checkpoint(**{"w": np.zeros(4, np.float32)} | values)
    manager = CheckpointManager(run, folder, max_to_keep, options=options)
    return manager


def turning(name, last_finite):
    words = f"^{name} turned NaN .*{re.escape(str(last_finite))}, is kept"
    return pytest.warns(CheckpointWarning, match=words)


def diverged(folder, **options):
    """Saves 1 and 2 are finite, and 3 to 6 are not."""
    manager = manager_of(folder, options=CheckpointOptions(**options))
    manager.save()
    manager.save()
    manager.checkpoint.w[1] = np.nan
    with turning("w", "ckpt-2"):
        manager.save()
        manager.sync()
    for _ in range(3):
        manager.save()
    manager.sync()
    return manager


@pytest.mark.parametrize("dtype", [d for d in dtypes.ALL if d.is_floating and d.size <= 2], ids=str)
def test_every_bit_pattern_of_the_narrow_floats(dtype):
    values = np.arange(256**dtype.size, dtype=f"u{dtype.size}").view(dtype.dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values.astype(np.float32))
    if (test := finite_test(dtype)) is None:
        assert finite.all()
    else:
        assert test(values[finite].tobytes())
        assert not any(test(value.tobytes()) for value in values[~finite])


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_the_wide_types(dtype, bad):
    test, top = finite_test(dtypes.BY_NAME[dtype]), np.finfo(dtype).max
    values = np.array([0, -0.0, top, -top, np.finfo(dtype).smallest_subnormal], dtype)
    assert test(values.tobytes())
    values[1] = complex(0, bad) if values.dtype.kind == "c" else bad
    assert not test(values.tobytes())


@pytest.mark.parametrize("layout", ["plain", "transposed", "big-endian", "bfloat16", "sharded"])
def test_one_element_is_found_wherever_the_windows_cut(layout, tmp_path):
    dtype = {"big-endian": ">f8", "bfloat16": ml_dtypes.bfloat16}.get(layout, "f8")
    w = np.zeros((WINDOW // np.dtype(dtype).itemsize // 4 + 9, 4), dtype)
    # Three bytes in front make a window end inside an element.
    options = CheckpointOptions(
        durable=False, max_shard_size=10**6 if layout == "sharded" else None
    )
    manager = manager_of(
        tmp_path, 1, options, a=np.zeros(3, np.int8), w=w.T if layout == "transposed" else w
    )
    cut = WINDOW // w.itemsize
    for place in 0, *range(cut - 6, cut + 1), w.size - 1:
        finite = manager.save()
        w.flat[place] = np.inf
        with turning("w", finite):
            manager.save()
        w.flat[place] = 0


@pytest.mark.parametrize("options", [{}, {"enable_async": True}, {"incremental": True}], ids=str)
def test_the_last_finite_save_stays_until_the_run_is_finite_again(options, tmp_path):
    manager = diverged(tmp_path, **options)
    assert kept(tmp_path) == [2, 5, 6] and manager.last_finite_checkpoint == str(
        tmp_path / "ckpt-2"
    )
    assert [(each.finite, each.turned, each.kept) for each in manager.history] == [
        (True, (), ("last finite",)),
        *[(False, ("w",), ("latest",))] * 2,
    ]
    manager.checkpoint.restore(manager.last_finite_checkpoint)
    assert np.isfinite(manager.checkpoint.w).all()
    manager.save(7)
    manager.sync()
    assert kept(tmp_path) == [6, 7] and manager.last_finite_checkpoint == str(tmp_path / "ckpt-7")


def test_the_pin_outlives_a_restart_and_the_resume_warns(tmp_path):
    diverged(tmp_path)
    manager = manager_of(tmp_path)
    with pytest.warns(CheckpointWarning, match="ckpt-6, in which w had.*checkpoint is .*ckpt-2$"):
        assert manager.restore_or_initialize() == str(tmp_path / "ckpt-6")
    for _ in range(3):
        manager.save()
    assert kept(tmp_path) == [2, 8, 9]


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("incremental", [False, True])
def test_a_mask_and_a_huge_value_pin_nothing(size, incremental, tmp_path):
    for _ in range(2):
        options = CheckpointOptions(incremental=incremental)
        manager = manager_of(tmp_path, 1, options, mask=np.full(size, -np.inf), best=float("inf"))
        manager.restore_or_initialize()
        for _ in range(3):
            manager.checkpoint.w[:] = np.finfo(np.float32).max
            newest = manager.save()
    assert kept(tmp_path) == [6] and manager.last_finite_checkpoint == newest
    assert [(each.finite, each.nonfinite) for each in manager.history] == [(True, 2)]
    manager.checkpoint.later = np.full(size, -np.inf)  # It has never been finite either.
    manager.save()
    manager.checkpoint.w[0] = np.inf
    with turning("w", "ckpt-7"):
        manager.save()
    assert kept(tmp_path) == [7, 8]


def test_a_tensor_that_turned_counts_even_in_a_shared_file(tmp_path):
    manager = manager_of(tmp_path, 3, CheckpointOptions(incremental=True), w=np.zeros(100_000))
    manager.save()
    manager.checkpoint.w[5] = np.nan
    with turning("w", "ckpt-1"):
        manager.save()
    for _ in range(5):
        manager.save()
    assert max(path.stat().st_nlink for path in tmp_path.glob("ckpt-7.data*")) > 1
    assert kept(tmp_path) == [1, 5, 6, 7]


def test_the_last_finite_save_is_not_overwritten_either(tmp_path):
    manager = manager_of(tmp_path)
    manager.save(0)
    manager.checkpoint.w[0] = np.nan
    with pytest.raises(checkpoint.UsageError, match="w turned .* overwrite the last finite one"):
        manager.save(0)
    assert not checkpoint.load(tmp_path)["w"].any() and manager.history[0].finite


def test_a_save_whose_writer_died_after_the_commit_is_known_to_have_turned(tmp_path, monkeypatch):
    manager = manager_of(tmp_path, 1)
    manager.save()
    manager.checkpoint.w[0] = np.nan
    with monkeypatch.context() as patch, turning("w", "ckpt-1"):
        patch.setattr(Rotation, "rotate", lambda *_: None)
        manager.save()
    later = manager_of(tmp_path, 1)
    with pytest.warns(CheckpointWarning, match="ckpt-2, in which w had turned"):
        later.restore_or_initialize()
    later.save()
    assert kept(tmp_path) == [1, 3]


def test_saves_that_nobody_checked_are_read(tmp_path):
    """The folder is as TensorFlow's manager or version 0.2 leaves it. The moments turn first."""
    manager = manager_of(tmp_path, None, m=np.zeros(2))
    manager.save()
    manager.checkpoint.m[0] = np.inf
    with turning("m", "ckpt-1"):
        manager.save()
    manager.checkpoint.w[0] = np.nan
    manager.save()
    os.remove(tmp_path / "checkpoint.notes.json")
    later = manager_of(tmp_path, 1, m=np.zeros(2))
    assert [each.finite for each in later.history] == [None] * 3
    assert later.last_finite_checkpoint == str(tmp_path / "ckpt-1")
    later.restore_or_initialize()
    with turning("m, w", "ckpt-1"):
        later.save()
    later.save()
    assert kept(tmp_path) == [1, 5]
