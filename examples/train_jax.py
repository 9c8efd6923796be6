"""A JAX run that resumes bit for bit: `python train_jax.py FOLDER`, kill it, run it again."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

from checkpoint import Checkpoint, CheckpointManager
from checkpoint.data import Dataset

x = np.random.default_rng(0).normal(size=(100, 8)).astype(np.float32)
batches = Dataset.from_arrays((x, np.sin(x[:, :1]))).shuffle(seed=1).batch(16).repeat().iterator()

key, *layer_keys = jax.random.split(jax.random.key(0), 3)
shapes = {"hidden": (8, 32), "out": (32, 1)}
params = {n: jax.random.normal(k, shapes[n]) / 4 for n, k in zip(shapes, layer_keys, strict=True)}
adam = optax.adam(optax.cosine_decay_schedule(0.01, 30))


def loss_of(params, key, inputs, targets):
    hidden = jax.nn.relu(inputs @ params["hidden"])
    hidden *= 2 * jax.random.bernoulli(key, 0.5, hidden.shape)  # Dropout.
    return jnp.mean((hidden @ params["out"] - targets) ** 2)


@jax.jit
def update(state, batch):
    key, dropout = jax.random.split(state["key"])
    loss, gradients = jax.value_and_grad(loss_of)(state["params"], dropout, *batch)
    changes, opt = adam.update(gradients, state["opt"])
    return {"params": optax.apply_updates(state["params"], changes), "opt": opt, "key": key}, loss


run = Checkpoint(
    state={"params": params, "opt": adam.init(params), "key": key}, data=batches, step=0
)
manager = CheckpointManager(run, sys.argv[1], max_to_keep=2)
manager.restore_or_initialize()

while run.step < 30:
    run.state, loss = update(run.state, next(batches))
    run.step += 1
    print(f"step {run.step}: loss {loss:.4f}", flush=True)
    if run.step % 5 == 0:
        manager.save()
