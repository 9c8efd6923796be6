"""Killing the trainers' examples at random moments: `python -m` this, with a name and a count.

Each process is forked from one that has only imported the libraries, which takes most of the time.
"""

import collections
import contextlib
import importlib
import os
import pathlib
import random
import re
import signal
import sys
import tempfile
import time
import traceback

from tests.interop.servers import free_ports

TIMEOUT = 120


def stock_accelerate(folder):
    """What Accelerate's own examples do: a folder for each step, and the newest to resume from."""
    from examples import train_accelerate

    accelerator, objects = train_accelerate.prepare()
    step = max((int(each.name) for each in folder.iterdir()), default=0)
    if step:
        accelerator.load_state(folder / str(step))
    accelerator.wait_for_everyone()
    train_accelerate.train(
        accelerator, step, lambda n: accelerator.save_state(folder / str(n)), **objects
    )


def as_a_rank(example, stock, folder, rank, ranks, port):
    import torch

    from tests.interop.launching import start_torch

    torch.set_num_threads(1)
    if ranks > 1:
        start_torch(rank, ranks, port)
        numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(number) for name, number in numbers.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    if stock and "accelerate" in example.__name__:
        stock_accelerate(folder)
    else:
        example.main([str(folder), *["--stock"] * stock])


def run(example, stock, folder, kill_after=None):
    """Return the digest of the weights, or else None, and the time since the first save began."""
    ranks, [port] = 2 if "accelerate" in example.__name__ else 1, free_ports(1)
    with tempfile.TemporaryFile("w+") as log:
        children = []
        for rank in range(ranks):
            sys.stdout.flush()
            if not (child := os.fork()):
                try:
                    for stream in 1, 2:
                        os.dup2(log.fileno(), stream)
                    as_a_rank(example, stock, folder, rank, ranks, port)
                except BaseException:
                    traceback.print_exc()
                finally:
                    sys.stdout.flush()
                    os._exit(0)
            children.append(child)
        began, deadline = None, time.monotonic() + TIMEOUT
        while children and time.monotonic() < deadline:
            if began is None and any(folder.iterdir()):
                began = time.monotonic()
                deadline = deadline if kill_after is None else began + kill_after
            children = [child for child in children if not os.waitpid(child, os.WNOHANG)[0]]
            time.sleep(0.001)
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)
        log.seek(0)
        output = log.read()
    digests = set(re.findall("weights ([0-9a-f]{64})", output))
    return digests.pop() if len(digests) == 1 else None, time.monotonic() - (began or 0), output


@contextlib.contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield pathlib.Path(folder)


def main(name, count, stock):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", JAX_PLATFORMS="cpu")
    example, chance = importlib.import_module(f"examples.train_{name}"), random.Random(0)
    for module in "torch._dynamo", "torchdata.stateful_dataloader":
        importlib.import_module(module)
    with new_folder() as folder:  # The reference is always the framework's own run.
        expected, seconds, output = run(example, True, folder)
        assert expected, output
    if not stock:
        with new_folder() as folder:
            _, seconds, _ = run(example, False, folder)
    outcomes = collections.Counter()
    for _ in range(count):
        with new_folder() as folder:
            run(example, stock, folder, chance.uniform(0, 0.9 * seconds))
            digest, _, output = run(example, stock, folder)
        outcome = "identical" if digest == expected else "different" if digest else "failed"
        outcomes[outcome] += 1
        if outcome != "identical":
            print(output[-(300 if stock else 3000) :], file=sys.stderr)
    print(dict(outcomes))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), "--stock" in sys.argv)
