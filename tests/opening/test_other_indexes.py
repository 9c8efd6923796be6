"""Other programs, such as search engines, have files that end in .index too."""

import os

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint

SEARCH_INDEX = b"IxF2" + bytes(range(200))


@pytest.mark.parametrize("name", ["passages.index", "model.safetensors.index", "../model.index"])
@pytest.mark.parametrize("path", ["model", "model/model.safetensors"])
def test_it_is_passed_over(name, path, tmp_path):
    checkpoint.save({"w": np.arange(3)}, tmp_path / "model" / "model.safetensors")
    os.utime(tmp_path / "model" / "model.safetensors", (0, 0))
    (tmp_path / "model" / name).write_bytes(SEARCH_INDEX)
    assert checkpoint.load(tmp_path / path)["w"].tolist() == [0, 1, 2]


def test_it_is_not_the_newest_save(tmp_path):
    prefix = Checkpoint(w=np.ones(2)).write(tmp_path / "c")
    os.utime(prefix + ".index", (0, 0))
    (tmp_path / "passages.index").write_bytes(SEARCH_INDEX)
    assert checkpoint.latest_checkpoint(tmp_path) == prefix


def test_a_damaged_index_beside_its_data_is_never_passed_over(tmp_path):
    checkpoint.save({"w": np.zeros(2)}, tmp_path / "model.safetensors")
    Checkpoint(w=np.ones(2)).write(tmp_path / "c")
    (tmp_path / "c.index").write_bytes(SEARCH_INDEX)
    with pytest.raises(checkpoint.CorruptCheckpointError, match="c.index"):
        checkpoint.load(tmp_path)
