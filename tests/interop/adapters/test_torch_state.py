"""State dicts as data, optimizers that hold more than torch's, devices, loaders and configs."""

import copy
import functools

import accelerate
import omegaconf
import pytest
import torch
import torch._lazy.ts_backend
import transformers
from hypothesis import strategies as st
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import checkpoint
from checkpoint import Checkpoint, CheckpointWarning, GlobalRandomState, UnsavableError
from tests import nestings
from tests.helpers import FIXTURES, Node, files, python
from tests.interop.adapters.test_devices import CUDA
from tests.interop.adapters.test_torch_oracle import exactly
from tests.interop.adapters.torch_cases import Run, small
from tests.release.peer_runs import make_torch_data

TENSORS = st.builds(
    lambda fill, shape, dtype: torch.full(shape, fill, dtype=dtype),
    st.integers(1, 9),
    st.sampled_from([(), (0,), (2,)]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64]),
)


@functools.cache
def start_lazy_backend():
    torch._lazy.ts_backend.init()


@pytest.fixture(params=["lazy", *CUDA])
def device(request):
    start_lazy_backend()
    return request.param


def trained(opt=torch.optim.Adam, steps=3):
    torch.manual_seed(steps)
    run = Run(small(), (3, 4), opt=opt)
    for _ in range(steps):
        run.step()
    return run


def next_steps(run):
    torch.manual_seed(9)
    for _ in range(4):
        run.step()
    return exactly(run.objects["model"].state_dict())


def test_nested_tensors_come_back_equal_unless_the_rule_names_them(prefix):
    nestings.check_generated(TENSORS, 300, prefix)


@pytest.mark.parametrize("saved", ["objects", "state dicts"])
@pytest.mark.parametrize("target", ["objects", "state dicts", "empty", "none"])
def test_state_dicts_and_objects(saved, target, prefix):
    def handed(run, how):
        kinds = {"objects": lambda x: x, "state dicts": lambda x: x.state_dict()}
        convert = (kinds | {"empty": lambda _: {}, "none": lambda _: None})[how]
        return Checkpoint(**{name: convert(each) for name, each in run.objects.items()})

    run, fresh = trained(), trained(steps=0)
    root = handed(fresh, target)
    handed(run, saved).write(prefix)
    # Slots do not make a state dict, and it is said.
    if saved == "objects" and target != "objects":
        kind, cause = {
            "state dicts": (CheckpointWarning, "has no value for opt/param_groups"),
            "empty": (CheckpointWarning, "opt/exp_avg .*the live objects have no place"),
            "none": (checkpoint.MismatchError, "opt: expected a value, found an object"),
        }[target]
        with pytest.raises(kind, match=cause):
            root.read(prefix)
        return
    root.read(prefix).assert_consumed()
    for name, each in fresh.objects.items() if target != "objects" else ():
        each.load_state_dict(getattr(root, name))
    assert next_steps(fresh) == next_steps(run)


def test_a_history_of_tensors(prefix):
    weight = nn.Parameter(torch.ones(1))
    Checkpoint(losses=[torch.tensor(1.0), torch.tensor(2.0)], best={"w": weight}).write(prefix)
    root, loss = Checkpoint(losses=[], best=None), torch.tensor(99.0)
    root.read(prefix).assert_consumed()
    root.losses.append(loss)
    assert exactly(root.losses) == exactly(list(torch.tensor([1.0, 2, 99])))
    assert type(root.best["w"]) is nn.Parameter and root.best["w"].requires_grad
    Checkpoint(s=Node(losses=root.losses, w=weight)).write(prefix)
    for state, message in (Node(losses=None), "s/losses "), (Node(losses=[]), "s/losses/0, "):
        state.w = weight
        with pytest.warns(CheckpointWarning, match=f"has {message}"):
            Checkpoint(s=state).read(prefix)
    with pytest.raises(checkpoint.MismatchError, match="s/losses/0 did not exist"):
        state.losses.append(loss)
    assert loss == 99


