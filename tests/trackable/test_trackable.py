import collections
import copy
import dataclasses
import pickle

import attrs
import numpy as np
import pytest

from checkpoint import Checkpoint, ObjectGraphView
from tests.helpers import Node, adam_for, dense
from trackable import Optimizer, Trackable, Variable, untracked


def names(obj):
    return [name for name, _ in ObjectGraphView(obj).list_children(obj)]


@dataclasses.dataclass
class Data(Trackable):
    z: object
    skipped: object
    a: object = None


@dataclasses.dataclass(frozen=True)
class FrozenData(Trackable):
    z: object
    skipped: object
    a: object = None


@dataclasses.dataclass(slots=True)
class SlotData(Trackable):
    z: object
    skipped: object
    a: object = None


@attrs.define
class Attrs(Trackable):
    z: object
    skipped: object
    a: object = None


@attrs.frozen
class FrozenAttrs(Trackable):
    z: object
    skipped: object
    a: object = None


@attrs.define
class ValidatedAttrs(Trackable):
    z: object = attrs.field(validator=attrs.validators.instance_of(Variable))
    skipped: object
    a: object = attrs.field(default=None, converter=lambda value: value)


COPIES = [lambda obj: obj, copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))]


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("cls", [Data, FrozenData, SlotData, Attrs, FrozenAttrs, ValidatedAttrs])
def test_record_classes(cls, duplicate, prefix):
    def make(n):
        return duplicate(cls(Variable(n), untracked(Variable(n)), [Variable(n + 1)]))

    assert names(make(1)) == ["z", "a"]
    Checkpoint(m=make(1)).write(prefix)
    target = make(7)
    Checkpoint(m=target).read(prefix).assert_consumed()
    assert (target.z, target.skipped, target.a[0]) == (1, 7, 2)


@pytest.mark.parametrize("cls", [Data, SlotData, Attrs, ValidatedAttrs])
def test_record_classes_get_waiting_values(cls, prefix):
    Checkpoint(m=cls(Variable(1), None, Variable(2))).write(prefix)
    target = cls(Variable(0), None)
    Checkpoint(m=target).read(prefix)
    target.a = Variable(0)
    assert target.a == 2


def test_edges_are_in_order_of_first_assignment():
    node = Node(late=None, b=Variable(1), a=Variable(1), gone=Variable(1))
    node._track_trackable(Variable(1), "not an attribute")
    node.late = Variable(1)
    node.b = Variable(2)
    del node.a
    node.a = Variable(2)
    node.gone = "now configuration"
    assert names(node) == ["b", "not an attribute", "late", "a"]


def test_track_trackable_refuses_a_taken_name():
    node, other = Node(v=Variable(1)), Variable(2)
    with pytest.raises(ValueError, match="overwrite=True"):
        node._track_trackable(other, "v")
    node._track_trackable(other, "v", overwrite=True)
    assert ObjectGraphView(node).children(node)["v"] is other


def test_untracked_lasts_until_another_value_is_assigned():
    node = Node(cache=untracked(np.zeros(2)))
    node.cache += 1
    assert (names(node), node.cache.tolist()) == ([], [1, 1])
    node.cache, node.other = np.zeros(2), untracked(np.zeros(2))
    del node.other
    node.other = np.zeros(2)
    assert names(node) == ["cache", "other"]


def test_containers_stay_plain_and_a_save_records_what_is_there():
    layers, table = [Variable(3), Variable(1), Variable(2)], {"a": Variable(1), "b": Variable(2)}
    node = Node(layers=layers, table=table)
    layers.sort(key=int)
    layers.pop()
    del table["a"]
    assert node.layers is layers and node.table is table
    view = ObjectGraphView(node)
    assert {name: int(v) for name, v in view.list_children(layers)} == {"0": 1, "1": 2}
    assert list(view.children(table)) == ["b"]


def test_other_containers_are_nodes_only_if_they_hold_state():
    node = Node(
        empty=collections.defaultdict(list),
        sizes=(1, (2, 3)),
        queue=collections.deque([Variable(1)]),
        table=collections.defaultdict(list, a=[Variable(1)]),
    )
    assert names(node) == ["queue", "table"]


@pytest.mark.parametrize("duplicate", COPIES[1:])
def test_copies_of_an_optimizer_keep_slots_with_the_copied_variables(duplicate):
    layer = dense(1)
    both = duplicate(Node(layer=layer, opt=adam_for(layer.kernel, fill=2)))
    assert both.opt.get_slot(both.layer.kernel, "v").numpy()[0, 0] == 20
    with pytest.raises(KeyError, match="kernel/v"):
        both.opt.get_slot(layer.kernel, "v")


def test_add_slot_returns_the_slot_that_exists():
    optimizer, variable = Optimizer(), Variable(np.ones(2, np.float16))
    slot = optimizer.add_slot(variable, "m")
    assert optimizer.add_slot(variable, "m", 5) is slot
    assert (slot.dtype, slot.numpy().tolist(), optimizer.get_slot_names()) == ("f2", [0, 0], ["m"])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *[
            (1.5, "float32"),
            ([1, 2], "int32"),
            (2**40, "int64"),
            (True, "bool"),
            (1j, "complex128"),
        ],
        *[(np.float64(1), "float64"), ([np.ones(1)], "float64"), ("é", "object"), ([], "float32")],
        (np.ones(2, ">i2"), "int16"),
    ],
)
def test_variable_dtypes(value, dtype):
    assert Variable(value).dtype == dtype


def test_a_variable_is_usable_as_an_array():
    source = np.arange(4.0).reshape(2, 2)
    v = same = Variable(source)
    before = v.numpy()
    v += 1
    v.assign_add(np.ones((2, 2))).assign_sub(np.full((2, 2), 0.5))
    assert v is same and before.tolist() == source.tolist() == [[0, 1], [2, 3]]
    assert (np.eye(2) @ v).tolist() == (source + 1.5).tolist()
    assert (v.T[0, 1], v.sum(), np.mean(v), len(v), np.stack([v, v]).shape) == (
        3.5,
        12,
        3,
        2,
        (2, 2, 2),
    )
    assert (f"{Variable(0.25):.1f}", range(9)[Variable(3)], {v: 1}[v]) == ("0.2", 3, 1)
    assert Variable(b"a\0").numpy() == b"a\0"
    assert Variable([1], "bfloat16").dtype.name == "bfloat16"


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        ([1, 2], ValueError, r"has shape \(\), not \(2,\)"),
        (1.5, TypeError, "has dtype uint8, not float"),
        (300, OverflowError, "does not fit"),
    ],
)
def test_assign_refuses_what_would_change_meaning(value, error, cause):
    variable = Variable(1, np.uint8)
    with pytest.raises(error, match=cause):
        variable.assign(value)
    assert variable == 1
