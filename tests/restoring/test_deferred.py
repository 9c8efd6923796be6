"""Values that wait for objects created after the restore."""

import copy
import functools
import gc
import pickle

import numpy as np
import pytest

from checkpoint import Checkpoint, CheckpointWarning, CorruptCheckpointError, MismatchError
from tests.helpers import VALUE, Node, adam_for, damage, dense, open_files
from trackable import Optimizer, Variable


def test_attributes_made_later(prefix):
    Checkpoint(model=Node(layer=dense(2), table=np.ones(2)), epoch=3).write(prefix)
    root = Checkpoint()
    status = root.read(prefix)
    root.model = None
    root.model = Node(layer=None)
    root.model.layer = Node()
    root.model.layer.kernel = Variable(np.zeros((3, 2), np.float32))
    assert root.model.layer.kernel[0, 0] == 2
    assert status.unused == ["epoch", "model/table", "model/layer/bias"]
    root.model.layer.bias, root.model.table = dense(0).bias, Variable(np.zeros(2))
    root.epoch = None
    assert (root.model.table.numpy().sum(), root.epoch) == (2, 3)
    status.assert_consumed()
    root.model.table = np.zeros(2)
    assert root.model.table.sum() == 0 and status.missing == ["model/table"]


def test_with_a_root(prefix):
    Checkpoint(dense(2), step=Variable(4)).write(prefix)
    model = Node()
    root = Checkpoint(model)
    status = root.read(prefix)
    model.kernel, model.bias, root.step = dense(0).kernel, dense(0).bias, Variable(0)
    status.assert_consumed()
    assert (model.kernel[0, 0], root.step) == (2, 4)


@pytest.mark.parametrize("order", [("model", "opt"), ("opt", "model")])
def test_slots_wait_for_their_variable_and_their_optimizer(order, prefix):
    layer = dense(1)
    Checkpoint(model=layer, opt=adam_for(layer.kernel, layer.bias, fill=1)).write(prefix)
    root, later = Checkpoint(), {"model": dense(0), "opt": Optimizer()}
    status = root.read(prefix)
    for name in order:
        assert later["opt"].get_slot_names() == []
        setattr(root, name, later[name])
    assert root.opt.add_slot(root.model.bias, "v").numpy().tolist() == [20, 20]
    status.assert_consumed()


def test_items_added_to_containers(prefix):
    saved = Node(
        layers=[Variable(i) for i in range(4)], table={"a": [Variable(5)], "b": Variable(6)}
    )
    Checkpoint(m=saved).write(prefix)
    layers, table = [], {}
    model = Node(layers=layers, table=table)
    status = Checkpoint(m=model).read(prefix)
    assert isinstance(model.layers, list) and isinstance(model.table, dict)
    model.layers.append(Variable(-1))
    model.layers += [Variable(-1)]
    assert model.layers == layers == [0, 1] and layers + model.layers == [0, 1, 0, 1]
    for duplicate in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        duplicate.layers.append(Variable(-1))
        assert type(duplicate.layers) is list and duplicate.layers == [0, 1, -1]
    model.layers.insert(9, Variable(-1))
    model.layers[3:] = [Variable(-1)]
    model.table.setdefault("a", []).append(Variable(-1))
    model.table.update(b=Variable(-1))
    assert (layers, table) == ([0, 1, 2, 3], {"a": [5], "b": 6})
    assert model.layers is layers and model.table is table and type(table["a"]) is list
    status.assert_consumed()


def test_a_list_assigned_later_and_then_grown(prefix):
    Checkpoint(m=Node(layers=[dense(1), dense(2)])).write(prefix)
    model = Node()
    status = Checkpoint(m=model).read(prefix)
    model.layers = []
    for _ in range(2):
        model.layers.append(dense(0))
    assert [layer.kernel[0, 0] for layer in model.layers] == [1, 2]
    assert type(model.layers) is list and status.assert_consumed()


def test_a_waiting_value_that_does_not_fit_is_refused_and_keeps_waiting(prefix):
    Checkpoint(a=dense(1), b=dense(2)).write(prefix)
    damage(prefix, "b/bias" + VALUE)
    root, wrong = Checkpoint(), dense(0, n=5)
    root.read(prefix)
    with pytest.raises(MismatchError, match=r"a/kernel: expected float32\[5, 2\]"):
        root.a = wrong
    with pytest.raises(CorruptCheckpointError, match="b/bias"):
        root.b = dense(0)
    assert not hasattr(root, "a") and wrong.bias.sum() == 0
    root.a = dense(0)
    assert root.a.kernel[0, 0] == 1


def test_an_object_attached_later_warns_of_what_the_file_lacks(prefix):
    Checkpoint(a=Node(x=Variable(1))).write(prefix)
    root = Checkpoint()
    root.read(prefix)
    with pytest.warns(CheckpointWarning, match="no value for a/y;"):
        root.a = Node(x=Variable(0), y=Variable(0))


def test_values_come_from_the_save_that_was_opened(prefix, tmp_path):
    Checkpoint(m=Node(a=Variable(1), b=Variable(1))).write(prefix)
    model = Node()
    status = Checkpoint(m=model).read(prefix)
    Checkpoint(m=Node(a=Variable(2), b=Variable(2))).write(prefix)
    model.a = Variable(0)
    assert open_files(tmp_path)
    model.b = Variable(0)
    assert (model.a, model.b) == (1, 1)
    assert open_files(tmp_path) == [] and status.assert_consumed()


def test_a_later_restore_wins_and_releases_the_earlier_files(tmp_path):
    root = Checkpoint(v=Variable(0))
    for n in range(1, 6):
        root.read(Checkpoint(v=Variable(n), opt=dense(n)).write(tmp_path / f"c{n}"))
    assert len(open_files(tmp_path)) == 1
    root.read(Checkpoint(v=Variable(9), opt=Node(bias=dense(9).bias)).write(tmp_path / "partial"))
    with pytest.warns(CheckpointWarning, match="partial has no value for opt/kernel"):
        root.opt = dense(0)
    assert (root.opt.kernel[0, 0], root.opt.bias[0]) == (5, -9)


def test_dropping_the_checkpoint_releases_its_files(prefix, tmp_path):
    model = dense(1)
    Checkpoint(model=model, opt=dense(1)).write(prefix)
    gc.disable()
    try:
        Checkpoint(model=model).read(prefix)
        assert open_files(tmp_path) == []
    finally:
        gc.enable()


def test_cached_properties_and_overridden_children(prefix):
    class Lazy(Node):
        @functools.cached_property
        def w(self):
            return Variable(0)

        def _trackable_children(self, **kwargs):
            return super()._trackable_children(**kwargs)

    Checkpoint(m=Node(w=Variable(4), items=[Variable(5)])).write(prefix)
    model = Lazy(items=[])
    Checkpoint(m=model).read(prefix)
    model.items.append(Variable(0))
    assert (model.w, model.items[0]) == (4, 5)
