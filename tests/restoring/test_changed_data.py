"""Data that changes on a `Trackable` after construction is state, and all else is configuration."""

import collections
import copy
import dataclasses
import pickle

import attrs
import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointWarning, MismatchError, UnsavableError
from tests.docs import ROOT
from tests.helpers import Node, dense, files
from tests.nestings import described
from trackable import Module, Optimizer, Trackable, Variable, untracked

ABSENT = object()


def holder(first):
    return Node(w=Variable(1)) if first is ABSENT else Node(w=Variable(1), x=copy.deepcopy(first))


def seen(node):
    return described(vars(node).get("x", ABSENT))


def become(value):
    return lambda node: setattr(node, "x", copy.deepcopy(value))


CHANGES = {
    "a counter": (0, become(5)),
    "an integer that became a float": (0, become(0.5)),
    "a numpy scalar": (0.0, become(np.float32(0.5))),
    "a huge integer": (0, become(2**100)),
    "a best result": (None, become(0.25)),
    "a new number": (ABSENT, become(3)),
    "a number that became None": (1, become(None)),
    "a tuple": ((0, 0), become((0.5, 3))),
    "a history": ([], lambda node: node.x.append({"loss": 0.5, "name": "a"})),
    "a queue that has run out": ([1, 2], lambda node: node.x.clear()),
    "a list that became None": ([1], become(None)),
    "a nested count": ({"a": {"n": 0}}, lambda node: node.x["a"].update(n=1)),
    "a window": (collections.deque(maxlen=2), lambda node: node.x.extend([1, 2, 3])),
    "counts": (collections.Counter(), lambda node: node.x.update("aab")),
    "a number beside an array": ({"n": 0, "m": np.ones(1)}, lambda node: node.x.update(n=2)),
    "moments": ({}, lambda node: node.x.update({"w": np.ones(2), 0: np.ones(1)})),
    "a buffer": (collections.deque(), lambda node: node.x.append((np.ones(2), 0.5))),
    "a sum that became an array": (0, become(np.array(2.5))),
    "a list of arrays": ([], lambda node: node.x.append(np.ones(2))),
}
ARRAYS = {
    "best weights": (None, become(np.ones(2))),
    "a new array": (ABSENT, become(np.ones(2))),
    "one more array": ([np.zeros(1)], lambda node: node.x.append(np.ones(2))),
}


def cases(table):
    return pytest.mark.parametrize(("first", "change"), table.values(), ids=table.keys())


@cases(CHANGES | ARRAYS)
def test_a_change_reaches_a_fresh_object_and_its_next_save(first, change, prefix):
    change(trained := holder(first))
    Checkpoint(m=trained).write(prefix)
    for _ in range(2):
        root = Checkpoint(m=holder(first))
        root.check(prefix)
        assert seen(root.m) == seen(holder(first))
        root.read(prefix).assert_consumed()
        assert seen(root.m) == seen(trained)
        root.write(prefix)


@cases(CHANGES)
def test_a_save_from_before_the_change_puts_the_first_value_back(first, change, tmp_path):
    root = Checkpoint(m=holder(first))
    before = root.write(tmp_path / "before")
    change(root.m)
    root.read(before).assert_consumed()
    assert seen(root.m) == seen(holder(first))


@cases(CHANGES | ARRAYS)
def test_a_failed_restore_leaves_the_data_as_it_was(first, change, tmp_path):
    class Refusing(Trackable):
        def _serialize_to_tensors(self):
            return {"n": np.ones(1)}

        def _restore_from_tensors(self, _):
            raise ValueError("no")

    change(trained := holder(first))
    for saved, live in (trained, holder(first)), (holder(first), trained):
        path, before = Checkpoint(m=saved, z=Refusing()).write(tmp_path / "a"), seen(live)
        with pytest.raises(MismatchError, match="z did not accept"):
            Checkpoint(m=live, z=Refusing()).read(path, on_missing="ignore")
        assert seen(live) == before


@cases(CHANGES)
def test_excluded_data_neither_moves_on_nor_goes_back(first, change, tmp_path):
    change(trained := holder(first))
    for saved, live in (trained, holder(first)), (holder(first), trained):
        before = seen(live)
        Checkpoint(m=live).read(Checkpoint(m=saved).write(tmp_path / "a"), include="m/w")
        assert seen(live) == before


def test_a_list_is_refilled_in_place_both_ways(tmp_path):
    root = Checkpoint(m=holder([]))
    alias, paths = root.m.x, []
    for n in range(3):
        paths.append(root.write(tmp_path / str(n)))
        alias.append(n)
    for n in 1, 2, 0:
        root.read(paths[n])
        assert root.m.x is alias and alias == list(range(n))


