"""Arguments that are nearly right either work or are refused; none is quietly misread."""

import errno
import pickle
from pathlib import Path

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from checkpoint.cli.commands import main
from trackable import Optimizer, Variable


def test_numpy_integers_as_options(prefix):
    options = CheckpointOptions(threads=np.int64(2), max_shard_size=np.int64(800))
    root = Checkpoint(w=np.zeros(1000))
    root.read(Checkpoint(w=np.ones(1000)).write(prefix, options), options)
    assert root.w.all()


@pytest.mark.parametrize("counter", [None, 0, 0.0, np.int64(0)], ids=repr)
def test_a_step_counter_that_can_never_change(tmp_path, counter):
    with pytest.raises(ValueError, match="a step_counter that changes"):
        CheckpointManager(Checkpoint(), tmp_path, 1, step_counter=counter, checkpoint_interval=1)


def test_an_empty_include(prefix):
    root = Checkpoint(w=np.zeros(1))
    with pytest.raises(ValueError, match="include is empty"):
        root.read(Checkpoint(w=np.ones(1)).write(prefix), include=[])
    with pytest.raises(ValueError, match="include is empty"):
        checkpoint.convert(prefix, prefix + "2", include=[])
    assert not root.w.any()


@pytest.mark.parametrize(
    "name, how, cause",
    [
        ("old", {"format": "v1", "dtype": "bfloat16"}, "from a V1 file"),
        ("a.npz", {"options": CheckpointOptions(max_shard_size=9)}, "one file"),
        ("a.safetensors", {"options": CheckpointOptions(enable_async=True)}, "enable_async"),
    ],
)
def test_a_dry_run_refuses_what_the_conversion_would(prefix, tmp_path, name, how, cause):
    checkpoint.save_tensors(prefix, {"w": np.ones(3)})
    for dry_run in True, False:
        with pytest.raises(ValueError, match=cause):
            checkpoint.convert(prefix, tmp_path / name, dry_run=dry_run, **how)


def test_a_file_url_is_a_local_path(tmp_path):
    assert Checkpoint(n=1).write(f"FILE://{tmp_path}/new/c") == f"{tmp_path}/new/c"
    source, target = f"file://{tmp_path}/new/c", f"file://{tmp_path}/out"
    for status in "0", "2":  # The second time it exists.
        for arguments in ["graph", source, "-o", target + ".dot"], ["convert", source, target]:
            with pytest.raises(SystemExit, match=f"^{status}$"):
                main(arguments)


@pytest.mark.parametrize("path", [Path("s3://bucket/c"), "gs:/bucket/c", "cache::s3://bucket/c"])
def test_a_mangled_url_is_not_saved_on_this_machine(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="expected scheme://"):
        Checkpoint(n=1).write(path)
    assert not list(tmp_path.iterdir())


def test_a_missing_checkpoint_has_an_errno_that_survives_pickling(prefix):
    with pytest.raises(FileNotFoundError) as missing:
        checkpoint.load_checkpoint(prefix)
    with pytest.raises(checkpoint.StorageError) as blocked:
        Checkpoint(n=1).write(Checkpoint(n=1).write(prefix) + ".index/c")
    copies = [pickle.loads(pickle.dumps(raised.value)) for raised in (missing, blocked)]
    assert [error.errno for error in copies] == [errno.ENOENT, errno.ENOTDIR]
    assert str(copies[0]) == str(missing.value)


def test_progress_of_a_verified_v1_restore_ends_once(prefix):
    checkpoint.save_tensors(prefix, {"w": np.ones(1000)}, "v1")
    seen = []
    Checkpoint(w=np.zeros(1000)).read(prefix, CheckpointOptions(progress=lambda *x: seen.append(x)))
    assert seen == [(8000, 16000), (16000, 16000)]


def test_a_variable_keeps_its_shape_and_a_slot_needs_a_known_initializer():
    variable = Variable([1.0])
    assert not hasattr(variable, "resize")
    with pytest.raises(ValueError, match="found 'zero'"):
        Optimizer().add_slot(variable, "m", "zero")


def test_a_dtype_names_its_numpy_type(prefix):
    reader = checkpoint.load_checkpoint(checkpoint.save_tensors(prefix, {"n": 1.0, "s": "a"}))
    found = {key: dtype.as_numpy_dtype for key, dtype in reader.get_variable_to_dtype_map().items()}
    assert found == {"n": np.float32, "s": object}
