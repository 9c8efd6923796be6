"""Modules whose restore is more than filling their tensors, and what is said of the rest."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import checkpoint
from checkpoint import Checkpoint, CheckpointWarning, MismatchError
from checkpoint.graph.saved.graph_proto import split_forms
from tests.helpers import damage
from tests.interop.adapters.torch_cases import Counted, Growing, Transposed, small
from tests.interop.peer import tf_restore
from tests.restoring.test_data_targets import change_graph
from trackable import Variable


def same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    return True


def hooked(model):
    model.register_load_state_dict_post_hook(lambda *_: None)
    return model


def stack(count, width=2):
    return nn.Sequential(*(nn.Linear(2, width if i == count - 1 else 2) for i in range(count)))


EITHER_WAY = pytest.mark.parametrize(
    "wrap", [lambda model: model, hooked], ids=["filled", "loaded"]
)


class Upgraded(nn.Module):
    _version = 2

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(1))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.met = metadata.get("version")
        if (self.met or 1) < 2 and prefix + "scale" in state:
            state[prefix + "gain"] = state.pop(prefix + "scale") * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("as_dict", [False, True])
@EITHER_WAY
def test_an_old_version_is_upgraded_and_a_new_one_is_not(wrap, as_dict, prefix):
    old = nn.Sequential(nn.ParameterDict({"scale": torch.ones(1)}))
    for saved, version, gain in (old, 1, 2), (nn.Sequential(Upgraded()), 2, 0):
        fresh = wrap(nn.Sequential(Upgraded()))
        Checkpoint(m=saved.state_dict() if as_dict else saved).write(prefix)
        Checkpoint(m=fresh).read(prefix).assert_consumed()
        assert fresh[0].gain.item() == gain
        assert fresh[0].met == version


@EITHER_WAY
def test_what_a_module_cannot_take_is_named_once(wrap, prefix):
    saved = stack(4)
    Checkpoint(m=saved, ema=stack(4)).write(prefix)
    fresh = wrap(stack(2))
    before = copy.deepcopy(fresh)
    with pytest.raises(MismatchError, match=r"has m/2 \(2 values\), m/3 \(2 values\), for which"):
        Checkpoint(m=fresh).read(prefix, on_unused="raise")
    assert same(fresh, before)
    with pytest.warns(CheckpointWarning, match="has m/2") as said:
        assert len(Checkpoint(m=fresh).read(prefix).unused) == 12
    assert len(said) == 1 and same(fresh, saved[:2])
    Checkpoint(m=fresh).read(prefix, exclude=["m.2", "m.3", "ema"]).assert_consumed()
    with pytest.warns(CheckpointWarning, match=r"no value for m/4 \(2 values\)"):
        assert Checkpoint(m=wrap(stack(5))).read(prefix).missing == ["m/4/weight", "m/4/bias"]


@EITHER_WAY
def test_a_misfit_changes_nothing_or_is_skipped(wrap, prefix):
    saved, fresh = stack(2), wrap(stack(2, width=3))
    before = copy.deepcopy(fresh)
    Checkpoint(m=saved).write(prefix)
    with pytest.raises(MismatchError, match="1.weight"):
        Checkpoint(m=fresh).read(prefix)
    assert same(fresh, before)
    status = Checkpoint(m=fresh).read(prefix, on_mismatch="skip", exclude="m/0/bias")
    assert status.skipped == ["m/1/weight", "m/1/bias", "m/0/bias"] and not status.missing
    assert torch.equal(fresh[0].weight, saved[0].weight) and same(fresh[1], before[1])
    assert torch.equal(fresh[0].bias, before[0].bias)


def test_damage_is_found_before_any_hook_runs(prefix):
    saved, fresh = small(Growing()), small(Growing())
    saved(torch.rand(3, 4))
    damage(Checkpoint(m=saved).write(prefix), "m/0/bias/.ATTRIBUTES/VARIABLE_VALUE")
    with pytest.raises(checkpoint.CorruptCheckpointError, match="m/0/bias/.* checksum"):
        Checkpoint(m=fresh).read(prefix)
    assert fresh[3].bank.shape == (0,)


@EITHER_WAY
def test_a_root_module_leaves_what_was_attached(wrap, prefix, tmp_path):
    saved, fresh = stack(2), wrap(stack(2))
    saved.count, fresh.count = Variable(3), Variable(0)
    Checkpoint(saved, opt=torch.optim.Adam(saved.parameters()), epoch=3).save(prefix)
    assert "epoch" in Checkpoint(fresh).read(prefix + "-1").unused
    assert same(fresh, saved) and fresh.count == 3
    safetensors.torch.save_file(stack(3).state_dict(), tmp_path / "m.safetensors")
    with pytest.warns(CheckpointWarning, match=r"has 2 \(2 values\), for which"):
        Checkpoint(wrap(stack(2))).read(tmp_path / "m.safetensors")


def test_tensorflow_reads_what_hooks_made(prefix):
    model = Transposed()
    Checkpoint(m=model).write(prefix)
    stored = tf_restore(prefix, "m/weight/.ATTRIBUTES/VARIABLE_VALUE", "float32")
    assert stored.tolist() == model.weight.T.tolist()


def test_a_file_from_before_hooks_ran_is_not_given_to_them(prefix):
    members, fresh = nn.Linear(4, 4), Transposed()
    change_graph(Checkpoint(m=members).write(prefix), lambda graph: split_forms(graph)[0])
    assert Checkpoint(m=fresh).read(prefix, on_missing="ignore").missing == ["m/weight.note"]
    assert torch.equal(fresh.weight, members.weight)
    with pytest.warns(CheckpointWarning, match="no value for m/seen"):
        Checkpoint(m=Counted()).read(prefix)


def test_a_buffer_that_is_none(prefix):
    def make(mean):
        model = nn.Linear(2, 2)
        model.register_buffer("mean", mean)
        return model

    saved, fresh = make(torch.ones(3, dtype=torch.bfloat16)), make(None)
    Checkpoint(m=fresh).read(Checkpoint(m=saved).write(prefix)).assert_consumed()
    assert same(fresh, saved)
    Checkpoint(m=small()).write(prefix)
    plain = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4, track_running_stats=False))
    with pytest.warns(CheckpointWarning, match="has m/0/bias, m/1/running_mean"):
        Checkpoint(m=plain).read(prefix)
    assert plain[0].bias is plain[1].running_mean is None


class Marked(nn.Parameter):
    pass


@EITHER_WAY
def test_the_meta_device(wrap, prefix):
    def make():
        model = wrap(nn.ModuleDict({"rnn": nn.LSTM(2, 2)}))
        model.gain = Marked(torch.rand(1))
        model.register_buffer("cache", torch.ones(1), persistent=False)
        return model

    saved, x = make(), torch.rand(3, 2)
    with torch.device("meta"):
        fresh = make()
    gain = fresh.gain
    with pytest.warns(CheckpointWarning, match="^m/cache: still on the meta device"):
        Checkpoint(m=fresh).read(Checkpoint(m=saved).write(prefix)).assert_consumed()
    assert fresh.gain is gain and type(gain) is Marked and gain.requires_grad and same(fresh, saved)
    assert torch.equal(fresh.rnn(x)[0], saved.rnn(x)[0])


def test_targets_that_share_memory(prefix):
    Checkpoint(a=torch.arange(4.0), b=torch.arange(2.0, 4), c=torch.ones(2)).write(prefix)
    flat = torch.zeros(4)
    with pytest.raises(MismatchError, match="a: several of its elements share memory"):
        Checkpoint(a=flat[:1].expand(4)).read(prefix)
    with pytest.raises(MismatchError, match="different values for a, c, whose live tensors share"):
        Checkpoint(a=flat, c=flat[2:]).read(prefix)
    assert not flat.any()
    Checkpoint(a=flat, b=flat[2:]).read(prefix)
    assert flat.tolist() == [0, 1, 2, 3]
    Checkpoint(b=flat[::2], c=flat[1::2]).read(prefix)
    assert flat.tolist() == [2, 1, 3, 1]


def test_bits_are_not_taken_for_numbers(prefix):
    scales = torch.tensor([4.0]).to(torch.float8_e8m0fnu)
    Checkpoint(x=scales).write(prefix)
    with pytest.raises(MismatchError, match="expected torch.uint8, found float8_e8m0fnu"):
        Checkpoint(x=torch.zeros(1, dtype=torch.uint8)).read(prefix)
    with pytest.raises(checkpoint.UnsavableError, match="only the bits of x"):
        checkpoint.convert(prefix, prefix + ".npz")
    (root := Checkpoint(x=None)).read(prefix)
    assert root.x.dtype is scales.dtype and root.x.float() == 4


def test_trainable_parameters_by_name_fit_their_module(prefix):
    saved, fresh = stack(2), stack(2)
    Checkpoint(m={n: p for n, p in saved.named_parameters() if n.startswith("1.")}).write(prefix)
    status = Checkpoint(m=fresh).read(prefix, on_missing="ignore")
    assert same(fresh[1], saved[1]) and status.missing == ["m/0/weight", "m/0/bias"]


def test_a_torchrl_loss_restores_with_its_target_network(prefix):
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss

    def make():
        actor = QValueActor(nn.Linear(3, 2), in_keys=["observation"], action_space="one_hot")
        return DQNLoss(actor, action_space="one_hot", delay_value=True)

    def tensors_of(loss):
        return {k: v for k, v in loss.state_dict().items() if isinstance(v, torch.Tensor)}

    saved, peer, ours = make(), make(), make()
    peer.load_state_dict(saved.state_dict())
    Checkpoint(loss=ours).read(Checkpoint(loss=saved).write(prefix)).assert_consumed()
    assert len(tensors_of(peer)) == 4
    torch.testing.assert_close(tensors_of(ours), tensors_of(peer), atol=0, rtol=0)
