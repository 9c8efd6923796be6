"""A conversion loses nothing without saying so."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointWarning, MismatchError, convert
from checkpoint.analysis import Recipe
from tests.helpers import SEP, Node, dense
from trackable import Variable


def header(path):
    data = Path(path).read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def test_safetensors_metadata_is_kept_or_named(tmp_path):
    metadata = {"format": "flax", "lora_alpha": "16"}
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    text = json.dumps({"__metadata__": metadata, "w": entry}).encode()
    source = tmp_path / "in.safetensors"
    source.write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    convert(source, tmp_path / "half.safetensors", dtype="float16")
    checkpoint.average([source, source], tmp_path / "mean.safetensors")
    convert(source, tmp_path / "m.safetensors.index.json")
    for name in "half", "mean", "m-00001-of-00001":
        found = header(tmp_path / f"{name}.safetensors")["__metadata__"]
        assert {k: text for k, text in found.items() if not k.startswith("checkpoint.")} == metadata
    with pytest.warns(CheckpointWarning, match="cannot hold the metadata .* lacks lora_alpha$"):
        convert(source, tmp_path / "out.npz")


@pytest.mark.parametrize(
    ("dtype", "fine", "too_large"),
    [
        ("float16", np.float32([65519, np.inf, np.nan, 1e-30]), np.float32([-1e5, 1, np.nan])),
        ("bfloat16", np.float32([3e38]), np.float64([1e39])),
        ("float8_e4m3fn", np.float32([448]), np.float32([500])),
        ("float4_e2m1fn", np.float32([6]), np.float32([100])),
        ("int8", np.float32([127.9, -128.9]), np.float32([np.nan])),
        ("int32", np.int64([2**31 - 1]), np.int64([2**31])),
        ("uint8", np.int8([127]), np.int8([-1])),
    ],
)
def test_a_cast_that_overflows_names_the_tensor(dtype, fine, too_large, prefix):
    checkpoint.save_tensors(prefix, {"bn/mean": fine, "bn/variance": too_large})
    with pytest.raises(checkpoint.MismatchError, match=f"^bn/variance.* {dtype} would ruin 1 of"):
        convert(prefix, prefix + "-cast", recipe=Recipe().cast("bn", dtype))
    convert(prefix, prefix + "-cast", recipe=Recipe().cast("bn/mean", dtype))


@pytest.mark.parametrize("verify_first", [True, False])
def test_an_overflow_stops_a_restore_before_it_changes_anything(verify_first, prefix):
    Checkpoint(a=np.ones(2), w=np.float32([1, 1e5])).write(prefix)
    root = Checkpoint(a=np.zeros(2), w=np.float16([0, 0]))
    options = checkpoint.CheckpointOptions(verify_first=verify_first)
    with pytest.raises(checkpoint.MismatchError, match="^w.* float16 would ruin 1 of"):
        root.read(prefix, options, recipe=Recipe().cast("w"))
    assert not root.w.any() and not root.a.any()


def test_a_tied_weight_takes_its_first_name(prefix):
    table = Variable(np.ones((3, 2)))
    model = Node(transformer=Node(wte=Node(weight=table)), lm_head=Node(weight=table))
    Checkpoint(model=model).write(prefix)
    written = convert(prefix, prefix + ".safetensors", weights_only=True)
    assert list(written) == ["transformer.wte.weight"]


@pytest.mark.parametrize(
    ("how", "names"),
    [
        ({}, {"a.w", "b.w"}),
        ({"rename": {"model/a": "model/c"}}, {"c.w", "b.w"}),
        ({"rename": {"model/a": "c"}}, {"c.w", "b.w"}),
        ({"rename": {"model": "bert"}}, {"bert.a.w", "bert.b.w"}),
        ({"rename": {"model": ""}}, {"a.w", "b.w"}),
        ({"recipe": Recipe().transpose("model/a")}, {"a.w", "b.w"}),
    ],
)
def test_an_edit_leaves_other_keys_alone(how, names, prefix):
    model = Node(a=Node(w=np.ones((2, 2))), b=Node(w=np.ones(2)))
    Checkpoint(model=model, step=1).write(prefix)
    assert set(convert(prefix, prefix + ".safetensors", weights_only=True, **how)) == names


def test_renaming_one_of_two_models_leaves_the_other_its_name(prefix):
    Checkpoint(model=Node(w=np.ones(2)), ema=Node(w=np.ones(2))).write(prefix)
    written = convert(prefix, prefix + ".safetensors", weights_only=True, rename={"ema": "old"})
    assert set(written) == {"model.w", "old.w"}


def test_weights_only_knows_the_slots_of_bert_and_lamb(prefix):
    slots = ["adam_m", "adam_v", "AdamWeightDecayOptimizer", "AdamWeightDecayOptimizer_1"]
    names = ["enc/kernel", *(f"enc/kernel/{slot}" for slot in [*slots, "LAMB", "LAMB_1"])]
    checkpoint.save_tensors(prefix, dict.fromkeys(names, np.ones(2)))
    assert list(convert(prefix, prefix + ".npz", weights_only=True)) == ["enc/kernel"]


def test_a_constant_in_the_place_of_a_weight_that_an_optimizer_lists(prefix):
    def run(fill):
        layer = dense(fill)
        return Checkpoint(model=Node(inner=Node(layer=layer)), opt=Node(variables=[layer.bias]))

    run(1).write(prefix)
    recipe, fresh = Recipe().constant("model/inner/layer/bias", np.float32([9, 9])), run(0)
    fresh.read(prefix, recipe=recipe).assert_existing_objects_matched()
    assert fresh.model.inner.layer.bias.numpy().tolist() == [9, 9]
    with pytest.raises(MismatchError, match="would be lost"):
        convert(prefix, prefix + "-new", recipe=recipe)


@pytest.mark.parametrize(
    "write",
    [
        lambda path, _: Checkpoint(w=np.ones(1)).write(path),
        lambda path, _: checkpoint.save_tensors(path, {"w": np.ones(1)}),
        lambda path, other: convert(other, path),
        lambda path, other: checkpoint.merge_checkpoints([other], path),
    ],
)
def test_writing_to_the_name_of_a_folder_that_holds_a_checkpoint(write, tmp_path):
    Checkpoint(w=np.zeros(1)).save(tmp_path / "run" / "ckpt")
    (tmp_path / "logs").mkdir()
    with pytest.warns(CheckpointWarning, match=f"run is a folder that holds .*run{SEP}ckpt-1"):
        write(tmp_path / "run", Checkpoint(w=np.ones(1)).write(tmp_path / "other"))
    with warnings.catch_warnings(action="error"):
        write(tmp_path / "logs", Checkpoint(w=np.ones(1)).write(tmp_path / "other"))
