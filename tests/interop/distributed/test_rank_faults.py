"""Ranks that restart, fall out of step or fail once. Each program runs on every rank."""

import datetime
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from tests.helpers import ROOT, VALUE
from tests.interop.launching import launch, loopback_store, start_jax, start_torch
from tests.interop.servers import free_ports
from trackable import PythonState

TOGETHER = CheckpointOptions(process_group=True)


class Flaky(PythonState):
    fails = False

    def serialize(self):
        assert not self.fails
        return ""

    def deserialize(self, _):
        pass


def mishaps(rank, size, port, folder):
    dist = start_torch(rank, size, port)
    import torch
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    local = torch.ones(2)
    sharded = DTensor.from_local(local, init_device_mesh("cpu", (size,)), [Shard(0)])
    with pytest.raises(checkpoint.MismatchError, match="step is 2 on rank 0 and 3 on rank 1"):
        Checkpoint(w=sharded, step=2 + rank).write(f"{folder}/c")
    counted = CheckpointManager(
        Checkpoint(w=sharded), folder, 1, step_counter=lambda: 2 + rank, checkpoint_interval=1
    )
    with pytest.raises(checkpoint.MismatchError, match="different steps"):
        counted.save()

    run = Checkpoint(w=sharded, flaky=Flaky())
    manager = CheckpointManager(run, folder, 1, options=CheckpointOptions(enable_async=True))
    failed = []
    for step in range(1, 6):
        local.fill_(step)
        run.flaky.fails = (step, rank) == (2, 1)
        dist.barrier()
        try:
            manager.save()
            manager.sync()
        except checkpoint.UnsavableError as error:
            assert "flaky" in str(error) and ("on rank 1" in str(error)) == (rank == 0), error
            failed.append(step)
    assert failed == [2] and checkpoint.load_variable(folder, "w" + VALUE).tolist() == [5] * 4

    # The store of this group would wait for two minutes.
    hasty = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if rank == 0:
        with pytest.raises(checkpoint.StorageError, match="within 2 seconds"):
            Checkpoint(n=1).write(f"{folder}/c", CheckpointOptions(process_group=hasty))
    dist.barrier()


def test_different_steps_a_failed_background_save_and_the_groups_timeout(tmp_path):
    launch(mishaps, 2, tmp_path)
    assert [path.name for path in tmp_path.glob("*.index")] == ["ckpt-4.index"]


def outlive(rank, size, port, folder):
    start_jax(rank, size, port, heartbeat_timeout_seconds=3)
    for version in 1, 2:
        if (rank, version) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            Checkpoint(n=version).write(f"{folder}/c", TOGETHER)
        finally:
            print("Left save", version, flush=True)


def test_jax_ends_the_other_processes_when_one_dies(tmp_path):
    survivor, _ = launch(outlive, 2, tmp_path, codes=[-signal.SIGABRT, -signal.SIGKILL])
    assert "Left save 1" in survivor and "Left save 2" not in survivor
    assert checkpoint.load_variable(tmp_path / "c", "n" + VALUE) == 1


def agent():
    """torchrun itself, but its workers' store listens on the loopback interface alone."""
    from torch.distributed import TCPStore, run
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

    def on_loopback(_, address, port):
        listener = socket.create_server(("127.0.0.1", port))
        port = listener.getsockname()[1]
        return TCPStore(address, port, is_master=True, master_listen_fd=listener.detach())

    assert DynamicRendezvousHandler._create_tcp_store_server
    DynamicRendezvousHandler._create_tcp_store_server = on_loopback
    run.main(sys.argv[2:])


def worker(folder):
    import torch.distributed as dist

    attempt = int(os.path.exists(f"{folder}/failed"))
    # gloo would otherwise connect to the addresses that the last attempt left in the store.
    os.environ |= {"TORCH_GLOO_LAZY_INIT": "1", "GLOO_SOCKET_IFNAME": "lo"}
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    run = Checkpoint(w=np.zeros(99))
    manager = CheckpointManager(run, f"{folder}/run", 1, options=TOGETHER)
    manager.restore_or_initialize()
    run.w += 1
    manager.save()
    print("Saved", run.w[0], "at restart", os.environ["TORCHELASTIC_RESTART_COUNT"], flush=True)
    if attempt == 0 and dist.get_rank() == 1:
        os.mkdir(f"{folder}/failed")
        os._exit(1)
    time.sleep(120 if attempt == 0 else 2)  # The first time, its agent ends it.
    os._exit(0)


def test_two_torchrun_agents_resume_after_a_restart(tmp_path):
    [port] = free_ports(1)
    rendezvous = loopback_store(port, None, True)
    itself = ["-m", __name__]
    command = [sys.executable, *itself, "agent", "--nnodes=2", "--max-restarts=1", "--rdzv-id=x"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{rendezvous.port}"]
    command += ["--rdzv-conf=is_host=0", "--local-addr=127.0.0.1", *itself, tmp_path]
    agents = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in "ab"]
    try:
        lines = "".join(each.communicate(timeout=150)[0] for each in agents).splitlines()
    finally:
        for each in agents:
            each.terminate()
    # Only the agent whose worker failed counts a restart.
    assert sorted(line for line in lines if line.startswith("Saved 2")) == [
        "Saved 2.0 at restart 0",
        "Saved 2.0 at restart 1",
    ]
    assert checkpoint.load_variable(tmp_path / "run", "w" + VALUE)[0] == 2


if __name__ == "__main__":
    agent() if sys.argv[1] == "agent" else worker(sys.argv[1])