def test_configuration_and_flags_leave_the_bytes_as_they_are(tmp_path):
    class Layer(Module):
        rate = 0.5

        def __init__(self, **configuration):
            super().__init__()
            self.w, self.sizes = Variable(1), []
            vars(self).update(configuration)
            self.sizes += [1] * len(configuration)

    layer = Layer(units=3, training=True, mode="train", best=float("nan"), shape=(1, 2))
    layer.training, layer.mode, layer.units, layer.best = False, "eval", 3, float("nan")
    layer.rate, layer.calls = 0.5, untracked(7)
    layer.calls = untracked(8)
    paths = [Checkpoint(m=m).write(tmp_path / str(n)) for n, m in enumerate([layer, Layer()])]
    assert files(paths[0]) == files(paths[1])


class Plain(Trackable):
    def __init__(self):
        self.step, self.units = 0, 2


class Derived(Plain):
    def __init__(self):
        super().__init__()
        self.units += 1


class Base:
    def __init__(self):
        self.step, self.units = 0, 2


class Mixed(Trackable, Base):
    pass


class WithDefaults(Trackable):
    step, units = 0, 2


class WithSlots(Trackable):
    __slots__ = ("step", "units")
    __init__ = Base.__init__


@dataclasses.dataclass(frozen=True)
class Frozen(Trackable):
    step: int = 0
    units: int = 2


@attrs.define
class Defined(Trackable):
    step: int = 0
    units: int = 2


class Rule(Optimizer):
    __init__ = Base.__init__


def bare():
    node = Trackable()
    node.step, node.units = 0, 2
    return node


@pytest.mark.parametrize(
    "make", [Plain, Derived, Mixed, WithDefaults, WithSlots, Frozen, Defined, Rule, bare]
)
@pytest.mark.parametrize(
    "via", [lambda obj: obj, copy.copy, copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))]
)
def test_every_kind_of_class_and_its_copies_know_what_has_changed(make, via, prefix):
    object.__setattr__(trained := make(), "step", 5)
    Checkpoint(via(trained), w=Variable(1)).write(prefix)
    assert checkpoint.load(prefix) == {"step": 5, "w": 1}
    root = Checkpoint(fresh := via(make()), w=Variable(0))
    root.read(prefix).assert_consumed()
    assert fresh.step == 5 and not hasattr(root, "step")


def test_the_record_is_not_among_the_attributes():
    assert vars(Plain()) == vars(copy.deepcopy(Plain())) == {"step": 0, "units": 2}
    with pytest.raises(TypeError, match="takes no arguments"):
        Trackable(1)


def test_what_was_restored_stays_state(prefix):
    class Trainer(Trackable):
        def __init__(self, rate, resume=None):
            self.rate, self.w = rate, Variable(1)
            Checkpoint(self).read(resume)

    (trained := Trainer(0.5)).rate = 0.25
    Checkpoint(trained).write(prefix)
    Checkpoint(same := Trainer(0.25)).read(prefix)
    for resumed in Trainer(0.5, prefix), same:
        assert checkpoint.load(Checkpoint(resumed).write(prefix + "-next"))["rate"] == 0.25


def test_a_number_among_layers(prefix):
    def make():
        return Node(blocks=[{"layer": dense(1), "stride": 2, "calls": 0}])

    (trained := make()).blocks[0]["calls"] = 4
    path = Checkpoint(trained).write(prefix)
    assert checkpoint.load(path)["blocks"][0].keys() == {"layer", "calls"}
    Checkpoint(fresh := make()).read(path).assert_consumed()
    assert fresh.blocks[0]["calls"] == 4


@pytest.mark.parametrize("asks", ["flag", "None"])
def test_arrays_that_are_built_on_first_use_are_not_built_again(asks, prefix):
    class Lazy(Trackable):
        def __init__(self):
            self.w, self.built = None, False

        def __call__(self, fill):
            if not self.built if asks == "flag" else self.w is None:
                self.w, self.built = np.full(2, fill), True
            return self.w.tolist()

    (trained := Lazy())(7)
    Checkpoint(fresh := Lazy()).read(Checkpoint(trained).write(prefix)).assert_consumed()
    assert fresh(0) == [7, 7]


def test_a_late_array_with_slots_waits_like_a_variable(prefix):
    trained = Checkpoint(m=Node(w=None), opt=Optimizer(), step=1)
    trained.m.w = np.ones(2)
    trained.opt.add_slot(trained.m.w, "m", 3)
    root = Checkpoint(m=Node(w=None), opt=Optimizer(), step=0)
    status = root.read(trained.write(prefix))
    root.m.w = np.zeros(2)
    status.assert_consumed()
    assert (root.m.w[0], root.opt.get_slot(root.m.w, "m")[0]) == (1, 3)


