"""Proposed renames are right or absent, and messages stay short and harmless."""

import warnings

import numpy as np
import pytest

from checkpoint import Checkpoint, CheckpointError, CheckpointWarning, MismatchError, UnsavableError
from tests.helpers import Node, dense

ones = np.ones


def proposal(saved, live, prefix):
    Checkpoint(anchor=ones(1), **saved).write(prefix)
    return Checkpoint(anchor=ones(1), **live).check(prefix).suggested_rename


def named(*names):
    return Node(**{name: ones(4) for name in names})


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (
            {"bn": named("gamma", "beta", "moving_mean", "moving_variance")},
            {"bn": named("weight", "bias", "running_mean", "running_var")},
        ),
        ({"dense": named("kernel", "bias")}, {"fc": named("weight", "bias")}),
        ({"model": dense(1), "ema": dense(1)}, {"net": dense(0)}),
        ({"model": dense(1)}, {"student": dense(0), "teacher": dense(0)}),
        ({"m": Node(q=dense(1), k=dense(1))}, {"m": Node(query=dense(0), key=dense(0))}),
        ({"a": [ones(2)]}, {"b": [ones(2)]}),
        ({"ema": dense(1)}, {"losses": []}),
    ],
)
def test_no_rename_is_proposed_where_the_names_leave_doubt(saved, live, prefix):
    assert proposal(saved, live, prefix) == {}


def test_alike_layers_are_told_apart_by_their_paths(prefix):
    def stack(classes):
        return Node(layers=[dense(1), dense(1), dense(1)], head=dense(1, 2, classes))

    assert proposal({"model": stack(10)}, {"net": stack(3)}, prefix) == {"model": "net"}


@pytest.mark.parametrize("name", ["b", "b\nFAKE LINE\x1b[2J", "b" * 5000], ids=len)
def test_messages_are_short_and_keep_names_on_their_line(name, prefix):
    def many(stem, leaf, size):
        return Node(**{f"{stem}{i}": Node(**{f"{leaf}{i}": ones(size)}) for i in range(300)})

    Checkpoint(s=ones(1), x=many(name, "w", 2)).write(prefix)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        status = Checkpoint(s=ones(1), x=many(name + "c", "w", 2)).read(prefix)
    assert len(status.suggested_rename) == len(status.missing) == 300
    messages = [str(said[0].message), repr(status)]
    assert [each.category for each in said] == [CheckpointWarning]
    assert "has no value for x" in messages[0]
    larger, renamed = Checkpoint(x=many(name, "w", 9)), Checkpoint(y=many(name + "c", "w", 2))
    unsavable = {f"{name}{i}": object() for i in range(300)}
    for failing, kind, cause in (
        (status.assert_consumed, CheckpointError, "not restored from"),
        (lambda: larger.read(prefix), MismatchError, "does not fit"),
        (lambda: renamed.read(prefix), MismatchError, "nothing in .* matches"),
        (lambda: Checkpoint(x=unsavable).write(prefix), UnsavableError, "^x/b"),
    ):
        with pytest.raises(kind, match=cause) as error:
            failing()
        messages.append(str(error.value))
    for message in messages:
        assert len(message) <= 2000 and "\nFAKE" not in message and "\x1b" not in message


def test_a_long_list_of_conflicts_says_where_the_rest_is(prefix):
    Checkpoint(x=[ones(2) for _ in range(500)]).write(prefix)
    root = Checkpoint(x=[ones(3) for _ in range(500)])
    with pytest.raises(MismatchError, match=r"\n  x/0: expected(?s:.*)\n  and 4\d\d more, which"):
        root.read(prefix)
    assert len(root.check(prefix, on_mismatch="skip").skipped) == 500
