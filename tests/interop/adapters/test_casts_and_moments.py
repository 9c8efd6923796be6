"""Other float types, other shapes and earlier saves, each beside torch's own `load_state_dict`."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn

import checkpoint
from checkpoint import Checkpoint, CheckpointOptions, MismatchError
from checkpoint.analysis import Recipe

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def make(dtype=torch.float32, hooked=False, kind=torch.optim.Adam, size=3):
    model = nn.Sequential(nn.Linear(4, size), nn.BatchNorm1d(size)).to(dtype)
    if hooked:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    return Checkpoint(model=model, opt=kind(model.parameters()))


def step(run):
    for parameter in run.model.parameters():
        parameter.grad = torch.rand_like(parameter) + 1
    run.opt.step()
    return run


def state(run):
    return copy.deepcopy({"model": run.model.state_dict(), "opt": run.opt.state_dict()["state"]})


def assert_same(ours, theirs):
    torch.testing.assert_close(state(ours), state(theirs), rtol=0, atol=0)


def loaded(peer, saved):
    peer.model.load_state_dict(saved.model.state_dict())
    peer.opt.load_state_dict(copy.deepcopy(saved.opt.state_dict()))
    return peer


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_a_module_and_its_moments_are_cast_as_torch_casts(old, new, hooked, prefix):
    saved = step(make(old, kind=torch.optim.NAdam))
    with torch.no_grad():  # These round otherwise when they do not go by way of float32.
        saved.model[0].bias[:2] = torch.tensor([2**-11, 2**-8], dtype=torch.float64) + 1 + 2**-40
    saved.write(prefix)
    live = make(new, hooked, torch.optim.NAdam)
    status = live.read(prefix).assert_consumed()
    assert_same(live, loaded(make(new, hooked, torch.optim.NAdam), saved))
    names = [f"model/{name.replace('.', '/')}" for name in state(live)["model"]]
    assert sorted(p for p in status.cast if "SLOT" not in p) == sorted(names[:-1])
    assert "model/0/bias/.OPTIMIZER_SLOT/opt/exp_avg" in status.cast
    assert set(status.cast) < set(status.restored)
    step(live).read(prefix).assert_consumed()  # Now the moments exist.
    assert_same(live, loaded(make(new, hooked, torch.optim.NAdam), saved))


def test_only_floats_in_modules_are_cast(prefix):
    Checkpoint(model=nn.Linear(1, 1), bare=torch.ones(1)).write(prefix)
    with pytest.raises(MismatchError, match=r"bare: expected float64\[1\], found float32"):
        Checkpoint(bare=torch.ones(1).double()).read(prefix)
    model = nn.Module()
    model.register_buffer("bias", torch.zeros(1, dtype=torch.int32))
    with pytest.raises(MismatchError, match="expected int32"):
        Checkpoint(model=model).read(prefix)
    with torch.device("meta"):
        model = nn.Linear(1, 1).half()
    assert Checkpoint(model=model).read(prefix).cast == ["model/weight", "model/bias"]
    assert model.weight.dtype == torch.float16 and not model.weight.is_meta


@pytest.mark.parametrize("verify_first", [True, False])
@pytest.mark.parametrize("where", ["weight", "hooked", "moment", "state dict"])
def test_a_cast_that_overflows_is_refused(where, verify_first, prefix):
    saved, live = step(make()), step(make(torch.float16, where == "hooked"))
    weight = saved.model[1].weight
    tensor = weight if where in ("weight", "hooked") else saved.opt.state[weight]["exp_avg_sq"]
    tensor.data[:2] = torch.tensor([1e6, torch.inf])
    opt = saved.opt.state_dict() if where == "state dict" else saved.opt
    Checkpoint(model=saved.model, opt=opt).write(prefix)
    before = state(live)
    with pytest.raises(MismatchError, match="float16 can hold, found 1 "):
        live.read(prefix, CheckpointOptions(verify_first=verify_first))
    torch.testing.assert_close(state(live), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("hooked", "how"),
    [
        (False, {}),
        (True, {}),
        (False, {"exclude": "weight_scale"}),
        (True, {"exclude": "weight_scale"}),
        (False, {"recipe": Recipe().cast("weight")}),
        (False, {"recipe": Recipe().cast("weight", "float32")}),
    ],
)
def test_scaled_float8_is_not_widened_without_its_scale(hooked, how, prefix):
    small = torch.full((1, 2), 256.0).to(torch.float8_e4m3fn)
    checkpoint.save({"weight": small, "weight_scale": torch.tensor(1 / 512)}, prefix)
    model = nn.Linear(2, 1, bias=False)
    if hooked:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(MismatchError, match="float8_e4m3fn beside weight_scale"):
        Checkpoint(model).read(prefix, **how)
    assert model.weight.max() < 1
    Checkpoint(model).read(prefix, recipe=Recipe().drop("weight_scale"))
    assert model.weight.tolist() == [[256, 256]]


def test_a_hook_may_apply_the_scale_and_a_conversion_keeps_both(prefix):
    small = torch.full((1, 2), 256.0).to(torch.float8_e4m3fn)
    stored = {"weight": small, "weight_scale": torch.tensor([1 / 512])}
    checkpoint.save(stored, prefix)

    def dequantize(module, state, *_):
        state["weight"] = state["weight"].float() * state.pop("weight_scale", 1)

    model = nn.Linear(2, 1, bias=False)
    model.register_load_state_dict_pre_hook(dequantize)
    Checkpoint(model).read(prefix)
    assert model.weight.tolist() == [[0.5, 0.5]]
    checkpoint.convert(prefix, prefix + "-wide", dtype="bfloat16")
    found = checkpoint.load(prefix + "-wide")
    assert {k: v.dtype for k, v in found.items()} == {k: v.dtype for k, v in stored.items()}


def test_going_back_clears_the_moments_made_since(prefix):
    run = make()
    run.model[0].bias.grad = torch.ones(3)
    run.opt.step()
    peer = loaded(make(), run)
    run.write(prefix)
    step(run).check(prefix)
    assert len(run.opt.state) == 4
    run.read(prefix, exclude="opt")
    assert len(run.opt.state) == 4
    run.read(prefix, exclude="model/1")
    assert len(run.opt.state) == 3
    run.read(prefix, on_missing="raise").assert_consumed()
    assert_same(run, peer)


class OwnAdam(torch.optim.Adam):
    def state_dict(self):
        return super().state_dict()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adafactor, OwnAdam])
def test_a_state_dict_must_have_the_shapes_of_its_parameters(kind, prefix):
    saved, live = step(make(kind=kind)), make(kind=kind)
    checkpoint.save({"model": saved.model.state_dict(), "opt": saved.opt.state_dict()}, prefix)
    live.read(prefix).assert_consumed()
    assert_same(live, saved)
    live.opt = kind(list(live.model.parameters())[::-1])
    with pytest.raises(MismatchError, match="of parameter .: expected|another order"):
        live.read(prefix)
    assert not live.opt.state


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adafactor])
def test_slots_of_a_variable_of_another_shape_are_refused(kind, prefix):
    saved, live = step(make(kind=kind)), make(kind=kind)
    live.read(saved.write(prefix)).assert_consumed()
    assert_same(live, saved)
    with pytest.raises(MismatchError, match=r"for a variable of \[5, 4\]"):
        make(kind=kind, size=5).read(prefix, include="opt")


def test_factored_moments_that_a_recipe_cannot_pad_are_refused(prefix):
    step(make(kind=torch.optim.Adafactor)).write(prefix)
    live, recipe = make(kind=torch.optim.Adafactor, size=5), Recipe()
    for name in "weight", "bias", "running_*":
        recipe = recipe.pad(f"model/*/{name}")
    with pytest.raises(MismatchError, match=r"row_var: expected a slot for a variable of \[5, 4\]"):
        live.read(prefix, recipe=recipe)
    live.read(prefix, recipe=recipe, exclude="opt").assert_consumed()


@pytest.mark.parametrize("names", [["*"], ["embed", "head"], ["head", "embed"]])
def test_padding_a_tied_weight_pads_its_moments(names, prefix):
    def tied(words):
        model = nn.ModuleDict({"embed": nn.Embedding(words, 2), "head": nn.Linear(2, words, False)})
        model.head.weight = model.embed.weight
        return Checkpoint(model=model, opt=torch.optim.Adam(model.parameters()))

    saved, live, recipe = step(tied(4)), tied(6), Recipe()
    for name in names:
        recipe = recipe.pad(f"model/{name}/weight")
    live.read(saved.write(prefix), recipe=recipe).assert_consumed()
    for name, slot in state(saved)["opt"][0].items():
        expected = slot if name == "step" else torch.cat([slot, torch.zeros(2, 2)])
        assert torch.equal(state(live)["opt"][0][name], expected)


def test_a_module_may_override_and_wrap_methods_as_torchrls_losses_do(prefix):
    class Loss(nn.Linear):
        def named_parameters(self, prefix="", recurse=True):
            yield "weight", self.weight

        @functools.wraps(nn.Module.state_dict)
        def state_dict(self, **keywords):
            if not hasattr(self, "target"):
                self.register_buffer("target", torch.rand(()))
            return super().state_dict(**keywords)

    saved, live = Loss(2, 2), Loss(2, 2)
    Checkpoint(loss=live).read(Checkpoint(loss=saved).write(prefix)).assert_consumed()
    torch.testing.assert_close(live.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*has separate values")
@pytest.mark.parametrize("names", itertools.permutations(["deep", "flat", "other"]))
@pytest.mark.parametrize("form", ["ours", "torch", "safetensors"])
def test_a_tied_weight_takes_the_value_that_torch_gives_it(names, form, tmp_path):
    def net(is_tied):
        layers = [nn.Linear(2, 2) for _ in names]
        for layer in layers if is_tied else ():
            layer.weight = layers[0].weight
        parts = {"deep": nn.Sequential(layers[0]), "flat": layers[1], "other": layers[2]}
        return nn.ModuleDict({name: parts[name] for name in names})

    saved, peer, ours = net(False), net(True), net(True)
    peer.load_state_dict(saved.state_dict())
    path = Checkpoint(saved).write(tmp_path / "ours")
    if form != "ours":
        checkpoint.convert(path, path := tmp_path / f"converted.{form}", format=form)
    Checkpoint(ours).read(path, on_unused="ignore")
    torch.testing.assert_close(ours.state_dict(), peer.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("sign", ["moments", "hooked moments", "gradient", "plain SGD"])
def test_trainable_only_keeps_a_layer_that_was_trained_and_then_frozen(sign, prefix):
    run = make(kind=torch.optim.SGD if sign == "plain SGD" else torch.optim.Adam)
    if sign == "hooked moments":
        run.opt.register_state_dict_post_hook(lambda _, state: state)
    step(run).model.requires_grad_(False)
    if sign == "gradient":
        del run.opt
    else:
        run.opt.zero_grad()
    run.model.base = nn.Parameter(torch.ones(2), requires_grad=False)
    saved = checkpoint.load(run.write(prefix, CheckpointOptions(trainable_only=True)))["model"]
    assert torch.equal(saved["0"]["weight"], run.model[0].weight) and saved.get("base") is None
