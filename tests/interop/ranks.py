"""Programs for several ranks: `python -m tests.interop.ranks NAME RANK SIZE PORT FOLDER`."""

import datetime
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, PerRank
from tests.helpers import ROOT, VALUE


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launch(name, size, folder, module="tests.interop.ranks", codes=None):
    """Run a program on `size` ranks, and return what each printed."""
    port = free_port()
    env = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", module, name]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([*command, *map(str, (r, size, port, folder))], env=env, **pipes)
        for r in range(size)
    ]
    try:
        outputs = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == (codes or [0] * size), "\n".join(outputs)
    return outputs


def start_torch(rank, size, port):
    import torch.distributed as dist

    listener = socket.create_server(("127.0.0.1", port)) if rank == 0 else None
    timeout = datetime.timedelta(seconds=120)
    own = {"master_listen_fd": listener.detach()} if listener else {}
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, timeout, **own)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    return dist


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
        ZeroDivisionError if rank else checkpoint.CheckpointError, match="" if rank else "on rank 1"
    ):
        save(2, on_rank_1(lambda: 1 / 0))
    with pytest.raises(checkpoint.MismatchError, match="rank 1 has other objects"):
        save(2, **{f"extra{rank}": 1})
    with pytest.raises(checkpoint.UnsavableError, match="odd: "):
        save(2, odd=np.zeros(1, "M8[s]" if rank else "f4"))
    dist.distributed_c10d._get_process_group_store(dist.group.WORLD).set_timeout(
        datetime.timedelta(seconds=2)
    )
    with pytest.raises(checkpoint.StorageError, match="rank 1 did not take part"):
        save(3, on_rank_1(lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert [checkpoint.load_variable(f"{folder}/c", name + VALUE)[0] for name in "ab"] == [1, 1]


GRID = np.arange(48, dtype=np.float32).reshape(4, 12)


def jax_meshes(rank, size, port, folder):
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", None)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, size, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )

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


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:5]), sys.argv[5])
    sys.stdout.flush()
    if "jax" not in sys.modules:
        os._exit(0)  # Without tearing down a group whose other members may be gone.
