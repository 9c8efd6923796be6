import itertools
import os
import tracemalloc

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointError, CheckpointOptions, average, convert, diff
from checkpoint.analysis import Recipe
from tests.graph.test_serialization import Text
from tests.helpers import FIXTURES, Node, adam_for, corpus, expected_of
from tests.restoring.test_partial_restores import keras_3, net
from trackable import Optimizer

TARGETS = {
    "c": "objects",
    "n": "names",
    "v": "v1",
    "s.safetensors": None,
    "m.safetensors.index.json": None,
    "z.npz": None,
}
GOLDEN = FIXTURES / "golden" / "recipe-v1.toml"


def run(n):
    model = net(n)
    return Checkpoint(
        model=model, opt=adam_for(model.head.bias, fill=n), note=Text(str(n)), epoch=n, history=[n]
    )


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(TARGETS, 2)))
def test_between_any_two_formats(first, second, tmp_path):
    source = Checkpoint(model=net(1), n=np.int8([1, 2])).write(tmp_path / "source")
    convert(source, tmp_path / first, TARGETS[first])
    convert(tmp_path / first, tmp_path / second, TARGETS[second])
    assert diff(source, tmp_path / second) == []


def test_an_unchanged_object_checkpoint_stays_restorable_and_a_renamed_one_is_a_fresh_save(
    tmp_path,
):
    root = run(1)
    convert(root.write(tmp_path / "a"), tmp_path / "b", rename={"model": "net"})
    restored = Checkpoint(net=net(0), opt=Optimizer(), note=Text(""), epoch=0, history=[])
    restored.read(tmp_path / "b").assert_consumed()
    assert diff(tmp_path / "b", restored.write(tmp_path / "c")) == []
    assert checkpoint.list_variables(tmp_path / "b") == checkpoint.list_variables(tmp_path / "c")


def test_weights_only_under_clean_names(tmp_path):
    written = convert(
        run(1).save(tmp_path / "a"), tmp_path / "w.safetensors", weights_only=True, dtype="bfloat16"
    )
    assert sorted(written)[:2] == ["body.0.bias", "body.0.kernel"] and len(written) == 6
    assert repr(written["head.kernel"]) == "bfloat16[4, 10]"
    assert "layers/0/head/kernel" in convert(
        keras_3(1).write(tmp_path / "k"), tmp_path / "k.npz", weights_only=True
    )
    with pytest.raises(checkpoint.UnsavableError, match="safetensors cannot hold string"):
        convert(tmp_path / "a-1", tmp_path / "all.safetensors.index.json", dry_run=True)


def test_overwriting_shards_leaves_only_the_new_ones(prefix, tmp_path):
    target = tmp_path / "out" / "m.safetensors.index.json"
    for n in 1, 2, 3:
        convert(
            Checkpoint(m=net(n)).write(prefix),
            target,
            options=CheckpointOptions(max_shard_size=150),
        )
        assert diff(prefix, target.parent) == [] and len(os.listdir(target.parent)) == 3


def test_the_golden_recipe_uses_every_step(prefix, tmp_path):
    grid = np.arange(4, dtype="f4").reshape(2, 2)
    checkpoint.save_tensors(prefix, {"10/qk": grid + 4, "2/qk": grid, "junk": 1})
    (tmp_path / "windows.toml").write_bytes(
        b"\xef\xbb\xbf" + GOLDEN.read_bytes().replace(b"\n", b"\r\n")
    )
    for recipe in GOLDEN, tmp_path / "windows.toml":
        convert(prefix, tmp_path / "out", recipe=recipe)
        [(name, value)] = checkpoint.restore_tensors(tmp_path / "out").items()
        assert (name, value.dtype) == ("é/result", "f2")
        assert value.tolist() == [(3 * n + 1) / 4 for n in (3, 7, 2, 6, 9, 9)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found nothing"),
        ('version = "1"', "expected version = 1, found '1'"),
        ("[[step]\n", "not valid TOML.*line 1"),
        ("[[steps]]\n", r"only \[\[step\]\] tables, found \['steps'\]"),
        ('[[step]]\nop = "__init__"', "step 1: expected op to be one of rename, drop"),
        ('[[step]]\nop = "pad"\nmatch = "w"\naxes = 1', "no argument 'axes'. Did you mean 'axis'"),
        ('[[step]]\nop = "pad"\nmatch = "w"\naxis = "1"', "axis: expected an integer"),
        ('[[step]]\nop = "rename"\nmatch = "w"', "missing a required argument: 'to'"),
        ('[[step]]\nop = "pad"\nmatch = "w"', r"w \(step 1\): pad.*nothing settles"),
        ('[[step]]\nop = "reshape"\nmatch = "w"\nshape = [4, -1]', "same number of elements"),
    ],
)
def test_bad_recipes_name_the_cause(text, message, prefix):
    with pytest.raises(CheckpointError, match=message):
        convert(
            checkpoint.save_tensors(prefix, {"w": np.ones(6)}),
            prefix,
            recipe=Recipe.from_toml(text),
        )
    assert checkpoint.load_variable(prefix, "w").shape == (6,)


