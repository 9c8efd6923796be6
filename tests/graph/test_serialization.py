import collections
import types

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, ObjectGraphView, UnsavableError
from checkpoint.save_util import SaveableCompatibilityConverter, serialize_graph_view
from tests.helpers import VALUE, Node, adam_for, dense
from trackable import PythonState, SaveableObject, SaveSpec, Trackable, Variable, untracked


class Text(PythonState):
    def __init__(self, text):
        self.text = text

    def serialize(self):
        return self.text

    def deserialize(self, string_value):
        self.text = string_value.decode()


def edges(proto):
    return [{edge.local_name: edge.node_id for edge in node.children} for node in proto.nodes]


def test_traversal_is_breadth_first_and_identity_decides():
    class AlwaysEqual(Node):
        def __eq__(self, other):
            return True

    shared, first, second = Variable(1), AlwaysEqual(), AlwaysEqual()
    root = Node(a=first, b=second)
    first.deep, second.also, second.up = shared, shared, root
    extra = Variable(2)
    objects, paths = ObjectGraphView(root, [("extra", extra)]).breadth_first_traversal()
    assert list(map(id, objects)) == list(map(id, [root, first, second, extra, shared]))
    assert [[edge.name for edge in paths[obj]] for obj in objects] == [
        [], ["a"], ["b"], ["extra"], ["a", "deep"],
    ]  # fmt: skip
    assert paths.node_id(second) == 2 and Variable(1) not in paths


def test_a_view_subclass_decides_the_edges():
    class WithoutBias(ObjectGraphView):
        def list_children(self, obj):
            return [edge for edge in super().list_children(obj) if edge.name != "bias"]

    assert list(serialize_graph_view(WithoutBias(dense(1))).tensors) == ["kernel" + VALUE]


def test_keys_order_and_marks():
    point = collections.namedtuple("Point", "x")(Variable(1))
    layer = dense(1)
    root = Node(
        text=Text("t"), empty=[], **{"a.b/c": point}, w=layer.bias, opt=adam_for(layer.bias)
    )
    tensors, savers, proto = serialize_graph_view(ObjectGraphView(root))
    assert list(tensors) == [
        "w" + VALUE,
        "a..b.Sc/x" + VALUE,
        "w/.OPTIMIZER_SLOT/opt/m" + VALUE,
        "w/.OPTIMIZER_SLOT/opt/v" + VALUE,
        "text/.ATTRIBUTES/py_state",
    ]
    assert savers == {} and edges(proto)[3] == {"x": 6, "0": 6}
    assert [i for i, node in enumerate(proto.nodes) if not node.has_checkpoint_values.value] == [2]
    assert np.shares_memory(tensors["w" + VALUE], np.asarray(layer.bias))


def test_values_are_found_through_a_cycle():
    a, b = Node(), Node()
    a.b, b.a, a.v = b, a, Node(deeper=Variable(1))
    assert all(node.has_checkpoint_values.value for node in Checkpoint(a=a).object_graph().nodes)


@pytest.mark.parametrize("form", [dict, list])
def test_object_map_saves_stand_ins(form):
    root = Node(a=Variable(1, name="a"), b=Variable(2), text=Text("live"))
    pairs = [(root.a, np.array(5, np.int32)), (root.b, Variable(6)), (root.text, Text("copy"))]
    plain = serialize_graph_view(ObjectGraphView(root))
    mapped = serialize_graph_view(ObjectGraphView(root), object_map=form(pairs))
    assert [tensor.item() for tensor in mapped.tensors.values()] == [5, 6, "copy"]
    assert mapped.object_graph_proto == plain.object_graph_proto


def test_the_cache_is_never_stale():
    root, cache = Node(layers=[dense(1)], text=Text("a"), opt=adam_for()), {}
    changes = [
        lambda: None,
        lambda: root.layers.append(dense(2)),
        lambda: root.layers.reverse(),
        lambda: setattr(root.layers[0].bias, "name", "renamed"),
        lambda: root.opt.add_slot(root.layers[1].bias, "m"),
        lambda: setattr(root.text, "text", "b"),
        lambda: setattr(root.layers[0], "bias", root.layers[1].bias),
        lambda: delattr(root, "text"),
    ]
    for change in changes:
        serialize_graph_view(ObjectGraphView(root), cache=cache).object_graph_proto.Clear()
        change()
        cached = serialize_graph_view(ObjectGraphView(root), cache=cache)
        np.testing.assert_equal(tuple(cached), tuple(serialize_graph_view(ObjectGraphView(root))))


