"""What a call costs, counted in walks and function calls, since a test must not be timed."""

import collections
import functools
import sys
import tracemalloc
import warnings

import numpy as np
import pytest

from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from checkpoint.api import session
from checkpoint.catalog.catalog import Catalog
from checkpoint.cli import tree
from checkpoint.opening.opener import open_source
from checkpoint.tools.verification import find_damage
from tests.helpers import Node, python
from trackable import Variable


def calls_made_by(action):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1
        return note

    previous = sys.gettrace()
    sys.settrace(note)  # Lines count too, so a loop that calls nothing shows.
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("how", [{}, {"exclude": "m/a*"}, {"rename": {"m/a0": "m/new"}}])
def test_a_restore_with_missing_values_is_linear(how, prefix):
    def cost(size):
        def layers(*names):
            return {f"{name}{i}": Node(w=Variable(i)) for name in names for i in range(size)}

        Checkpoint(m=Node(**layers("a", "b", "old"))).write(prefix)
        root = Checkpoint(m=Node(**layers("a", "b", "c")))
        summaries = []
        with warnings.catch_warnings(action="ignore"):
            count = calls_made_by(lambda: summaries.append(repr(root.read(prefix, **how))))
        assert "missing" in summaries[0] or "skipped" in summaries[0]
        return count

    cost(1)  # Imports.
    assert cost(400) < 4.4 * cost(100)


@pytest.mark.parametrize("distributed", [False, True])
def test_each_call_asks_each_object_for_its_children_once(distributed, tmp_path, monkeypatch):
    asked = collections.Counter()

    class Counting(Node):
        def _trackable_children(self, *args, **kwargs):
            asked[id(self)] += 1
            return super()._trackable_children(*args, **kwargs)

    if distributed:  # Nothing is sharded, so the group is only looked for and never used.
        monkeypatch.setattr(session, "running_group", object)
    root = Checkpoint(m=Counting(inner=Counting(w=Variable(1)), v=Variable(2)), d={"t": np.ones(1)})
    manager, prefix = CheckpointManager(root, tmp_path, 1), tmp_path / "c"
    calls = [
        lambda: root.write(prefix),
        lambda: root.write(prefix, CheckpointOptions(enable_async=True)),
        manager.save,
        manager.restore_or_initialize,
        lambda: root.restore(prefix, on_missing="ignore"),
        lambda: root.read(prefix, exclude="m/v"),
        lambda: root.check(prefix, rename={"m/v": "m/other"}, on_missing="ignore"),
    ]
    for call in calls:
        asked.clear()
        call()
        assert list(asked.values()) == [1, 1]


def test_a_first_restore_takes_the_direct_path(prefix):
    """The indirect one goes through scratch memory. Nothing has been saved in this process."""
    Checkpoint(w=np.ones(10**6, np.float32)).write(prefix)
    program = f"""
import numpy, checkpoint
from checkpoint.formats.common.transfer import Transfer
del Transfer._slab_spans
root = checkpoint.Checkpoint(w=numpy.zeros(10**6, "f4"))
root.read({prefix!r})
print(root.w.sum())
"""
    assert float(python("-c", program).stdout) == 10**6


def test_verifying_many_scalars_is_linear(prefix, capsys):
    def cost(size):
        Checkpoint(history=[np.float32(i) for i in range(size)]).write(prefix)
        with open_source(prefix) as source:
            return calls_made_by(lambda: find_damage(source, CheckpointOptions()))

    assert cost(1600) < 4.8 * cost(400)


def test_the_status_and_the_tree_of_a_deep_chain_are_linear(prefix):
    def cost(depth):
        def chain(**last):
            return functools.reduce(lambda inner, _: Node(n=inner), range(depth), Node(**last))

        Checkpoint(r=chain(v=np.ones(1), old=np.ones(1))).write(prefix)
        status = Checkpoint(r=chain(v=np.ones(1), new=np.ones(1))).read(prefix, on_missing="ignore")
        tracemalloc.start()
        repr(status)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        with open_source(prefix) as source:
            return np.array([peak, sum(map(len, tree.lines(Catalog(source), None)))])

    assert (cost(2000) < 6 * cost(500)).all()
