"""A running job restores what torch.distributed.checkpoint saved with no common metadata."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from checkpoint import Checkpoint
from tests.interop.launching import launch
from tests.interop.make_distributed_fixtures import own_values, save, tensors


def blank(rank, size):
    model = {name: torch.zeros_like(each) for name, each in tensors(size).items()}
    own = {"seed": -1, "noise": torch.full([2], -1), "seen": torch.zeros(rank + 1)}
    return {"model": model, "own": own}


def local(values):
    values = {k: v.to_local() if hasattr(v, "to_local") else v for k, v in values.items()}
    return {k: v.tolist() if torch.is_tensor(v) else v for k, v in values.items()}


def two_ranks(rank, size, port, folder):
    save(rank, size, port, folder)
    ours, theirs = Checkpoint(**blank(rank, size), step=0), blank(rank, size)
    ours.read(f"{folder}/without-collectives").assert_consumed()
    dcp.load(theirs, checkpoint_id=f"{folder}/without-collectives")
    assert local(ours.model) == local(theirs["model"]) == local(tensors(size))
    assert local(ours.own) == local(theirs["own"]) == local(own_values(rank))
    model = blank(rank, size)["model"]
    Checkpoint(**model).read(f"{folder}/hugging-face").assert_consumed()
    assert local(model) == local(tensors(size))
    dist.barrier()


def test_each_rank_gets_its_slices_and_its_own_values(tmp_path):
    launch(two_ranks, 2, tmp_path)
