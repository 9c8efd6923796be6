"""Exports to a model's folder that need no framework. tests/interop compares with the real ones."""

import json

import numpy as np
import pytest

import checkpoint
from checkpoint.formats.huggingface import note
from tests.helpers import ROOT

# A mixture of two experts under "moe", and LoRA on a model under "lora". Weights count from 0.
GOLDEN = ROOT / "tests" / "fixtures" / "golden" / "pretrained-v1"


def test_the_golden_note_of_a_model(tmp_path):
    checkpoint.convert(GOLDEN, tmp_path, "huggingface", include="moe")
    weights = checkpoint.load(tmp_path, framework="numpy")
    gate_and_up = np.arange(16).reshape(2, 4, 2)
    expert = "model.layers.0.block_sparse_moe.experts.1"
    np.testing.assert_array_equal(weights[f"{expert}.w1.weight"], gate_and_up[1, :2])
    np.testing.assert_array_equal(weights[f"{expert}.w3.weight"], gate_and_up[1, 2:])
    assert "model.embed_tokens.weight" in weights and "lm_head.weight" not in weights
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "mixtral"


def test_the_golden_note_of_an_adapter(tmp_path):
    checkpoint.convert(GOLDEN, tmp_path, "huggingface", include="lora")
    weights = checkpoint.load(tmp_path, framework="numpy")
    assert {name: array.tolist() for name, array in weights.items()} == {
        "base_model.model.0.lora_A.weight": [[0, 1]],
        "base_model.model.0.lora_B.weight": [[0], [1]],
    }
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 1


@pytest.mark.parametrize(
    "part", [{"folder": ".."}, {"files": {"../config.json": ""}}, {"tensors": {"w": ["sum", []]}}]
)
def test_a_damaged_note_is_refused(part):
    text = json.dumps({"version": 1, "parts": [{"kind": "model", **part}]})
    with pytest.raises(checkpoint.CorruptCheckpointError, match="its note on the model"):
        note.parse(text, "run")


def test_a_view_stays_inside_its_tensor():
    terms = note.Terms({"w": np.arange(4.0)}, "run")
    assert terms.lazy(["view", "w", [4], 1, [2], [2]]).load().tolist() == [1, 3]
    with pytest.raises(checkpoint.CorruptCheckpointError, match="lies outside w"):
        terms.lazy(["view", "w", [4], 2, [2], [2]])
    with pytest.raises(checkpoint.MismatchError, match=r"expected the shape \[6\]"):
        terms.lazy(["view", "w", [6], 0, [2], [1]])


def test_a_failed_export_leaves_the_folder_as_it_was(tmp_path):
    state = {name: np.full(100, i, np.float32) for i, name in enumerate("abc")}
    options = checkpoint.CheckpointOptions(max_shard_size=400)
    checkpoint.save(state, out := tmp_path / "out", options, format="huggingface")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    assert len(before) == 4
    checkpoint.save(state, source := tmp_path / "new.safetensors")
    source.write_bytes(source.read_bytes()[:-1] + b"\1")
    with pytest.raises(checkpoint.CorruptCheckpointError, match="checksum"):
        checkpoint.convert(source, out, "huggingface", options=options)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
