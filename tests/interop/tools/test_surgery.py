import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import tensorflow as tf
import torch
import transformers

import checkpoint
from checkpoint import Checkpoint, CheckpointOptions, convert
from tests.helpers import ROOT, python
from tests.interop.conftest import MINILM
from tests.interop.peer import THEIRS

BERT = ROOT / "examples" / "bert"


def test_minilm_to_tf1_bert_and_back(minilm, prefix):
    pretrained, fresh, outputs = minilm
    convert(
        huggingface_hub.hf_hub_download(MINILM, "model.safetensors"),
        prefix,
        recipe=BERT / "to_tf1.toml",
    )
    reader = tf.train.load_checkpoint(prefix)
    kernel = reader.get_tensor("bert/encoder/layer_5/intermediate/dense/kernel")
    assert np.array_equal(kernel.T, pretrained.encoder.layer[5].intermediate.dense.weight.detach())
    shapes = reader.get_variable_to_shape_map()
    assert shapes["bert/embeddings/word_embeddings"] == [30522, 384] and len(shapes) == 103
    assert shapes["bert/encoder/layer_0/attention/output/LayerNorm/gamma"] == [384]
    assert all(list(reader.get_tensor(key).shape) == shape for key, shape in shapes.items())
    assert (
        Checkpoint(model=fresh).read(prefix, recipe=BERT / "from_tf1.toml").assert_consumed().unused
        == []
    )
    assert np.array_equal(outputs(fresh), outputs(pretrained))


def test_transformers_loads_our_shards_and_we_read_its(minilm, tmp_path, prefix):
    pretrained, _, outputs = minilm
    pretrained.config.save_pretrained(tmp_path / "ours")
    index, options = (
        tmp_path / "ours" / "model.safetensors.index.json",
        CheckpointOptions(max_shard_size=5 * 10**7),
    )
    convert(
        Checkpoint(model=pretrained, epoch=1).write(prefix),
        index,
        weights_only=True,
        options=options,
    )
    loaded = transformers.AutoModel.from_pretrained(index.parent)
    np.testing.assert_allclose(outputs(loaded), outputs(pretrained), atol=1e-6)
    pretrained.save_pretrained(tmp_path / "theirs", max_shard_size="50MB")
    assert checkpoint.diff(tmp_path / "theirs", index) == []


def test_safetensors_and_npz_cross_with_their_own_libraries(tmp_path):
    kinds = torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.bool, torch.uint16
    tensors = {f"a.{i}": torch.arange(3).to(kind) for i, kind in enumerate(kinds)}
    safetensors.torch.save_file(tensors | {"empty": torch.zeros(0, 2)}, tmp_path / "a.safetensors")
    convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    back = safetensors.torch.load_file(tmp_path / "b.safetensors")
    assert all(
        back[k].dtype == t.dtype and back[k].tolist() == t.tolist() for k, t in tensors.items()
    )
    arrays = {"f": np.arange(6, dtype=">f4").reshape(2, 3).T, "s": np.array([b"a", b"bc"])}
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    convert(tmp_path / "a.npz", tmp_path / "b.npz")
    np.testing.assert_equal(dict(np.load(tmp_path / "b.npz")), arrays)


@pytest.mark.parametrize("kind", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2])
def test_safetensors_types_that_tensorflow_lacks(kind, tmp_path):
    raw = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    safetensors.torch.save_file({"w": raw.view(kind)}, tmp_path / "a.safetensors")
    live = torch.zeros_like(raw).view(kind)
    checkpoint.Checkpoint(w=live).read(tmp_path / "a.safetensors").assert_consumed()
    convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    for found in live, safetensors.torch.load_file(tmp_path / "b.safetensors")["w"]:
        assert found.dtype == kind and torch.equal(found.view(torch.uint8), raw)


def their_run(name, n):
    layer, opt = THEIRS.Node(), THEIRS.Optimizer()
    layer.w = tf.Variable([n, n], dtype=tf.float32)
    layer.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    layer.table.insert(["k"], np.array([n]))
    opt.add_slot(layer.w, "m").assign([10 * n, 0])
    return tf.train.Checkpoint(opt=opt, **{name: layer}), layer


@pytest.mark.parametrize(("name", "expected"), [("net", 3), ("model", 2)])
def test_tensorflow_consumes_renamed_and_averaged_checkpoints(name, expected, tmp_path, prefix):
    paths = [their_run("model", n)[0].save(str(tmp_path / str(n))) for n in (1, 3)]
    if name == "net":
        convert(paths[1], prefix, rename={"model": "net"})
    else:
        checkpoint.average(paths, prefix)
    root, layer = their_run(name, 0)
    root.restore(prefix).assert_consumed()
    assert (layer.w[0], root.opt.get_slot(layer.w, "m")[0], layer.table.lookup("k")) == (
        expected,
        10 * expected,
        3,
    )


def test_excluding_the_optimizer_of_a_real_keras_3_model(prefix, tmp_path):
    import keras

    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    opt = keras.optimizers.Adam()
    opt.build(model.trainable_variables)
    tf.train.Checkpoint(model=model, opt=opt).write(prefix)
    assert any(
        key.startswith("opt/_trainable_variables") for key, _ in checkpoint.list_variables(prefix)
    )
    written = convert(prefix, tmp_path / "w.npz", exclude="opt")
    assert len(written) == 2 and all(key.startswith("model/") for key in written)
    kernel = next(value for key, value in np.load(tmp_path / "w.npz").items() if "kernel" in key)
    assert np.array_equal(kernel, model.get_weights()[0])


def test_a_new_process_converts_to_a_torch_file(prefix):
    checkpoint.save_tensors(prefix, {"w": np.ones(2)})
    python(
        "-c", f"from checkpoint import convert; convert({prefix!r}, {prefix!r} + '.pt', 'torch')"
    )
    assert torch.load(prefix + ".pt", weights_only=True)["w"].tolist() == [1, 1]
