import copy

import grain
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import checkpoint
from checkpoint import Checkpoint, CheckpointOptions, MismatchError
from checkpoint.adapters.pytorch.torch_tensors import to_numpy
from tests.helpers import VALUE, Node, bits, files, python
from tests.interop.peer import tf_restore
from trackable import untracked

DTYPES = [
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "complex64",
    "int64",
    "uint16",
    "bool",
]


class Net(nn.Module):
    def __init__(self, note="new"):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.note = note

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)))

    def get_extra_state(self):
        return {"note": self.note, "scale": torch.ones((), dtype=torch.bfloat16)}

    def set_extra_state(self, state):
        self.note = state["note"]
        assert state["scale"].dtype is torch.bfloat16


def train(model, opt, steps=2):
    def loss():
        opt.zero_grad()
        value = model(torch.arange(4)).square().mean()
        value.backward()
        return value

    for _ in range(steps):
        opt.step(loss)


def same(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs if isinstance(a, torch.Tensor))


@pytest.mark.parametrize("name", DTYPES)
def test_tensors_of_any_stride_in_place_and_to_tensorflow(name, prefix):
    saved = (torch.arange(6.0).reshape(2, 3) % 3).to(getattr(torch, name)).T
    Checkpoint(m=Node(t=saved, zero=saved[0, 0])).write(prefix)
    assert bits(tf_restore(prefix, "m/t" + VALUE, name)) == bits(to_numpy(saved))
    target = Node(t=torch.zeros_like(saved), zero=torch.ones_like(saved[0, 0]))
    address = target.t.data_ptr()
    Checkpoint(m=target).read(prefix).assert_consumed()
    assert bits(to_numpy(target.t)) == bits(to_numpy(saved)) and target.t.data_ptr() == address
    view = checkpoint.save_util.serialize_graph_view(checkpoint.ObjectGraphView(target))
    assert view.tensors["t" + VALUE].ctypes.data == address


@pytest.mark.parametrize("background", [False, True])
def test_tensors_that_numpy_cannot_view_take_the_path_of_other_devices(background, prefix):
    root = Checkpoint(t=torch.tensor([1 + 2j]).conj())
    root.write(prefix, CheckpointOptions(enable_async=background))
    root.sync()
    target = torch.zeros(1, dtype=torch.complex64).conj()
    Checkpoint(t=target).read(prefix).assert_consumed()
    assert target.item() == checkpoint.load_variable(prefix, "t" + VALUE) == 1 - 2j


def test_a_pending_backward_pass_notices_a_restore(prefix):
    weight = torch.ones(1, requires_grad=True)
    loss = (weight * weight).sum()
    Checkpoint(w=weight).read(Checkpoint(w=torch.zeros(1)).write(prefix))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_modules_keys_and_wrappers(tmp_path):
    model = Net("saved")
    plain = Checkpoint(m=model).write(tmp_path / "plain")
    paths = {key.split("/.ATT")[0] for key, _ in checkpoint.list_variables(plain)[1:]}
    assert paths == {"m/" + key.replace(".", "/") for key in model.state_dict()} - {"m/head/weight"}
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        assert files(Checkpoint(m=wrapped).write(tmp_path / "wrapped")) == files(plain)
    finally:
        torch.distributed.destroy_process_group()
    fresh = Net()
    Checkpoint(m=torch.compile(fresh, backend="eager")).read(plain).assert_consumed()
    assert same(fresh, model) and fresh.note == "saved"


