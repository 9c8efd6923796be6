"""A restore is made to fail at each object in turn, and must leave every one of them as it was."""

import collections
import contextlib
import dataclasses
import random
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import checkpoint
from checkpoint import Checkpoint, CorruptCheckpointError, GlobalRandomState, MismatchError
from checkpoint.data import Dataset
from checkpoint.graph.live.registered_savers import SAVERS
from checkpoint.opening.opener import open_source
from checkpoint.restoring import apply
from tests.helpers import Node, flip
from trackable import Optimizer, PythonState, Trackable, Variable

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

ADAM = optax.adam(0.1)


class Stateful:
    """Its load changes more than its state tells."""

    def __init__(self, n):
        self.count, self.seen, self.table = n, [n], np.full(2, n)
        self.inner = dataclasses.make_dataclass("Inner", ["position"], slots=True)(n)

    def state_dict(self):
        return {"count": self.count, "table": self.table}

    def load_state_dict(self, state):
        self.count = self.inner.position = state["count"]
        self.table[:] = state["table"]
        self.seen.append(self.count)
        self.was_resumed = True


class Uncopyable(Stateful):
    is_saving, lock = False, threading.Lock()

    def state_dict(self):
        return super().state_dict() | ({} if self.is_saving else {"lock": self.lock})


class NotStarted(Stateful):
    is_saving = False

    def state_dict(self):
        if not self.is_saving:
            raise RuntimeError("not started")
        return super().state_dict()


class OnlyOnce(Stateful):
    def load_state_dict(self, state):
        if hasattr(self, "was_resumed"):
            raise RuntimeError("resumed twice")
        super().load_state_dict(state)


class Hooked(Trackable):
    def __init__(self, n):
        self.box = collections.UserList([n])

    def _serialize_to_tensors(self):
        return {"first": np.int32(self.box[0])}

    def _restore_from_tensors(self, values):
        self.box.insert(0, int(values["first"]))


class Text(PythonState):
    def __init__(self, n):
        self.text, self.weights = str(n), np.full(2, n)

    def serialize(self):
        return self.text

    def deserialize(self, text):
        self.text = text.decode()


class Resizing(nn.Linear):
    def __init__(self, n):
        super().__init__(2, n)
        self.register_buffer("late", torch.ones(1) if n == 2 else None)
        self.lazy = nn.Linear(2, 1) if n == 2 else nn.LazyLinear(1)

    def _load_from_state_dict(self, state, prefix, *rest):
        for name in "weight", "bias":
            setattr(self, name, nn.Parameter(torch.empty_like(state[prefix + name])))
        self.late, self.out_features = torch.zeros(1), len(self.bias)
        super()._load_from_state_dict(state, prefix, *rest)


class WithExtra(nn.Linear):
    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note, self.was_resumed = state["note"], True


@dataclasses.dataclass
class Settings:
    rate: float


def trained(model, kind, steps, **settings):
    opt = kind(model.parameters(), **settings)
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        opt.step()
    return opt


def objects(n):
    """Every kind of object that a restore changes. All values differ between 1 and 2."""
    torch.manual_seed(n), np.random.seed(n), random.seed(n)
    model, other, extra = nn.Linear(2, 2), nn.Linear(2, 2), WithExtra(2, 2)
    extra.note = n
    opt, by_dict = trained(model, torch.optim.Adam, 1), trained(other, torch.optim.Adam, n)
    sched = torch.optim.lr_scheduler.StepLR(opt, 1)
    for _ in range(n):
        opt.step(), sched.step()
    weight, slots = Variable(np.full(2, n)), Optimizer()
    slots.add_slot(weight, "m", n)
    slots.add_slot(weight, f"only_in_{n}").assign([5, 5])
    loader = StatefulDataLoader(range(8), shuffle=True, generator=torch.Generator().manual_seed(n))
    iterator = Dataset.range(8).iterator()
    for _ in range(n):
        next(iterator)
    if n == 2:
        next(iter(loader))
    state = TrainState.create(apply_fn=None, params={"w": jnp.full(2, float(n))}, tx=ADAM)
    return {
        "variables": Node(weight=weight, name=Variable(str(n)), layers=[Variable(n)]),
        "slots": slots,
        "array": np.full(3, n),
        "strings": np.array([str(n)]),
        "number": n,
        "nothing": None if n == 1 else {"best": torch.ones(1)},
        "history": [[n]] * n,
        "pair": (n, [n]),
        "settings": Settings(n / 10),
        "hooks": Hooked(n),
        "python_state": Text(n),
        **{kind.__name__: kind(n) for kind in (Stateful, Uncopyable, NotStarted, OnlyOnce)},
        "generators": [
            np.random.default_rng(n),
            random.Random(n),
            torch.Generator().manual_seed(n),
        ],
        "iterator": iterator,
        "loader": loader,
        "global_state": GlobalRandomState(),
        "model": model,
        "narrow": nn.Linear(2, 2, dtype=torch.float32 if n == 2 else torch.float16),
        "resizing": Resizing(n),
        "extra": extra,
        "opt": opt,
        "other": other,
        "by_dict": by_dict.state_dict() if n == 2 else by_dict,
        "sched": sched,
        "train_state": state.replace(step=n),
        "tree": {"key": jax.random.PRNGKey(n), "counts": (jnp.int32(n), {"x": jnp.ones(n)[0] * n})},
        "nnx": nnx.Linear(1, 1, rngs=nnx.Rngs(n)),
    }