def test_average(tmp_path):
    roots = {n: run(n) for n in (4, 1)}
    roots[4].save_counter.assign(7)
    paths = [root.save(tmp_path / "c") for root in roots.values()]
    average(paths, tmp_path / "mean", weights=[2, 1])
    result = run(0)
    result.restore(tmp_path / "mean").assert_consumed()
    assert (
        result.model.head.kernel[0, 0],
        result.opt.get_slot(result.model.head.bias, "m")[0],
    ) == (3, 3)
    assert (result.epoch, result.note.text, result.history, result.save_counter) == (4, "4", [4], 8)
    with pytest.raises(checkpoint.MismatchError, match="only one of .* has epoch"):
        average([paths[0], Checkpoint(model=net(1)).write(tmp_path / "other")], tmp_path / "mean")


def test_the_mean_is_accumulated_in_float64(tmp_path):
    paths = [
        checkpoint.save_tensors(tmp_path / str(i), {"w": np.float16([v])})
        for i, v in enumerate([60000, 60000, 2, -60000, -60000])
    ]
    average(paths, tmp_path / "mean")
    assert checkpoint.load_variable(tmp_path / "mean", "w") == np.float16(0.4)


def test_diff(tmp_path):
    same = {"nan": [np.nan], "inf": [np.inf]}
    first = {
        "a": 1,
        "big": np.int64(2**60),
        "kind": [1],
        "s": "x",
        "shape": [1],
        "v": [1, np.nan, 3],
    }
    second = {
        "b": 1,
        "big": np.int64(2**60 + 1),
        "kind": [1.5],
        "s": "y",
        "shape": [1, 2],
        "v": [1.25, 2, 3],
    }
    found = diff(
        *(
            checkpoint.save_tensors(tmp_path / str(i), t | same)
            for i, t in enumerate([first, second])
        )
    )
    assert [(d.path, d.kind, d.changed) for d in found] == [
        *[("a", "only in first", None), ("b", "only in second", None), ("big", "values", 1)],
        *[("kind", "dtype", 1), ("s", "values", 1), ("shape", "shape", None), ("v", "values", 2)],
    ]
    assert (found[-1].largest, found[-1].nans) == (0.25, (1, 0))


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.npz", "average", "diff"])
def test_memory_follows_the_largest_tensor(name, prefix, tmp_path):
    checkpoint.save_tensors(
        prefix,
        {f"t{i}": np.zeros((3000, 1000)) for i in range(6)},
        options=CheckpointOptions(durable=False),
    )
    tracemalloc.start()
    if name == "diff":
        diff(prefix, prefix)
    elif name == "average":
        average([prefix] * 2, tmp_path / name)
    else:
        convert(prefix, tmp_path / name, recipe=Recipe().transpose("*"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # On Windows each thread that writes has a buffer of its own.
    buffers = (os.name == "nt") * min(os.cpu_count(), 6) * 2**22
    assert peak < 3.6 * 24e6 + buffers


@corpus("names", "objects", "v1")
def test_each_real_checkpoint_converts(folder, tmp_path):
    source, _ = expected_of(folder)
    convert(source, tmp_path / "copy")
    assert diff(source, tmp_path / "copy") == []


def test_nothing_is_buried_or_changed_by_the_way(prefix, tmp_path):
    tied = np.ones((2, 3), "f4")
    Checkpoint(Node(a=Node(w=tied), b=Node(w=tied), c=np.ones(1), scale=np.array(2.0))).write(
        prefix
    )
    for how in {"rename": {"c": "scale"}}, {"recipe": Recipe().split("a/w", ["x", "x"], even=True)}:
        with pytest.raises(checkpoint.MismatchError, match="would be lost"):
            convert(prefix, tmp_path / "out", **how)
    written = convert(
        prefix, tmp_path / "o.npz", recipe=Recipe().transpose("b"), weights_only=True, dtype="f2"
    )
    assert {key: repr(fact) for key, fact in written.items()} == {
        "a/w": "float16[2, 3]",
        "b/w": "float16[3, 2]",
        "c": "float16[1]",
        "scale": "float64[]",
    }
