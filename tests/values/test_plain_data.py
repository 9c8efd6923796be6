import collections
import copy
import json
import math
import pathlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import checkpoint
from checkpoint import Checkpoint, CheckpointOptions
from tests.helpers import FIXTURES, VALUE, Node, files
from trackable import Variable

EVERYTHING = {
    "scalars": [
        None,
        True,
        3,
        -(2**200),
        0.1,
        -0.0,
        math.inf,
        math.nan,
        1 + 2j,
        "é\ud800",
        b"\0\xff",
    ],
    "containers": (
        (),
        {1: "a", (2, 3): None},
        {3, 1},
        frozenset("a"),
        range(1, 9, 2),
        bytearray(b"a"),
    ),
    "collections": [
        collections.OrderedDict(b=1, a=2),
        collections.Counter([5, 5]),
        collections.deque([1], maxlen=3),
        collections.defaultdict(list, a=[1]),
    ],
    "numpy": [np.float32(0.5), np.int64(3)],
}
HASHABLE = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary())
PLAIN = st.recursive(
    HASHABLE,
    lambda inner: (
        st.lists(inner, min_size=1)
        | st.tuples(inner, inner)
        | st.dictionaries(HASHABLE, inner, min_size=1)
    ),
    max_leaves=10,
)


@settings(max_examples=150)
@given(value=PLAIN)
def test_plain_values_come_back_exactly(value, prefix):
    Checkpoint(x=value).write(prefix, CheckpointOptions(durable=False))
    root = Checkpoint(x=None)
    root.read(prefix).assert_consumed()
    assert repr(root.x) == repr(value)


@pytest.mark.parametrize("name", ["python-value-v1", "python-value-v2-builtin"])
def test_the_golden_files_of_the_built_in_types(name, prefix):
    golden = FIXTURES / "golden" / name
    root = Checkpoint(state={})
    root.read(golden).assert_consumed()
    assert repr(root.state) == repr(EVERYTHING)
    written = Checkpoint(state=EVERYTHING).write(prefix)
    assert files(written) == files(golden.with_name("python-value-v2-builtin"))
    assert checkpoint.diff(golden, written) == []


def test_a_key_is_text_or_a_number_as_it_was_saved(prefix):
    root = Checkpoint(x={0: None, "path": pathlib.Path()})
    root.read(Checkpoint(x={"0": 1, "path": pathlib.Path("a")}).write(prefix)).assert_consumed()
    assert root.x == {"0": 1, "path": pathlib.Path("a")}


def test_the_golden_file_from_a_format_with_only_text_keys():
    root = Checkpoint(x={0: None, "1": None})
    root.read(FIXTURES / "golden" / "python-value-v2-text-keys").assert_consumed()
    assert root.x == {0: "a", "1": "b"}


def test_a_list_is_refilled_for_its_aliases(prefix):
    Checkpoint(history=[0.5, 0.25], mixed={"w": np.ones(1), "log": [1]}).write(prefix)
    history, log = [], [7, 8]
    Checkpoint(history=history, mixed={"w": np.zeros(1), "log": log}).read(prefix).assert_consumed()
    assert (history, log) == ([0.5, 0.25], [1])


def test_plain_values_on_a_trackable_are_configuration(prefix):
    Checkpoint(m=Node(units=1, sizes=[1], v=Variable(1))).write(prefix)
    model = Node(units=2, sizes=[2], v=Variable(2))
    Checkpoint(m=model).read(prefix).assert_consumed()
    assert (model.units, model.sizes, model.v) == (2, [2], 1)


def test_a_variable_restores_into_a_plain_number(prefix):
    Checkpoint(step=Variable(5)).write(prefix)
    root = Checkpoint(step=0)
    root.read(prefix)
    assert repr(root.step) == "5"


def test_data_that_contains_itself_is_refused():
    loop = [1]
    loop.append(loop)
    with pytest.raises(checkpoint.UnsavableError, match="loop: .*contains itself"):
        Checkpoint(loop=loop).object_graph()


