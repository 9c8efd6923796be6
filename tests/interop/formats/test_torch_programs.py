"""TorchScript files and `.pt2` archives against what torch loads, and wrappers in a bucket."""

import fsspec
import numpy as np
import pytest
import torch
from torch import nn

import checkpoint
from checkpoint import Checkpoint
from tests.formats.test_wrappers import EXPECTED, WRAPPED, loaded
from tests.interop.make_wrapped_fixtures import Net

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
DTYPES = "bfloat16 float16 int8 int16 uint16 uint32 uint64 bool complex64"
EXAMPLE = torch.ones(1, 3)


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:No complete tensor found")
def test_a_pt2_archive_is_its_state_dict(tmp_path):
    def make():
        net = Net()
        for name in DTYPES.split():
            net.register_buffer(f"of_{name}", (9 * torch.rand(3)).to(getattr(torch, name)))
        net.register_buffer("empty", torch.ones(0))
        return net

    torch.export.save(torch.export.export(make(), (EXAMPLE,)), path := tmp_path / "m.pt2")
    program, found = torch.export.load(path), checkpoint.load(path)
    constants = {
        name: torch.as_tensor(found.pop(f"constants/{name}")) for name in program.constants
    }
    assert_same(constants, program.constants)
    assert_same(found, program.state_dict)
    assert [type(found[name]) for name in program.state_dict] == [
        *map(type, program.state_dict.values())
    ]
    assert found["first.weight"].data_ptr() == found["second.weight"].data_ptr()
    Checkpoint(fresh := make()).read(path).assert_consumed()
    assert_same(fresh.state_dict(), program.state_dict)


def test_frozen_weights_are_compared_and_converted(tmp_path):
    for name in "a.pt", "b.pt":
        torch.jit.freeze(torch.jit.script(nn.Linear(3, 2).eval())).save(tmp_path / name)
    differences = checkpoint.diff(tmp_path / "a.pt", tmp_path / "b.pt")
    assert [each.path for each in differences] == ["constants/c0", "constants/c1"]
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "plain.pt")
    constants = torch.jit.load(tmp_path / "a.pt").code_with_constants[1].const_mapping
    assert_same(torch.load(tmp_path / "plain.pt")["constants"], constants)


def test_the_constants_of_a_traced_module_are_shown_and_do_not_hinder_a_restore(tmp_path):
    torch.jit.trace(net := Net(), EXAMPLE).save(path := tmp_path / "traced.pt")
    assert checkpoint.load_variable(path, "constants/c0").tolist() == net.shift.tolist()
    (fresh := Net()).register_buffer("scale", fresh.scale)  # TorchScript saves every buffer.
    Checkpoint(fresh).read(path).assert_consumed()
    assert_same(fresh.state_dict(), net.state_dict() | {"scale": net.scale})


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage):UserWarning")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_packed_quantized_weights_are_shown(is_frozen, tmp_path):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 2))).eval()
    path, weight = tmp_path / "m.pt", model[0].weight()
    torch.jit.freeze(torch.jit.script(model)).save(path) if is_frozen else torch.save(model, path)
    keys = [key for key, _ in checkpoint.list_variables(path)]
    values = [np.asarray(checkpoint.load_variable(path, key)).tolist() for key in keys]
    assert weight.int_repr().tolist() in values and model[0].bias().tolist() in values
    assert is_frozen or weight.q_scale() in values


class Sparse(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.matrix = torch.rand(2, 3).triu().to_sparse(layout=layout)

    def forward(self, x):
        return torch.mm(self.matrix, x)


@pytest.mark.filterwarnings("ignore:Sparse:UserWarning")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_of_torchscript(layout, tmp_path):
    module = torch.jit.script(Sparse(layout).eval())
    module.save(tmp_path / "m.pt")
    found = checkpoint.load(tmp_path / "m.pt")["matrix"]
    assert found.layout == layout and found.to_dense().equal(module.matrix.to_dense())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_wrapper_in_a_bucket(name):
    (bucket := fsspec.filesystem("memory")).pipe(f"/wrapped/{name}", (WRAPPED / name).read_bytes())
    try:
        assert loaded(f"memory://wrapped/{name}") == EXPECTED[name]
    finally:
        bucket.rm("/wrapped", recursive=True)