def test_late_arrays_are_shared_as_they_were(prefix):
    trained, fresh = (Node(table=np.full(2, n), head=None, w=None, params=[]) for n in (1, 0))
    trained.head, trained.w = trained.table, np.full(2, 3)
    trained.params += [trained.w, trained.table]
    Checkpoint(fresh).read(Checkpoint(trained).write(prefix)).assert_consumed()
    assert fresh.head is fresh.table is fresh.params[1] and fresh.w is fresh.params[0]
    assert (fresh.head[0], fresh.w[0]) == (1, 3)


@pytest.mark.parametrize("asks", ["flag", "None"])
@pytest.mark.parametrize("part", ["variable", "layer"])
def test_an_object_that_builds_objects_too_still_builds_itself(asks, part, prefix):
    class Lazy(Trackable):
        def __init__(self):
            self.layers, self.mean, self.built = [dense(1)], None, False

        def __call__(self, fill):
            if not self.built if asks == "flag" else self.mean is None:
                if part == "layer":
                    self.layers.append(dense(fill))
                else:
                    self.w = dense(fill).kernel
                self.mean, self.built = np.full(1, fill), True
            return (self.layers[1].kernel if part == "layer" else self.w)[0, 0], self.mean[0]

    (trained := Lazy())(7)
    status = Checkpoint(fresh := Lazy()).read(Checkpoint(trained).write(prefix))
    assert fresh(0) == (7, 7)
    status.assert_consumed()


def test_an_object_that_has_its_late_objects_takes_its_late_arrays_at_once(prefix):
    trained, fresh = (Node(best=None) for _ in range(2))
    trained.layer, trained.best, fresh.layer = dense(1), np.ones(2), dense(0)
    Checkpoint(fresh, step=0).read(Checkpoint(trained, step=1).write(prefix)).assert_consumed()
    assert fresh.best.tolist() == [1, 1]


@pytest.mark.parametrize(("saved", "live"), [(False, True), (True, False)])
def test_a_layer_that_keeps_its_mask_does_not_save_its_mode(saved, live, prefix):
    trained, other = (Node(mask=None, training=True) for _ in range(2))
    trained.mask, trained.training = np.ones(2), saved
    other.mask, other.training = np.zeros(2), live
    Checkpoint(other).read(Checkpoint(trained).write(prefix)).assert_consumed()
    assert other.training is live and other.mask.all()


def test_untracked_data_stays_out_when_it_changes(prefix):
    node = Node(w=Variable(1), calls=untracked(0), log=untracked([1]), later=untracked(None))
    node.calls += 1
    node.log, node.later = [], Variable(2)
    node.log.append(2)
    assert checkpoint.load(Checkpoint(node).write(prefix)) == {"w": 1, "later": 2}


def test_constructed_data_may_refer_back_to_itself():
    tree = {"children": []}
    tree["children"] += [{"parent": tree} for _ in range(100)]
    assert not Checkpoint(Node(tree=tree)).object_graph().forms_version


def test_average_takes_changed_data_from_the_newest(tmp_path):
    paths = []
    for n, wait in enumerate([2, 0, 0, 1]):
        (node := Node(w=Variable(float(n)), wait=0)).wait = wait
        paths.append(Checkpoint(node).write(tmp_path / str(n)))
    checkpoint.average(paths[:2], tmp_path / "a")
    checkpoint.average(paths[2:], tmp_path / "b")
    found = [checkpoint.load(tmp_path / name) for name in "ab"]
    assert found == [{"w": 0.5}, {"w": 2.5, "wait": 1}]


def test_check_does_not_run_an_object_that_it_could_not_rewind(prefix):
    class Reader:
        def __init__(self, n):
            self.items, self.n = iter(range(99)), n

        def state_dict(self):
            return {"n": self.n}

        def load_state_dict(self, state):
            self.n = len(list(zip(range(state["n"]), self.items, strict=False)))

    root = Checkpoint(data=Reader(1))
    root.check(Checkpoint(data=Reader(5)).write(prefix))
    root.read(prefix)
    assert next(root.data.items) == 5


@pytest.mark.parametrize("value", [np.zeros(2), np.ones(2), {"w": np.zeros(2)}])
@pytest.mark.parametrize("make", [Checkpoint, Node])
@pytest.mark.parametrize("meant", [{"exclude": "m/x"}, {"on_unused": "ignore"}])
def test_an_array_that_is_assigned_after_the_restore_is_kept(meant, make, value, prefix):
    saved = {"w": np.full(2, 7.0)} if isinstance(value, dict) else np.full(2, 7.0)
    Checkpoint(m=make(x=saved, w=Variable(1))).write(prefix)
    (root := Checkpoint(m=make(w=Variable(0)))).read(prefix)
    if make is Checkpoint:
        with pytest.warns(CheckpointWarning, match="m/x did not exist when"):
            root.m.x = copy.deepcopy(value)
        assert described(root.m.x) == described(value)
    else:
        with pytest.raises(MismatchError, match=r"m/x did not exist when.*exclude='m/x'"):
            root.m.x = copy.deepcopy(value)
        assert not hasattr(root.m, "x")
    (root := Checkpoint(m=make(w=Variable(0)))).read(prefix, **meant)
    root.m.x = copy.deepcopy(value)
    assert described(root.m.x) == described(value)


