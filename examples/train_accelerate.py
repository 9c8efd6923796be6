"""Accelerate's prepared objects in a Checkpoint. Stop it at any moment and run it again."""

import argparse
import hashlib

import accelerate
import torch
from torch import nn

from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, GlobalRandomState, PerRank

STEPS = 12


def prepare():
    """Return the accelerator, and the objects that it has prepared by their names."""
    loading = accelerate.DataLoaderConfiguration(
        use_stateful_dataloader=True, use_seedable_sampler=True
    )
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=loading)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 1024), nn.Dropout(0.1), nn.Linear(1024, 1024), nn.Linear(1024, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    data = torch.utils.data.DataLoader(torch.rand(32, 8), batch_size=4, shuffle=True)
    prepared = accelerator.prepare(model, optimizer, scheduler, data)
    torch.manual_seed(1 + accelerator.process_index)
    return accelerator, dict(
        zip(["model", "optimizer", "scheduler", "data"], prepared, strict=True)
    )


def train(accelerator, step, save, model, optimizer, scheduler, data):
    while step < STEPS:
        for batch in data:
            optimizer.zero_grad()
            accelerator.backward((model(batch)[:, 0] - batch.sum(1)).square().mean())
            optimizer.step()
            scheduler.step()
            save(step := step + 1)
            if step == STEPS:
                break
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print("weights", hashlib.sha256(weights).hexdigest())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    accelerator, objects = prepare()
    run = Checkpoint(**objects, random=PerRank(GlobalRandomState()), step=0)
    options = CheckpointOptions(enable_async=True, process_group=accelerator.num_processes > 1)
    manager = CheckpointManager(run, parser.parse_args(arguments).folder, 2, options=options)
    manager.restore_or_initialize()

    def save(step):
        run.step = step
        manager.save()

    train(accelerator, run.step, save, **objects)
    manager.sync()


if __name__ == "__main__":
    main()
