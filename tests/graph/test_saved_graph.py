"""A saved graph is read a field at a time, and must be what its nodes say one by one."""

import random

import pytest

from checkpoint._proto.graph_pb2 import TrackableObjectGraph
from checkpoint.graph.saved.saved_graph import SavedGraph


def random_proto(rng):
    """Half of the graphs have zeros and empty names, which take no bytes."""
    proto, count = TrackableObjectGraph(), rng.randint(2, 12)
    least, names = rng.choice([(0, ["", "a", "é"]), (1, ["a", "b", "é"])])
    for _ in range(count):
        node = proto.nodes.add()
        for _ in range(rng.randint(0, 3)):
            node.children.add(node_id=rng.randrange(least, count), local_name=rng.choice(names))
        for _ in range(rng.randint(0, 2)):
            key = rng.choice(names) * rng.randint(1, 200)
            node.attributes.add(name=rng.choice(names), full_name="v", checkpoint_key=key)
        if rng.random() < 0.2:
            node.slot_variables.add(slot_name="m", slot_variable_node_id=rng.randrange(count))
        if rng.random() < 0.2:
            node.registered_saver.name, node.registered_saver.object_name = rng.choices(names, k=2)
        node.has_checkpoint_values.value = rng.random() < 0.5
    return proto


@pytest.mark.parametrize("seed", range(60))
def test_each_node_has_its_own_parts(seed):
    proto = random_proto(random.Random(seed))
    graph = SavedGraph.from_proto(proto, "c")
    assert len(graph.children) == len(proto.nodes)
    for number, node in enumerate(proto.nodes):
        edges = {each.local_name: each.node_id for each in node.children}
        attributes = {each.name: each.checkpoint_key for each in node.attributes}
        slots = [(0, "m", each.slot_variable_node_id) for each in node.slot_variables]
        saver = node.registered_saver
        assert list(graph.children[number].items()) == list(edges.items())
        assert graph.attributes.get(number) == (attributes or None)
        assert graph.slots.get(number) == (slots or None)
        assert graph.savers.get(number) == ((saver.name, saver.object_name) if saver.name else None)


def test_a_field_that_is_stored_twice_does_not_make_up_for_an_absent_one():
    twice, absent = b"\x08\x00\x08\x01\x12\x01a", b"\x12\x01b"
    root = b"".join(b"\n%c%b" % (len(edge), edge) for edge in (twice, absent))
    proto = TrackableObjectGraph.FromString(b"\n%c%b\n\x00" % (len(root), root))
    assert SavedGraph.from_proto(proto, "c").children == [{"a": 1, "b": 0}, {}]


def test_a_known_field_of_another_type_does_not_shift_the_others():
    packed_numbers, absent = b"\x08\x01\x0a\x01\x01\x12\x01a", b"\x12\x01b"
    root = b"".join(b"\n%c%b" % (len(edge), edge) for edge in (packed_numbers, absent))
    proto = TrackableObjectGraph.FromString(b"\n%c%b\n\x00" % (len(root), root))
    assert SavedGraph.from_proto(proto, "c").children == [{"a": 1, "b": 0}, {}]
