import ast

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointWarning, MismatchError
from checkpoint.analysis import Recipe
from tests.helpers import VALUE, Node, adam_for, damage, dense
from trackable import Optimizer, Variable


def net(fill, classes=10):
    return Node(body=[dense(fill), dense(fill, 2, 4)], head=dense(fill, 4, classes))


@pytest.fixture
def saved(prefix):
    model = net(1)
    opt = adam_for(model.body[0].kernel, model.head.kernel, fill=1)
    return Checkpoint(model=model, opt=opt).write(prefix)


def suggestion(error):
    return ast.literal_eval(str(error).rpartition("rename=")[2])


@pytest.mark.parametrize("opt", ["opt", "adam"])
def test_the_suggested_rename_works_slots_included(opt, saved):
    root = Checkpoint(net=net(0), **{opt: Optimizer()})
    with pytest.raises(MismatchError, match=r"the checkpoint has model \(6 values\)") as error:
        root.read(saved)
    rename = suggestion(error.value)
    assert (
        rename == {"model": "net"} | ({"opt": opt} if opt != "opt" else {})
        and not root.net.head.bias.any()
    )
    root.read(saved, rename=rename).assert_consumed()
    assert getattr(root, opt).get_slot(root.net.head.kernel, "v")[0, 0] == 20


def test_subtrees_and_roots(saved, tmp_path):
    root = Checkpoint(net(0), opt=Optimizer())
    with pytest.raises(MismatchError) as error:
        root.read(saved)
    root.read(saved, rename=suggestion(error.value)).assert_consumed()
    back = Checkpoint(model=net(0), opt=Optimizer())
    with pytest.raises(MismatchError) as error:
        back.restore(path := root.save(tmp_path / "root"))
    assert suggestion(error.value) == {"": "model", "opt": "opt"}
    back.restore(path, rename=suggestion(error.value)).assert_consumed()
    assert back.opt.get_slot(back.model.body[0].kernel, "m")[0, 0] == 1
    layer = dense(0, 2, 4)
    Checkpoint(layer).read(saved, rename={"model/body/1": ""}).assert_existing_objects_matched()
    assert layer.kernel.all() and layer.bias.all()


def test_the_report(saved):
    model = net(0)
    model.top = model.head
    del model.head
    status = Checkpoint(model=model).check(saved)
    assert repr(status).splitlines() == [
        f"{saved}: 4 restored, 2 missing, 6 unused",
        "  missing  model/top (2 values)",
        "  unused   model/head (2 values)",
        "  unused   opt (4 values)",
        "  try      rename={'model/head': 'model/top'}",
    ]
    assert not model.body[0].kernel.any() and "<code>opt (4 values)" in status._repr_html_()
    with pytest.warns(CheckpointWarning, match="no value for model/top .*try rename="):
        Checkpoint(model=model).read(saved)
    with pytest.raises(MismatchError, match="no value for model/top"):
        Checkpoint(model=model).read(saved, on_missing="raise")
    assert (
        not model.top.kernel.any()
        and Checkpoint(model=model).read(saved, on_missing="ignore").missing
    )


def test_a_new_head(saved):
    root = Checkpoint(model=net(0, classes=3), opt=Optimizer())
    for call in root.read, root.check:
        with pytest.raises(MismatchError, match=r"model/head/kernel: expected float32\[4, 3\]"):
            call(saved)
    assert not root.model.body[0].kernel.any()
    status = root.read(saved, on_mismatch="skip")
    assert root.model.body[1].kernel.all() and not root.model.head.kernel.any()
    assert status.skipped[:2] == ["model/head/kernel", "model/head/bias"] and status.missing == []
    assert root.opt.get_slot(root.model.body[0].kernel, "m").all()
    with pytest.raises(KeyError, match="no slot 'kernel/m'"):
        root.opt.get_slot(root.model.head.kernel, "m")


@pytest.mark.parametrize(
    ("how", "restored"),
    [
        ({"exclude": "model/head"}, 6),
        ({"exclude": ["opt", "**/bias"]}, 3),
        ({"include": "model/body/*/kernel"}, 2),
        ({"include": ["model/**", "opt"], "exclude": "model/b*"}, 4),
    ],
)
def test_include_and_exclude(how, restored, saved):
    root = Checkpoint(model=net(0), opt=Optimizer())
    status = root.read(saved, **how).assert_consumed()
    layers = [*root.model.body, root.model.head]
    untouched = sum(not v.any() for layer in layers for v in (layer.kernel, layer.bias))
    assert (len(status.restored), len(status.skipped)) == (restored, untouched)


