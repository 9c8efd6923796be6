"""What each rank does in test_distributed.py."""

import datetime
import gc
import json
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, PerRank, SaveOnSignal
from tests.helpers import VALUE, damage
from tests.interop.launching import start_jax, start_torch
from trackable import Trackable, Variable


def torch_run(seed, sharded=True):
    """Seven and two rows do not divide among three or four ranks; some get none."""
    import torch
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 2))
    model.register_buffer("table", torch.rand(100))
    if sharded:
        fully_shard(model[0])
        fully_shard(model)
    return Checkpoint(model=model, opt=torch.optim.Adam(model.parameters()))


def whole_values(run):
    tensors = [
        t
        for p in run.model.parameters()
        for t in (p, *map(run.opt.state[p].get, ("exp_avg", "exp_avg_sq", "step")))
    ]
    tensors = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
    return np.concatenate([t.detach().numpy().ravel() for t in (*tensors, run.model.table)])


def step(run):
    import torch

    run.opt.zero_grad()
    run.model(torch.ones(3, 5)).square().sum().backward()
    run.opt.step()


def fsdp_save(rank, size, port, folder):
    start_torch(rank, size, port)
    step(run := torch_run(0))
    run.write(f"{folder}/c")
    values = whole_values(run)
    if rank == 0:
        np.save(f"{folder}/expected.npy", values)


def fsdp_restore(rank, size, port, folder):
    start_torch(rank, size, port)
    (run := torch_run(1)).read(f"{folder}/c").assert_consumed()
    assert np.array_equal(whole_values(run), np.load(f"{folder}/expected.npy"))
    step(run)


def managed(rank, size, port, folder):
    dist = start_torch(rank, size, port)
    if rank == 0:  # The usual DDP script, which must not wait for anyone.
        Checkpoint(w=np.ones(3)).write(f"{folder}/alone/c")

    def make():
        run = torch_run(0)
        run.rng = PerRank(np.random.default_rng(rank))
        return run, CheckpointManager(run, folder, 2, options=CheckpointOptions(enable_async=True))

    run, manager = make()
    for _ in range(3):
        expected = run.opt.state and (whole_values(run), run.rng.value.bit_generator.state)
        step(run)
        run.rng.value.random()
        manager.save()
    manager.sync()
    assert [path[-1] for path in manager.checkpoints] == ["2", "3"]
    dist.barrier()
    if rank == 0:
        with open(f"{folder}/ckpt-3.data-00001-of-00002", "r+b") as file:
            file.write(b"damage")
    dist.barrier()
    run, manager = make()
    before = run.model.table.clone().zero_()
    run.model.table.zero_()
    with pytest.raises(checkpoint.CorruptCheckpointError, match="checksum"):
        run.restore(f"{folder}/ckpt-3")  # Only rank 1 reads the damaged bytes.
    assert run.model.table.equal(before) and not run.opt.state
    with pytest.warns(checkpoint.CheckpointWarning, match="resuming from .*ckpt-2"):
        manager.restore_or_initialize()
    assert np.array_equal(whole_values(run), expected[0])
    assert run.rng.value.bit_generator.state == expected[1]


def set_timeout(dist, seconds):
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=seconds))