@pytest.mark.parametrize(
    "kind", ["Adam", "NAdam", "Adagrad", "Adafactor", "RMSprop", "SGD", "LBFGS"]
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_fresh_optimizer_continues_exactly(kind, device, prefix):
    def optimizer(model, lr):
        return getattr(torch.optim, kind)(
            model.parameters(), lr, **{"momentum": 0.9} if kind == "SGD" else {}
        )

    model = Net()
    train(model, opt := optimizer(model, 0.01))
    Checkpoint(m=model, opt=opt).write(prefix)
    with torch.device(device if kind != "Adagrad" else "cpu"):
        fresh = Net()
    fresh.cache = torch.zeros(1)  # No checkpoint has it.
    Checkpoint(m=fresh, opt=(fresh_opt := optimizer(fresh, 0.5))).read(prefix).assert_consumed()
    assert fresh.head.weight is fresh.embed.weight
    train(model, opt)
    train(fresh, fresh_opt)
    assert same(fresh, model)


def test_state_follows_reordered_and_frozen_parameters(prefix):
    model, fresh = Net(), Net()
    train(model, opt := torch.optim.Adam(model.parameters()))
    Checkpoint(m=model, opt=opt).write(prefix)
    other = torch.optim.Adam([fresh.norm.bias, fresh.norm.weight])
    with pytest.warns(checkpoint.CheckpointWarning, match=r"opt/exp_avg \(2 values\).* no place"):
        status = Checkpoint(m=fresh, opt=other).read(prefix).assert_existing_objects_matched()
    assert torch.equal(
        other.state[fresh.norm.bias]["exp_avg"], opt.state[model.norm.bias]["exp_avg"]
    )
    assert len(other.state) == 2 and "m/head/bias/.OPTIMIZER_SLOT/opt/step" in status.unused
    with pytest.raises(checkpoint.UnsavableError, match="opt: .*add the model"):
        Checkpoint(opt=opt).write(prefix)


def test_a_parameter_that_is_left_out_takes_its_moments_along(prefix):
    model, fresh = Net(), Net()
    train(model, opt := torch.optim.Adam(model.parameters()))
    Checkpoint(norm=model.norm, opt=opt, rest=untracked(model)).write(prefix)
    other = torch.optim.Adam(fresh.parameters())
    Checkpoint(norm=fresh.norm, opt=other, rest=untracked(fresh)).read(prefix).assert_consumed()
    assert len(other.state) == 2
    assert torch.equal(
        other.state[fresh.norm.bias]["exp_avg"], opt.state[model.norm.bias]["exp_avg"]
    )


def test_other_parameter_groups_change_nothing(prefix):
    model, fresh = Net("saved"), Net()
    train(model, opt := torch.optim.Adam(model.parameters()))
    Checkpoint(m=model, opt=opt).write(prefix)
    before, other = (
        copy.deepcopy(fresh),
        torch.optim.Adam([{"params": [p]} for p in fresh.parameters()]),
    )
    with pytest.raises(MismatchError, match="expected 4 parameter groups, found 1"):
        Checkpoint(m=fresh, opt=other).read(prefix)
    assert same(fresh, before) and fresh.note == "new" and not other.state


@pytest.mark.parametrize("name", ["model.safetensors", "model.npz"])
def test_a_module_reads_the_files_of_other_libraries(name, tmp_path):
    def make():
        return nn.Sequential(
            nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ModuleDict({"rnn": nn.GRU(3, 2)})
        )

    model, fresh, path = make(), make(), tmp_path / name
    model[:2](torch.rand(4, 2))
    if name.endswith("npz"):
        np.savez(path, **model.state_dict())
    else:
        safetensors.torch.save_file(model.state_dict(), path)
    Checkpoint(fresh).read(path).assert_consumed()
    assert same(fresh, model) and ("2.rnn.bias_hh_l0", [6]) in checkpoint.list_variables(path)
    assert bits(checkpoint.load_variable(path, "0.bias")) == bits(to_numpy(model[0].bias))


def test_lazy_modules(prefix):
    model, lazy = (
        nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)),
        nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()),
    )
    with pytest.raises(checkpoint.UnsavableError, match="m/0/weight: .*no data yet"):
        Checkpoint(m=lazy).write(prefix)
    Checkpoint(m=lazy).read(Checkpoint(m=model).write(prefix)).assert_consumed()
    x = torch.rand(4, 3)
    assert torch.equal(lazy(x), model(x))


