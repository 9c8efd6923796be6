"""An adapter from outside the package does what the built-in one does with torch modules."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import checkpoint
from checkpoint import Checkpoint, CheckpointWarning, MismatchError, UnsavableError
from tests.interop.adapters import outside_adapter
from tests.interop.adapters.outside_adapter import ModuleAdapter, Outside, Wrapper
from trackable import PythonState, Trackable

outside_adapter.register()


def outside(module):
    for part in module.modules():
        if not isinstance(part, Outside):
            part.__class__ = type(type(part).__name__, (Outside, type(part)), {})
    return module


def builtin(module):
    return module


def hooked(module):
    module.register_load_state_dict_pre_hook(lambda *arguments: None)
    return module


def plain(module):
    return module


either_kind = pytest.mark.parametrize("kind", [plain, hooked])


@pytest.fixture(params=[outside, builtin])
def write(request, tmp_path):
    return lambda model, **others: Checkpoint(model=request.param(model), **others).write(
        tmp_path / "ckpt"
    )


@pytest.fixture(params=[outside, builtin])
def reader(request):
    return request.param


class Noted(nn.Linear):
    def __init__(self, note=None):
        super().__init__(2, 2)
        self.note = note

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


class Growing(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.register_buffer("rows", torch.rand(rows, 2))

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "rows" in state:
            self.rows = torch.empty_like(state[prefix + "rows"])
        super()._load_from_state_dict(state, prefix, *rest)


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.version_seen = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Renaming(nn.Linear):
    def state_dict(self, *, prefix="", **keywords):
        state = super().state_dict(prefix=prefix, **keywords)
        state[prefix + "old.kernel"] = state.pop(prefix + "weight")
        return state

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "old.kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "old.kernel")
        super()._load_from_state_dict(state, prefix, *rest)


class Halving(nn.Linear):
    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight"] = self.weight.detach().half()


class Refusing(PythonState):
    def __init__(self, text, witness=None):
        self.text, self.witness = text, witness

    def serialize(self):
        return self.text

    def deserialize(self, string_value):
        if string_value == b"bad":
            self.witness()
            raise RuntimeError("this state is refused")


def net(first=nn.Linear):
    model = nn.Sequential(first(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model.register_buffer("scratch", torch.rand(2), persistent=False)
    return model


def trained(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(4, 2)).square().sum().backward()
    optimizer.step()
    return optimizer


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def tensors(module):
    return dict(module.named_parameters()) | dict(module.named_buffers())


def loaded_by_torch(target, source):
    expected = copy.deepcopy(target)
    expected.load_state_dict(source.state_dict())
    return tensors(expected)


@either_kind
def test_only_marked_modules_reach_the_outside_adapter(kind, tmp_path, monkeypatch):
    original = ModuleAdapter.children
    source = nn.Linear(2, 2)
    whole = Checkpoint(model=source).write(tmp_path / "whole")
    monkeypatch.setattr(
        ModuleAdapter, "children", lambda self, obj: original(self, obj) | {"bias": None}
    )
    monkeypatch.setattr(outside_adapter.LoadingAdapter, "load", lambda *_: ([], ["bias"]))

    for mark, has_bias in [(builtin, True), (outside, False)]:
        path = Checkpoint(model=mark(kind(nn.Linear(2, 2)))).write(tmp_path / "ckpt")
        assert ("bias" in checkpoint.load(path)["model"]) == has_bias
        target = mark(kind(nn.Linear(2, 2)))
        status = Checkpoint(model=target).read(whole, on_unused="ignore")
        assert status.unused == ([] if has_bias else ["model/bias"])
        assert torch.equal(target.bias, source.bias) == has_bias


@either_kind
@pytest.mark.parametrize("first", [nn.Linear, Renaming, Halving])
def test_both_adapters_write_the_same_keys_and_values(kind, first, tmp_path):
    model = kind(net(first))
    run = Checkpoint(model=model, opt=trained(model))
    theirs = run.write(tmp_path / "builtin")
    outside(model)
    ours = run.write(tmp_path / "outside")
    assert checkpoint.list_variables(ours) == checkpoint.list_variables(theirs)
    assert checkpoint.diff(ours, theirs) == []


@either_kind
@pytest.mark.parametrize("first", [nn.Linear, Renaming, Halving])
def test_tensors_are_filled_in_place_and_slots_follow(kind, first, write, reader):
    source, target = kind(net(first)), reader(kind(net(first)))
    old = trained(source)
    new = torch.optim.Adam(target.parameters())
    expected = loaded_by_torch(target, source)
    before = tensors(target)
    addresses = [tensor.data_ptr() for tensor in before.values()]

    Checkpoint(model=target, opt=new).read(write(source, opt=old)).assert_consumed()

    assert_equal(before, expected)
    assert [tensor.data_ptr() for tensor in tensors(target).values()] == addresses
    assert_equal(new.state_dict()["state"], old.state_dict()["state"])


@either_kind
def test_tied_weights_are_stored_once_and_stay_tied(kind, write, reader):
    source, target = kind(net()), reader(kind(net()))
    for model in source, target:
        model[2].weight = model[0].weight
    path = write(source)
    Checkpoint(model=target).read(path).assert_consumed()
    assert [shape for _, shape in checkpoint.list_variables(path)].count([2, 2]) == 1
    assert target[2].weight is target[0].weight
    assert_equal(target[2].weight, source[0].weight)


@either_kind
@pytest.mark.parametrize("note", [3, {"seen": (1, 2), "mean": torch.ones(2)}])
def test_extra_state(kind, note, write, reader):
    target = reader(kind(Noted()))
    Checkpoint(model=target).read(write(kind(Noted(note)))).assert_consumed()
    assert repr(target.note) == repr(note)


def test_a_buffer_that_is_none_takes_the_saved_tensor(write, reader):
    source, target = nn.Linear(2, 2), reader(nn.Linear(2, 2))
    source.register_buffer("scale", torch.rand(3).bfloat16())
    target.register_buffer("scale", None)
    target.register_buffer("never_set", None)
    Checkpoint(model=target).read(write(source)).assert_consumed()
    assert_equal(tensors(target), tensors(source))


@either_kind
def test_a_file_without_types_gives_torch_tensors(kind, reader, tmp_path):
    source, target = Growing(3), nn.Module()
    target.register_buffer("rows", torch.zeros(3, 2) if kind is hooked else None)
    checkpoint.convert(Checkpoint(source).write(tmp_path / "ckpt"), tmp_path / "weights.npz")
    Checkpoint(reader(kind(target))).read(tmp_path / "weights.npz").assert_consumed()
    assert_equal(target.rows, source.rows)


@either_kind
def test_a_wrapper_leaves_no_step_in_paths(kind, write, reader):
    def wrapped():
        return Wrapper(kind(nn.Sequential(Wrapper(nn.Linear(2, 2)))))

    source = wrapped()
    path = write(source)
    assert_equal(
        torch.as_tensor(checkpoint.load_variable(path, "model/0/bias")),
        source.wrapped[0].wrapped.bias,
    )
    for target in wrapped(), kind(nn.Sequential(nn.Linear(2, 2))):
        Checkpoint(model=reader(target)).read(path).assert_consumed()
        assert_equal(list(target.parameters()), list(source.parameters()))


@either_kind
@pytest.mark.parametrize("version", [1, 5])
def test_the_saved_version_reaches_the_module(kind, version, write, reader):
    source, target = kind(net()), reader(kind(net(Versioned)))
    source[0]._version = version
    Checkpoint(model=target).read(write(source)).assert_consumed()
    assert target[0].version_seen == version


@either_kind
def test_the_version_in_a_state_dict_reaches_a_submodule(kind, reader, tmp_path):
    target = reader(kind(net(Versioned)))
    path = Checkpoint(model=net(Versioned).state_dict()).write(tmp_path / "ckpt")
    Checkpoint(model=target).read(path).assert_consumed()
    assert target[0].version_seen == 7


def test_a_module_may_resize_itself(write, reader):
    source, target = nn.Sequential(Growing(5)), reader(nn.Sequential(Growing(1)))
    expected = loaded_by_torch(target, source)
    Checkpoint(model=target).read(write(source)).assert_consumed()
    assert_equal(tensors(target), expected)


@either_kind
def test_another_shape_is_refused(kind, write, reader):
    target = reader(kind(nn.Linear(3, 2)))
    before = copy.deepcopy(tensors(target))
    cause = "size mismatch for weight" if kind is hooked else r"weight: expected float32\[2, 3\]"
    with pytest.raises(MismatchError, match=cause):
        Checkpoint(model=target).read(write(nn.Linear(2, 2)))
    assert_equal(tensors(target), before)


@either_kind
def test_missing_and_unused_keys_are_those_of_torch(kind, write, reader):
    source, target = kind(net()), reader(kind(net()))
    source[0].bias = target[2].bias = None
    keys = copy.deepcopy(target).load_state_dict(source.state_dict(), strict=False)
    assert keys == (["0.bias"], ["2.bias"])
    path, run = write(source), Checkpoint(model=target)
    with pytest.warns(CheckpointWarning, match="has no value for model/0/bias"):
        run.read(path, on_unused="ignore")
    with pytest.warns(CheckpointWarning, match="model/2/bias, for which .* no place"):
        status = run.read(path, on_missing="ignore")
    assert (status.missing, status.unused) == (["model/0/bias"], ["model/2/bias"])


@either_kind
@pytest.mark.parametrize(
    ("first", "pattern"),
    [
        (nn.Linear, "model/0/weight"),
        (nn.Linear, "model/0"),
        (Halving, "model/0/weight"),
        (Renaming, "model/0/old/kernel"),
    ],
)
def test_what_is_excluded_stays(kind, first, pattern, write, reader):
    source, target = kind(net(first)), reader(kind(net(first)))
    weight = target[0].weight.clone()
    status = Checkpoint(model=target).read(write(source), exclude=pattern)
    assert (status.missing, status.unused) == ([], [])
    assert status.skipped and all(path.startswith(pattern) for path in status.skipped)
    assert_equal(target[0].weight, weight)
    assert_equal(target[2].weight, source[2].weight)


@either_kind
@pytest.mark.parametrize("second", [nn.Linear, Halving])
def test_a_later_failure_puts_the_module_back(kind, second, write, reader):
    def model(rows):
        return kind(nn.Sequential(Growing(rows), second(2, 2), Noted(rows), nn.Linear(2, 2)))

    target, seen = reader(model(1)), []
    before = copy.deepcopy(tensors(target))
    later = Refusing("good", lambda: seen.append((len(target[0].rows), target[2].note)))
    path = write(model(5), then=[[[Refusing("bad")]]])
    with pytest.raises(MismatchError, match="this state is refused"):
        Checkpoint(model=target, then=[[[later]]]).read(path)
    assert seen == [(5, 5)]
    assert target[2].note == 1
    assert_equal(tensors(target), before)


@either_kind
def test_a_buffer_left_on_the_meta_device_is_named(kind, write, reader):
    source = nn.Sequential(net())
    with torch.device("meta"):
        target = reader(kind(nn.Sequential(net())))
    parameters = list(target.parameters())
    cause = "left on the meta device" if reader is outside else "still on the meta device"
    with pytest.warns(CheckpointWarning, match=f"model/0/scratch: {cause}"):
        Checkpoint(model=target).read(write(source))
    assert target[0].scratch.is_meta
    assert_equal(parameters, list(source.parameters()))


@pytest.mark.parametrize("mark", [outside, builtin])
def test_a_hidden_module_is_refused_if_it_has_state(mark, tmp_path):
    holder = Trackable()
    holder.box = SimpleNamespace(module=mark(nn.ReLU()))
    Checkpoint(holder=holder, step=0).write(tmp_path / "ckpt")
    holder.box.module = mark(nn.Linear(2, 2))
    with pytest.raises(UnsavableError, match="holder/box: .* holds a Linear"):
        Checkpoint(holder=holder).write(tmp_path / "ckpt")
