"""What Keras, Orbax and Flax write, against what their own loaders give."""

import collections
import json

import flax.serialization
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tf_keras
from flax import nnx

import checkpoint
from tests.helpers import bits, python


def trained(library):
    layers = library.layers
    inner = library.Sequential(
        [layers.Dense(4, name="wide"), layers.BatchNormalization(name="norm")], name="inner"
    )
    inputs = library.Input((5,), dtype="int32")
    hidden = layers.LSTM(3, name="memory")(layers.Embedding(9, 2, name="embed")(inputs))
    model = library.Model(inputs, layers.Dense(1, name="head")(inner(hidden)))
    model.compile("adam", "mse")
    model.train_on_batch(np.arange(20).reshape(4, 5) % 9, np.ones((4, 1)))
    return model


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["3", "2"])
@pytest.mark.parametrize("name", ["m.h5", "m.keras", "m.weights.h5"])
def test_each_keras_format(library, name, tmp_path):
    model, path = trained(library), str(tmp_path / name)
    if "weights" in name:
        model.save_weights(path)
        theirs = trained(library)
        theirs.load_weights(path)
    else:
        model.save(path)
        theirs = library.models.load_model(path, compile=name == "m.keras")
    stored = [repr(bits(array)) for array in checkpoint.restore_tensors(path).values()]
    wanted = [*theirs.weights, *(v for v in model.optimizer.variables if len(v.shape))]
    assert not collections.Counter(repr(bits(v.numpy())) for v in wanted) - collections.Counter(
        stored
    )
    if (library, name) != (tf_keras, "m.weights.h5"):  # That one records no names.
        data, norm = checkpoint.load(path), theirs.get_layer("inner").get_layer("norm")
        assert bits(data["head"]["kernel"]) == bits(theirs.get_layer("head").kernel.numpy())
        assert bits(data["inner"]["norm"]["moving_mean"]) == bits(norm.moving_mean.numpy())
        assert data["optimizer"]


def train_state(seed):
    params = {"dense": {"kernel": jax.random.normal(jax.random.key(seed), (4, 2), jnp.bfloat16)}}
    opt = optax.adamw(0.1)
    return {"params": params, "opt": opt.update(params, opt.init(params), params)[1], "step": seed}


def described(tree):
    return jax.tree.structure(tree), list(map(bits, jax.tree.leaves(tree)))


def test_flax_files_restore_as_from_bytes_does(tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 6)  # As for arrays of over 1 GiB.
    data = flax.serialization.to_bytes(train_state(1))
    (tmp_path / "checkpoint_1").write_bytes(data)
    ours = checkpoint.load(tmp_path / "checkpoint_1", like=train_state(2))
    assert described(ours) == described(flax.serialization.from_bytes(train_state(2), data))


@pytest.mark.parametrize("killed", ["before the time", "before the file"])
def test_an_orbax_step_without_its_commit_is_passed_over(killed, tmp_path):
    in_place = ocp.path.atomicity.CommitFileTemporaryPath
    options = ocp.CheckpointManagerOptions(temporary_path_class=in_place)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in 1, 2:
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step)}))
    assert checkpoint.latest_checkpoint(tmp_path) == str(tmp_path / "2")
    for marker in list((tmp_path / "2").rglob("commit_success.txt")):
        marker.unlink()
    if killed == "before the time":
        metadata = tmp_path / "2" / "_CHECKPOINT_METADATA"
        stated = json.loads(metadata.read_text()) | {"commit_timestamp_nsecs": None}
        metadata.write_text(json.dumps(stated))
        for path in tmp_path / "2", tmp_path / "2" / "default":
            with pytest.raises(checkpoint.CorruptCheckpointError, match="save did not finish"):
                checkpoint.load(path)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert manager.latest_step() == 1
    assert checkpoint.latest_checkpoint(tmp_path) == str(tmp_path / "1")
    assert checkpoint.load(tmp_path)["w"].tolist() == [1, 1]


def test_the_latest_step_of_an_orbax_manager(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in 9, 10:
            manager.save(step, args=ocp.args.StandardSave(train_state(step)))
        manager.wait_until_finished()
        theirs = manager.restore(10, args=ocp.args.StandardRestore(train_state(0)))
    assert described(checkpoint.load(tmp_path, like=train_state(0))) == described(theirs)


@pytest.mark.parametrize("layout", ["use_ocdbt=True", "use_ocdbt=False", "use_zarr3=True"])
def test_sharded_orbax_restores_onto_another_sharding(layout, tmp_path):
    program = f"""
import sys, jax, numpy as np, orbax.checkpoint as ocp, checkpoint
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 4)
mesh, path = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b")), sys.argv[1]
whole = np.arange(32, dtype="f4").reshape(4, 8)
tree = {{"w": jax.device_put(whole, NamedSharding(mesh, P("a", "b"))), "name": "run"}}
ocp.Checkpointer(ocp.PyTreeCheckpointHandler({layout})).save(path, tree)
target = jax.ShapeDtypeStruct((4, 8), "f4", sharding=NamedSharding(mesh, P(None, ("a", "b"))))
ours = checkpoint.load(path, like={{"w": target, "name": ""}})
theirs = ocp.PyTreeCheckpointer().restore(path)
assert ours["w"].sharding == target.sharding and ours["name"] == theirs["name"]
print(np.array_equal(ours["w"], theirs["w"]))
"""
    assert python("-c", program, tmp_path / "c").stdout == "True\n"


def test_the_items_and_metrics_of_an_orbax_manager(tmp_path):
    tree, key = ocp.args.StandardSave({"w": jnp.ones(1)}), jax.random.key(3)
    with ocp.CheckpointManager(tmp_path / "own") as manager:
        manager.save(1, args=ocp.args.Composite(default=tree, metrics=ocp.args.JsonSave({"a": 1})))
    assert checkpoint.load(tmp_path / "own") == {"w": 1, "metrics.json": b'{"a": 1}'}
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["a"])
    with ocp.CheckpointManager(tmp_path / "best", options=options) as manager:
        items = ocp.args.Composite(state=tree, rng=ocp.args.JaxRandomKeySave(key))
        manager.save(1, args=items, metrics={"a": 2})
    data = checkpoint.load(tmp_path / "best")
    assert (data["state"], data["metrics"]) == ({"w": 1}, {"a": 2})
    assert bits(jax.random.key_data(key)) in map(bits, jax.tree.leaves(data["rng"]))


def test_like_takes_the_state_of_an_nnx_model(prefix):
    saved, like = (nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    before = described(like)
    assert described(checkpoint.load(checkpoint.save(saved, prefix), like=like)) == described(saved)
    assert described(like) == before


def test_a_custom_layer_is_not_given_the_names_of_a_known_one(tmp_path):
    class ScaledDense(keras.layers.Layer):
        def build(self, _):
            self.gain, self.kernel = self.add_weight((2,)), self.add_weight((2, 2))

        def call(self, inputs):
            return inputs

    keras.Sequential([keras.Input((2,)), ScaledDense(name="own")]).save_weights(
        tmp_path / "m.weights.h5"
    )
    assert list(checkpoint.load(tmp_path / "m.weights.h5")["own"]) == ["0", "1"]
