"""torch.distributed.checkpoint's folders in which each rank describes only its own slices."""

import shutil

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointNotFoundError, CorruptCheckpointError, MismatchError
from tests.helpers import FIXTURES

SEPARATE = FIXTURES / "distributed" / "without-collectives"
SHARDS = FIXTURES / "distributed" / "hugging-face"
WHOLE = np.arange(35).reshape(7, 5).tolist()
MODEL = {
    "rows": ("float32", WHOLE),
    "columns": ("bfloat16", WHOLE),
    "short": ("int64", [7]),
    "copied": ("float32", WHOLE[0]),
    "scalar": ("float32", 0.5),
}


def described(arrays):
    return {name: (each.dtype.name, each.tolist()) for name, each in arrays.items()}


@pytest.mark.parametrize("name", ["", "__1_0.distcp"])
def test_a_save_without_collectives_gives_whole_tensors(name):
    loaded = checkpoint.load(SEPARATE / name, exclude="own", framework="numpy")
    assert described(loaded["model"]) == MODEL and loaded["step"] == 3


def test_what_differs_by_rank_needs_a_rank():
    for key, like in ("seed", 0), ("noise", np.zeros(2, int)), ("seen", np.zeros(1, "f4")):
        with pytest.raises(MismatchError, match=f"'own.{key}' each had their own.*__0.metadata"):
            checkpoint.load(SEPARATE, include=f"own/{key}")
        with pytest.raises(
            MismatchError,
            match=r"own.seen: .*__N\.metadata" if key == "seen" else "each had their own",
        ):
            Checkpoint(own={key: like}).read(SEPARATE).expect_partial()
    for rank in range(3):
        loaded = checkpoint.load(SEPARATE / f"__{rank}.metadata", framework="numpy")
        assert described(loaded["model"]) == MODEL and loaded["own"].pop("seed") == rank
        own = {"noise": ("int64", [rank] * 2), "seen": ("float32", [1] * (rank + 1))}
        assert described(loaded["own"]) == own


@pytest.mark.parametrize("rank", range(3))
def test_a_rank_that_did_not_finish_is_named_and_its_step_passed_over(rank, tmp_path):
    for step in "step-1", "step-2":
        shutil.copytree(SEPARATE, tmp_path / step)
    assert checkpoint.latest_checkpoint(tmp_path) == str(tmp_path / "step-2")
    (tmp_path / "step-2" / f"__{rank}.metadata").unlink()
    with pytest.raises(CheckpointNotFoundError, match=f"lacks __{rank}.metadata"):
        checkpoint.load(tmp_path / "step-2")
    assert checkpoint.latest_checkpoint(tmp_path) == str(tmp_path / "step-1")


def test_a_rank_that_left_nothing_leaves_a_hole(tmp_path):
    shutil.copytree(SEPARATE, tmp_path / "s", ignore=shutil.ignore_patterns("__2*"))
    with pytest.raises(CorruptCheckpointError, match="hold 30 of the 35 elements"):
        checkpoint.load_variable(tmp_path / "s", "model/rows")


@pytest.mark.parametrize("name", ["", "shard-00002-model-00002-of-00002.safetensors"])
def test_hugging_face_shards_give_whole_tensors(name, ckpt, tmp_path):
    assert described(checkpoint.load(SHARDS / name)) == MODEL
    ckpt("convert", SHARDS / name, tmp_path / "m.safetensors")
    assert described(checkpoint.load(tmp_path / "m.safetensors")) == MODEL


def test_a_missing_hugging_face_shard_leaves_a_hole(tmp_path):
    shutil.copytree(SHARDS, tmp_path / "s", ignore=shutil.ignore_patterns("shard-00002-*"))
    with pytest.raises(CorruptCheckpointError, match="hold 20 of the 35 elements"):
        checkpoint.load_variable(tmp_path / "s", "rows")
