"""Data comes back as data: into None, into empty containers, and never over what is added later."""

import collections
import contextlib

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointWarning, CorruptCheckpointError, MismatchError
from checkpoint.graph.saved.graph_proto import split_forms
from tests import nestings
from tests.helpers import FIXTURES, Node, damage, dense, files, open_files
from tests.nestings import Point, described
from trackable import Variable

GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
ones = np.ones
EVERY_FORM = {
    "state": {0: {"step": np.array(3.0), "m": ones(2)}, 1: {}},
    "ordered": collections.OrderedDict(b=ones(1), a=None),
    "groups": collections.defaultdict(list, a=[ones(1), ones(2)]),
    "others": (Point(ones(1), 2), collections.deque([np.array(["é"])], 4), [], (), "text"),
}


def change_graph(prefix, change):
    tensors = checkpoint.restore_tensors(prefix)
    graph = {GRAPH: np.array(change(tensors[GRAPH].item()), object)}
    return checkpoint.save_tensors(prefix, tensors | graph)


def test_nestings_come_back_equal_unless_the_rule_names_them(prefix):
    nestings.check_generated(nestings.ARRAYS, 400, prefix)


@pytest.mark.parametrize(
    ("value", "target", "kind"),
    [
        ({0: 1, "0": 2}, None, "equal"),
        ([{0: 1, "0": ones(1)}], [], "equal"),
        ([ones(1), ()], [], "equal"),
        ((), None, "equal"),
        ({0: 1, "0": ones(1)}, None, "clashing keys"),
        ([], None, "no values"),
        ([[]], [], "no values"),
        ([()], [], "no values"),
        ([[[]], []], [[], None], "no values"),
        ([ones(1), [1]], [np.zeros(1), []], "equal"),
        ([ones(1), ()], [np.zeros(1), None], "equal"),
        ({"a": (1, 2), "w": ones(1)}, {"a": (), "w": np.zeros(1)}, "equal"),
        ({"a": ([],), "w": ones(1)}, {"a": (), "w": np.zeros(1)}, "equal"),
    ],
)
def test_each_kind_of_nesting(value, target, kind, prefix):
    assert nestings.check(value, target, prefix) == kind


@pytest.mark.parametrize("value", [{0: (), "0": ones(1)}, {0: (), "0": (), "w": ones(1)}])
def test_clashing_keys_are_refused_whatever_their_items(value, prefix):
    assert nestings.check(value, None, prefix) == "clashing keys"


@pytest.mark.parametrize("target", [lambda: None, dict, lambda: dict.fromkeys(EVERY_FORM)])
@pytest.mark.parametrize("name", ["forms-v1", "forms-v1-with-values-v2"])
def test_the_golden_files_of_version_1(name, target, prefix):
    golden = FIXTURES / "golden" / name
    root = Checkpoint(x=target())
    root.read(golden).assert_consumed()
    assert described(root.x) == described(EVERY_FORM) and root.x["groups"]["new"] == []
    written = Checkpoint(x=EVERY_FORM).write(prefix)
    assert files(written) == files(golden.with_name("forms-v1-with-values-v2"))
    assert checkpoint.diff(golden, written) == []


def test_a_history_is_filled_for_its_aliases_and_then_left_alone(prefix, tmp_path):
    Checkpoint(losses=[np.array(1.0), np.array(2.0)], s={"by epoch": {3: ones(1)}}).write(prefix)
    losses, by_epoch, new = [], {}, np.array(99.0)
    root = Checkpoint(losses=losses, s={"by epoch": by_epoch})
    status = root.read(prefix).assert_consumed()
    root.losses.append(new)
    assert (losses, by_epoch) == ([1, 2, 99], {3: 1}) and root.losses is losses
    assert status.restored == ["losses", "s/by epoch"] and not open_files(tmp_path)


def test_a_shorter_list_warns_and_keeps_what_is_added(prefix):
    Checkpoint(x=[ones(1), ones(1)]).write(prefix)
    root = Checkpoint(x=[np.zeros(1)])
    with pytest.warns(CheckpointWarning, match="has x/1, for which"):
        root.read(prefix)
    root.x.append(np.zeros(1))
    assert root.x == [1, 0]


def test_data_beside_trackables_and_as_the_root(prefix):
    Checkpoint(s={"model": dense(1), "losses": [ones(1)]}).write(prefix)
    root = Checkpoint(s={"model": dense(0), "losses": []})
    root.read(prefix).assert_consumed()
    assert root.s["losses"] == [1]
    Checkpoint([ones(1), ones(2)], epoch=3).write(prefix)
    items = []
    Checkpoint(items).read(prefix)
    assert described(items) == described([ones(1), ones(2)])


def test_what_was_shared_is_shared_again(prefix):
    model, other = Node(w=ones(1)), ones(2)
    Checkpoint(m=model, x=[model.w, other, other]).write(prefix)
    root = Checkpoint(m=Node(w=np.zeros(1)), x=[])
    root.read(prefix).assert_consumed()
    assert root.x[0] is root.m.w and root.x[1] is root.x[2] and root.m.w == 1


