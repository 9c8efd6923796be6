"""`weights_only` and `average` on what each framework writes, with layers of misleading names."""

import flax.serialization
import keras
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorflow as tf
import torch
from flax.training.train_state import TrainState
from safetensors.torch import load_file
from torch import nn

import checkpoint
from checkpoint import Checkpoint, average, convert


def trained(steps):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("metrics", "optim", "up_scaler")})
    model.step = nn.Parameter(torch.tensor(float(steps)))
    opt = torch.optim.NAdam(model.parameters(), lr=torch.tensor(0.1))
    schedule = torch.optim.lr_scheduler.StepLR(opt, 1)
    for _ in range(steps):
        sum(each.square().sum() for each in model.parameters()).backward()
        opt.step()
        schedule.step()
    return {"net": model, "a": opt, "b": schedule}


def state_dicts(run):
    return {name: each.state_dict() for name, each in run.items()} | {"c": 0.5}


@pytest.mark.parametrize(
    "write",
    [
        lambda run, path: Checkpoint(**run, c=0.5).write(path),
        lambda run, path: checkpoint.save(state_dicts(run), path),
        lambda run, path: torch.save(state_dicts(run), path),
    ],
)
def test_a_torch_run(write, prefix):
    runs = [trained(1), trained(3)]
    for i, run in enumerate(runs):
        write(run, f"{prefix}{i}")
    average([prefix + "0", prefix + "1"], prefix)
    convert(prefix, prefix + ".safetensors", weights_only=True)
    first, last = (run["net"].state_dict() for run in runs)
    expected = {key: (first[key] + last[key]) / 2 for key in first}
    torch.testing.assert_close(load_file(prefix + ".safetensors"), expected)
    Checkpoint(**(mean := trained(0)), c=0.0).read(prefix)
    ours, first, last = (run["a"].state_dict()["state"] for run in (mean, *runs))
    for number, state in ours.items():
        for name in "step", "mu_product":
            assert state[name] == last[number][name]
        moments = first[number]["exp_avg"], last[number]["exp_avg"]
        torch.testing.assert_close(state["exp_avg"], sum(moments) / 2)


def test_tensors_in_a_modules_plain_data_are_weights(prefix):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return {"scale": torch.full([2], 3.0)}

    Checkpoint(model=Scaled(1, 1)).write(prefix)
    convert(prefix, prefix + ".pt", "torch", weights_only=True)
    assert torch.load(prefix + ".pt")["_extra_state"]["scale"].tolist() == [3, 3]
    with pytest.raises(checkpoint.UnsavableError, match="^_extra_state.* cannot hold string"):
        convert(prefix, prefix + ".safetensors", weights_only=True)


def keras_model(optimizer):
    layers = [keras.layers.Dense(2, name=name) for name in ("optimizer", "metrics")]
    model = keras.Sequential([keras.Input([2]), *layers])
    model.compile(optimizer, "mse", metrics=["mae"], run_eagerly=True)
    model.train_on_batch(np.ones((1, 2)), np.ones((1, 2)))
    return model


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_keras_model(optimizer, tmp_path):
    model = keras_model(optimizer)
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    model.save(tmp_path / "m.h5")
    Checkpoint(model).write(tmp_path / "ours")
    tf.train.Checkpoint(model=model).write(str(tmp_path / "theirs"))
    for name in "m.keras", "m.weights.h5", "m.h5", "ours", "theirs":
        convert(tmp_path / name, tmp_path / "w.npz", weights_only=True)
        with np.load(tmp_path / "w.npz") as found:
            expected = sorted(each.tobytes() for each in model.get_weights())
            assert sorted(each.tobytes() for each in found.values()) == expected, (name, [*found])


def test_a_flax_train_state(tmp_path):
    params = {name: {"w": np.ones(2, "f4")} for name in ("optimizer", "metrics")}
    state = TrainState.create(apply_fn=None, params=params, tx=optax.sgd(0.1, momentum=0.9))
    (tmp_path / "state.msgpack").write_bytes(flax.serialization.to_bytes(state))
    with ocp.StandardCheckpointer() as writer:
        writer.save(tmp_path / "state", state)
        writer.save(tmp_path / "pair", {"a": params, "b": optax.adam(0.1).init(params)})
    for name in "state.msgpack", "state", "pair":
        written = convert(tmp_path / name, tmp_path / "w.npz", weights_only=True)
        assert set(written) == {"optimizer/w", "metrics/w"}, name
