"""Accelerate's prepared objects, crossed with their plain forms."""

import itertools

import accelerate
import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import checkpoint
from checkpoint import Checkpoint, GlobalRandomState
from checkpoint.data import Dataset
from tests.helpers import python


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


def with_random_sampler(seed, workers=0, generator=False, **loading):
    torch.manual_seed(seed)
    sampler = torch.utils.data.RandomSampler(range(12))
    sampler.generator = torch.Generator().manual_seed(seed) if generator else None
    data = StatefulDataLoader(range(12), 3, sampler=sampler, num_workers=workers)
    if loading:
        config = accelerate.DataLoaderConfiguration(**loading)
        data = accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(data)
    return Checkpoint(data=data, random=GlobalRandomState())


def samples(batches):
    return torch.cat(list(batches)).tolist()


@pytest.mark.parametrize("settings", [{}, {"generator": True}, {"workers": 1}])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_an_order_that_cannot_be_repeated_is_refused_in_an_epoch(is_prepared, settings, tmp_path):
    settings = settings | ({"use_stateful_dataloader": True} if is_prepared else {})
    run, resumed = with_random_sampler(1, **settings), with_random_sampler(2, **settings)
    next(batches := iter(run.data))
    way_out = "use_seedable_sampler" if is_prepared else "shuffle=True"
    with pytest.raises(checkpoint.UnsavableError, match=f"data: .*cannot repeat.*{way_out}"):
        run.write(tmp_path / "a")
    assert not list(tmp_path.iterdir())
    samples(batches)
    run.write(tmp_path / "a")
    expected = samples(run.data)
    resumed.read(tmp_path / "a")
    assert samples(resumed.data) == expected


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_seedable_sampler_keeps_its_order_under_another_seed(workers, has_generator, tmp_path):
    def prepared(seed, is_reset=True):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed) if has_generator else None
        data = torch.utils.data.DataLoader(
            range(17), 3, shuffle=True, num_workers=workers, generator=generator
        )
        config = accelerate.DataLoaderConfiguration(
            use_stateful_dataloader=True, use_seedable_sampler=True
        )
        data = accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(data)
        if workers and is_reset:
            data.load_state_dict({})
        return Checkpoint(data=data)

    if workers:
        run = prepared(1, is_reset=False)
        next(iter(run.data))
        with pytest.raises(checkpoint.UnsavableError, match=r"first epoch.*load_state_dict"):
            run.write(tmp_path / "a")
    run, batches = prepared(1), []
    for batch in itertools.chain(run.data, run.data):
        batches.append(batch)
        run.write(tmp_path / str(len(batches)))
    for step in 1, 5, 8:
        (resumed := prepared(2)).read(tmp_path / str(step))
        rest = itertools.chain(resumed.data, resumed.data)
        for expected in batches[step:]:
            assert torch.equal(next(rest), expected)
            resumed.write(tmp_path / "again")


def test_a_prepared_loader_is_known_before_any_object_of_torch_is_met(tmp_path):
    program = """
import accelerate, checkpoint, pytest, torch
data = accelerate.Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(4)))
with pytest.raises(checkpoint.UnsavableError, match="does not know its position"):
    checkpoint.Checkpoint(data=data).write("a")
"""
    python("-c", program, cwd=tmp_path)


def test_a_sharded_loader_with_torchdatas_sampler_resumes_only_between_epochs(prefix):
    def sharded(seed):
        torch.manual_seed(seed)
        data = StatefulDataLoader(range(12), 2, shuffle=True)
        settings = {"num_processes": 2, "process_index": 1, "use_stateful_dataloader": True}
        return Checkpoint(data=accelerate.data_loader.prepare_data_loader(data, **settings))

    run, resumed = sharded(1), sharded(2)
    next(batches := iter(run.data))
    with pytest.raises(checkpoint.UnsavableError, match="cannot repeat.*stock DataLoader"):
        run.write(prefix)
    samples(batches)
    resumed.read(run.write(prefix))
    assert samples(resumed.data) == samples(run.data)


def test_a_file_that_lacks_the_order_still_opens(prefix):
    run = with_random_sampler(1, use_stateful_dataloader=True)
    next(batches := iter(run.data))
    torch.save({"data": run.data.state_dict()}, prefix)
    resumed = Checkpoint(data=with_random_sampler(1, use_stateful_dataloader=True).data)
    with pytest.warns(checkpoint.CheckpointWarning, match="new order.*use_seedable_sampler"):
        resumed.read(prefix)
    assert len(samples(resumed.data)) == len(samples(batches)) == 9


def test_a_mapped_function_that_draws_from_torch_needs_the_global_state(prefix):
    def seeded(n):
        return torch.rand(1, generator=torch.Generator().manual_seed(int(n)))

    Checkpoint(data=iter(Dataset.range(3).map(seeded))).write(prefix)
    data = iter(Dataset.range(3).map(lambda n: torch.randn(1)))
    with pytest.raises(checkpoint.UnsavableError, match="Add GlobalRandomState"):
        Checkpoint(data=data).write(prefix)
    (run := Checkpoint(data=data, random=GlobalRandomState())).write(prefix)
    expected = samples(data)
    run.read(prefix)
    assert samples(data) == expected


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
