"""Restores from the files of Equinox, Orbax and pickle, against those libraries' own."""

import pickle

import equinox as eqx
import flax.core
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.example_libraries import optimizers
from orbax.checkpoint import v1

import checkpoint
from checkpoint import Checkpoint
from tests.helpers import bits

pytestmark = pytest.mark.filterwarnings("error::checkpoint.CheckpointWarning")


def described(tree):
    def leaf(value):
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        return type(value), bits(value) if hasattr(value, "dtype") else value

    return jax.tree.structure(tree), list(map(leaf, jax.tree.leaves(tree)))


class Net(eqx.Module):
    layers: list
    table: dict
    dropout: eqx.nn.Dropout
    mlp: eqx.nn.MLP
    sizes: tuple
    name: str
    scale: np.float32

    def __init__(self, seed):
        key = jax.random.key(seed)
        self.layers = [eqx.nn.Linear(2, 2, key=key), jax.nn.relu, eqx.nn.LayerNorm(2)]
        self.table = {10: jnp.full(2, seed, jnp.bfloat16), 9: np.full(2, seed + 0.5), 8: None}
        self.dropout = eqx.nn.Dropout(seed / 10, inference=bool(seed))
        self.mlp = eqx.nn.MLP(2, 2, 2, 1, key=key)
        self.sizes = (seed, {"z": seed + 1, "a": seed + 2, "text": str(seed)})
        self.name, self.scale = str(seed), np.float32(seed)


def with_optimizer(seed):
    model = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed))
    params, opt = eqx.filter(model, eqx.is_array), optax.adamw(0.1)
    return model, opt.update(params, opt.init(params), params)[1], seed


def with_state(seed):
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    return model, jax.tree.map(lambda leaf: leaf + seed, state)


def one_leaf(seed):
    return eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(seed))


def repeated(seed):
    """The tree to fill has one layer in two places, where the saved one had two layers."""
    first = one_leaf(seed)
    return eqx.nn.Sequential([first, eqx.nn.Lambda(jnp.tanh), one_leaf(2) if seed else first])


@pytest.mark.parametrize("make", [Net, with_optimizer, with_state, one_leaf, repeated])
def test_an_equinox_file_restores_as_in_equinox(make, tmp_path):
    eqx.tree_serialise_leaves(path := tmp_path / "m.eqx", make(1))
    theirs = described(eqx.tree_deserialise_leaves(path, make(0)))
    assert described(checkpoint.load(path, like=make(0))) == theirs
    run = Checkpoint(model=eqx.filter_eval_shape(make, 0) if make is one_leaf else make(0))
    run.read(path).assert_consumed()
    assert described(run.model) == theirs


def test_a_module_with_a_function_among_its_layers_saves(prefix):
    run = Checkpoint(model=Net(0))
    run.read(Checkpoint(model=Net(1)).write(prefix)).assert_consumed()
    assert described(run.model) == described(Net(1))


OPTIMIZERS = {
    "adamw": lambda: optax.adamw(optax.linear_schedule(1, 0, 9)),
    "sgd": lambda: optax.sgd(0.1),
    "injected": lambda: optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9),
    "accumulated": lambda: optax.MultiSteps(optax.adam(0.1), 2),
    "partitioned": lambda: optax.partition(
        {"a": optax.adam(0.1), "b": optax.set_to_zero()}, {"w": "a", "b": "b"}
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pickled_optax_state_restores_as_pickle_gives_it(name, tmp_path):
    params, opt = {"w": jnp.arange(3.0), "b": jnp.ones(1)}, OPTIMIZERS[name]()
    saved = {"opt": opt.update(params, opt.init(params), params)[1]}
    saved["params"] = flax.core.freeze({"dense": params})
    (tmp_path / "s.pkl").write_bytes(data := pickle.dumps(saved))
    run = Checkpoint(opt=opt.init(params), params=jax.tree.map(jnp.zeros_like, saved["params"]))
    run.read(tmp_path / "s.pkl").assert_consumed()
    assert described({"opt": run.opt, "params": run.params}) == described(pickle.loads(data))


@pytest.mark.parametrize("kind", ["threefry2x32", "unsafe_rbg"])
def test_a_pickled_random_key(kind, tmp_path):
    saved, like = ({"key": jax.random.key(seed, impl=kind)} for seed in (1, 2))
    (tmp_path / "s.pkl").write_bytes(pickle.dumps(saved))
    assert checkpoint.load(tmp_path / "s.pkl", like=like) == saved
    assert checkpoint.load(tmp_path / "s.pkl") == saved


@pytest.mark.parametrize("name", ["ckpt", "s.safetensors", "s.pkl"])
def test_the_state_of_an_example_optimizer(name, tmp_path):
    init, update, _ = optimizers.adam(0.1)
    params = {"w": jnp.arange(3.0), "b": [jnp.ones(1), ()]}
    state, path = update(0, params, init(params)), tmp_path / name
    if name == "s.pkl":
        path.write_bytes(pickle.dumps(state))
    else:
        checkpoint.save(state, path, format="objects" if name == "ckpt" else None)
    assert described(checkpoint.load(path, like=init(params))) == described(state)
    with pytest.raises(checkpoint.MismatchError, match="tree_def.*expected a tree"):
        checkpoint.load(path, like=init({"x": params["w"], "b": params["b"]}))


class Block(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)])
        self.value = nnx.Linear(2, 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.count = nnx.Variable(seed)


def trained(seed):
    model = Block(seed)
    opt = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    opt.update(model, nnx.state(model, nnx.Param))
    return {"model": model, "opt": opt}


def test_a_pure_dict_restores_as_in_nnx(tmp_path):
    pure = {name: nnx.to_pure_dict(nnx.state(each)) for name, each in trained(1).items()}
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "pure", pure)
    ours, theirs = trained(2), trained(2)
    Checkpoint(**ours).read(tmp_path / "pure").assert_consumed()
    for name, each in theirs.items():
        nnx.replace_by_pure_dict(state := nnx.state(each), pure[name])
        assert described(nnx.state(ours[name])) == described(state)
    like = {name: nnx.state(each) for name, each in trained(2).items()}
    filled = checkpoint.load(tmp_path / "pure", like=like)
    assert described(filled["model"]) == described(nnx.state(ours["model"]))


def test_the_single_tree_and_the_items_of_orbax_v1(tmp_path):
    tree, like = {"w": jnp.arange(3.0)}, {"w": jnp.zeros(3)}
    v1.save(tmp_path / "one", tree)
    v1.save_checkpointables(tmp_path / "two", {"state": tree, "config": {"lr": 0.5}})
    with v1.training.Checkpointer(tmp_path / "run") as saver:
        saver.save(3, tree, metrics={"loss": 1.0})
    theirs = described(v1.load(tmp_path / "one", like))
    for name in "one", "run":
        assert described(checkpoint.load(tmp_path / name, like=like)) == theirs
        assert described(checkpoint.load(tmp_path / name, like={"state": like})["state"]) == theirs
    assert list(checkpoint.load(tmp_path / "one")) == ["w"]
    items = {"state": like, "config": None}
    ours = checkpoint.load(tmp_path / "two", like=items)
    assert described(ours) == described(v1.load_checkpointables(tmp_path / "two", items))
    assert described(checkpoint.load(tmp_path / "two", like=like, exclude="config")) == theirs