def picture(obj, seen):
    """All that can be seen of an object, without calling its code, and where each part lies."""
    if obj is None or isinstance(obj, int | float | str | bytes | np.generic):
        return repr(obj)
    if id(obj) in seen or isinstance(obj, type):
        return id(obj)
    seen[id(obj)] = obj
    if isinstance(obj, torch.Tensor):
        inside = "lazy" if nn.parameter.is_lazy(obj) else (obj.dtype, obj.tolist())
    elif isinstance(obj, np.ndarray | jax.Array | Variable):
        inside = np.asarray(obj).tolist()
    elif isinstance(obj, np.random.Generator):
        inside = obj.bit_generator.state
    elif isinstance(obj, random.Random):
        inside = obj.getstate()
    elif isinstance(obj, torch.Generator):
        inside = obj.get_state().tolist()
    elif isinstance(obj, GlobalRandomState):
        inside = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
    elif isinstance(obj, dict):
        inside = [(picture(key, seen), picture(item, seen)) for key, item in obj.items()]
    elif isinstance(obj, list | tuple):
        inside = [picture(item, seen) for item in obj]
    else:
        names = (name for cls in type(obj).__mro__ for name in vars(cls).get("__slots__", ()))
        slots = {name: getattr(obj, name, None) for name in names}
        held = {**getattr(obj, "__dict__", {}), **slots}
        inside = {name: picture(item, seen) for name, item in held.items() if "__" not in name}
    return id(obj), inside


@pytest.fixture
def saved(prefix, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Uncopyable, "is_saving", True), patch.setattr(NotStarted, "is_saving", True)
        return Checkpoint(**objects(2)).write(prefix)


class Live:
    def __init__(self):
        given = objects(1)
        self.root, self.names, self.kept_alive = Checkpoint(**given), list(given), []
        self.before = self.pictures()

    def pictures(self):
        self.kept_alive += (seen := [{} for _ in self.names])
        return {n: picture(getattr(self.root, n), s) for n, s in zip(self.names, seen, strict=True)}

    def changed(self):
        return [name for name, now in self.pictures().items() if now != self.before[name]]

    def read(self, path):
        return self.root.read(path, on_unused="ignore")


def test_a_restore_changes_each_of_these_objects_and_a_check_none(saved):
    live = Live()
    checked = live.root.check(saved, on_unused="ignore")
    assert live.changed() == []
    assert sorted(live.read(saved).restored) == sorted(checked.restored)
    assert live.changed() == live.names


@pytest.mark.parametrize("failure", [MismatchError, KeyboardInterrupt])
def test_a_failure_after_each_object_has_loaded_changes_nothing(failure, saved, monkeypatch):
    live, run, loaded = Live(), apply.run, []

    def failing(step, *arguments):
        result = run(step, *arguments)
        if step.stage is apply.Stage.UNDOABLE and step.pair.path not in loaded:
            loaded.append(step.pair.path)
            raise failure("stopped")
        return result

    monkeypatch.setattr(apply, "run", failing)
    while True:
        try:
            live.read(saved)
            break
        except failure as error:
            assert error.args == ("stopped",) and not hasattr(error, "__notes__")
            assert live.changed() == [], loaded[-1]
    without_code = {"slots", "array", "number", "nothing", "model", "narrow", "other"}
    without_code |= {"variables", "train_state", "tree", "nnx"}
    assert {path.partition("/")[0] for path in loaded} == set(live.names) - without_code


