"""torch and safetensors read what `save` and `convert` write, with no help from us."""

import collections
import dataclasses
import io
import os
import pathlib
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, GlobalRandomState, MismatchError
from checkpoint.analysis import Recipe
from tests.helpers import python
from tests.interop.formats.test_like_torch import FAST, nesting, through_torch
from tests.interop.ordinary_objects import KEPT, described, t

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore:.*(beta state|quantiz|prototype)")
WITHOUT_US = "import sys; sys.modules['checkpoint'] = sys.modules['trackable'] = None\n"
# Our file has their elements written out, or resolved, where torch's has a flag or a stride of 0.
WRITTEN_OUT = {"expanded", "conjugate", "negated view", "tensor and conjugate"}


def stock(value):
    """Return what torch's safe loader makes of our file."""
    checkpoint.save(value, file := io.BytesIO(), format="torch")
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def is_safe_for_torch(value):
    """Whatever libraries have been imported, which may allow more."""
    torch.save(value, file := io.BytesIO())
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        file.seek(0)
        return not torch.serialization.get_unsafe_globals_in_checkpoint(file)
    finally:
        torch.serialization.add_safe_globals(allowed)


@pytest.mark.parametrize("name", KEPT)
def test_torch_gives_what_it_would_from_its_own_file(name):
    loaded = stock(value := KEPT[name]())
    if is_safe_for_torch(value) and name not in WRITTEN_OUT:
        assert described(loaded) == described(through_torch(value))
    elif isinstance(value, torch.Tensor):
        assert type(loaded) in (torch.Tensor, nn.Parameter) and loaded.tolist() == value.tolist()


@pytest.mark.parametrize("format", ["torch", "safetensors", "npz"])
@pytest.mark.parametrize("seed", range(100, 130))
def test_nestings_come_back_from_every_container(format, seed, prefix):
    value = nesting(random.Random(seed), [])
    checkpoint.save(value, prefix, FAST, format=format)
    expected = described(through_torch(value))
    assert described(checkpoint.load(prefix)) == expected
    if format == "torch":
        assert type(torch.load(prefix, weights_only=True)).__module__ in ("builtins", "collections")


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float


def test_what_torch_would_refuse_is_the_nearest_value_that_it_takes():
    value = [Settings(0.1), pathlib.Path("a/b"), np.arange(2), np.float32(1), {Settings(1.0)}]
    settings, path, array, scalar, in_a_set = stock(value)
    assert (settings, path, scalar, in_a_set) == ({"rate": 0.1}, "a/b", 1.0, {(("rate", 1.0),)})
    assert torch.equal(array, torch.arange(2))


def test_views_keep_their_own_values_after_a_recipe(tmp_path):
    flat = t(4)
    checkpoint.save({"flat": flat, "part": flat[1:3]}, tmp_path / "a.pt")
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "same.pt")
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "b", recipe=Recipe().pad("part", 0, 3, 9))
    checkpoint.convert(tmp_path / "b", tmp_path / "b.pt")
    same, edited = torch.load(tmp_path / "same.pt"), torch.load(tmp_path / "b.pt")
    assert same["part"].data_ptr() == same["flat"][1:].data_ptr()
    assert (edited["flat"].tolist(), edited["part"].tolist()) == ([1, 2, 3, 4], [2, 3, 9])


@pytest.mark.parametrize(
    "held",
    [
        t(),
        nn.Linear(1, 1),
        Checkpoint(m=nn.Linear(1, 1)),
        [torch.float16],
        {"a": (torch.Size([1]),)},
    ],
)
def test_an_object_of_torchs_chooses_its_format(held, prefix):
    checkpoint.save({"held": held, "array": np.ones(1)}, prefix)
    assert list(torch.load(prefix)) == ["held", "array"]


TRAINING = """
import torch
from torch import nn

def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4)
    )
    model[4].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    # Neither the model's order, nor one that the shapes could tell.
    every = list(model.parameters())[::-1]
    opt = torch.optim.AdamW([{"params": every[1::2], "lr": 0.1}, {"params": every[::2]}])
    return model, opt, torch.optim.lr_scheduler.StepLR(opt, 2)

def train(model, opt, schedule, steps):
    for _ in range(steps):
        opt.zero_grad()
        model(torch.arange(4)).square().mean().backward()
        opt.step()
        schedule.step()
"""
RESUME = """
model, opt, schedule = build(1)
saved = torch.load(sys.argv[1], weights_only=True, mmap=True)
model.load_state_dict(saved["model"])
opt.load_state_dict(saved["opt"])
schedule.load_state_dict(saved["schedule"])
torch.set_rng_state(saved["rng"])
train(model, opt, schedule, 6 - saved["epoch"])
torch.save([model.state_dict(), opt.state_dict()], sys.argv[2])
"""


