"""Training that is stopped and resumed: on the CPU with gloo, and on any CUDA device with NCCL."""

import os

import numpy as np
import pytest
import torch
from torch import nn

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, GlobalRandomState
from tests.helpers import python
from tests.interop.launching import launch, start_torch

CUDA = [pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()
each_device = pytest.mark.parametrize("device", ["cpu", *CUDA])


def new_run(device, seed, wrap=lambda model: model):
    # Otherwise two unbroken runs on CUDA need not agree either.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(seed)
    layers = nn.Linear(8, 300), nn.LayerNorm(300), nn.Dropout(0.5), nn.Linear(300, 300)
    model = wrap(nn.Sequential(*layers).to(device))
    opt = torch.optim.AdamW(model.parameters())
    return Checkpoint(model=model, opt=opt, rng=GlobalRandomState(), step=0)


def train(run, device, until, after_each=lambda: None):
    """Return the bytes of the weights at the end."""
    while run.step < until:
        run.opt.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = run.model(torch.rand(4, 8, device=device)).float().square().mean()
        loss.backward()
        run.opt.step()
        run.step += 1
        after_each()
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in run.model.parameters())
    return b"".join(p.detach().cpu().numpy().tobytes() for p in whole)


def stop_or_resume(folder, device, wrap=lambda model: model, rank=0, **options):
    """The first call saves at step 3 and trains on. The second resumes, and must end alike."""
    expected = f"{folder}/expected-{rank}.npy"
    is_resume = os.path.exists(expected)
    run = new_run(device, int(is_resume), wrap)
    torch.manual_seed(10 * is_resume + rank)
    chosen = CheckpointOptions(enable_async=True, **options)
    manager = CheckpointManager(run, f"{folder}/run", 1, options=chosen)
    assert bool(manager.restore_or_initialize()) == is_resume
    assert {p.device.type for p in run.model.parameters()} == {device}
    # The next steps change the weights on the device while the save is being written.
    weights = train(run, device, 6, lambda: run.step == 3 and manager.save())
    manager.sync()
    if is_resume:
        assert weights == np.load(expected).tobytes()
        print("identical")
    np.save(expected, np.frombuffer(weights, np.uint8))


@each_device
def test_a_background_save_resumes_bit_for_bit_in_a_new_process(device, tmp_path):
    program = f"from {__name__} import *; stop_or_resume({str(tmp_path)!r}, {device!r})"
    assert [python("-c", program).stdout.strip() for _ in range(2)] == ["", "identical"]


@each_device
def test_a_torch_file_keeps_the_device_for_both_libraries(device, tmp_path):
    state = nn.Linear(300, 300).to(device, torch.bfloat16).state_dict()
    checkpoint.save(state, tmp_path / "ours.pt")
    torch.save(state, tmp_path / "theirs.pt")
    for loaded in torch.load(tmp_path / "ours.pt"), checkpoint.load(tmp_path / "theirs.pt"):
        assert all(loaded[k].device == v.device and loaded[k].equal(v) for k, v in state.items())
    assert checkpoint.load(tmp_path / "ours.pt", map_location="cpu")["bias"].device.type == "cpu"


def on_each_rank(rank, size, port, folder, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if device == "cuda":
        torch.cuda.set_device(rank)
    start_torch(rank, size, port, "nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (size,))
    ways = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": lambda m: fully_shard(m, mesh=mesh)}
    for name, wrap in ways.items():
        os.makedirs(f"{folder}/{name}", exist_ok=True)
        stop_or_resume(f"{folder}/{name}", device, wrap, rank, process_group=True)


@each_device
def test_ddp_and_fsdp_resume_bit_for_bit(device, tmp_path):
    size = min(torch.cuda.device_count(), 2) if device == "cuda" else 2  # NCCL has a GPU a rank.
    for resumes in 0, 2:
        outputs = launch(on_each_rank, size, tmp_path, device)
        assert [output.count("identical") for output in outputs] == [resumes] * size