def test_a_failure_at_each_parent_that_takes_a_new_child_changes_nothing(saved, monkeypatch):
    live, put_in_place, count = Live(), apply.put_in_place, 0

    class Failing(list):
        def __init__(self, real):
            self.real, self.left = real, count

        def append(self, undo):
            self.real.append(undo)
            self.left -= 1
            if self.left < 0:
                raise RuntimeError("stopped")

    def failing(new, replaced, match, undo, path):
        put_in_place(new, replaced, match, Failing(undo), path)
        raise MismatchError("at the very end")

    monkeypatch.setattr(apply, "put_in_place", failing)
    for count in range(100):  # noqa: B007
        with pytest.raises(MismatchError, match="stopped|very end") as caught:
            live.read(saved)
        assert live.changed() == []
        if "very end" in str(caught.value):
            break
    assert 4 < count < 99


def test_damage_to_each_saved_value_changes_nothing(saved):
    live = Live()
    with open_source(saved) as source:
        entries = [e for key, e in source.tensors.items() if e.size]
        places = [(source.data_path(e.shard), e.offset + e.size - 1) for e in entries]
    assert len(places) > 50
    for place in places:
        flip(*place)
        with pytest.raises(CorruptCheckpointError):
            live.read(saved)
        flip(*place)
        assert live.changed() == []


class Refusing(Stateful):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        raise ValueError("another data set")


@pytest.mark.parametrize("call", ["check", "read"])
def test_check_raises_what_read_raises(call, prefix):
    def hooked(size):
        model = nn.Linear(2, size)
        model.register_load_state_dict_pre_hook(lambda *_: None)
        return model

    Checkpoint(data=Stateful(2), model=hooked(3)).write(prefix)
    for data, size, cause in (
        (Refusing(1), 3, "another data set"),
        (Stateful(1), 5, "size mismatch"),
    ):
        live = Checkpoint(data=data, model=hooked(size))
        before = picture([live.data, live.model], kept := {})[1]
        with pytest.raises(MismatchError, match=cause):
            getattr(live, call)(prefix)
        assert picture([live.data, live.model], {})[1] == before and kept


class Reader:
    def __init__(self, path, position):
        self.file = open(path, "rb")  # noqa: SIM115
        self.file.seek(position)

    def state_dict(self):
        return {"position": self.file.tell()}

    def load_state_dict(self, state):
        self.file.close()
        self.__init__(self.file.name, state["position"])


def test_an_object_keeps_the_file_that_it_opened_in_place_of_the_one_it_closed(prefix, tmp_path):
    (path := tmp_path / "text").write_bytes(b"abcdef")
    Checkpoint(data={"position": 4}).write(prefix)
    reader = Reader(path, 1)
    Checkpoint(data=reader).check(prefix)
    with reader.file:
        assert reader.file.read() == b"bcdef"


def test_the_error_admits_an_object_that_could_not_be_put_back(prefix):
    class Stream:
        def __init__(self):
            self.items = iter(range(9))

        def state_dict(self):
            raise RuntimeError("not started")

        def load_state_dict(self, state):
            raise ValueError(next(self.items))

    Checkpoint(data={"position": 4}).write(prefix)
    live = Checkpoint(data=Stream())
    live.check(prefix)  # It does not try what it could not undo.
    with pytest.raises(MismatchError, match="ValueError: 0. data could not be given"):
        live.read(prefix)


def test_what_a_registered_saver_changed_is_put_back(prefix, monkeypatch):
    class Saved(Node):
        pass

    def restore(trackables, merged_prefix):
        for each in trackables.values():
            each.box.append(1)
        raise ValueError("refused")

    with contextlib.ExitStack() as stack:
        stack.callback(SAVERS.pop, "undo.saver", None)
        checkpoint.register_checkpoint_saver(
            "undo", "saver", lambda obj: isinstance(obj, Saved), lambda **_: [], restore
        )
        live = Checkpoint(a=Saved(box=collections.UserList()))
        live.write(prefix)
        with pytest.raises(MismatchError, match="refused"):
            live.read(prefix)
    assert not live.a.box


def leaves(tree):
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        jax.device_get,
        lambda state: (state.params, state.opt_state),
        lambda state: state.replace(opt_state={"losses": [float(state.step)]}),
    ],
    ids=["jax", "numpy", "tuple", "plain"],
)
def test_the_pytree_that_was_handed_over_stays_wholly_old(wrap, prefix):
    def fresh():
        return TrainState.create(apply_fn=None, params={"layer": {"w": jnp.ones(2)}}, tx=ADAM)

    later = fresh().apply_gradients(grads=fresh().params)
    Checkpoint(state=wrap(later)).write(prefix)
    mine = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, wrap(fresh()))
    run = Checkpoint(state=mine)
    run.read(prefix).assert_consumed()
    assert leaves(run.state) == leaves(wrap(later))
    assert leaves(mine) == leaves(wrap(fresh()))
