"""The name "a.b", as a state dict has it, means the path a/b."""

import numpy as np
import pytest

from checkpoint import Checkpoint, CheckpointWarning, convert
from checkpoint.analysis import Recipe
from tests.helpers import Node

NAMES = ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias", "scale"]


def flat(start):
    return {name: np.full(1, start and start + i) for i, name in enumerate(NAMES)}


def nested(values):
    layers = [Node(**{n: values[f"layers.{i}.{n}"] for n in ("weight", "bias")}) for i in "01"]
    return Node(layers=layers, scale=values["scale"])


def half_nested(values):
    inner = {name.removeprefix("layers."): values[name] for name in NAMES[:4]}
    return {"layers": inner, "scale": values["scale"]}


SHAPES = pytest.mark.parametrize("saved", [dict, nested, half_nested])
TARGETS = pytest.mark.parametrize("live", [dict, nested, half_nested])


@SHAPES
@TARGETS
@pytest.mark.parametrize("suffix", ["", ".safetensors"])
def test_either_fits_the_other(saved, live, suffix, prefix):
    Checkpoint(m=saved(flat(1))).write(prefix)
    if suffix:
        convert(prefix, prefix + suffix)
    values = flat(0)
    Checkpoint(m=live(values)).read(prefix + suffix).assert_consumed()
    assert values == flat(1)


@SHAPES
@TARGETS
@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({"exclude": "m.layers.0"}, [0, 0, 3, 4, 5]),
        ({"exclude": "m/layers.0.bias"}, [1, 0, 3, 4, 5]),
        ({"include": "m/layers/1"}, [0, 0, 3, 4, 0]),
        ({"include": "**/bias"}, [0, 2, 0, 4, 0]),
        ({"include": "m.layers.*.weight"}, [1, 0, 3, 0, 0]),
        ({"rename": {"m.layers.0": "m.layers.1", "m/layers/1": "m/layers/0"}}, [3, 4, 1, 2, 5]),
        (
            {"rename": {"m/layers.{n}.bias": "m/layers.{n}.weight", "**/weight": "**/bias"}},
            [2, 1, 4, 3, 5],
        ),
        ({"recipe": Recipe().slice("m.layers.0.bias", start=1).pad("m.layers.0")}, [1, 0, 3, 4, 5]),
    ],
)
def test_patterns_take_dots_on_both_sides(saved, live, how, expected, prefix):
    values = flat(0)
    Checkpoint(m=saved(flat(1))).write(prefix)
    Checkpoint(m=live(values)).read(prefix, **how).assert_consumed()
    assert [value.item() for value in values.values()] == expected


def test_a_renamed_state_dict_keeps_its_keys_whole(prefix):
    root = Checkpoint(m={})
    root.read(Checkpoint(m=flat(1)).write(prefix), rename={"m/layers/{n}": "m/blocks/{n}/fc"})
    assert {"blocks.1.fc.bias", "scale"} < set(root.m)


def test_some_of_the_names_leave_the_others_missing(prefix):
    Checkpoint(m={"layers.1.bias": np.full(1, 7)}).write(prefix)
    values = flat(0)
    with pytest.warns(CheckpointWarning, match="no value for m/scale, m/layers/0 "):
        Checkpoint(m=nested(values)).read(prefix)
    assert values["layers.1.bias"] == 7


def test_a_name_that_is_there_whole_is_not_split(prefix):
    def scores(fill):
        return {"0": np.full(1, fill), "0.5": np.full(1, fill)}

    root = Checkpoint(s=scores(0), n=0)
    root.read(Checkpoint(s=scores(1), n=1).write(prefix), exclude="s/0")
    assert root.s == {"0": 0, "0.5": 1}


@SHAPES
@TARGETS
@pytest.mark.parametrize("other", [dict, nested, half_nested])
def test_one_saved_object_fills_two_that_spell_their_names_differently(saved, live, other, prefix):
    shared = {"inner": saved(flat(1))}
    Checkpoint(model=shared, best=shared).write(prefix)
    first, second = flat(0), flat(0)
    root = Checkpoint(model={"inner": live(first)}, best={"inner": other(second)})
    root.read(prefix).assert_consumed()
    assert first == second == flat(1)
