"""What torch.save and torch.distributed.checkpoint write, against what their own loaders give."""

import argparse
import ast
import collections
import dataclasses
import enum
import io
import os
import pathlib
import pickle
import re
import tarfile
import warnings
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import checkpoint
from checkpoint import Checkpoint
from tests.helpers import python
from tests.interop.launching import launch, start_torch

both_layouts = pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "legacy"])


def saved(value, path, as_zip=True, **how):
    torch.save(value, path, _use_new_zipfile_serialization=as_zip, **how)
    return path


def described(value):
    if isinstance(value, torch.Tensor):
        kind = type(value), value.dtype, value.shape, value.requires_grad
        data = value.dequantize() if value.is_quantized else value.detach().resolve_conj()
        return kind, data.resolve_neg().flatten().clone().view(torch.uint8).tolist()
    if isinstance(value, np.ndarray):
        return value.dtype.newbyteorder("="), value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), list(map(described, value))
    return type(value), value


def assert_loads_as_torch_does(path):
    theirs = torch.load(path, weights_only=False, map_location="cpu")
    ours = checkpoint.load(path, framework="torch")
    assert list(ours) == list(theirs)
    for name in ours:
        assert described(ours[name]) == described(theirs[name]), name


@both_layouts
@pytest.mark.parametrize("protocol", [2, 5])
def test_views_dtypes_and_plain_values(as_zip, protocol, tmp_path):
    base, waves = torch.arange(24.0).reshape(2, 3, 4), torch.randn(3, dtype=torch.cfloat)
    names = (
        "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
    )
    names += " uint16 uint32 uint64 float8_e5m2 float8_e4m3fn float8_e8m0fnu complex32" * as_zip
    with warnings.catch_warnings(action="ignore"):
        value = {
            "dtypes": {name: base[0].to(getattr(torch, name)) for name in names.split()},
            "views": [base, base[1], base.permute(2, 0, 1), base[:, ::2, 1:], base[0, 0, 1]],
            "odd": [
                torch.ones(1).expand(2, 3),
                torch.zeros(0, 3),
                waves.conj(),
                waves.clone().conj().imag,
            ],
            "learning": (nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)),
            "quantized": torch.quantize_per_tensor(base, 0.5, 1, torch.qint8),
            "numpy": [np.arange(6).reshape(2, 3).T, np.float32(2), np.ones(2, ">f8")],
            "random": np.random.RandomState(0).get_state(),
            "plain": [None, 2**80, b"\xff", {1, 2}, 1j, range(3), collections.deque([1], 2)],
            "config": [argparse.Namespace(a=1), pathlib.Path("a/b"), torch.half, base.shape],
            (1, "key"): collections.Counter("aab"),
        }
        assert_loads_as_torch_does(saved(value, tmp_path / "a", as_zip, pickle_protocol=protocol))
        del value[1, "key"]
        assert_loads_as_torch_does(saved(value, tmp_path / "b", as_zip, pickle_protocol=protocol))


def test_a_big_endian_file_with_cuda_tags(tmp_path):
    value = {"w": torch.arange(6.0).reshape(2, 3), "c": torch.tensor([1 + 2j], dtype=torch.cfloat)}
    with (
        zipfile.ZipFile(saved(value, tmp_path / "little")) as old,
        zipfile.ZipFile(tmp_path / "big", "w") as new,
    ):
        for name in old.namelist():
            data = b"big" if name.endswith("byteorder") else old.read(name)
            data = data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:7")
            new.writestr(
                name, np.frombuffer(data, "<f4").byteswap().tobytes() if "/data/" in name else data
            )
    assert_loads_as_torch_does(tmp_path / "big")
    live = Checkpoint(w=torch.zeros(2, 3))
    live.read(tmp_path / "big")
    assert torch.equal(live.w, value["w"])