def test_renames_and_selections_reach_inside(prefix):
    Checkpoint(old={"a": ones(1), "b": [ones(1)], "c": ones(1)}, y=[ones(1)], n=1).write(prefix)
    root = Checkpoint(new={}, y=[], n=0)
    root.read(prefix, rename={"old": "new"}, exclude=["new/a", "new/b", "y"]).assert_consumed()
    assert (root.new, root.y) == ({"c": 1}, [])


def test_a_conversion_keeps_the_forms(prefix):
    checkpoint.convert(Checkpoint(x=EVERY_FORM).write(prefix), prefix + "-2", rename={"x": "y"})
    root = Checkpoint(y=None)
    root.read(prefix + "-2").assert_consumed()
    assert described(root.y) == described(EVERY_FORM)


def test_a_failed_restore_leaves_them_empty(prefix):
    Checkpoint(x=[ones(1)], y=[ones(1)], n=None, w=ones(1)).write(prefix)
    root = Checkpoint(x=[], y=None, w=np.zeros(1))
    damage(prefix, "w/.ATTRIBUTES/VARIABLE_VALUE")
    with pytest.raises(CorruptCheckpointError, match="'w/.* checksum"):
        root.read(prefix)
    assert (root.x, root.y) == ([], None)


@pytest.mark.parametrize("beside", [{}, {"data": [ones(1)]}])
def test_variables_still_wait_quietly(beside, prefix):
    Checkpoint(layers=[Variable(1), dense(2)], **beside).write(prefix)
    assert bool(checkpoint.object_metadata(prefix).forms_version) == bool(beside)
    root = Checkpoint(layers=[])
    root.read(prefix)
    assert root.layers == []
    root.layers += [Variable(0), dense(0)]
    assert (root.layers[0], root.layers[1].bias[0]) == (1, -2)


@pytest.mark.parametrize("beside", [{}, {"w": ones(1)}])
def test_a_file_without_forms_warns_and_overwrites_nothing(beside, prefix):
    change_graph(
        Checkpoint(losses=[ones(1)], **beside).write(prefix), lambda graph: split_forms(graph)[0]
    )
    root = Checkpoint(losses=[], **beside)
    # Alone, the list may be one of variables. That shows only with its first item.
    at_the_call = pytest.warns(
        CheckpointWarning, match="has losses/0, .* cannot fill an empty list"
    )
    with at_the_call if beside else contextlib.nullcontext():
        root.read(prefix)
    with pytest.warns(CheckpointWarning, match="losses/0 did not exist"):
        root.losses.append(np.zeros(1))
    assert root.losses == [0]


def test_a_list_that_contains_itself_is_refused(prefix):
    loop = [ones(1)]
    loop.append(loop)
    with pytest.raises(MismatchError, match="x: it contains itself"):
        Checkpoint(x=[]).read(Checkpoint(x=loop).write(prefix))


@pytest.mark.parametrize(
    ("version", "form", "message"),
    [
        (2, "{}", "newer release"),
        (1, "[", "form is invalid"),
        (1, '{"kind":"container","integer_keys":3}', "form is invalid"),
        (1, '{"kind":"container","type":"dict","integer_keys":["a"]}', "x did not accept"),
    ],
)
def test_invalid_forms(version, form, message, prefix):
    proto = checkpoint.object_metadata(Checkpoint(x={"a": ones(1)}).write(prefix))
    proto.forms_version, proto.nodes[1].form = version, form
    with pytest.raises(checkpoint.CheckpointError, match=message):
        Checkpoint(x={}).read(change_graph(prefix, lambda _: proto.SerializeToString()))


def test_on_unused(prefix):
    Checkpoint(s={"a": ones(1), "b": ones(1)}, other=ones(1)).write(prefix)
    root = Checkpoint(s={"a": np.zeros(1)})
    for call in root.read, root.restore, root.check:
        with pytest.raises(MismatchError, match="has s/b, for which .* nothing was restored"):
            call(prefix, on_unused="raise", on_missing="ignore")
    with pytest.raises(ValueError, match="on_unused: expected one of"):
        root.read(prefix, on_unused="error")
    assert root.s["a"] == 0
    assert root.read(prefix, on_unused="ignore").unused == ["other", "s/b"]
    assert root.read(prefix, exclude="s/b", on_unused="raise").unused == ["other"]


@pytest.mark.parametrize("make", [lambda n: n / 2, lambda n: {"w": np.full(1, n), "log": [n]}])
def test_data_that_is_assigned_later_is_kept_unless_it_is_blank(make, prefix):
    Checkpoint(best=make(1), step=1).write(prefix)
    for value, expected in (make(2), make(2)), (None, make(1)):
        root = Checkpoint(step=0)
        root.read(prefix)
        said = pytest.warns(CheckpointWarning, match="best did not exist .* None will do")
        with said if value else contextlib.nullcontext():
            root.best = value
        assert root.best == expected


def test_a_subclass_of_list_is_filled_in_place(prefix):
    history = type("History", (list,), {})
    live = history()
    Checkpoint(x=live).read(Checkpoint(x=history([1, 2])).write(prefix)).assert_consumed()
    assert live == [1, 2]