def failing(rank, size, port, folder):
    dist = start_torch(rank, size, port)

    def save(version, progress=None, **extra):
        options = CheckpointOptions(process_group=dist.group.WORLD, progress=progress)
        Checkpoint(a=np.full(99, version), b=np.full(99, version), **extra).write(
            f"{folder}/c", options
        )

    def on_rank_1(action):
        return lambda *_: rank == 1 and action()

    save(1)
    with pytest.raises(
        ZeroDivisionError if rank else checkpoint.StorageError,
        match="division by zero" if rank else "on rank 1: ZeroDivisionError",
    ):
        save(2, on_rank_1(lambda: 1 / 0))
    with pytest.raises(checkpoint.MismatchError, match="rank 1 .* only one has extra0, extra1"):
        save(2, **{f"extra{rank}": 1})
    with pytest.raises(checkpoint.UnsavableError, match="odd: "):
        save(2, odd=np.zeros(1, "M8[s]" if rank else "f4"))
    dist.barrier()
    set_timeout(dist, 3)
    with pytest.raises(checkpoint.StorageError, match="rank 1 did not take part"):
        save(3, on_rank_1(lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert [checkpoint.load_variable(f"{folder}/c", name + VALUE)[0] for name in "ab"] == [1, 1]


GRID = np.arange(48, dtype=np.float32).reshape(4, 12)


def jax_meshes(rank, size, port, folder):
    jax = start_jax(rank, size, port)

    def on(shape, *spec):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), shape), ("x", "y"))
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))

    layouts = {"rows": on((2, 2), "x"), "both": on((2, 2), "y", "x"), "copies": on((2, 2))}
    state = {
        n: jax.make_array_from_callback(GRID.shape, s, GRID.__getitem__) for n, s in layouts.items()
    }
    Checkpoint(state=state, step=3).write(f"{folder}/c")
    other = on((1, 4), None, "y")
    root = Checkpoint(
        state=dict.fromkeys(state, jax.ShapeDtypeStruct(GRID.shape, "f4", sharding=other)), step=0
    )
    root.read(f"{folder}/c").assert_consumed()
    for array in root.state.values():
        assert array.sharding == other
        assert all(np.array_equal(s.data, GRID[s.index]) for s in array.addressable_shards)


def jax_devices(rank, size, port, folder):
    """One process with four devices."""
    import jax

    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    first, second = (
        jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
        for spec in (("x", "y"), (None, ("y", "x")))
    )
    Checkpoint(w=jax.device_put(GRID, first)).write(f"{folder}/c")
    root = Checkpoint(w=jax.device_put(GRID * 0, second))
    root.read(f"{folder}/c").assert_consumed()
    assert root.w.sharding == second and np.array_equal(root.w, GRID)
    root.w = jax.device_put(GRID * 0, second.with_memory_kind("pinned_host"))
    root.read(f"{folder}/c")
    assert root.w.sharding.memory_kind == "pinned_host" and np.array_equal(root.w, GRID)


