"""Have torch.distributed.checkpoint write tests/fixtures/distributed again, on three ranks.

Run `python -m tests.interop.make_distributed_fixtures`. torch 2.13 made the present files.
"""

import shutil

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.helpers import FIXTURES
from tests.interop.launching import launch, start_torch


def tensors(size):
    mesh, whole = init_device_mesh("cpu", (size,)), torch.arange(35.0).reshape(7, 5)
    return {
        "rows": distribute_tensor(whole, mesh, [Shard(0)]),
        "columns": distribute_tensor(whole.bfloat16(), mesh, [Shard(1)]),
        "short": distribute_tensor(torch.tensor([7]), mesh, [Shard(0)]),
        "copied": distribute_tensor(whole[0], mesh, [Replicate()]),
        "scalar": torch.tensor(0.5),
    }


def own_values(rank):
    return {"seed": rank, "noise": torch.full([2], rank), "seen": torch.ones(rank + 1)}


def save(rank, size, port, folder):
    dist = start_torch(rank, size, port)
    state = {"model": tensors(size), "step": 3, "own": own_values(rank)}
    dcp.save(state, checkpoint_id=f"{folder}/without-collectives", use_collectives=False)
    files = {name: 1 + (name == "rows") for name in state["model"]}
    writer = dcp.HuggingFaceStorageWriter(f"{folder}/hugging-face", files, save_distributed=True)
    dcp.save(state["model"], storage_writer=writer)
    dist.barrier()


if __name__ == "__main__":
    from tests.interop import make_distributed_fixtures as by_name

    shutil.rmtree(FIXTURES / "distributed", ignore_errors=True)
    launch(by_name.save, 3, "tests/fixtures/distributed")
