"""Several restores into the same objects, and what a waiting restore keeps alive."""

import gc
import weakref

import numpy as np
import pytest

from checkpoint import Checkpoint, CheckpointError, MismatchError
from tests.helpers import Node, adam_for, files, open_files
from trackable import PythonState, Variable


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_waiting_value_does_not_overwrite_a_newer_restore(tmp_path):
    old = Checkpoint(m=Node(body=Variable(1.0), head=Variable(1.0))).write(tmp_path / "old")
    new = Checkpoint(head=Variable(2.0)).write(tmp_path / "new")
    net, head = Node(body=Variable(0.0)), Variable(0.0)
    status = Checkpoint(m=net).read(old)
    Checkpoint(head=head).read(new)
    net.head = head
    assert float(head) == 2
    status.assert_consumed()


def test_a_waiting_value_overwrites_an_older_restore(tmp_path):
    head, net = Variable(0.0), Node()
    Checkpoint(head=head).read(Checkpoint(head=Variable(2.0)).write(tmp_path / "old"))
    Checkpoint(m=net).read(Checkpoint(m=Node(head=Variable(1.0))).write(tmp_path / "new"))
    net.head = head
    assert float(head) == 1


def full():
    w = Variable(1.0)
    inner = Node(a=Variable(1.0), b=Variable(1.0))
    return Node(w=w, late=Variable(2.0), nested=[[inner, Variable(3.0)]], opt=adam_for(w, fill=4))


def test_a_dropped_model_and_its_file_are_freed_at_once(prefix, tmp_path, no_collector):
    Checkpoint(full()).write(prefix)
    part = Node(w=Variable(0.0), nested=[[Node(a=Variable(0.0))]], opt=adam_for())
    Checkpoint(part).read(prefix)
    assert open_files(tmp_path)
    references = list(map(weakref.ref, (part, part.w, part.nested[0][0], part.opt)))
    del part
    assert [each() for each in references] == [None] * 4 and not open_files(tmp_path)


def test_a_dropped_child_is_freed_and_its_address_means_nothing(prefix, no_collector):
    Checkpoint(Node(**{f"v{i}": Variable(float(i)) for i in range(200)})).write(prefix)
    part = Node(v0=Variable(-1.0))
    Checkpoint(part).read(prefix)
    for i in range(1, 200):
        dropped = weakref.ref(getattr(part, f"v{i - 1}"))
        delattr(part, f"v{i - 1}")
        assert dropped() is None
        setattr(part, f"v{i}", Variable(-1.0))
        assert float(getattr(part, f"v{i}")) == i


def test_a_slot_does_not_wait_for_an_optimizer_that_is_gone(prefix):
    Checkpoint(full()).write(prefix)
    part = Node(late=Variable(0.0), opt=adam_for())
    Checkpoint(part).read(prefix)
    del part.opt
    part.w = Variable(0.0)
    assert float(part.w) == 1


def test_a_weak_root_stays_weak_and_saves_the_same_bytes(tmp_path, no_collector):
    model, step = full(), Variable(3)
    strong = Checkpoint(model, step=step, a=step).write(tmp_path / "strong")
    held = Checkpoint(weakref.ref(model), step=step, a=step)
    assert held.root is model and files(held.write(tmp_path / "weak")) == files(strong)
    model.w.assign(9.0)
    held.read(strong).assert_consumed()
    assert float(model.w) == 1
    reference = weakref.ref(model)
    del model
    assert reference() is None
    with pytest.raises(CheckpointError, match="no longer exists"):
        held.write(tmp_path / "late")


class Log(PythonState):
    def __init__(self, values):
        self.values = np.array(values, float) if values is not None else None
        self.rows = [np.full(2, each) for each in values or ()]
        self.total, self.forgotten, self.weight = np.zeros(1), np.zeros(2), Variable(0.0)

    def serialize(self):
        return b"" if self.values is None else self.values.tobytes()

    def deserialize(self, raw):
        self.values = np.frombuffer(raw).copy()
        self.rows = [np.full(2, each) for each in self.values]
        self.total[:] = self.values.sum()


@pytest.mark.parametrize("start", [None, [], [0], [0, 0, 0], [0] * 5])
def test_deserialize_has_the_last_word(prefix, tmp_path, start):
    saved, live = Log([1, 2, 3]), Log(start)
    saved.forgotten += 5
    saved.cache = np.ones(1)
    saved.weight.assign(4.0)
    status = Checkpoint(log=live).read(Checkpoint(log=saved).write(prefix)).assert_consumed()
    assert (status.missing, status.unused) == ([], []) and not open_files(tmp_path)
    assert (live.values.tolist(), live.total.tolist(), len(live.rows)) == ([1, 2, 3], [6], 3)
    assert (live.forgotten.tolist(), float(live.weight)) == ([5, 5], 4)
    live.cache = np.zeros(1)
    assert live.cache == 0


def test_a_state_is_put_back_with_its_arrays_if_the_restore_fails(prefix):
    class Refusing(Log):
        def deserialize(self, raw):
            raise ValueError("no")

    saved, live = Log([1]), Log([7])
    saved.forgotten += 5
    with pytest.raises(MismatchError, match="b did not accept .*ValueError: no$"):
        Checkpoint(a=live, b=Refusing([])).read(Checkpoint(a=saved, b=Log([2])).write(prefix))
    assert (live.values.tolist(), live.forgotten.tolist()) == ([7], [0, 0])


def test_a_variable_of_a_state_still_waits(prefix):
    saved, live = Log([1]), Log([1])
    saved.late = Variable(8.0)
    Checkpoint(log=live).read(Checkpoint(log=saved).write(prefix))
    live.late = Variable(0.0)
    assert float(live.late) == 8
