import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from checkpoint.runs.history import history_in
from checkpoint.tools.norms import norms_over, tensor_norms
from tests.helpers import FIXTURES, VALUE, damage

OPTIONS = CheckpointOptions()


def over(folder, count=50):
    return norms_over(history_in(str(folder), OPTIONS), count, OPTIONS)


def unchecked_run(folder, states):
    """Make saves as other programs do, with no record of their finiteness."""
    for step, state in enumerate(states):
        Checkpoint(**state).write(folder / f"ckpt-{step}")
    return folder


@pytest.mark.parametrize(
    ("values", "dtype", "norm"),
    [
        ([3e4, 4e4], "f2", 5e4),
        ([3 * 2.0**120, 4 * 2.0**120], ml_dtypes.bfloat16, 5 * 2.0**120),
        ([3e38] * 4, "f4", 6e38),
        ([3e300, -4e300], "f8", 5e300),
        ([3e-300, 4e-300], "f8", 5e-300),
        ([3 + 4j, 12], "c8", 13),
        ([1] * 90_000, "f4", 300),
        (-2, "f4", 2),
        ([0], "f4", 0),
        ([], "f4", 0),
        ([1, -math.inf], "f4", math.inf),
        ([math.inf] * 90_000 + [math.nan], "f4", math.nan),
    ],
)
def test_the_norm_of_a_tensor(prefix, values, dtype, norm):
    Checkpoint(w=np.array(values, dtype), ids=np.arange(3)).write(prefix)
    assert tensor_norms(prefix, OPTIONS) == {"w": pytest.approx(norm, 1e-6, 0, nan_ok=True)}


@pytest.mark.parametrize("format", [None, "safetensors", "torch"])
def test_a_large_tensor_is_streamed(prefix, format):
    state = {"w": np.ones(25_000_000, "f4")}
    checkpoint.save(state, prefix, format=format) if format else Checkpoint(**state).write(prefix)
    tracemalloc.start()
    try:
        assert tensor_norms(prefix, OPTIONS) == {"w": pytest.approx(5000)}
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()


def test_where_ranks_differ_the_first_is_read():
    path = str(FIXTURES / "golden" / "ranks-v1")
    first, names = CheckpointOptions(saved_rank=0), ["model/expert", "model/gate", "model/mean"]
    norms = {n: np.linalg.norm(checkpoint.load_variable(path, n + VALUE, first)) for n in names}
    assert tensor_norms(path, OPTIONS) == pytest.approx(norms)


def test_what_makes_a_layer(tmp_path):
    mask = np.array([0, -math.inf])
    layer = {"weight": np.array([3.0]), "bias": np.array([4.0]), "mask": mask}
    flat = {"fc.weight": np.array([5.0]), "fc.bias": np.array([12.0])}
    state = {"net": layer, "flat": flat, "list": [np.ones(1), np.ones(4)], "bare": np.ones(9)}
    found = over(unchecked_run(tmp_path, [state]))
    norms = {layer.name: layer.norms[0] for layer in found.layers}
    assert norms == {"bare": 3, "flat/fc": 13, "list/0": 1, "list/1": 2, "net": 5}
    assert found.masks == ["net/mask"]


def test_the_sample_is_spread_and_has_the_saves_around_the_turns(tmp_path):
    root = Checkpoint(w=np.ones(1))
    manager = CheckpointManager(root, tmp_path, None)
    with pytest.warns(checkpoint.CheckpointWarning, match="turned NaN or infinite"):
        for position in range(21):
            root.w[0] = math.nan if position in (5, 16, 17, 18, 19, 20) else 1
            manager.save()
    assert over(tmp_path, 3).read == [0, 3, 4, 5, 10, 14, 15, 16, 20]
    assert over(tmp_path, 1).read == [3, 4, 5, 14, 15, 16, 20]
    assert over(tmp_path, 99).read == list(range(21))
    assert over(tmp_path, 0) == ([], [], {}, [])


def test_a_turn_without_a_record_is_found_past_a_damaged_save(tmp_path):
    unchecked_run(tmp_path, ({"w": np.array([math.inf if i >= 23 else 1.0])} for i in range(33)))
    damage(str(tmp_path / "ckpt-16"), "w" + VALUE)
    found = over(tmp_path, 2)
    assert found.layers[0].turn == 23 and 22 in found.read and len(found.read) < 10
    assert list(found.unreadable) == [16]


def test_a_steep_rise_is_a_jump_unless_it_starts_near_zero(tmp_path):
    rows = [(0, 1, 1), (1e-4, 1, 1), (1e-2, 1, 3), (0.1, 1, 9)]
    states = (dict(zip("abc", np.array(row)[:, None], strict=True)) for row in rows)
    found = over(unchecked_run(tmp_path, states))
    assert [layer.jump for layer in found.layers] == [None, None, (3, 9, 1)]
