"""Warnings, errors, the status and `check` all tell one story, and matching changes nothing."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

from checkpoint import (
    Checkpoint,
    CheckpointOptions,
    CheckpointWarning,
    CorruptCheckpointError,
    MismatchError,
)
from checkpoint.graph.live.children import Lister
from checkpoint.graph.matching.matcher import Matcher
from checkpoint.opening.opener import opened
from tests.helpers import VALUE, Node, damage, dense, open_files
from trackable import Variable


@dataclasses.dataclass
class Before:
    lr: float = 0.1
    warmup: int = 5


@dataclasses.dataclass
class After:
    lr: float = 0.0
    decay: float = 0.0


def lists(status):
    return status.restored, status.missing, status.unused, status.skipped


def test_check_gives_the_status_that_read_gives(prefix):
    saved = {"same": dense(1), "wide": dense(1), "old": dense(1), "aside": dense(1)}
    Checkpoint(m=Node(**saved), config=Before(), data={"a": np.ones(1), "b": np.ones(1)}).write(
        prefix
    )
    live = {"same": dense(0), "wide": dense(0, 9), "new": Variable(0), "aside": dense(0)}
    root = Checkpoint(m=Node(**live), config=After(), data={"a": np.zeros(1)})
    how = {"exclude": "m/aside", "on_mismatch": "skip"}
    checked = lists(root.check(prefix, **how))
    assert root.config == After() and not root.m.same.kernel.any()
    with pytest.warns(CheckpointWarning) as said:
        status = root.read(prefix, **how)
    assert checked == lists(status)
    assert status.missing == ["m/new", "config/decay"]
    assert status.unused == ["data/b", "m/old/kernel", "m/old/bias", "config/warmup"]
    assert status.skipped == ["m/wide/kernel", "m/aside/kernel", "m/aside/bias"]
    missing, unused = (str(each.message) for each in said)
    assert "no value for m/new, config/decay;" in missing
    assert "data/b" in unused and "config/warmup" in unused and "m/old" not in unused


@pytest.mark.parametrize("call", ["check", "read"])
def test_a_field_that_is_missing_fails_before_anything_changes(call, prefix):
    Checkpoint(config=Before(), log=[1]).write(prefix)
    root = Checkpoint(config=After(), log=[])
    with pytest.raises(MismatchError, match="no value for config/decay"):
        getattr(root, call)(prefix, on_missing="raise", on_unused="ignore")
    assert (root.config, root.log) == (After(), [])


@pytest.mark.parametrize("key", ["w" + VALUE, "n" + VALUE, "log/.ATTRIBUTES/PYTHON_VALUE"])
def test_check_finds_damage_unless_it_is_told_to_read_no_data(key, prefix, tmp_path):
    damage(Checkpoint(w=np.ones(10**6), n=1, log=[1]).write(prefix), key)
    root = Checkpoint(w=np.zeros(10**6), n=0, log=[])
    for call in root.check, root.read:
        with pytest.raises(CorruptCheckpointError, match=key):
            call(prefix)
    status = root.check(prefix, CheckpointOptions(verify_first=False))
    assert sorted(status.restored) == ["log", "n", "w"]
    assert not (root.w.any() or root.n or root.log or open_files(tmp_path))


def test_check_refuses_views_that_would_get_different_values(prefix):
    Checkpoint(a=np.ones(2), b=np.zeros(2)).write(prefix)
    shared = np.zeros(2)
    with pytest.raises(MismatchError, match="share memory"):
        Checkpoint(a=shared, b=shared[:]).check(prefix)


def test_the_progress_of_a_check_ends(prefix):
    seen = []
    root = Checkpoint(w=np.ones(1000))
    root.check(root.write(prefix), CheckpointOptions(progress=lambda *both: seen.append(both)))
    assert seen[-1][0] == seen[-1][1] >= 8000


def test_a_child_that_is_refused_later_leaves_no_entry(prefix):
    Checkpoint(m=Node(layer=dense(1))).write(prefix)
    status = (root := Checkpoint(m=Node())).read(prefix)
    before = lists(status)
    with pytest.raises(MismatchError, match="m/layer/kernel: expected"):
        root.m.layer = dense(0, 9)
    assert lists(status) == before == ([], [], ["m/layer/kernel", "m/layer/bias"], [])
    root.m.layer = dense(0)
    assert lists(status) == (["m/layer/kernel", "m/layer/bias"], [], [], [])


def test_the_matcher_only_reads_the_saved_graph(prefix):
    Checkpoint(m={"a.kernel": np.ones(1)}).write(prefix)
    with opened(prefix) as source:
        graph, untouched = source.graph(), source.graph()
    match = Matcher(graph).match_root(Checkpoint(m=Node(a=dense(0))), None, Lister())
    assert [pair.path for pair in match.pairs] == ["", "m"]
    assert (graph.children, graph.attributes) == (untouched.children, untouched.attributes)


def test_a_partial_restore_keeps_nothing_of_its_request_alive(prefix):
    def progress(*_):
        pass

    root, reference = Checkpoint(a=np.zeros(2), b=np.zeros(2)), weakref.ref(progress)
    Checkpoint(a=np.ones(2), b=np.ones(3)).write(prefix)
    root.read(prefix, CheckpointOptions(progress=progress), on_mismatch="skip")
    del progress
    gc.collect()
    assert reference() is None
