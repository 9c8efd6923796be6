"""DeepSpeed's folders, against its own converter and the live model, with neither installed."""

import itertools
import math
import shutil
import zipfile

import ml_dtypes
import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointNotFoundError, CorruptCheckpointError, UsageError
from checkpoint.formats.pytorch import flat_parts
from checkpoint.tensor import regions
from tests.helpers import FIXTURES, flip, open_files, python

RUNS = FIXTURES / "deepspeed"
CONVERTED = ["zero1", "zero2", "zero3", "zero3-one-rank", "zero3-without-frozen"]
TAG = "global_step1"
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def described(arrays):
    return {name: (each.dtype, each.shape, each.tobytes()) for name, each in arrays.items()}


def load(path, **keywords):
    return checkpoint.load(path, framework="numpy", **keywords)


def expected(name):
    """The converter leaves out a module's second name, and in stage 1 what is frozen."""
    weights = dict(np.load(RUNS / f"{name}.npz"))
    weights |= {f"again.{each}": weights[f"mix.{each}"] for each in ("weight", "bias")}
    if name == "zero1":
        weights["frozen"] = np.load(RUNS / "zero1.live.npz")["frozen"]
    return weights


def copy_of(name, tmp_path):
    return shutil.copytree(RUNS / name, tmp_path / name)


@pytest.mark.parametrize("name", CONVERTED)
def test_the_weights_are_those_of_the_converter(name, ckpt, tmp_path):
    weights = expected(name)
    for path in RUNS / name, RUNS / name / TAG:
        assert described(loaded := load(path)) == described(weights)
        assert loaded["head.weight"] is loaded["embed.weight"]
    assert "has no checksums" not in ckpt("verify", RUNS / name)
    for target in "m.safetensors", "m.pt":
        ckpt("convert", RUNS / name, tmp_path / target)
        assert described(load(tmp_path / target)) == described(weights)
    assert not open_files(RUNS)


def test_no_framework_is_imported():
    program = "import sys, checkpoint as c; c.restore_tensors(sys.argv[1]); print(*sys.modules)"
    assert not {"torch", "deepspeed"} & set(python("-c", program, RUNS / "zero3").stdout.split())


def test_the_masters_of_the_bfloat16_optimizer_round_to_the_live_weights():
    """The converter refuses this save, as it does not say its stage."""
    loaded = load(RUNS / "zero1-float32-gradients")
    live = dict(np.load(RUNS / "zero1-float32-gradients.live.npz"))
    assert loaded.keys() == live.keys() and loaded["mix.weight"].dtype == np.float32
    assert not np.array_equal(loaded["mix.weight"], live["mix.weight"])
    for name in "mix.weight", "mix.bias", "head.weight", "scale", "frozen":
        assert np.array_equal(loaded[name].astype(ml_dtypes.bfloat16), live[name])


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_objects_restore_and_regions_are_read(name, monkeypatch):
    monkeypatch.setattr(flat_parts, "_CAST_AT_ONCE", 3)
    weights = expected(name)
    live = {key: np.zeros_like(each) for key, each in weights.items()}
    Checkpoint(**live).read(RUNS / name).assert_consumed()
    assert described(live) == described(weights)
    with checkpoint.load_checkpoint(RUNS / name) as reader:
        for key, index in ("mix.weight", np.s_[2:6, 1:, 1]), ("frozen", np.s_[:, 2:5]):
            assert reader.get_slice(key, index).tolist() == weights[key][index].tolist()


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 1, 3, 2)])
def test_boxes_hold_exactly_the_elements_between(shape):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    for start, stop in itertools.combinations(range(numbers.size + 1), 2):
        boxes = flat_parts.boxes_between(shape, start, stop)
        found = [n for box in boxes for n in numbers[regions.index_of(box)].flat]
        assert found == list(range(start, stop))


def test_the_run_stands_for_the_save_that_latest_names(tmp_path):
    run = copy_of("zero2", tmp_path)
    shutil.copytree(RUNS / "zero1" / TAG, run / "global_step9")
    assert described(load(run)) == described(expected("zero2"))
    assert checkpoint.latest_checkpoint(run) == str(run / TAG)
    (run / TAG).rename(run / "checkpoint")  # Lightning's tag.
    with pytest.raises(CheckpointNotFoundError, match=f"names the DeepSpeed save '{TAG}'"):
        load(run)
    (run / "latest").write_text("checkpoint\n")
    assert described(load(run)) == described(expected("zero2"))
    (run / "latest").unlink()
    assert described(load(run)) == described(expected("zero1"))


def test_latest_cannot_lead_out_of_its_folder(tmp_path):
    save = copy_of("zero2", tmp_path) / TAG
    (run := tmp_path / "other").mkdir()
    for tag in f"../zero2/{TAG}", str(save), "", "\0", "x" * 300, "x" * 9000:
        (run / "latest").write_text(tag)
        with pytest.raises(CheckpointNotFoundError, match="no checkpoint in the folder"):
            load(run)