def test_a_state_dict_that_is_assigned_after_a_resume_does_not_revert_the_model(prefix):
    model = nn.Linear(1, 1)
    Checkpoint(m=model, best=model.state_dict()).write(prefix)
    (run := Checkpoint(m=model)).read(prefix)
    nn.init.constant_(model.weight, 7)
    with pytest.warns(CheckpointWarning, match="best did not exist"):
        run.best = model.state_dict()
    assert model.weight == 7


def test_a_list_that_the_release_wrote_is_named():
    root = make_torch_data(1)
    root.losses = []
    with pytest.warns(CheckpointWarning, match="has losses/0.*cannot fill an empty list"):
        root.read(FIXTURES / "release" / "0.1.0" / "torch-data")


class Lookahead(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.inner = torch.optim.Adam(self.param_groups, lr=0.1)
        self.fast_state, self.count, self.rank = self.inner.state, 0, 0
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def step(self, closure):
        loss = self.inner.step(closure)
        self.count += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.count % 2 == 0:
                fast.data.copy_(slow.lerp_(fast.data, 0.5))
        return loss


class WithMasterWeights(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.masters = [nn.Parameter(p.detach().double()) for p in self.param_groups[0]["params"]]
        self.inner = [torch.optim.Adam(self.masters, lr=0.1)]

    def step(self, closure):
        loss, pairs = (
            closure(),
            list(zip(self.masters, self.param_groups[0]["params"], strict=True)),
        )
        for master, p in pairs:
            master.grad = p.grad.double()
        self.inner[0].step()
        for master, p in pairs:
            p.data.copy_(master)
        return loss


@pytest.mark.parametrize("kind", [Lookahead, WithMasterWeights])
def test_an_optimizer_that_holds_another(kind, prefix):
    run, fresh = trained(kind), trained(kind, steps=0)
    fresh.objects["opt"].rank = 1
    Checkpoint(**fresh.objects).read(Checkpoint(**run.objects).write(prefix)).assert_consumed()
    assert next_steps(fresh) == next_steps(run) and fresh.objects["opt"].rank == 1


def test_what_an_optimizer_cannot_save_is_named(prefix):
    run = trained()
    opt = run.objects["opt"]
    opt.averages = {p: p.detach().clone() for p in run.objects["model"].parameters()}
    with pytest.raises(UnsavableError, match="keeps tensors in averages"):
        Checkpoint(**run.objects).write(prefix)
    Checkpoint(model=run.objects["model"], opt=opt.state_dict()).write(prefix)
    Checkpoint(model=run.objects["model"], opt=opt).read(prefix).assert_consumed()


def test_an_optimizers_state_dict_hooks_run(prefix):
    run, fresh, bare, told = trained(), trained(steps=0), trained(steps=0), []
    for each in run, fresh:
        opt = each.objects["opt"]
        opt.register_state_dict_post_hook(lambda _, state, n=each is run: state | {"extra": n})
        opt.register_load_state_dict_pre_hook(lambda _, state: told.append(state["extra"]))
    Checkpoint(**run.objects).write(prefix)
    expected = next_steps(run)
    Checkpoint(**fresh.objects).read(prefix).assert_consumed()
    Checkpoint(**bare.objects).read(prefix)
    assert next_steps(fresh) == next_steps(bare) == expected and told == [True]


def test_an_optimizer_with_hooks_reads_a_save_without(prefix):
    run, fresh = trained(), trained(steps=0)
    fresh.objects["opt"].register_state_dict_post_hook(lambda *_: None)
    with pytest.warns(CheckpointWarning, match="no value for opt/hooked_state"):
        Checkpoint(**fresh.objects).read(Checkpoint(**run.objects).write(prefix))
    assert next_steps(fresh) == next_steps(run)


def test_accelerates_wrappers_are_looked_through(tmp_path):
    accelerator, run, fresh = accelerate.Accelerator(cpu=True), trained(), trained(steps=0)
    plain = Checkpoint(**run.objects).write(tmp_path / "plain")
    prepared = dict(zip(run.objects, accelerator.prepare(*run.objects.values()), strict=True))
    assert files(Checkpoint(**prepared).write(tmp_path / "prepared")) == files(plain)
    fresh.objects["opt"] = accelerator.prepare(fresh.objects["opt"])
    Checkpoint(**fresh.objects).read(plain).assert_consumed()
    assert next_steps(fresh) == next_steps(run)
    loader = torch.utils.data.DataLoader(range(4))
    for each, advice in (
        (loader, "StatefulDataLoader"),
        (accelerator.prepare(loader), "use_stateful"),
    ):
        with pytest.raises(checkpoint.UnsavableError, match=f"^data: .*position.*{advice}"):
            Checkpoint(data=each).write(tmp_path / "loader")


class Shadow:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"shadow": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["shadow"]


def test_tensors_in_plain_data_follow_the_live_ones_or_else_their_saved_device(device, prefix):
    there = torch.ones(2).to(device)
    Checkpoint(a=Shadow(torch.ones(2)), b=Shadow(there), c=Shadow(there), d=[there]).write(prefix)
    root = Checkpoint(a=Shadow(there * 0), b=Shadow(torch.zeros(2)), c=Shadow(None), d=[])
    root.read(prefix).assert_consumed()
    tensors = [root.a.tensor, root.b.tensor, root.c.tensor, root.d[0]]
    assert [each.device.type for each in tensors] == [device, "cpu", device, device]
    assert all(each.cpu().tolist() == [1, 1] for each in tensors)
    elsewhere = "import checkpoint as c; r = c.Checkpoint(d=[]); r.read(%r); print(r.d)"
    done = python("-c", elsewhere % prefix, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.stdout.strip() == "[tensor([1., 1.])]"


@pytest.mark.parametrize(
    "kind",
    [torch.optim.Adam, functools.partial(torch.optim.Adam, fused=True), torch.optim.LBFGS],
    ids=["plain", "fused", "L-BFGS"],
)
def test_slots_land_where_torch_puts_them(kind, device, prefix):
    def devices(value):
        if isinstance(value, dict | list):
            return list(map(devices, value.values() if isinstance(value, dict) else value))
        return getattr(value, "device", None)

    def on_device():
        model = small().to(device)
        return {"model": model, "opt": getattr(kind, "func", kind)(model.parameters())}

    run, ours, theirs = trained(kind), on_device(), on_device()
    Checkpoint(**ours).read(Checkpoint(**run.objects).write(prefix)).assert_consumed()
    theirs["opt"].load_state_dict(copy.deepcopy(run.objects["opt"].state_dict()))
    ours, theirs = (each["opt"].state_dict()["state"][0] for each in (ours, theirs))
    assert {n: devices(v) for n, v in ours.items()} == {n: devices(v) for n, v in theirs.items()}


QUEUED_SEED = """
import torch, checkpoint
calls = []
if torch.cuda.is_available():
    saved = torch.Generator("cuda").manual_seed(7).get_state()
else:  # torch.cuda's own Python code runs, with only the driver's calls replaced.
    class Generator:
        def manual_seed(self, seed): calls.append("seed")
        def set_state(self, state): calls.append("state")
    torch.cuda.default_generators, torch.cuda._cudart = (Generator(),), object()
    torch.cuda._queued_calls.clear()
    torch.cuda.device_count = torch._C._cuda_getDeviceCount = lambda: 1
    torch._C._cuda_init = lambda: None
    saved = torch.zeros(16, dtype=torch.uint8)
state = checkpoint.GlobalRandomState().get_state() | {"cuda": [saved.numpy()]}
torch.manual_seed(0)
checkpoint.GlobalRandomState().set_state(state)
torch.cuda.init()
assert calls == ["seed", "state"] if calls else torch.equal(torch.cuda.get_rng_state(), saved)
"""


@pytest.mark.gpu
def test_cuda_generator_state_outlasts_a_queued_seed():
    python("-c", QUEUED_SEED)
    state = GlobalRandomState().get_state()
    saved = [torch.cuda.get_rng_state(i).numpy() for i in range(torch.cuda.device_count())]
    with pytest.warns(CheckpointWarning, match="CUDA devices was saved, and only"):
        GlobalRandomState().set_state(state | {"cuda": [*saved, None]})


@pytest.mark.parametrize("shuffle", ["global", "generator", "set_epoch"])
@pytest.mark.parametrize("stop", [1, 3, 4, 6])
def test_a_stateful_loader_and_dropout_resume_exactly(shuffle, stop, tmp_path):
    def train(folder, last):
        torch.manual_seed(0)
        model, rows = nn.Sequential(nn.Linear(4, 8), nn.Dropout()), torch.rand(8, 4)
        opt = torch.optim.Adam(model.parameters())
        sampler = torch.utils.data.DistributedSampler(rows, num_replicas=1, rank=0)
        order = {"sampler": sampler} if shuffle == "set_epoch" else {"shuffle": True}
        generator = torch.Generator().manual_seed(1) if shuffle == "generator" else None
        data = StatefulDataLoader(rows, 2, generator=generator, **order)
        run = Checkpoint(m=model, opt=opt, data=data, rng=GlobalRandomState(), step=0, epoch=0)
        manager = checkpoint.CheckpointManager(run, folder, 1)
        manager.restore_or_initialize()
        while True:
            sampler.set_epoch(run.epoch)
            for batch in data:
                opt.zero_grad()
                model(batch).square().sum().backward()
                opt.step()
                run.step += 1
                if run.step == last:
                    manager.save()
                    return exactly(model.state_dict())
            run.epoch += 1

    train(tmp_path / "stopped", stop)
    assert train(tmp_path / "stopped", 11) == train(tmp_path / "whole", 11)


def test_torchs_small_types(prefix):
    saved = {"dtype": torch.bfloat16, "device": torch.device("cuda:1"), "size": torch.Size([1, 2])}
    Checkpoint(x=saved, size=torch.Size([3]), top=torch.ones(2).max(0)).write(prefix)
    root = Checkpoint(x=None, size=torch.Size(), top=torch.zeros(2).max(0))
    root.read(prefix).assert_consumed()
    assert repr((root.x, root.size)) == repr((saved, torch.Size([3]))) and root.top.values == 1


def test_omegaconf_and_transformers_configs(prefix):
    create = omegaconf.OmegaConf.create
    saved = create({"lr": 0.1, "twice": "${lr}", "model": {"sizes": [1, {"a": 2}]}, "new": 1})
    gpt = transformers.GPT2Config(n_layer=3, dtype=torch.bfloat16)
    Checkpoint(
        cfg=saved, gpt=gpt, clip=transformers.CLIPConfig(text_config={"vocab_size": 9})
    ).write(prefix)
    live = create(
        {"lr": 0, "twice": 0, "model": {"sizes": []}}, flags={"struct": True, "readonly": True}
    )
    model, root = live.model, Checkpoint(cfg=live, gpt=transformers.GPT2Config())
    root.clip = transformers.CLIPConfig()
    root.read(prefix).assert_consumed()
    assert live == saved and live.twice == 0.1 and model.sizes[1].a == 2
    assert root.gpt.to_dict() == gpt.to_dict() and root.clip.text_config.vocab_size == 9
    (plain := Checkpoint(cfg=None, gpt={})).read(prefix)
    assert plain.cfg == omegaconf.OmegaConf.to_container(saved) and plain.gpt["n_layer"] == 3
