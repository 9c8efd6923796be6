"""Like runs.py, for PyTorch and JAX."""

import jax
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn

from checkpoint import Checkpoint, GlobalRandomState
from tests.release.runs import Run


class Upgraded(nn.Linear):
    """Its first version stored the weight at half the scale. The release saved its second."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.body = nn.Sequential(
            nn.BatchNorm1d(4),
            nn.utils.spectral_norm(nn.Linear(4, 4)),
            nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            Upgraded(4, 4),
        )
        self.seed = seed

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))

    def get_extra_state(self):
        return {"seed": torch.tensor(self.seed)}

    def set_extra_state(self, state):
        self.seed = int(state["seed"])


def make_torch(seed):
    torch.manual_seed(seed)
    model = Net(seed)
    opt = torch.optim.AdamW(model.parameters(), 0.1)
    return Checkpoint(
        model=model,
        opt=opt,
        sched=torch.optim.lr_scheduler.StepLR(opt, 1),
        generator=torch.Generator().manual_seed(seed),
        rng=GlobalRandomState(),
        best={"loss": torch.tensor(float(seed)), "step": seed},
    )


def advance_torch(run):
    for _ in range(2):
        run.model(torch.arange(4)).square().mean().backward()
        run.opt.step()
        run.sched.step()


def leaves(tree):
    pairs = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in pairs}


def torch_state(run):
    draws = [torch.randint(2**31, (2,), generator=each) for each in (run.generator, None)]
    state = run.model.state_dict(), run.opt.state_dict()["state"], run.best
    return leaves([*state, run.opt.param_groups[0]["lr"], run.sched.last_epoch, draws])


def make_torch_data(seed):
    """The `torch.save` idiom, whose containers a new run has empty."""
    torch.manual_seed(seed)
    model = nn.Linear(2, 2)
    opt = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    opt.step()
    losses = [torch.tensor(1.0 + seed), torch.tensor(2.0)]
    return Checkpoint(model=model.state_dict(), opt=opt.state_dict(), losses=losses)


def make_jax(seed):
    params = {"w": jax.random.normal(jax.random.key(seed), (2, 3))}
    state = {"params": params, "opt": optax.adam(0.1).init(params), "key": jax.random.key(seed)}
    return Checkpoint(state=state, layer=nnx.Linear(2, 2, rngs=nnx.Rngs(seed)))


def advance_jax(run):
    state = run.state
    updates, state["opt"] = optax.adam(0.1).update(state["params"], state["opt"])
    state["params"] = optax.apply_updates(state["params"], updates)


def jax_state(run):
    return leaves(
        [run.state | {"key": jax.random.key_data(run.state["key"])}, run.layer.kernel[...]]
    )


RUNS = {
    "torch": Run(make_torch, advance_torch, torch_state),
    "torch-data": Run(
        make_torch_data,
        lambda _: None,
        lambda run: leaves([run.model, run.opt["state"], run.losses]),
    ),
    "jax": Run(make_jax, advance_jax, jax_state),
}


def keras_model():
    """The release saved it as a torch module, under the names of its variables."""
    import keras

    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="head")], name="net")