@pytest.mark.parametrize(
    "document",
    [
        "{",
        *map(json.dumps, [{"version": 3}, {"version": 1, "value": {"os.system": 0}}]),
    ],
)
def test_an_invalid_document_is_refused(document, prefix):
    Checkpoint(x=[1]).write(prefix)
    tensors = checkpoint.restore_tensors(prefix) | {"x/.ATTRIBUTES/PYTHON_VALUE": document}
    root = Checkpoint(x=[2])
    with pytest.raises(checkpoint.CorruptCheckpointError, match="x/.ATTRIBUTES/PYTHON_VALUE"):
        root.read(checkpoint.save_tensors(prefix, tensors))
    assert root.x == [2]


def test_a_document_that_is_too_deep_to_parse_is_too_large(prefix):
    Checkpoint(x=[1]).write(prefix)
    tensors = checkpoint.restore_tensors(prefix) | {"x/.ATTRIBUTES/PYTHON_VALUE": "[" * 100_000}
    root = Checkpoint(x=[2])
    with pytest.raises(checkpoint.TooLargeError, match="PYTHON_VALUE.*recursion limit"):
        root.read(checkpoint.save_tensors(prefix, tensors))
    assert root.x == [2]


Record = collections.namedtuple("Record", "epoch loss")


def test_a_history_of_records_comes_back_at_its_saved_length(prefix):
    Checkpoint(a=[Record(0, 0.5)], b=[{"loss": 0.5, "counts": np.ones(2)}], c=Record(1, 2)).write(
        prefix
    )
    root = Checkpoint(a=[], b=[], c=Record(0, 0))
    root.read(prefix).assert_consumed()
    root.a.append(Record(1, 0.25))
    assert [record.loss for record in copy.deepcopy(root.a)] == [0.5, 0.25]
    assert root.b[0]["counts"].tolist() == [1, 1] and repr(root.c) == "Record(epoch=1, loss=2)"


def test_nested_containers_keep_their_aliases_and_factories(prefix):
    saved = {
        "log": [1],
        "q": collections.defaultdict(lambda: 1, a=2),
        "d": collections.deque([1, 2]),
    }
    Checkpoint(s=saved).write(prefix)
    log = []
    root = Checkpoint(
        s={"log": log, "q": collections.defaultdict(lambda: 7), "d": collections.deque([0], 1)}
    )
    root.read(prefix).assert_consumed()
    assert root.s["log"] is log and (log, root.s["q"]["a"], root.s["q"]["b"]) == ([1], 2, 7)
    assert list(root.s["d"]) == [1, 2]


def test_a_dict_that_lacks_some_saved_items(prefix):
    Checkpoint(s={"step": 3, "best": 0.9, "w": np.ones(1)}).write(prefix)
    root = Checkpoint(s={"step": 0})
    with pytest.warns(checkpoint.CheckpointWarning, match="has s/best, s/w, for which"):
        assert root.read(prefix).assert_existing_objects_matched().unused == ["s/best", "s/w"]
    root.s["w"], root.s["best"] = np.zeros(1), 0.1
    assert root.s == {"step": 3, "w": 0, "best": 0.1} and type(root.s) is dict


@pytest.mark.parametrize(
    "build",
    [
        lambda m: Checkpoint(m, losses=m.history),
        lambda m: Checkpoint(m, history=m.history),
        lambda m: Checkpoint(m=m, s={"h": m.history, "x": np.ones(1)}),
        lambda m: Checkpoint({"h": m.history}),
    ],
)
@pytest.mark.parametrize("start", [[], [9]])
def test_a_list_is_saved_if_any_path_hands_it_over(build, start, prefix):
    build(Node(w=Variable(1), history=[0.5])).write(prefix)
    model = Node(w=Variable(1), history=list(start))
    build(model).read(prefix).assert_consumed()
    assert model.history == [0.5]


def test_a_scalar_array_stays_saved_after_arithmetic(prefix):
    model = Node(t=np.array(0))
    model.t = model.t + 1
    assert checkpoint.load_variable(Checkpoint(m=model).write(prefix), "m/t" + VALUE) == 1