def test_what_the_format_cannot_hold_is_refused():
    class Adding(nn.Module):
        def state_dict(self, **kwargs):
            return {"function": print}

    quantized = torch.quantize_per_tensor(torch.ones(1), 1, 0, torch.qint8)
    for value, cause in (
        (torch.eye(2).to_sparse(), "^m: .*cannot hold torch.sparse_coo"),
        (quantized, "^m: .*quantized tensor is saved only as part of its module"),
        (Adding(), "^m/function: .*cannot be saved"),
    ):
        with pytest.raises(checkpoint.UnsavableError, match=cause):
            Checkpoint(m=value).object_graph()


def test_schedulers_scalers_and_generators(prefix):
    def make():
        opt = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
        schedules = torch.optim.lr_scheduler
        parts = [schedules.LambdaLR(opt, lambda n: n / 2), schedules.MultiStepLR(opt, [2, 4])]
        return Checkpoint(
            opt=opt,
            sched=schedules.SequentialLR(opt, parts, [2]),
            plateau=schedules.ReduceLROnPlateau(opt),
            scaler=torch.amp.GradScaler("cpu", growth_interval=1),
            generator=torch.Generator().manual_seed(1),
            rng=checkpoint.GlobalRandomState(),
        )

    def advance(run):
        run.scaler.scale(run.opt.param_groups[0]["params"][0].sum()).backward()
        run.scaler.step(run.opt)
        run.scaler.update()
        run.sched.step()
        draws = torch.rand(1, generator=run.generator).item(), torch.rand(1).item()
        return run.opt.param_groups[0]["lr"], run.scaler.get_scale(), draws

    run, fresh = make(), make()
    for _ in range(3):
        advance(run)
    run.write(prefix)
    expected = [advance(run) for _ in range(4)]
    fresh.read(prefix).assert_consumed()
    assert [advance(fresh) for _ in range(4)] == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_data_loader(workers, prefix):
    def loader():
        start = {"multiprocessing_context": "spawn"} if workers else {}  # Forking JAX can hang.
        return StatefulDataLoader(range(20), 3, shuffle=True, num_workers=workers, **start)

    live, fresh = loader(), loader()
    batches = iter(live)
    next(batches)
    Checkpoint(data=live).write(prefix)
    Checkpoint(data=fresh).read(prefix).assert_consumed()
    assert [batch.tolist() for batch in fresh] == [batch.tolist() for batch in batches]


def test_a_grain_iterator(prefix):
    dataset = grain.MapDataset.range(20).shuffle(seed=1).to_iter_dataset()
    live, fresh = iter(dataset), iter(dataset)
    next(live)
    Checkpoint(data=fresh).read(Checkpoint(data=live).write(prefix)).assert_consumed()
    assert list(fresh) == list(live) != []


def test_settings_never_go_to_another_group_or_optimizer(prefix):
    layer = nn.Linear(2, 3)
    groups = [{"params": [layer.weight], "lr": 1}, {"params": [layer.bias], "lr": 2}]
    Checkpoint(opt=torch.optim.Adam(copy.copy(group) for group in groups)).write(prefix)
    for kind, order, message in (torch.optim.Adam, -1, "order"), (torch.optim.SGD, 1, "optimizer"):
        with pytest.raises(MismatchError, match=f"another {message}"):
            Checkpoint(opt=kind(copy.copy(group) for group in groups[::order])).read(prefix)


def test_an_inferred_cast_takes_the_slots_along(prefix):
    model, fresh = Net().double(), Net()
    train(model, opt := torch.optim.Adam(model.parameters()))
    Checkpoint(m=model, opt=opt).write(prefix)
    root = Checkpoint(m=fresh, opt=torch.optim.Adam(fresh.parameters()))
    root.read(prefix, recipe=checkpoint.analysis.Recipe().cast("m")).assert_consumed()
    assert root.opt.state[fresh.norm.bias]["exp_avg"].dtype is torch.float32


def test_the_global_generator_is_restored_before_torch_is_imported(prefix):
    Checkpoint(rng=checkpoint.GlobalRandomState()).write(prefix)
    program = (
        "import sys; from checkpoint import *\n"
        "Checkpoint(rng=GlobalRandomState()).read(sys.argv[1])\n"
        "import torch; print(torch.rand(1).item())"
    )
    assert float(python("-c", program, prefix).stdout) == torch.rand(1).item()
