"""Running a function of a module on several ranks, each a process of its own."""

import contextlib
import datetime
import importlib
import os
import socket
import subprocess
import sys
import tempfile

from tests.helpers import ROOT
from tests.interop.servers import free_ports

TIMEOUT = datetime.timedelta(seconds=120)


def launch(program, size, *arguments, codes=None):
    """Run `program(rank, size, port, *arguments)` on `size` ranks; return what each printed."""
    [port] = free_ports(1)
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    env["NCCL_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-m", __name__, program.__module__, program.__name__]
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(size)]
        ranks = []
        for number, log in enumerate(logs):
            own = [*command, *map(str, (number, size, port, *arguments))]
            ranks.append(subprocess.Popen(own, env=env, stdout=log, stderr=log))
            stack.callback(ranks[-1].kill)
        with contextlib.suppress(subprocess.TimeoutExpired):  # The outputs tell more.
            for rank in ranks:
                rank.wait(240)
        for log in logs:
            log.seek(0)
        outputs = [log.read() for log in logs]
    assert [rank.returncode for rank in ranks] == (codes or [0] * size), "\n".join(outputs)
    return outputs


def loopback_store(port, size, is_host):
    from torch.distributed import TCPStore

    # Left to itself, it would listen on every interface.
    own = (
        {"master_listen_fd": socket.create_server(("127.0.0.1", port)).detach()} if is_host else {}
    )
    return TCPStore("127.0.0.1", port, size, is_host, TIMEOUT, **own)


def start_torch(rank, size, port, backend="gloo"):
    import torch.distributed as dist

    store = loopback_store(port, size, rank == 0)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    return dist


def start_jax(rank, size, port, **settings):
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", None)
    address = f"127.0.0.1:{port}"
    settings |= {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, size, rank, **settings)
    return jax


if __name__ == "__main__":
    _, module, name, *arguments = sys.argv
    getattr(importlib.import_module(module), name)(*map(int, arguments[:3]), *arguments[3:])
    sys.stdout.flush()
    if "jax" not in sys.modules:
        os._exit(0)  # Without tearing down a group whose other members may be gone.


@contextlib.contextmanager
def as_the_only_rank():
    """Yield the environment that torchrun would give one rank."""
    store = loopback_store(*free_ports(1), 1, True)
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    yield address | {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
