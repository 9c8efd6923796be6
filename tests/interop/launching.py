"""Running a function of a module on several ranks, each a process of its own."""

import datetime
import importlib
import os
import socket
import subprocess
import sys

from tests.helpers import ROOT
from tests.interop.servers import free_ports


def launch(program, size, *arguments, codes=None):
    """Run `program(rank, size, port, *arguments)` on `size` ranks; return what each printed."""
    [port] = free_ports(1)
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", __name__, program.__module__, program.__name__]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([*command, *map(str, (r, size, port, *arguments))], env=env, **pipes)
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


def start_jax(rank, size, port):
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", None)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, size, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    return jax


if __name__ == "__main__":
    _, module, name, *arguments = sys.argv
    getattr(importlib.import_module(module), name)(*map(int, arguments[:3]), *arguments[3:])
    sys.stdout.flush()
    if "jax" not in sys.modules:
        os._exit(0)  # Without tearing down a group whose other members may be gone.