def parallel_models(rank, size, port, folder):
    """Each way to spread a model over four ranks reads what the one before it wrote."""
    start_torch(rank, size, port)
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    layouts = [(line, None), (grid["tensor"], grid["data"]), (None, grid), (grid["tensor"], None)]
    expected = None
    for seed, (tensor_mesh, data_mesh) in enumerate([*layouts, layouts[0]]):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(5, 12), torch.nn.Linear(12, 3))
        model.register_buffer("table", torch.rand(100))
        if tensor_mesh:
            parallelize_module(model, tensor_mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        if data_mesh:
            fully_shard(model, mesh=data_mesh)
        run = Checkpoint(model=model, opt=torch.optim.Adam(model.parameters()))
        if seed:
            run.read(f"{folder}/c").assert_consumed()
            assert np.array_equal(whole_values(run), expected)
        step(run)
        run.write(f"{folder}/c")
        expected = whole_values(run)
    placements(grid, folder)


def placements(mesh, folder):
    """Every pair of placements is written and read, against torch's own idea of each."""
    import torch
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    kinds = [Replicate(), Shard(0), Shard(1), *(_StridedShard(d, split_factor=2) for d in (0, 1))]
    pairs = {f"{a} {b}": [a, b] for a in kinds for b in kinds}

    def spread(whole):
        return {n: distribute_tensor(whole, mesh, p, src_data_rank=None) for n, p in pairs.items()}

    for shape in (8, 12), (7, 3):
        whole = torch.arange(1.0, 1 + shape[0] * shape[1]).reshape(shape)
        expected, root = spread(whole), Checkpoint(t=spread(whole * 0))
        prefix = Checkpoint(t=expected).write(f"{folder}/placements")
        root.read(prefix).assert_consumed()
        for name in pairs:
            assert np.array_equal(checkpoint.load_variable(prefix, f"t/{name}{VALUE}"), whole), name
            assert root.t[name].to_local().equal(expected[name].to_local()), name
    with pytest.raises(checkpoint.UnsavableError, match="not yet reduced"):
        Checkpoint(t=DTensor.from_local(whole, mesh, [Partial(), Replicate()])).write(prefix)
    for placement in Shard(0), Replicate():  # Two meshes that only look like copies of each other.
        stage = DTensor.from_local(whole * mesh.get_local_rank("data"), mesh["tensor"], [placement])
        with pytest.raises(checkpoint.UnsavableError, match=r"ranks \d and \d hold different"):
            Checkpoint(t=stage).write(prefix)


def in_a_bucket(rank, size, port, settings):
    start_torch(rank, size, port)
    options = CheckpointOptions(storage_options=json.loads(settings))
    manager = CheckpointManager(run := torch_run(0), "s3://bucket/ranks", 1, options=options)
    for number in 1, 2, 2:
        step(run)
        manager.save(number, options=CheckpointOptions(enable_async=True))
    manager.sync()
    manager = CheckpointManager(fresh := torch_run(1), "s3://bucket/ranks", 1, options=options)
    assert manager.restore_or_initialize() == "s3://bucket/ranks/ckpt-2"
    assert np.array_equal(whole_values(fresh), whole_values(run))


def preempted(rank, size, port, folder, engine):
    """Only rank 1 gets the signal: while the others wait in a collective, or lag, or have ended."""
    if engine == "torch":
        dist = start_torch(rank, size, port)
    else:
        start_jax(rank, size, port)
    options = CheckpointOptions(process_group=True)

    def train(name, steps, signal_at, each_step):
        run = Checkpoint(step=PerRank(0))
        manager = CheckpointManager(run, f"{folder}/{name}", 1, options=options)
        with SaveOnSignal(manager) as guard:
            for number in range(1, steps + 1):
                each_step()
                run.step.value = number
                if (rank, number) == (1, signal_at):
                    signal.raise_signal(signal.SIGTERM)
                guard.step_done()
            if signal_at == "end" and rank == 1:  # While it waits for the others to leave.
                threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
            elif signal_at == "end":
                time.sleep(3)
            elif signal_at == "failure" and rank == 1:
                raise ZeroDivisionError

    def last_step(name, *how):
        with pytest.raises(SystemExit, match="143"):
            train(name, *how)
        run = Checkpoint(step=PerRank(0))
        run.restore(f"{folder}/{name}", options).assert_consumed()
        return run.step.value

    train("calm", 3, None, int)
    assert not os.path.exists(f"{folder}/calm")
    with pytest.raises(ZeroDivisionError if rank == 1 else checkpoint.StorageError) as raised:
        train("failing", 3, "failure", int)
    assert rank == 1 or raised.match("on rank 1: .* ZeroDivisionError")
    steps = [last_step("uneven", 10**4, 3, lambda: time.sleep(0.01 * (1 + rank)))]
    steps.append(last_step("late", 3, "end", int))
    if engine == "torch":
        steps.append(last_step("collectives", 10**4, 3, dist.barrier))
    print("Last steps:", steps, flush=True)


def out_of_step(rank, size, port, folder):
    """Failures of one rank that the others must hear of, after each of which all can go on."""
    dist = start_torch(rank, size, port)
    run, prefix = torch_run(0), f"{folder}/c"
    step(run)
    run.odd = {Variable(1)} if rank else None  # It is refused by the walk itself.
    with pytest.raises(checkpoint.UnsavableError, match="odd"):
        run.write(prefix)
    del run.odd
    with pytest.raises(checkpoint.MismatchError, match="saving to .*c0, but rank 1 to .*c1"):
        run.write(f"{prefix}{rank}")
    run.write(prefix)
    step(run)
    run.write(prefix + "2")
    before = whole_values(run)
    with pytest.raises(checkpoint.MismatchError, match="rank 1 has other saved values"):
        run.read(prefix + "2" * rank)
    with pytest.raises(checkpoint.CheckpointNotFoundError, match="no checkpoint at .*/cx"):
        run.read(prefix + "x" * rank)
    assert np.array_equal(whole_values(run), before)
    CheckpointManager(run, folder, 1).save()
    manager = CheckpointManager(run, folder + "/x" * rank, 1)
    with pytest.raises(checkpoint.MismatchError, match="but rank 1 to .*/x/ckpt-2"):
        manager.save()
    with pytest.raises(checkpoint.MismatchError, match="rank 1 has other checkpoints"):
        manager.restore_or_initialize()

    # A job that died left rank 1's word in the store, and the next job's rank 1 is slow to come.
    set_timeout(dist, 1)
    if rank:
        with pytest.raises(checkpoint.StorageError, match="rank 0 did not take part"):
            run.write(prefix)
    set_timeout(dist, 120)
    dist.barrier()
    if rank == 0:
        set_timeout(dist, 1)
        with pytest.raises(checkpoint.StorageError, match="rank 1 did not take part"):
            run.write(prefix)
        set_timeout(dist, 120)
    dist.barrier()
    run.read(prefix)
    assert not np.array_equal(whole_values(run), before)


def managers_alike(rank, size, port, folder):
    """Only rank 0 records a save, but all must draw the same conclusions from it."""
    dist = start_torch(rank, size, port)
    run, options = Checkpoint(w=np.ones(99)), CheckpointOptions(process_group=True)
    manager = CheckpointManager(
        run, folder, 3, step_counter=lambda: 5, checkpoint_interval=1, options=options
    )
    manager.save(1, options=CheckpointOptions(enable_async=True, progress=lambda *_: 1 / 0))
    # Rank 1 has nothing to write, so its callback never runs.
    with pytest.raises(
        checkpoint.StorageError if rank else ZeroDivisionError,
        match="on rank 0: ZeroDivisionError" if rank else "division by zero",
    ):
        run.sync()
    assert manager.save(1, metric=2) == f"{folder}/ckpt-1"
    manager = CheckpointManager(run, folder, 3, keep_best=1, options=options)
    manager.save(2, metric=1)
    if rank == 0:
        damage(f"{folder}/ckpt-2", "w" + VALUE)
    dist.barrier()
    with pytest.warns(checkpoint.CheckpointWarning, match="resuming from .*ckpt-1"):
        manager.restore_or_initialize()
    assert manager.best_checkpoint == f"{folder}/ckpt-1"
    manager.save(2, metric=1)
    assert manager.best_checkpoint == f"{folder}/ckpt-2"


def other_parts(rank, size, port, folder):
    dist = start_torch(rank, size, port)
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel

    class Table(Trackable):
        def _serialize_to_tensors(self):
            return {"v": {f"100 {rank * 50},50": np.full(50, rank)}}

    if rank == 0:  # It must not wait for the other.
        with pytest.raises(checkpoint.UnsavableError, match="only rank 0's seed, and lose"):
            Checkpoint(seed=PerRank(rank)).write(f"{folder}/lost")
        assert not os.path.exists(f"{folder}/lost.index")
    alone, fresh = CheckpointOptions(process_group=False), Checkpoint(seed=PerRank(-1))
    fresh.read(Checkpoint(seed=PerRank(rank)).write(f"{folder}/{rank}", alone)).assert_consumed()
    assert fresh.seed.value == rank
    group = dist.new_group([0, 1])
    Checkpoint(table=Table()).write(f"{folder}/c", CheckpointOptions(process_group=group))
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    gc.collect()
    assert group() is None
    for original in True, False:
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(
            torch.nn.Linear(4, 4), use_orig_params=original, device_id=cpu
        )
        with pytest.raises(checkpoint.UnsavableError, match="use fully_shard"):
            Checkpoint(model=model).write(f"{folder}/flat")


def incremental(rank, size, port, folder):
    start_torch(rank, size, port)
    import torch
    from torch.distributed.fsdp import fully_shard

    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(300, 400)
        fully_shard(model)
        return Checkpoint(model=model)

    run, fresh = make(0), make(1)
    for background in False, True, False:
        options = CheckpointOptions(incremental=True, enable_async=background)
        manager = CheckpointManager(run, folder, 2, options=options)
        run.model.bias.data.add_(1)
        last = manager.save()
        manager.sync()
    fresh.restore(last).assert_consumed()
    for ours, theirs in zip(fresh.model.parameters(), run.model.parameters(), strict=True):
        assert torch.equal(ours.to_local(), theirs.to_local())
