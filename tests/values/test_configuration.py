"""Configuration comes back as the live value's type, and otherwise as plain data."""

import argparse
import dataclasses
import datetime
import enum
import json
import pathlib
import types

import attrs
import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, MismatchError
from tests.helpers import FIXTURES, Node, files
from trackable import Variable


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Flags(enum.IntFlag):
    A = 1
    B = 2


@dataclasses.dataclass
class Config:
    lr: float = 0.0
    out: pathlib.Path = pathlib.Path(".")
    color: Color = Color.RED
    inner: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    n: object = 0


@attrs.define
class Defined:
    n: object = 0


@attrs.frozen
class FrozenAttrs:
    n: object = 0


ATOMS = [
    pathlib.Path("runs/a"),
    pathlib.PureWindowsPath("C:/runs"),
    datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC),
    datetime.date(2020, 1, 2),
    datetime.time(3, 4),
    datetime.timedelta(-1, 2, 3),
]
SAVED_AND_FRESH = [
    (Config(0.1, pathlib.Path("a"), Color.BLUE, Frozen([1])), lambda: Config(inner=Frozen())),
    (Frozen(3), Frozen),
    (Defined(Color.BLUE), lambda: Defined(Color.RED)),
    (FrozenAttrs(3), FrozenAttrs),
    (argparse.Namespace(a=1, b=[2]), argparse.Namespace),
    (types.SimpleNamespace(a=1), lambda: types.SimpleNamespace(a=0)),
    (Flags.A | Flags.B, lambda: Flags.A),
    ({Color.BLUE: [Frozen(1), Frozen(2)]}, lambda: {Color.RED: [Frozen()]}),
    (pathlib.PurePosixPath("a"), pathlib.PurePosixPath),
    *((atom, lambda: None) for atom in ATOMS),
]


@pytest.mark.parametrize(("saved", "fresh"), SAVED_AND_FRESH)
def test_it_comes_back_as_the_live_type(saved, fresh, prefix):
    root = Checkpoint(x=fresh())
    root.read(Checkpoint(x=saved).write(prefix)).assert_consumed()
    assert repr(root.x) == repr(saved)


def test_the_golden_file_of_version_2(prefix):
    golden = FIXTURES / "golden" / "python-value-v2"
    root = Checkpoint(state=None)
    root.read(golden).assert_consumed()
    plain = {"lr": 0.1, "out": pathlib.Path("a"), "color": "blue", "inner": {"n": [1]}}
    assert root.state == [plain, ATOMS]
    assert files(Checkpoint(state=[SAVED_AND_FRESH[0][0], ATOMS]).write(prefix)) == files(golden)


def test_a_record_changes_in_place_unless_it_is_frozen(prefix):
    Checkpoint(a=Config(1, inner=Defined(2)), b=Frozen(3)).write(prefix)
    inner, frozen = Defined(), Frozen()
    config = Config(inner=inner)
    root = Checkpoint(a=config, b=frozen)
    root.read(prefix)
    assert (config.lr, inner.n, frozen.n, root.b.n) == (1, 2, 0, 3)


def test_fields_on_one_side_only_are_listed(prefix):
    Checkpoint(c=argparse.Namespace(lr=1, old=2, color=Color.RED, inner=None)).write(prefix)
    root = Checkpoint(c=Config())
    status = root.read(prefix, on_missing="ignore", on_unused="ignore")
    assert (status.missing, status.unused, root.c) == (["c/out"], ["c/old"], Config(lr=1))
    root = Checkpoint(c=Config())
    with pytest.raises(MismatchError, match="no value for c/out"):
        root.read(prefix, on_missing="raise")
    with pytest.raises(MismatchError, match="has c/old, for which"):
        root.read(prefix, on_missing="ignore", on_unused="raise")
    assert root.c == Config()


@pytest.mark.parametrize("kind", [Frozen, Defined])
def test_a_record_that_holds_tensors_or_objects(kind, prefix):
    def make(n):
        return Checkpoint(s=Config(n, inner=kind([np.full(2, n), Node(v=Variable(n))])))

    root = make(0)
    array = root.s.inner.n[0]
    root.read(make(5).write(prefix)).assert_consumed()
    assert (root.s.lr, array.tolist(), root.s.inner.n[1].v) == (5, [5, 5], 5)


def test_attributes_that_are_no_fields_are_saved_too(prefix):
    def make(n):
        config = Config()
        config.model, config._count = Node(v=Variable(n)), n
        return config

    live = make(0)
    Checkpoint(c=live).read(Checkpoint(c=make(1)).write(prefix)).assert_consumed()
    assert (live.model.v, live._count) == (1, 1)


def test_a_member_that_is_gone_changes_nothing(prefix):
    Checkpoint(a=argparse.Namespace(x=1), b=enum.Enum("Color", "GREEN").GREEN).write(prefix)
    root = Checkpoint(a=argparse.Namespace(), b=Color.RED)
    with pytest.raises(MismatchError, match="b did not accept .* Color has no member GREEN"):
        root.read(prefix)
    assert not vars(root.a)


def test_a_field_that_cannot_be_saved_is_named():
    with pytest.raises(checkpoint.UnsavableError, match="c/inner: builtin_function"):
        Checkpoint(c=Config(inner=print)).object_graph()


def test_on_a_trackable_it_stays_unsaved(prefix):
    model = Node(w=np.ones(1), config=Config(), path=pathlib.Path("a"), pair=(Config(),))
    assert len(Checkpoint(m=model).object_graph().nodes) == 3


def test_a_file_cannot_name_a_class(prefix):
    Checkpoint(x=[1]).write(prefix)
    document = {"version": 2, "value": {"record": ["subprocess.Popen", [["args", "ls"]]]}}
    changed = {"x/.ATTRIBUTES/PYTHON_VALUE": json.dumps(document)}
    root = Checkpoint(x=None)
    root.read(checkpoint.save_tensors(prefix, checkpoint.restore_tensors(prefix) | changed))
    assert root.x == {"args": "ls"}
