"""Accelerate's prepared objects, crossed with their plain forms."""

import accelerate
import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import checkpoint
from checkpoint import Checkpoint, GlobalRandomState


def new_run(is_prepared, seed, loader=StatefulDataLoader, **loading):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.2))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data = loader(torch.rand(8, 2), batch_size=2, shuffle=loader is not StatefulDataLoader)
    objects = model, optimizer, scheduler, data
    if is_prepared:
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, **loading)
        objects = accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(*objects)
    torch.manual_seed(seed)
    named = dict(zip(["model", "optimizer", "scheduler", "data"], objects, strict=True))
    return Checkpoint(**named, random=GlobalRandomState(), step=0)


def train(run, until, folder=None):
    while run.step < until:
        for batch in run.data:
            run.optimizer.zero_grad()
            run.model(batch).square().sum().backward()
            run.optimizer.step()
            run.scheduler.step()
            run.step += 1
            if folder:
                run.write(folder / str(run.step))
    return nn.utils.parameters_to_vector(run.model.parameters()).tolist()


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True), (True, True)])
def test_prepared_and_plain_objects_cross_at_every_step(first, second, tmp_path):
    expected = train(new_run(first, 1), 12, tmp_path)
    for step in range(1, 9):
        resumed = new_run(second, 2)
        resumed.read(tmp_path / str(step)).assert_consumed()
        assert train(resumed, 12) == expected, step


def test_a_shuffled_loader_keeps_its_order_in_later_epochs(tmp_path):
    shuffled = {"loader": torch.utils.data.DataLoader, "use_seedable_sampler": True}
    expected = train(new_run(True, 1, **shuffled), 12, tmp_path)
    for step in range(1, 9):
        between, resumed = new_run(True, 2, **shuffled), new_run(True, 3, **shuffled)
        between.read(tmp_path / str(step))
        resumed.read(between.write(tmp_path / "again"))
        assert train(resumed, 12) == expected, step


def test_an_order_that_cannot_be_repeated_is_named(tmp_path):
    train(new_run(True, 1, torch.utils.data.DataLoader), 4, tmp_path)
    with pytest.warns(checkpoint.CheckpointWarning, match="new order.*use_seedable_sampler"):
        new_run(True, 1, torch.utils.data.DataLoader).read(tmp_path / "2")


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_a_group_that_was_added_during_the_run(as_state_dict, prefix):
    model = nn.Linear(2, 2)
    grown, fresh = (torch.optim.Adam([model.weight]) for _ in range(2))
    grown.add_param_group({"params": [model.bias], "lr": 0.5})
    Checkpoint(model=model, opt=grown.state_dict() if as_state_dict else grown).write(prefix)
    with pytest.raises(checkpoint.MismatchError, match="repeat its add_param_group calls before"):
        Checkpoint(model=model, opt=fresh).read(prefix)
    fresh.add_param_group({"params": [model.bias]})
    Checkpoint(model=model, opt=fresh).read(prefix)
    assert fresh.param_groups[1]["lr"] == 0.5