def test_a_trainers_run_and_a_bucket(tmp_path):
    import fsspec

    shutil.copytree(RUNS / "zero1", tmp_path / "checkpoint-5")
    shutil.copytree(RUNS / "zero3", tmp_path / "checkpoint-10")
    assert described(load(tmp_path)) == described(expected("zero3"))
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    assert described(load(f"memory://{tmp_path.name}")) == described(expected("zero3"))


def test_a_ranks_model_file_has_the_weights_or_is_refused(tmp_path):
    for rank in 0, 10:
        state = load(RUNS / "zero3" / TAG / MODEL.format(rank))
        assert described(state["module"]) == described(expected("zero3"))
        assert state["global_steps"] == 1
    alone = shutil.copy(RUNS / "zero3" / TAG / MODEL.format(0), tmp_path)
    with pytest.raises(CheckpointNotFoundError, match=f"lacks {OPTIMIZER.format(0)}"):
        checkpoint.convert(alone, tmp_path / "m.safetensors")
    with open(alone, "rb") as file, pytest.raises(UsageError, match="only empty placeholders"):
        load(file)
    with pytest.raises(UsageError, match="ZeRO-3, which has only empty placeholders"):
        checkpoint.convert(shutil.move(alone, tmp_path / "model.pt"), tmp_path / "m.safetensors")
    assert not open_files(tmp_path)


def test_a_model_file_that_is_whole_is_a_torch_file():
    live = described(np.load(RUNS / "zero0.live.npz"))
    for path in RUNS / "zero0", RUNS / "zero0" / TAG:
        assert described(load(path)["module"]) == live
    module = load(RUNS / "zero2" / TAG / "mp_rank_00_model_states.pt")["module"]
    assert module["mix.weight"].dtype == np.float16


def test_a_parameter_that_was_not_saved_is_named():
    with pytest.raises(checkpoint.UsageError, match="'scale': ZeRO-3 saves no values"):
        load(RUNS / "zero3-unoptimized")
    rest = load(RUNS / "zero3-unoptimized", exclude="scale")
    assert described(rest) == described(expected("zero3-unoptimized"))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(("zero3", each.format(rank)) for each in (MODEL, OPTIMIZER) for rank in (0, 4, 10)),
        ("zero2", OPTIMIZER.format(0)),
        ("zero2", OPTIMIZER.format(2)),
        ("zero2", "mp_rank_00_model_states.pt"),
        ("zero1", "bf16_" + OPTIMIZER.format(1)),
    ],
)
def test_a_missing_file_is_named(name, file, tmp_path):
    run = copy_of(name, tmp_path)
    [path] = (run / TAG).glob("*" + file)
    path.unlink()
    with pytest.raises(CheckpointNotFoundError, match=f"lacks {path.name}"):
        load(run)
    assert not open_files(tmp_path)


@pytest.mark.parametrize(
    ("name", "other", "file"),
    [
        ("zero3-one-rank", "zero3-unoptimized", OPTIMIZER.format(1)),
        ("zero3-unoptimized", "zero2", OPTIMIZER.format(1)),
        ("zero2", "zero3-one-rank", MODEL.format(0)),
    ],
)
def test_a_file_of_another_save_is_refused(name, other, file, tmp_path):
    shutil.copy(RUNS / other / TAG / file, (run := copy_of(name, tmp_path)) / TAG)
    with pytest.raises(CorruptCheckpointError, match="files of two DeepSpeed saves"):
        load(run)


def test_other_parallelism_is_refused_by_name(tmp_path):
    for name, feature in ("experts", "a mixture of experts"), ("pipeline", "pipeline parallelism"):
        run = copy_of(name, tmp_path)
        with pytest.raises(UsageError, match=f"DeepSpeed with {feature}, as layer_0"):
            load(run)
        for file in *run.glob("*/layer_*"), *run.glob("*/*mp_rank_01*"):
            file.unlink()
        with pytest.raises(UsageError, match=f"DeepSpeed with {feature}, as mp_rank_00"):
            load(run)
    save = copy_of("zero2", tmp_path) / TAG
    shutil.copy(save / "mp_rank_00_model_states.pt", save / "mp_rank_01_model_states.pt")
    with pytest.raises(UsageError, match="tensor parallelism, as mp_rank_01"):
        load(save)


@pytest.mark.parametrize("pattern", ["*_3_*optim*", "*_3_*model*"])
def test_damage_to_a_partition_is_found(pattern, tmp_path):
    [file] = (run := copy_of("zero3", tmp_path)).glob(f"*/{pattern}")
    with zipfile.ZipFile(file) as archive:
        stored = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    flip(file, file.read_bytes().index(stored[-1 if "model" in pattern else 0]))
    with pytest.raises(CorruptCheckpointError, match=f"{file.name}.* fails its checksum"):
        load(run)