@pytest.mark.parametrize("way", ["convert", "save objects", "save state dicts"])
def test_stock_torch_resumes_bit_for_bit(way, tmp_path):
    exec(TRAINING, scope := {})
    model, opt, schedule = scope["build"](0)
    scope["train"](model, opt, schedule, 3)
    objects = {"model": model, "opt": opt, "schedule": schedule}
    states = {name: each.state_dict() for name, each in objects.items()}
    rest, path = {"rng": torch.default_generator, "epoch": 3}, tmp_path / "run.pt"
    if way == "convert":
        run = Checkpoint(**objects, **rest, others=GlobalRandomState())
        CheckpointManager(run, tmp_path / "run", 1).save()
        checkpoint.convert(tmp_path / "run", path)
    else:
        checkpoint.save((objects if way == "save objects" else states) | rest, path)
    theirs, ours = torch.load(path), checkpoint.load(path)
    for name, state in states.items():
        assert described(theirs[name]) == described(ours[name])
        assert list(theirs[name]) == list(state)
    scope["train"](model, opt, schedule, 3)
    python("-c", WITHOUT_US + TRAINING + RESUME, path, tmp_path / "end.pt")
    weights, moments = torch.load(tmp_path / "end.pt")
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(moments["state"], opt.state_dict()["state"], rtol=0, atol=0)
    assert moments["param_groups"] == opt.state_dict()["param_groups"]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.LBFGS])
@pytest.mark.parametrize("steps", [0, 2])
def test_an_optimizer_becomes_its_own_state_dict(kind, steps, tmp_path):
    model = nn.Linear(3, 3)
    opt = kind(model.parameters())

    def loss():
        (value := model(t()).square().sum()).backward()
        return value

    for _ in range(steps):
        opt.step(loss)
    prefix = Checkpoint(model=model, opt=opt).write(tmp_path / "run")
    checkpoint.convert(prefix, tmp_path / "run.pt", rename={"model": "net"})
    found, expected = torch.load(tmp_path / "run.pt")["opt"], opt.state_dict()
    assert found.keys() == expected.keys() and found["param_groups"] == expected["param_groups"]
    assert {n: {k: repr(v) for k, v in s.items()} for n, s in found["state"].items()} == {
        n: {k: repr(v) for k, v in s.items()} for n, s in expected["state"].items()
    }


def test_an_optimizers_numbers_follow_the_edits_or_are_not_given(tmp_path):
    def trained(layers):
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(layers)))
        model(t()).square().sum().backward()
        (opt := torch.optim.Adam(model.parameters())).step()
        return model, opt

    (model, opt), (smaller, its_opt) = trained(2), trained(1)
    prefix = Checkpoint(model=model, opt=opt).write(tmp_path / "run")
    checkpoint.convert(prefix, tmp_path / "less.pt", exclude="model/1")
    its_opt.load_state_dict(torch.load(tmp_path / "less.pt")["opt"])
    assert its_opt.state[smaller[0].bias]["exp_avg"].equal(opt.state[model[0].bias]["exp_avg"])
    swap = {"model/0": "model/1", "model/1": "model/0"}
    with pytest.warns(checkpoint.CheckpointWarning, match="lists the slots of opt by variable"):
        checkpoint.convert(prefix, tmp_path / "swapped.pt", rename=swap)
    with pytest.raises(KeyError, match="param_groups"):
        opt.load_state_dict(torch.load(tmp_path / "swapped.pt")["opt"])


def test_a_module_is_its_state_dict_in_safetensors_too(tmp_path):
    shared = nn.Linear(2, 2)
    model = nn.Sequential(shared, nn.Linear(2, 2), shared)
    model[1].weight = shared.weight
    path = checkpoint.save(model, tmp_path / "m.safetensors")
    for state in safetensors.torch.load_file(path), checkpoint.load(path):
        torch.testing.assert_close(dict(state), dict(model.state_dict()), rtol=0, atol=0)
        assert not any(tensor.requires_grad for tensor in state.values())