def test_a_layer_that_builds_bare_arrays_never_runs_on_fresh_ones(prefix):
    class Lazy(Trackable):
        def __init__(self):
            self.kernel, self.biases = None, []

        def __call__(self):
            if self.kernel is None:
                self.kernel = np.zeros(2)
            return self.kernel.sum()

    # This is the file that TensorFlow writes for such a layer.
    Checkpoint(m=Node(kernel=Variable(np.ones(2)), biases=[Variable(np.ones(2))])).write(prefix)
    status = Checkpoint(m=(layer := Lazy())).read(prefix).expect_partial()
    for _ in range(2):
        with pytest.raises(MismatchError, match="m/kernel did not exist when"):
            layer()
    with pytest.raises(MismatchError, match="m/biases/0 did not exist when"):
        layer.biases.append(np.zeros(2))
    assert layer.kernel is None and not layer.biases
    layer.kernel = Variable(np.zeros(2))
    assert layer.kernel.numpy().sum() == 2 and status.unused == ["m/biases/0"]


def test_an_object_that_is_attached_later_takes_its_state_and_keeps_its_settings(prefix):
    (trained := Plain()).step = 5
    Checkpoint(m=Node(layer=trained, w=Variable(1))).write(prefix)
    (root := Checkpoint(m=Node(w=Variable(0)))).read(prefix)
    (layer := Plain()).units = 9
    root.m.layer = layer
    assert (layer.step, layer.units) == (5, 9)


def test_a_number_comes_through_another_format(tmp_path):
    (trained := holder(0)).x = 5
    checkpoint.convert(Checkpoint(trained).write(tmp_path / "a"), tmp_path / "a.npz")
    Checkpoint(fresh := holder(0)).read(tmp_path / "a.npz").assert_consumed()
    assert fresh.x == 5


@pytest.mark.parametrize("value", [3, "a", (1, 2), [0.5], {1}, collections.Counter("a")])
@pytest.mark.parametrize("empty", [False, True])
def test_data_beside_a_handed_trackable_is_saved(value, empty, prefix):
    Checkpoint(state={"model": dense(1), "more": [dense(1), value], "x": value}).write(prefix)
    blank = type(value)() if empty else None
    live = {"model": dense(0), "more": [dense(0), copy.copy(blank)], "x": blank}
    Checkpoint(state=live).read(prefix).assert_consumed()
    assert described(live["x"]) == described(live["more"][1]) == described(value)


def test_an_object_beside_a_handed_trackable_is_refused():
    with pytest.raises(UnsavableError, match="^state/x: object has no saved form"):
        Checkpoint(state={"model": dense(1), "x": object()}).object_graph()


@pytest.mark.parametrize(("depth", "before"), [(3, 0), (2000, 0), (1, 5000)])
def test_a_hidden_variable_is_found_however_deep_or_far(depth, before):
    class Box:
        def __init__(self, inner):
            self.inner = inner

    hidden = [*((n, [str(n)]) for n in range(before)), (0, [Variable(1)])]
    for _ in range(depth):
        hidden = Box(hidden)
    with pytest.raises(UnsavableError, match="^m/box: this Box holds a Variable"):
        Checkpoint(m=Node(box=hidden)).object_graph()


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_spawning_goes_on_where_it_was(bits, prefix):
    saved = Checkpoint(rng=np.random.Generator(bits()), seeds=np.random.SeedSequence([1, 2]))
    saved.rng.spawn(2), saved.seeds.spawn(3)
    live = Checkpoint(rng=np.random.Generator(bits()), seeds=np.random.SeedSequence())
    live.read(saved.write(prefix)).assert_consumed()
    assert live.rng.spawn(1)[0].random() == saved.rng.spawn(1)[0].random()
    assert live.seeds.spawn(1)[0].generate_state(1) == saved.seeds.spawn(1)[0].generate_state(1)


def test_the_golden_file():
    root = Checkpoint(m=Node(w=Variable(0), step=0, log=[], best=None))
    root.lazy = Node(mean=None)
    status = root.read(ROOT / "tests" / "fixtures" / "golden" / "forms-v1-changed")
    root.lazy.w, root.lazy.mean = Variable(0), np.zeros(2)
    assert status.assert_consumed() and root.lazy.mean.tolist() == [3, 3]
    assert (root.m.step, root.m.log, root.m.best.tolist()) == (5, [0.5], [1, 1])
