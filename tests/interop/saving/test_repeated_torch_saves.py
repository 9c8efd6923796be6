"""Repeated saves of a torch model that is changed in every way that torch allows."""

import pytest
import torch
from torch import nn

from checkpoint import Checkpoint
from checkpoint.adapters.pytorch.torch_tensors import TorchTensorAdapter
from tests.helpers import files
from tests.interop.adapters.test_torch_state import device  # noqa: F401
from tests.saving.test_repeated_saves import check_random_changes


@pytest.mark.parametrize("seed", range(3))
def test_the_files_are_those_of_a_first_save(seed, device, tmp_path):  # noqa: F811
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(40))
    opt = torch.optim.AdamW([layer.bias for layer in model])

    def on_a_layer(change):
        return lambda rng: change(rng.choice(model), rng)

    def train(layer, _):
        layer.bias.grad = torch.ones_like(layer.bias)
        opt.step()

    def with_extra(_, state, prefix, __):
        state[prefix + "extra"] = torch.ones(1)

    def tensor(rng):
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.complex64])
        return torch.full(rng.choice([(), (2, 2), (3,)]), rng.random(), dtype=dtype)

    changes = [
        on_a_layer(train),
        on_a_layer(
            lambda layer, rng: layer.weight.is_cpu and setattr(layer.weight, "data", tensor(rng))
        ),
        on_a_layer(lambda layer, rng: layer.weight.requires_grad_(rng.random() < 0.5)),
        on_a_layer(lambda layer, rng: layer._parameters.update(new=nn.Parameter(tensor(rng)))),
        on_a_layer(lambda layer, rng: layer.register_buffer("b", tensor(rng), rng.random() < 0.5)),
        on_a_layer(lambda layer, rng: setattr(layer, "weight", rng.choice(model).weight)),
        on_a_layer(
            lambda layer, _: setattr(layer, "weight", nn.Parameter(torch.ones(2, device=device)))
        ),
        on_a_layer(lambda layer, _: layer.register_state_dict_post_hook(with_extra)),
        on_a_layer(lambda layer, _: opt.state.pop(layer.bias, None)),
        lambda rng: opt.param_groups[0].update(lr=rng.random()),
    ]
    check_random_changes({"model": model, "opt": opt}, changes, seed, 25, tmp_path)


def test_tensors_in_bulk_are_saved_as_each_alone_would_be(device, tmp_path, monkeypatch):  # noqa: F811
    kinds = torch.float32, torch.bfloat16, torch.int64, torch.bool
    wholes = [
        torch.arange(size).reshape(2, -1).to(kind) for kind in kinds for size in (0, 6, 10**4)
    ]
    tensors = [view.to(place) for t in wholes for view in (t, t.T) for place in ("cpu", device)]
    tensors += [nn.Parameter(torch.ones(()).to(device)), torch.ones(2, dtype=torch.cfloat).conj()]
    Checkpoint(t=tensors).write(tmp_path / "bulk" / "c")
    arrays = TorchTensorAdapter().values_in_bulk(tensors)
    are_lazy = [t.is_conj() or (not t.is_cpu and t.nbytes > 2**14) for t in tensors]
    assert [a is None for a in arrays] == are_lazy
    monkeypatch.setattr(TorchTensorAdapter, "values_in_bulk", lambda *_: None)
    Checkpoint(t=tensors).write(tmp_path / "singly" / "c")
    assert files(tmp_path / "bulk") == files(tmp_path / "singly")


def test_only_so_many_small_tensors_leave_a_device_at_once(device, tmp_path):  # noqa: F811
    tensors = [torch.full((4096,), float(number)).to(device) for number in range(2050)]
    arrays = TorchTensorAdapter().values_in_bulk(tensors)
    assert sum(array is None for array in arrays) == (0 if tensors[0].is_cpu else 2)
    fresh = [torch.zeros(4096) for _ in tensors]
    Checkpoint(t=fresh).read(Checkpoint(t=tensors).write(tmp_path / "c")).assert_consumed()
    assert [t.unique().item() for t in fresh] == list(range(2050))


def test_conjugate_and_negative_views_are_not_all_copied_at_once():
    plain = torch.ones(2, dtype=torch.complex64)
    arrays = TorchTensorAdapter().values_in_bulk([plain, plain.conj(), plain.conj().imag])
    assert [array is None for array in arrays] == [False, True, True]
