"""A PyTorch run that resumes bit for bit: `python train_torch.py FOLDER`, kill it, run it again."""

import sys

import numpy as np
import torch
from torch import nn

from checkpoint import Checkpoint, CheckpointManager, GlobalRandomState
from checkpoint.data import Dataset

torch.manual_seed(0)
x = np.random.default_rng(0).normal(size=(100, 8)).astype(np.float32)
batches = Dataset.from_arrays((x, np.sin(x[:, :1]))).shuffle(seed=1).batch(16).repeat().iterator()

model = nn.Sequential(
    nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 1)
)
opt = torch.optim.Adam(model.parameters(), 0.01)
sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 30)

run = Checkpoint(model=model, opt=opt, sched=sched, data=batches, rng=GlobalRandomState(), step=0)
manager = CheckpointManager(run, sys.argv[1], max_to_keep=2)
manager.restore_or_initialize()

while run.step < 30:
    inputs, targets = map(torch.from_numpy, next(batches))
    loss = nn.functional.mse_loss(model(inputs), targets)
    opt.zero_grad()
    loss.backward()
    opt.step()
    sched.step()
    run.step += 1
    print(f"step {run.step}: loss {loss.item():.4f}", flush=True)
    if run.step % 5 == 0:
        manager.save()
