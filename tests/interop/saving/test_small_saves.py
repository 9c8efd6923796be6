"""`incremental` and `trainable_only` with torch and with ranks. TensorFlow reads the result."""

import numpy as np
import peft
import pytest
import tensorflow as tf
import torch
import transformers

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from tests.interop.distributed import ranks
from tests.interop.launching import launch
from tests.saving.test_incremental import disk_use


def lora(seed=0):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=2000)
    model = transformers.GPT2LMHeadModel(config)
    model = peft.get_peft_model(model, peft.LoraConfig(r=1, fan_in_fan_out=True))
    return Checkpoint(model=model, opt=torch.optim.AdamW(model.parameters()))


def step(run):
    tokens = torch.arange(8)[None]
    run.model(tokens, labels=tokens).loss.backward()
    run.opt.step()


def test_a_change_by_any_route_is_saved_and_tensorflow_reads_the_last_save_alone(tmp_path):
    run = lora()
    frozen = run.model.get_base_model().transformer.h[0].mlp.c_fc.weight
    manager = CheckpointManager(
        run, tmp_path / "run", 1, options=CheckpointOptions(incremental=True)
    )
    changes = [
        lambda: step(run),
        lambda: frozen.data.add_(1),
        lambda: np.negative(frozen.detach().numpy()[5], out=frozen.detach().numpy()[5]),
        lambda: (frozen.requires_grad_(True), step(run), frozen.requires_grad_(False)),
        lambda: step(run),
    ]
    manager.save()
    for change in changes:
        change()
        last, plain = manager.save(), run.write(tmp_path / "plain")
        ours, theirs = checkpoint.restore_tensors(plain), tf.train.load_checkpoint(last)
        assert ours.keys() == theirs.get_variable_to_shape_map().keys()
        assert all(np.array_equal(theirs.get_tensor(key), ours[key]) for key in ours)
    assert len(list((tmp_path / "run").glob("*.data-*"))) > 1


def test_trainable_only_resumes_on_the_same_base_and_refuses_another(tmp_path):
    run, same, other = lora(), lora(), lora(seed=1)
    step(run)
    path = run.write(tmp_path / "c", CheckpointOptions(trainable_only=True))
    assert disk_use(tmp_path) < 40_000
    assert not [key for key, _ in tf.train.list_variables(path) if "mlp" in key]
    same.read(path).assert_consumed()
    torch.testing.assert_close(same.model.state_dict(), run.model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(same.opt.state_dict()["state"], run.opt.state_dict()["state"])
    with pytest.raises(checkpoint.MismatchError, match="Load the base model first"):
        other.read(path)


def test_ranks_share_their_own_files(tmp_path):
    launch(ranks.incremental, 2, tmp_path)
    files = [path.stat().st_nlink for path in tmp_path.glob("ckpt-3.data-*")]
    assert files.count(2) == 2 and disk_use(tmp_path) < 1.2 * 400 * 300 * 4
    reader = tf.train.load_checkpoint(str(tmp_path / "ckpt-3"))
    for key, value in checkpoint.restore_tensors(tmp_path / "ckpt-3").items():
        assert np.array_equal(reader.get_tensor(key), value)