def test_the_tar_files_of_the_first_releases(tmp_path):
    def integers(*values):
        return np.array(values, "<i8").tobytes()

    def pickles(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    storage = integers(6) + np.arange(6, dtype="<f4").tobytes()
    members = {
        "sys_info": pickles({}),
        "pickle": b"\x80\x02}X\1\0\0\0wX\1\0\0\0009Qs.",  # {"w": the persistent id "9"}
        "tensors": pickles(1, (9, 5, None)) + integers(2, 2, 2, 3, 1, 1),
        "storages": pickles(1, (5, "cpu", torch.FloatStorage)) + storage + pickles([]),
    }
    with tarfile.open(tmp_path / "old.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    with warnings.catch_warnings(action="ignore"):
        assert_loads_as_torch_does(tmp_path / "old.pth")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.head.weight = self.embed.weight
        self.register_buffer("cache", torch.rand(2), persistent=False)

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


@both_layouts
def test_a_whole_pickled_module(as_zip, tmp_path):
    model, fresh = Net(), Net()
    path = saved(model, tmp_path / "model.pkl", as_zip)
    Checkpoint(fresh).read(path).assert_consumed()
    assert described(fresh.state_dict()) == described(model.state_dict())
    assert checkpoint.load_variable(path, "_buffers/cache").tolist() == model.cache.tolist()
    with pytest.warns(checkpoint.CheckpointWarning, match="lacks _buffers/cache"):
        checkpoint.convert(path, tmp_path / "state.pt", "torch")
    assert Net().load_state_dict(torch.load(tmp_path / "state.pt")).missing_keys == []


def new_run(seed):
    torch.manual_seed(seed)
    model = Net()
    groups = [{"params": model.body.parameters(), "lr": 0.1}, {"params": model.head.parameters()}]
    opt = torch.optim.AdamW(groups, amsgrad=True)
    lr = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=20)
    return {"model": model, "opt": opt, "lr": lr, "rng": torch.default_generator}


def train(run, steps):
    for _ in range(steps):
        tokens = torch.randint(9, (8,))
        run["opt"].zero_grad()
        nn.functional.cross_entropy(run["model"](tokens), tokens).backward()
        run["opt"].step()
        run["lr"].step()
    return str(described(run["model"].state_dict())) + "\n"


@both_layouts
def test_a_run_of_torch_save_continues_bit_for_bit_in_a_new_process(as_zip, tmp_path):
    run = new_run(0)
    train(run, 5)
    states = {name: run[name].state_dict() for name in ("model", "opt", "lr")}
    path = saved({**states, "rng": torch.get_rng_state(), "step": 5}, tmp_path / "run.pt", as_zip)
    program = f"""
import sys
from {__name__} import *
warnings.simplefilter("error", checkpoint.CheckpointWarning)
run = new_run(1)
live = Checkpoint(**run, step=0)
live.read(sys.argv[1]).assert_consumed()
print(train(run, 10 - live.step), end="")
"""
    assert python("-c", program, path).stdout == train(run, 5)


def test_a_lightning_file_with_optimizer_state(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Linear(width, 1)

        def training_step(self, batch):
            return self.net(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer, model = lightning.Trainer(max_steps=2, accelerator="cpu", **quiet), Module()
    trainer.fit(model, torch.utils.data.DataLoader(torch.rand(4, 3)))
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert_loads_as_torch_does(path)
    fresh = Module()
    opt = fresh.configure_optimizers()
    Checkpoint(state_dict=fresh, optimizer_states=[opt]).read(path)
    assert described(opt.state_dict()) == described(trainer.optimizers[0].state_dict())
    written = checkpoint.convert(path, tmp_path / "w.safetensors", weights_only=True)
    assert list(written) == list(model.state_dict())


class Sort(enum.Enum):
    A, B = 1, 2


@dataclasses.dataclass
class Config:
    kind: Sort = Sort.A
    rate: float = 0.0


def test_pickled_configuration_restores_into_live_classes(tmp_path):
    live = Checkpoint(config=Config())
    live.read(saved({"config": Config(Sort.B, 0.5)}, tmp_path / "c.pt")).assert_consumed()
    assert live.config == Config(Sort.B, 0.5)


def normed(old):
    layer = nn.Conv1d(2, 3, 2)
    with warnings.catch_warnings(action="ignore"):
        wrap = nn.utils.weight_norm if old else nn.utils.parametrizations.weight_norm
        return nn.Sequential(wrap(layer), nn.Linear(3, 2))


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


@pytest.mark.parametrize("as_root", [True, False], ids=["root", "child"])
@pytest.mark.parametrize(
    ("make_saved", "make_live", "wrap"),
    [
        (Net, Net, lambda model: prefixed("module.", model)),
        (Net, Net, lambda model: prefixed("_orig_mod.module.", model)),
        (Net, Net, lambda model: {"state_dict": model.state_dict(), "epoch": 1}),
        (Net, Net, lambda model: {"state_dict": prefixed("net.", model), "epoch": 1}),
        (lambda: normed(True), lambda: normed(False), lambda model: prefixed("module.", model)),
        (lambda: normed(False), lambda: normed(True), lambda model: model.state_dict()),
    ],
    ids=["module", "compiled", "state_dict", "lightning", "old-norm", "new-norm"],
)
def test_the_proposed_rename_restores_everything(make_saved, make_live, wrap, as_root, tmp_path):
    model, fresh = make_saved(), make_live()
    path = saved(wrap(model), tmp_path / "m.pt")
    live = Checkpoint(fresh) if as_root else Checkpoint(model=fresh)
    with pytest.raises(checkpoint.MismatchError) as error:
        live.read(path, on_missing="raise")
    proposal = re.search(r"rename=(\{.*?\})", str(error.value))
    assert proposal, error.value
    live.read(path, rename=ast.literal_eval(proposal[1]), on_missing="raise", on_unused="ignore")
    assert described(list(fresh.parameters())) == described(list(model.parameters()))


def test_an_export_loads_with_weights_only_and_has_no_differences(prefix, tmp_path):
    run = new_run(0)
    train(run, 2)
    extras = {"step": 2, "config": Config(), "best": [np.float32(1), np.ones(2)], "none": None}
    Checkpoint(**run, **extras).write(prefix)
    checkpoint.convert(prefix, whole := tmp_path / "whole.pt", "torch")
    data = torch.load(whole, weights_only=True)
    assert described(data["model"]) == described(run["model"].state_dict())
    assert data["model"]["head.weight"] is data["model"]["embed.weight"]
    assert data["lr"] == run["lr"].state_dict() and data["config"] == {"kind": 1, "rate": 0.0}
    assert checkpoint.diff(prefix, whole) == checkpoint.diff(whole, prefix) == []
    Checkpoint(model=run["model"], opt=run["opt"]).write(prefix)
    for name, format in ("w.pt", "torch"), ("w.safetensors", None):
        checkpoint.convert(prefix, tmp_path / name, format, weights_only=True)
        assert checkpoint.diff(prefix, tmp_path / name, include="model") == []
    assert list(torch.load(tmp_path / "w.pt")) == list(run["model"].state_dict())
    with pytest.raises(checkpoint.CheckpointError, match="expected a checkpoint prefix, .safe"):
        checkpoint.convert(prefix, tmp_path / "x.onnx")


def test_save_and_load_in_the_place_of_torchs(prefix):
    run = new_run(0)
    train(run, 2)
    value = {name: run[name].state_dict() for name in ("model", "opt", "lr")}
    value |= {"numpy": np.random.get_state(), "rng": torch.get_rng_state(), "epoch": 1}
    loaded = checkpoint.load(checkpoint.save(value, prefix))
    assert described(loaded) == described(value)
    assert loaded["model"]["head.weight"] is loaded["model"]["embed.weight"]
    assert loaded["model"]._metadata == value["model"]._metadata
    assert type(checkpoint.load(prefix, framework="numpy")["rng"]) is np.ndarray
    assert checkpoint.load(prefix, framework="jax")["model"]["head.bias"].devices()
    like = Net()
    before = described(like.state_dict())
    copied = checkpoint.load(prefix, like={"model": like}, include="model")["model"]
    assert described(copied.state_dict()) == described(value["model"])
    assert described(like.state_dict()) == before


def sharded_run(size, seed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = fully_shard(
        nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7)), mesh=init_device_mesh("cpu", (size,))
    )
    return model, torch.optim.Adam(model.parameters())


def step_and_gather(model, opt):
    opt.zero_grad()
    model(torch.ones(2, 3)).square().sum().backward()
    opt.step()
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def two_ranks(rank, size, port, folder):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dist = start_torch(rank, size, port)
    model, opt = sharded_run(size, 0)
    step_and_gather(model, opt)
    state = {"model": model.state_dict(), "opt": opt.state_dict(), "step": 1}
    dcp.save(state, checkpoint_id=f"{folder}/step-1")
    expected = step_and_gather(model, opt)
    model, opt = sharded_run(size, 1)
    live = Checkpoint(model=model, opt=opt, step=0)
    live.read(folder).assert_consumed()
    assert live.step == 1 and described(step_and_gather(model, opt)) == described(expected)
    if rank == 0:
        dcp_to_torch_save(f"{folder}/step-1", f"{folder}/theirs")
    dist.barrier()


def test_a_distributed_checkpoint_of_two_ranks(tmp_path):
    launch(two_ranks, 2, tmp_path)
    assert len(list(tmp_path.glob("step-1/*.distcp"))) == 2
    assert checkpoint.diff(tmp_path / "step-1", tmp_path / "theirs") == []
    theirs = torch.load(tmp_path / "theirs")["model"]
    ours = checkpoint.load(tmp_path / "step-1" / "__1_0.distcp", framework="torch")["model"]
    assert described(dict(sorted(ours.items()))) == described(dict(sorted(theirs.items())))
    with checkpoint.load_checkpoint(tmp_path / "step-1") as reader:
        rows = reader.get_slice("model/1.weight", np.s_[2:6, 1])
    assert rows.tolist() == theirs["1.weight"][2:6, 1].tolist()


def test_a_scheduler_keeps_its_integer_keys_through_a_distributed_checkpoint(tmp_path):
    def scheduler(*milestones):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)

    state = {"lr": scheduler(2, 3).state_dict(), "by_class": {1: 0.5}}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    live = Checkpoint(lr=scheduler(9), by_class={1: 0.0})
    live.read(tmp_path).assert_consumed()
    assert live.lr.state_dict() == state["lr"] and live.by_class == {1: 0.5}


def test_weights_only_keeps_all_of_a_module(prefix, tmp_path):
    odd = nn.ModuleDict({"metrics": nn.Linear(1, 1)})
    odd.step_size = nn.Parameter(torch.tensor(1.0))
    odd.register_buffer("count", torch.tensor(2))
    for model in odd, nn.Sequential(nn.Linear(1, 1), nn.ReLU()):
        for path in Checkpoint(model).write(prefix), saved(model, tmp_path / "m.pt"):
            written = checkpoint.convert(path, tmp_path / "w.safetensors", weights_only=True)
            assert written.keys() == model.state_dict().keys()


def test_selecting_among_shared_tensors_and_numbered_items(tmp_path):
    state, heads = nn.Linear(1, 1).state_dict(), [torch.zeros(1), torch.ones(1)]
    path = saved(
        {"model": state, "ema": dict(state), "heads": heads, "by": dict(enumerate(heads))},
        tmp_path / "f",
    )
    assert list(checkpoint.load(path, include="ema")) == ["ema"]
    assert "ema" not in checkpoint.load(path, exclude="ema")
    assert checkpoint.load(path, include="by/1") == {"by": {1: 1}}
    assert list(checkpoint.convert(path, tmp_path / "e.npz", include="ema")) == [
        "ema/weight",
        "ema/bias",
    ]
    checkpoint.convert(path, tmp_path / "g", "torch", exclude="heads/0")
    assert torch.load(tmp_path / "g")["heads"] == [None, 1]


def test_averaging_saves_with_other_ties_and_other_best_lists(tmp_path):
    one, three = torch.ones(2), torch.full((2,), 3.0)
    first = {"a": one, "b": one, "callbacks": {"best": {"x.ckpt": torch.tensor(1.0)}}}
    second = {"a": three, "b": three + 2, "callbacks": {"best": {"y.ckpt": torch.tensor(2.0)}}}
    for each in first, second:
        each["pytorch-lightning_version"] = "2.5.0"
    checkpoint.average(
        [saved(first, tmp_path / "1"), saved(second, tmp_path / "2")], tmp_path / "m"
    )
    mean = checkpoint.load(tmp_path / "m")
    assert (mean["a"][0], mean["b"][0], mean["callbacks"]) == (2, 3, second["callbacks"])


def test_a_file_and_a_save_of_one_name_are_never_confused_in_silence(tmp_path):
    path = saved({"n": 1}, tmp_path / "best.pt")
    Checkpoint(n=2).write(path)
    os.utime(saved({"n": 3}, path), (2e9, 2e9))
    with pytest.raises(checkpoint.UsageError, match="best.pt is a newer checkpoint"):
        checkpoint.load(path)
    assert checkpoint.load(f"{path}.index") == {"n": 2}
    checkpoint.convert(f"{path}.index", path)
    assert torch.load(path) == {"n": 2} and os.listdir(tmp_path) == ["best.pt"]


def test_an_export_names_the_classes_that_it_cannot_keep(tmp_path):
    path = saved({"s": torch.nested.nested_tensor([torch.ones(1)])}, tmp_path / "f")
    with pytest.warns(checkpoint.CheckpointWarning, match="gets dicts for .*nested"):
        checkpoint.convert(path, tmp_path / "g", "torch")
