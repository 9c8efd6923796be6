"""Ranks whose values differ although nothing says so. Each program runs on every rank."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, GlobalRandomState, PerRank
from tests.helpers import FIXTURES, VALUE, files
from tests.interop.launching import launch, start_jax, start_torch
from trackable import SaveSpec, Trackable

TOGETHER = CheckpointOptions(process_group=True)
GOLDEN = FIXTURES / "golden"


def mixture(rank, seed):
    """The trunk and the gate are replicated, and each rank has one expert."""
    import torch
    from torch import nn
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(seed)
    trunk = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.Dropout(0.5))
    model = nn.ModuleDict({"trunk": trunk, "gate": nn.Linear(32, 1)})
    rows = torch.rand(40, 4, generator=torch.Generator().manual_seed(rank))
    torch.manual_seed(100 * seed + rank + 1)
    model["expert"] = nn.Linear(32, 4)
    data = StatefulDataLoader(
        rows, 4, shuffle=True, generator=torch.Generator().manual_seed(rank + 10)
    )
    opt = torch.optim.Adam(model.parameters())
    return Checkpoint(model=model, opt=opt, data=data, rng=GlobalRandomState(), step=0)


def train(dist, run, batches, steps):
    model = run.model
    for _ in range(steps):
        run.opt.zero_grad()
        hidden = model["trunk"](batch := next(batches))
        own = model["gate"](hidden).sigmoid() * model["expert"](hidden)
        mixed = own.detach().clone()
        dist.all_reduce(mixed)
        (own - own.detach() + mixed - batch).square().sum().backward()
        for parameter in *model["trunk"].parameters(), *model["gate"].parameters():
            dist.all_reduce(parameter.grad)
        run.opt.step()
        run.step += 1
    moments = [each for p in model.parameters() for each in run.opt.state[p].values()]
    return b"".join(each.numpy().tobytes() for each in [*model.state_dict().values(), *moments])


def until_killed(rank, size, port, folder):
    dist, run = start_torch(rank, size, port), mixture(rank, 0)
    options = CheckpointOptions(process_group=True, enable_async=size == 3, incremental=size == 4)
    manager, batches = CheckpointManager(run, f"{folder}/run", 1, options=options), iter(run.data)
    for _ in range(2):
        train(dist, run, batches, 2)
        manager.save()
    Path(f"{folder}/{rank}").write_bytes(train(dist, run, batches, 3))
    manager.sync()
    dist.barrier()

    def die(*_):  # Each rank is in the middle of its data file.
        try:
            dist.barrier()
        finally:  # Another rank's death may break the barrier.
            os.kill(os.getpid(), signal.SIGKILL)

    manager.save(options=CheckpointOptions(progress=die))


def resumed(rank, size, port, folder):
    dist, run = start_torch(rank, size, port), mixture(rank, 1)
    manager = CheckpointManager(run, f"{folder}/run", 1, options=TOGETHER)
    manager.restore_or_initialize()
    manager.restore_status.assert_consumed()
    assert run.step == 4
    assert train(dist, run, iter(run.data), 3) == Path(f"{folder}/{rank}").read_bytes()
    if size == 3:
        on_fewer_ranks(dist, rank, folder)
    dist.barrier()


def on_fewer_ranks(dist, rank, folder):
    pair, run = dist.new_group([0, 1]), mixture(rank, 1)
    if rank == 2:
        return
    options, before = CheckpointOptions(process_group=pair), run.model["gate"].weight.clone()
    manager = CheckpointManager(run, f"{folder}/run", 1, options=options)
    with pytest.raises(checkpoint.MismatchError, match="expert/weight: each of the 3 ranks"):
        manager.restore_or_initialize()
    assert run.model["gate"].weight.equal(before) and not run.opt.state
    with pytest.warns(checkpoint.CheckpointWarning, match="Only other ranks saved data, rng"):
        old = manager.restore_or_initialize(exclude="model/expert")
    first = checkpoint.load(old, options=CheckpointOptions(saved_rank=0))["model"]["trunk"]["1"]
    assert run.model["trunk"][1].running_mean.equal(first["running_mean"])
    with pytest.warns(checkpoint.CheckpointWarning, match="data, rng.* kept for good"):
        manager.save()
    assert os.path.exists(old + ".index")


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_mixture_of_experts_resumes_bit_for_bit_after_a_kill(size, tmp_path):
    launch(until_killed, size, tmp_path, codes=[-signal.SIGKILL] * size)
    assert len({(tmp_path / str(rank)).read_bytes() for rank in range(size)}) == size
    launch(resumed, size, tmp_path)
    keys = [key for key, _ in checkpoint.list_variables(tmp_path / "run" / "ckpt-2")]
    assert {key.partition("/.")[0] for key in keys if "/.RANK/" in key} == {
        *("data", "rng", "model/expert/weight", "model/expert/bias"),
        *("model/trunk/1/running_mean", "model/trunk/1/running_var"),
    }


def small(rank):
    """What the golden files hold."""
    import torch

    model = torch.nn.Module()
    model.gate = torch.nn.Parameter(torch.full((20,), 7.0))
    model.expert = torch.nn.Parameter(torch.full((2,), rank + 1.0))
    model.register_buffer("mean", torch.full((2,), rank + 10.0))
    return Checkpoint(
        model=model,
        position=100 + rank,
        seen={"files": [f"part {rank}"], "ids": {rank}},
        own=PerRank(rank),
        epoch=3,
    )


def values_in(run):
    tensors = {name: each.tolist() for name, each in run.model.state_dict().items()}
    return tensors, run.position, run.seen, run.own.value


class Table(Trackable):
    """Its rows are computed for the save, and only some ranks have any."""

    def __init__(self, rows):
        self._held = lambda: rows

    def _serialize_to_tensors(self):
        return {"rows": SaveSpec(self._held, dtype=np.int64)}

    def _restore_from_tensors(self, restored):
        self._held = lambda: restored["rows"]


def kinds(rank, size, port, folder):
    start_torch(rank, size, port)
    import torch
    from torch.distributed.fsdp import fully_shard

    small(rank).write(f"{folder}/c", TOGETHER)
    checkpoint.convert(f"{folder}/c", f"{folder}/copy{rank}", rename={"epoch": "round"})
    for path, rename in (GOLDEN / "ranks-v1", None), (f"{folder}/copy{rank}", {"round": "epoch"}):
        (run := small(5)).read(path, rename=rename).assert_consumed()
        assert values_in(run) == values_in(small(rank))
    assert checkpoint.load(f"{folder}/c")["position"] == 100 + rank

    # The release kept one rank's copy of all that is not in a `PerRank`.
    (run := small(5)).read(GOLDEN / "two-ranks-of-0.2.0", TOGETHER).assert_consumed()
    assert values_in(run) == (*values_in(small(0))[:3], rank)

    def make(seed):
        torch.manual_seed(seed)
        frozen = torch.nn.Linear(2, 2).requires_grad_(False)
        return Checkpoint(
            sharded=fully_shard(torch.nn.Linear(3, 3)),
            frozen=frozen,
            table=Table(np.arange(seed + 1)),
            data=iter(checkpoint.data.Dataset.range(10)),
            sized=np.full(2 + 30 * rank, seed),
            zero=np.array([-0.0 if seed == 1 else 0.0]),
        )

    saved, run = make(rank), make(7)
    for _ in range(rank + 1):
        next(saved.data)
    run.frozen.load_state_dict(saved.frozen.state_dict())
    run.read(saved.write(f"{folder}/k", CheckpointOptions(trainable_only=True))).assert_consumed()
    assert run.sharded.weight.to_local().equal(saved.sharded.weight.to_local())
    assert run.table._held().tolist() == list(range(rank + 1)) and next(run.data) == rank + 1
    assert (run.sized.tobytes(), run.zero.tobytes()) == (
        saved.sized.tobytes(),
        saved.zero.tobytes(),
    )


def test_each_kind_of_value_and_the_golden_files(tmp_path):
    import tensorflow as tf

    launch(kinds, 2, tmp_path)
    assert files(tmp_path / "c") == files(GOLDEN / "ranks-v1")
    reader = tf.train.load_checkpoint(str(tmp_path / "c"))
    assert reader.get_tensor(f"model/expert{VALUE}/.RANK/parameter-1-of-2").tolist() == [2, 2]
    assert reader.get_tensor(f"model/mean{VALUE}").tolist() == [10, 10]


KERNEL = np.arange(1, 17, dtype=np.float32).reshape(4, 4)


def keras_on_jax(rank, size, port, folder):
    os.environ["KERAS_BACKEND"] = "jax"
    jax = start_jax(rank, size, port)
    import keras

    def model_with(values, *spec):
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P(*spec))
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, use_bias=False)])
        model.weights[0].assign(jax.make_array_from_callback((4, 4), sharding, values.__getitem__))
        return model, sharding

    Checkpoint(model=model_with(KERNEL, "x")[0]).write(f"{folder}/sharded")
    Checkpoint(model=model_with(KERNEL)[0]).write(f"{folder}/alone{rank}")
    for name, spec in ("sharded", (None, "x")), ("sharded", ()), (f"alone{rank}", ()):
        fresh, sharding = model_with(KERNEL * 0, *spec)
        Checkpoint(model=fresh).read(f"{folder}/{name}").assert_consumed()
        kernel = fresh.weights[0].value
        assert kernel.sharding == sharding
        assert all(np.array_equal(s.data, KERNEL[s.index]) for s in kernel.addressable_shards)

    fresh = Checkpoint(key=jax.random.key(9))
    fresh.read(Checkpoint(key=jax.random.key(rank)).write(f"{folder}/key", TOGETHER))
    assert fresh.key == jax.random.key(rank)


def test_keras_variables_and_keys_on_jax_processes(tmp_path):
    launch(keras_on_jax, 2, tmp_path)
    assert np.array_equal(checkpoint.load_variable(tmp_path / "sharded", "model"), KERNEL)


def under_a_mesh(rank, size, port, folder):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_num_cpu_devices", 2)

    for kind in jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto:
        mesh = jax.make_mesh((2,), ("x",), axis_types=(kind,))
        rows = jax.NamedSharding(mesh, jax.P("x"))
        state = {
            "w": jax.device_put(KERNEL, rows),
            "keys": jax.device_put(jax.random.split(jax.random.key(1)), rows),
            "key": jax.device_put(jax.random.key(2), jax.devices()[1]),
            "weak": jnp.full(2, 3.0),
            "scalar": jnp.asarray(3.0),
        }
        abstract = jax.NamedSharding(mesh.abstract_mesh, jax.P("x"))
        shapes = {
            name: jax.ShapeDtypeStruct(state[name].shape, state[name].dtype, sharding=abstract)
            for name in ("w", "keys")
        }
        for options in None, CheckpointOptions(enable_async=True):
            run = Checkpoint(state=state | shapes)
            with jax.set_mesh(mesh):
                (saved := Checkpoint(state=state)).write(f"{folder}/c", options)
                saved.sync()
                run.read(f"{folder}/c").assert_consumed()
            for name, array in run.state.items():
                assert array is not state[name] and (array == state[name]).all()
                assert array.sharding.is_equivalent_to(state[name].sharding, array.ndim)
        with pytest.raises(checkpoint.MismatchError, match="state/w: .* inside jax.set_mesh"):
            Checkpoint(state=state | shapes).read(f"{folder}/c")

    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        shape = jax.eval_shape(lambda: jnp.zeros((4, 4), out_sharding=jax.P(None, "x")))
        (run := Checkpoint(state={"w": shape})).read(f"{folder}/c", include="state/w")
    assert run.state["w"].sharding == jax.NamedSharding(mesh, jax.P(None, "x"))
    assert np.array_equal(run.state["w"], KERNEL)


def test_saves_and_abstract_targets_under_a_jax_mesh(tmp_path):
    launch(under_a_mesh, 1, tmp_path)
