import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import checkpoint
from checkpoint import Checkpoint
from tests.helpers import VALUE, Node, bits, damage


@jax.tree_util.register_pytree_node_class
class Unnamed:
    def __init__(self, a, b):
        self.a, self.b = a, b

    def tree_flatten(self):
        return ([self.a], {"b": self.b}), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(children[0][0], children[1]["b"])


TX = optax.chain(optax.clip(1), optax.inject_hyperparams(optax.adamw)(0.1))


def tree(n):
    params = FrozenDict({"dense": {"w": jnp.full((2, 3), n, jnp.bfloat16)}})
    state = TrainState.create(apply_fn=None, params=params, tx=TX)
    state = state.apply_gradients(grads=params)
    keys = [
        jax.random.split(jax.random.key(n)),
        jax.random.key(n, impl="rbg"),
        jax.random.PRNGKey(n),
    ]
    return {
        "train": state,
        "keys": keys,
        "other": {3: Unnamed(jnp.asarray(n / 2), n), 4: None, 5: jnp.full(2, n / 2)},
    }


def leaves(value):
    def content(leaf):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return str(jax.typeof(leaf)), bits(jax.random.key_data(leaf) if is_key else leaf)

    return jax.tree.structure(value), list(map(content, jax.tree.leaves(value)))


@pytest.mark.parametrize("abstract", [False, True])
def test_any_pytree(abstract, prefix):
    Checkpoint(state=tree(1)).write(prefix)
    assert checkpoint.load_variable(prefix, "state/train/params/dense/w" + VALUE).shape == (2, 3)
    target = tree(2)
    if abstract:
        target = jax.tree.map(
            lambda x: jax.eval_shape(lambda: x) if isinstance(x, jax.Array) else x, target
        )
    root = Checkpoint(state=target)
    root.read(prefix).assert_consumed()
    assert leaves(root.state) == leaves(tree(1))


def test_one_live_tree_for_two_saved_ones(prefix):
    Checkpoint(m=Node(params={"w": [jnp.ones(2)]}, average={"w": [jnp.full(2, 2.0)]})).write(prefix)
    params = {"w": [jnp.zeros(2)]}
    model = Node(params=params, average=params)
    Checkpoint(m=model).read(prefix).assert_consumed()
    assert (model.params["w"][0][0], model.average["w"][0][0]) == (1, 2)


def test_a_partly_restored_tree_is_still_a_pytree(prefix):
    root = Checkpoint(state={"a": jnp.zeros(1)})
    root.read(
        Checkpoint(state={"a": jnp.ones(1), "b": jnp.ones(1)}).write(prefix), on_unused="ignore"
    )
    assert jax.jit(lambda state: state)(root.state) == {"a": 1}


def test_damage_replaces_nothing(prefix):
    damage(Checkpoint(state=tree(1)).write(prefix), "state/train/params/dense/w" + VALUE)
    root = Checkpoint(state=tree(2))
    with pytest.raises(checkpoint.CorruptCheckpointError, match="params/dense/w/.* checksum"):
        root.read(prefix)
    assert leaves(root.state) == leaves(tree(2))


def test_what_jax_cannot_hold_or_give(prefix):
    abstract = Checkpoint(x=jax.ShapeDtypeStruct((1,), np.float64))
    with pytest.raises(checkpoint.MismatchError, match="jax_enable_x64"):
        abstract.read(Checkpoint(x=np.ones(1)).write(prefix))
    with pytest.raises(checkpoint.UnsavableError, match="x: .*no value"):
        abstract.write(prefix)


@pytest.mark.parametrize("abstract", [False, True])
def test_nnx_modules_in_place(abstract, prefix):
    def make(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(
            nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def step(model, opt):
        loss, gradients = nnx.value_and_grad(lambda m: m(jnp.eye(3)).var())(model)
        opt.update(model, gradients)
        return float(loss)

    saved, fresh = make(0), nnx.eval_shape(lambda: make(1)) if abstract else make(1)
    step(*saved)
    Checkpoint(model=saved[0], opt=saved[1]).write(prefix)
    assert checkpoint.load_variable(prefix, "model/layers/0/kernel/value" + VALUE).shape == (3, 4)
    Checkpoint(model=fresh[0], opt=fresh[1]).read(prefix).assert_consumed()
    assert [step(*fresh) for _ in range(2)] == [step(*saved) for _ in range(2)]