def keras_3(fill):
    model = net(fill)
    weights = [model.head.kernel, model.body[0].bias]
    return Checkpoint(
        model=Node(layers=[model]), opt=Node(_trainable_variables=weights, step=Variable(fill))
    )


@pytest.mark.parametrize("pattern", ["opt", "opt/**", "opt/*"])
def test_excluding_an_optimizer_keeps_the_weights_filed_under_it(pattern, prefix):
    assert ("opt/_trainable_variables/0" + VALUE, [4, 10]) in checkpoint.list_variables(
        keras_3(1).write(prefix)
    )
    root = keras_3(0)
    assert root.read(prefix, exclude=pattern).assert_consumed().skipped == ["opt/step"]
    assert root.model.layers[0].head.kernel.all() and root.opt.step == 0
    root = keras_3(0)
    root.read(prefix, exclude="**/head")
    assert not root.model.layers[0].head.kernel.any()


def test_excluded_values_do_not_wait_and_live_only_paths_can_be_excluded(saved):
    root = Checkpoint(model=Node(new=Variable(0), head=dense(0, 4, 10)))
    root.read(saved, exclude=["model/body", "model/new"])
    root.model.body = [dense(0)]
    assert not root.model.body[0].kernel.any()


@pytest.mark.parametrize(
    "how",
    [
        {"include": "modle"},
        {"exclude": "modle"},
        {"rename": {"modle": "x"}},
        {"recipe": Recipe().drop("modle")},
    ],
)
def test_a_pattern_that_matches_nothing(how, saved):
    with pytest.raises(MismatchError, match="'modle' matches nothing. Did you mean 'model'"):
        Checkpoint(model=net(0)).read(saved, **how)


def test_renames_swap_and_take_wildcards_and_slashes(prefix):
    Checkpoint(m={"a/b": Variable(1), "x1": Variable(2), "p": Variable(3), "q": Variable(4)}).write(
        prefix
    )
    root = Checkpoint(m=Node(c=Variable(0), y=[None, Variable(0)], p=Variable(0), q=Variable(0)))
    rename = {"m/a/b": "m/c", "m/x{n}": "m/y/{n}", "m/p": "m/q", "m/q": "m/p"}
    root.read(prefix, rename=rename).assert_consumed()
    assert [root.m.c, root.m.y[1], root.m.p, root.m.q] == [1, 2, 4, 3]


def test_a_recipe_infers_from_the_live_model_and_slots_follow(prefix):
    grid = np.arange(12, dtype="f4").reshape(2, 6)
    model = Node(qk=Variable(grid), table=Variable(grid), unread=Variable(grid))
    Checkpoint(m=model, opt=adam_for(model.qk, model.table, fill=1)).write(prefix)
    damage(prefix, "m/unread" + VALUE)
    shapes = {"q": (2, 2), "k": (2, 2, 2), "table": (3, 6), "new": (2,)}
    root = Checkpoint(
        m=Node(**{n: Variable(np.zeros(s, "f4")) for n, s in shapes.items()}), opt=Optimizer()
    )
    recipe = Recipe().drop("m/unread").split("m/qk", ["m/q", "m/k"], axis=1).reshape("m/k")
    root.read(prefix, recipe=recipe.pad("m/table", value=-1).constant("m/new", 5)).assert_consumed()
    assert root.m.k.numpy().ravel().tolist() == grid[:, 2:].ravel().tolist()
    assert (root.m.table[:, 0].tolist(), root.m.new.numpy().tolist()) == ([0, 6, -1], [5, 5])
    assert root.opt.get_slot(root.m.table, "m")[:, 0].tolist() == [2, 2, 0]
    assert root.opt.get_slot(root.m.k, "v").shape == (2, 2, 2)


def test_a_wrong_transpose_is_reported_with_no_data_read(prefix):
    checkpoint.save_tensors(prefix, {"kernel": np.ones((3, 2), "f4"), "bias": np.ones(2, "f4")})
    open(prefix + ".data-00000-of-00001", "w").close()
    with pytest.raises(
        MismatchError,
        match=r"kernel \(step 1\): transpose\(\) gives float32\[2, 3\], expected float32\[3, 2\]",
    ):
        Checkpoint(dense(0)).read(prefix, recipe=Recipe().transpose("kernel"))
    with pytest.raises(checkpoint.CorruptCheckpointError, match="has 0 bytes"):
        Checkpoint(dense(0)).check(prefix)
