"""One opener serves every call, so a path means one file and every call takes every format."""

import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint
from checkpoint.cli.commands import main
from checkpoint.formats import registry
from checkpoint.formats.format import Format, Writer
from checkpoint.formats.leaves import in_memory
from checkpoint.formats.source import Source
from tests.helpers import Node, dense
from trackable import Variable

MAGIC = b"TOY\n"


class Toy(Source):
    """A line that says TOY, then a JSON object of nested lists."""

    description = "toy"

    def __init__(self, candidate):
        super().__init__(candidate.storage, candidate.path)
        lists = json.loads(self.storage.read_bytes(self.path, 10**6).removeprefix(MAGIC))
        self.leaves = {name: in_memory(np.float32(values)) for name, values in lists.items()}


def write_toy(export):
    lists = {name: tensor.load().tolist() for name, tensor in export.tensors.items()}
    export.storage.write_bytes(export.path, MAGIC + json.dumps(lists).encode())


@pytest.fixture(params=["m.safetensors", "m.safetensors.index.json", "m.npz", "m.toy"])
def path(request, tmp_path, monkeypatch):
    module = types.ModuleType("toy_format")
    module.FORMAT = Format(
        lambda candidate: candidate.head.startswith(MAGIC),
        Toy,
        suffixes=(".toy",),
        writers=(Writer("toy", lambda export: None, write_toy),),
    )
    monkeypatch.setitem(sys.modules, "toy_format", module)
    monkeypatch.setattr(registry, "MODULES", [*registry.MODULES, "toy_format"])
    target = tmp_path / "export" / request.param
    target.parent.mkdir()
    checkpoint.convert(Checkpoint(a=dense(1), b=dense(2)).write(tmp_path / "saved"), target)
    return target


def test_objects_restore_from_every_format(path):
    for given in path, path.parent:
        model = Node(a=dense(0), b=dense(0))
        assert len(Checkpoint(model).check(given).restored) == 4 and not model.b.kernel.any()
        Checkpoint(model).read(given).assert_consumed()
        assert (model.a.kernel[0, 0], model.b.bias[0]) == (1, -2)
    root = Checkpoint(c=dense(0))
    root.read(path, rename={"b": "c"}, exclude="a").assert_consumed()
    assert root.c.kernel[0, 0] == 2


def test_only_tensorflows_files_may_have_tensors_to_spare(path):
    with pytest.raises(AssertionError, match="nothing has taken these.*b/"):
        Checkpoint(a=dense(0)).read(path).assert_consumed()


def test_every_call_that_reads_takes_every_format(path, tmp_path, capsys):
    key = "b.bias" if "safetensors" in path.name else "b/bias"
    assert (key, [2]) in checkpoint.list_variables(path)
    assert checkpoint.load_variable(path, key).tolist() == [-2, -2]
    assert checkpoint.restore_tensors(path, slices={key: np.s_[:1]})[key].tolist() == [-2]
    with checkpoint.load_checkpoint(path) as reader:
        assert reader.get_slice(key, 1) == -2
    checkpoint.CheckpointMaker([bias := Variable([0.0, 0.0], name=key)]).restore(path)
    assert bias[0] == -2 and checkpoint.diff(path, tmp_path / "saved") == []
    checkpoint.average([path, path], tmp_path / "mean")
    assert checkpoint.diff(tmp_path / "mean", path) == []
    for command in ["ls"], ["tree"], ["verify"], ["show", "b/bias"], ["graph", "--format=dot"]:
        with pytest.raises(SystemExit, match="^0$"):
            main([command[0], str(path), *command[1:]])
    assert "whole, 4 tensors" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["weights.bin", "weights.npz", "weights.safetensors"])
def test_content_decides_the_format_whatever_the_name(path, name):
    if path.name.endswith(
        ".json"
    ):  # An index of shards is known by its name, but its shard is not.
        [path] = path.parent.glob("*.safetensors")
    assert len(checkpoint.list_variables(path.rename(path.with_name(name)))) == 4


@pytest.mark.parametrize("name", ["model.npz", "model.safetensors"])
def test_the_path_that_a_save_returns_means_that_save(name, tmp_path):
    old = checkpoint.save_tensors(tmp_path / "old", {"w": np.zeros(2)})
    checkpoint.convert(old, tmp_path / name)
    path = Checkpoint(w=np.ones(2)).write(tmp_path / name)
    assert [difference.changed for difference in checkpoint.diff(path, old)] == [2]
    checkpoint.convert(path, tmp_path / "copy.npz")
    assert np.load(tmp_path / "copy.npz")["w"].tolist() == [1, 1]
    checkpoint.convert(old, path)
    assert checkpoint.diff(path, old) == []
    assert not Path(path + ".index").exists()