def test_safetensors_reads_a_state_dict_and_a_whole_run(tmp_path):
    exec(TRAINING, scope := {})
    model, opt, schedule = scope["build"](0)
    scope["train"](model, opt, schedule, 3)
    checkpoint.save(model.state_dict(), tmp_path / "model.safetensors")
    prefix = Checkpoint(model=model, opt=opt, schedule=schedule, epoch=3).write(tmp_path / "run")
    checkpoint.convert(prefix, tmp_path / "run.safetensors")
    program = """
from safetensors.torch import load_file
model = build(1)[0]
model.load_state_dict(load_file("model.safetensors"))
run = load_file("run.safetensors")
assert "epoch" not in run and run["model.1.weight.opt.step"] == 3
assert torch.equal(run["model.1.weight"], model[1].weight)
torch.save(model.state_dict(), "back.pt")
"""
    python("-c", WITHOUT_US + TRAINING + program, cwd=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "back.pt"), model.state_dict(), rtol=0, atol=0)
    fresh, its_opt, its_schedule = scope["build"](1)
    run = Checkpoint(model=fresh, opt=its_opt, schedule=its_schedule, epoch=0)
    run.read(tmp_path / "run.safetensors").assert_consumed()
    for each in (model, opt, schedule), (fresh, its_opt, its_schedule):
        torch.manual_seed(2)
        scope["train"](*each, 3)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_file_that_safetensors_has_written_again_with_our_metadata_is_its_own(tmp_path):
    path = checkpoint.save({"w": t(), "epoch": 3}, tmp_path / "m.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file({"w": -t()}, path, metadata)
    assert {name: array.tolist() for name, array in checkpoint.load(path).items()} == {
        "w": [-1, -2, -3]
    }


def test_a_zip_in_which_another_tool_has_replaced_the_pickle_is_torchs(tmp_path):
    checkpoint.save({"w": t(), "epoch": 3}, tmp_path / "old.pt")
    checkpoint.save({"w": t(), "epoch": 4}, tmp_path / "new.pt")
    with (
        zipfile.ZipFile(tmp_path / "old.pt") as old,
        zipfile.ZipFile(tmp_path / "new.pt") as new,
        zipfile.ZipFile(tmp_path / "edited.pt", "w") as edited,
    ):
        for name in old.namelist():
            edited.writestr(name, (new if name.endswith(".pkl") else old).read(name))
    assert checkpoint.load(tmp_path / "edited.pt")["epoch"] == 4


@pytest.mark.parametrize("writer", [checkpoint.save, torch.save])
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    "map_location",
    [
        None,
        "cpu",
        torch.device("meta"),
        {"cpu": "meta"},
        lambda storage, _: storage,
        lambda *_: None,
    ],
)
def test_load_stands_in_for_torch_load(writer, mmap, map_location, tmp_path):
    flat = t(6)
    value = collections.OrderedDict(flat=flat, part=flat[1::2], p=nn.Parameter(t()), step=3)
    writer(value, tmp_path / "m.pt")
    ours = checkpoint.load(tmp_path / "m.pt", map_location, mmap=mmap, weights_only=False)
    theirs = torch.load(tmp_path / "m.pt", map_location, mmap=mmap)
    assert repr(ours) == repr(theirs)
    if not theirs["flat"].is_meta:
        assert described(ours["p"]) == described(theirs["p"])
        ours["flat"].zero_()
        assert not ours["part"].any() and checkpoint.load(tmp_path / "m.pt")["flat"].all()
    assert type(checkpoint.load(tmp_path / "m.pt", framework="numpy")["flat"]) is np.ndarray


def test_a_mapped_load_copies_nothing(tmp_path):
    wide = torch.ones(1000, 1000)
    value = {"a": wide, "b": wide.T, "c": wide.bfloat16(), **dict(enumerate((wide + 1).chunk(2)))}
    torch.save(value, tmp_path / "theirs.pt")
    for path in tmp_path / "theirs.pt", checkpoint.save(value, tmp_path / "ours.pt"):
        loaded = checkpoint.load(path, mmap=True)
        lines = [line for line in open("/proc/self/maps") if line.rstrip().endswith(str(path))]  # noqa: SIM115
        [(start, stop)] = [[int(n, 16) for n in line.split()[0].split("-")] for line in lines]
        assert all(start <= tensor.data_ptr() < stop for tensor in loaded.values())


def test_a_device_that_is_not_there_is_named(tmp_path):
    checkpoint.save({"w": t()}, tmp_path / "m.pt")
    with pytest.raises(MismatchError, match="cannot load w: map_location='cuda:99' gives"):
        checkpoint.load(tmp_path / "m.pt", map_location="cuda:99")
    safetensors.torch.save_file({"w": t()}, tmp_path / "m.safetensors")
    with pytest.raises(checkpoint.UsageError, match="numpy arrays, which map_location cannot move"):
        checkpoint.load(tmp_path / "m.safetensors", map_location="meta")
    assert checkpoint.load(checkpoint.save(t().to_sparse(), tmp_path / "s.pt"), "meta").is_meta


def test_a_converted_file_gives_torchs_tensors_and_a_saved_one_its_own(tmp_path):
    checkpoint.convert(Checkpoint(w=np.ones(2)).write(tmp_path / "run"), tmp_path / "run.pt")
    assert type(checkpoint.load(tmp_path / "run.pt")["w"]) is torch.Tensor
    assert type(checkpoint.load(checkpoint.save(np.ones(2), tmp_path / "m.pt"))) is np.ndarray


@pytest.mark.skipif(not os.environ.get("CHECKPOINT_HUGE"), reason="needs 9 GB of memory and disk")
def test_a_zip_of_over_4_gib_and_over_65535_members(tmp_path):
    huge = torch.zeros((1 << 32) + 5, dtype=torch.uint8)
    huge[-1] = 7
    value = {"huge": huge, **{str(n): torch.tensor([n]) for n in range(66_000)}}
    path = checkpoint.save(value, tmp_path / "m.pt", FAST)
    del huge, value
    for loaded in torch.load(path, mmap=True), checkpoint.load(path, mmap=True):
        assert (loaded["huge"][-1], loaded["65999"], len(loaded)) == (7, 65_999, 66_001)
    assert torch.load(path)["huge"][-1] == 7
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