def test_lazy_specs_are_computed_once_when_written(prefix):
    calls = []

    class Computed(Trackable):
        def _serialize_to_tensors(self):
            return {
                "some": SaveSpec(lambda: calls.append(1) or np.arange(3), dtype=np.int64),
                "none": SaveSpec(lambda: None, dtype=np.int64),
            }

    root = Checkpoint(c=Computed())
    root.object_graph()
    assert calls == []
    root.write(prefix)
    assert calls == [1]
    assert checkpoint.list_variables(prefix)[1:] == [("c/.ATTRIBUTES/some", [3])]


def test_the_converter_on_its_own():
    class Saveable(SaveableObject):
        def restore(self, restored_tensors, restored_shapes):
            self.op.extend(restored_tensors)

    got = []
    specs = [SaveSpec(1, "", "p/.ATTRIBUTES/a"), SaveSpec([2], "2 0,1", "p/.ATTRIBUTES/b")]
    converter = SaveableCompatibilityConverter(got, [Saveable(got, specs, "p")])
    assert converter._serialize_to_tensors() == {
        "p/.ATTRIBUTES/a": 1,
        "p/.ATTRIBUTES/b": {"2 0,1": [2]},
    }
    converter._restore_from_tensors({"a": 3, "b": {"2 0,1": [4]}})
    assert got == [3, [4]]
    with pytest.raises(checkpoint.MismatchError, match="ATTRIBUTES/b"):
        converter._restore_from_tensors({"a": 3})


def with_attribute(value):
    items = type("Layers", (list,), {})()
    items.bias = value
    return items


class Broken(Trackable):
    def _serialize_to_tensors(self):
        raise RuntimeError("not ready")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({Variable(1)}, r"m/x: this set holds a Variable"),
        (types.SimpleNamespace(layers=[dense(1)]), r"m/x: this SimpleNamespace holds a Node"),
        ({"a": Variable(1)}.values(), r"m/x: this dict_values holds"),
        (type("Both", (Trackable, set), {})([Variable(1)]), r"m/x/items: this set holds"),
        (with_attribute(Variable(1)), r"m/x/bias: "),
        ({1: Variable(1)}, r"m/x/1: a dict key .* not 1"),
        (np.array(["2020"], "M8[Y]"), r"m/x: .*datetime64"),
        (np.array([{}]), r"m/x: expected numbers or strings, found dict"),
        (np.ma.array([1], mask=[1]), r"m/x: a masked array"),
        (Text(3), r"m/x: expected str or bytes"),
        (Broken(), r"m/x: .*not ready"),
        ({"\udc80": Variable(1)}, "not valid text"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_old_save_stays(value, message, prefix):
    Checkpoint(v=Variable(1)).write(prefix)
    with pytest.raises(UnsavableError, match=message):
        Checkpoint(m=Node(x=value)).write(prefix)
    assert checkpoint.load_variable(prefix, "v" + VALUE) == 1


def test_a_parent_pointer_does_not_excuse_a_set():
    model = Node()
    model.heads = {Node(parent=model, w=Variable(1))}
    with pytest.raises(UnsavableError, match="m/heads"):
        Checkpoint(m=model).object_graph()


def test_references_that_hide_nothing_are_fine():
    model = dense(1)
    model.frozen = {model.bias}
    model.callback = types.SimpleNamespace(trainer=Node(model=model, step=Variable(0)))
    model.data = types.SimpleNamespace(rows=np.zeros(3))
    model.teacher = untracked({Variable(1)})
    model.activation = np.tanh
    assert len(Checkpoint(m=model).object_graph().nodes) == 4


@pytest.mark.parametrize("value", [print, object(), {Variable(1)}])
def test_what_is_handed_to_checkpoint_must_be_savable(value):
    with pytest.raises(UnsavableError, match="^thing: "):
        Checkpoint(thing=value)
    with pytest.raises(UnsavableError, match="^state/1: "):
        Checkpoint(
            state=[np.zeros(1), value if not isinstance(value, set) else print]
        ).object_graph()


def test_slots_of_variables_outside_the_graph_are_refused():
    opt = adam_for(kernel := dense(1).kernel)
    with pytest.raises(UnsavableError, match="opt: .*kernel"):
        Checkpoint(opt=opt).object_graph()
    assert len(Checkpoint(opt=opt, rest=untracked(kernel)).object_graph().nodes) == 2
