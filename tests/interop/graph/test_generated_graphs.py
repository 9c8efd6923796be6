"""One random program builds a graph on each side. The files must be equal and must cross."""

import collections

import numpy as np
import pytest

from checkpoint.tensor import dtypes
from tests.helpers import QUICK, bits, files, random_array
from tests.interop.peer import OURS, THEIRS

Point = collections.namedtuple("Point", "x y")
NAMES = [
    "a",
    "b",
    "kernel",
    "a.b",
    "x/y",
    "..",
    ".S",
    "é",
    "名前",
    "with space",
    "0",
    "Z",
    "_p",
    "n" * 150,
]
SHAPES = [(), (), (1,), (3,), (0,), (2, 3), (2, 0, 3), (1, 2, 1, 2), (200, 100)]
# TensorFlow has no CPU variables of these, so they go through `_serialize_to_tensors`.
NO_VARIABLES = {"qint16", "quint16", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz"}
PLAIN = [None, 3, 0.5, "text", (1, 2), ()]
STORED = [dtype for dtype in dtypes.ALL if dtype is not dtypes.VARIANT]


def holder(side, array):
    class Holder(side.Bare):
        def __init__(self):
            self.box = [array].__iter__  # Nothing that either side tracks.

        def numpy(self):
            return next(self.box())

        def _serialize_to_tensors(self):
            return {"held": side.tensor(self.numpy())}

        def _restore_from_tensors(self, restored):
            held = restored["held"]
            plain = np.asarray(held if side is OURS else held.numpy())
            self.box = [plain.view(array.dtype)].__iter__

    return Holder()


def build(side, seed, value_seed, with_slots=True):
    """Return a checkpoint, a function that lists its values, and the dtypes it has."""
    rng, value_rng = np.random.default_rng(seed), np.random.default_rng(value_seed)
    leaves, floats, made, used = [], [], [], set()
    objects, with_plain_data = [side.Node()], set(map(id, PLAIN))

    def pick(options):
        return options[rng.integers(len(options))]

    def leaf():
        dtype = pick(STORED) if rng.random() < 0.6 else dtypes.FLOAT32
        array = random_array(value_rng, dtype, pick(SHAPES[:-1] if not dtype.size else SHAPES))
        if dtype.is_quantized:
            array = array.view([(dtype.name, dtype.dtype)])
        used.add(dtype)
        if dtype.name in NO_VARIABLES:
            leaves.append(holder(side, array))
        else:
            leaves.append(side.variable(array, pick([None, "w", "dense/kernel"])))
            if dtype is dtypes.FLOAT32:
                floats.append(leaves[-1])
        return leaves[-1]

    def value(depth):
        kind = rng.integers(12) if depth < 3 else 0
        if kind == 3 and made:
            return pick(made)
        if kind == 4:
            return pick(objects)
        if kind == 5:
            return pick(PLAIN)
        if kind == 6:
            objects.append(side.Node())
            return objects[-1]
        if kind < 7:
            made.append(leaf())
            return made[-1]
        items = [value(depth + 1) for _ in range(2 if kind == 9 else rng.integers(4))]
        if kind >= 10:
            mapping = dict if kind == 10 else collections.OrderedDict
            names = rng.permutation(NAMES).tolist()
            container = mapping(zip(names, items, strict=False))
        else:
            container = Point(*items) if kind == 9 else (list, tuple)[kind - 7](items)
        made.append(side.container(container))
        if not with_plain_data.isdisjoint(map(id, items)):
            with_plain_data.add(id(made[-1]))
        return made[-1]

    for number, obj in enumerate(objects):
        names = rng.permutation(NAMES).tolist()[: rng.integers(1, 6) if number < 8 else 0]
        has_placeholder = names and rng.random() < 0.3
        children = [value(0) for _ in names]
        # Plain data in the place of None would be state, which TensorFlow does not save.
        if has_placeholder and id(children[-1]) not in with_plain_data:
            setattr(obj, names[-1], None)
        for name, child in zip(names, children, strict=True):
            setattr(obj, name, child)
    objects[0].always = leaf()
    optimizers = {f"opt.{i}": side.Optimizer() for i in range(rng.integers(3))}
    slots = []
    for optimizer in optimizers.values():
        for index in rng.permutation(len(floats))[:4]:
            for name in rng.permutation(["m", "v", "a/b.c"]).tolist()[: rng.integers(1, 4)]:
                slots.append((optimizer, floats[index], name))
                if with_slots:
                    slot = optimizer.add_slot(floats[index], name)
                    slot.assign(random_array(value_rng, "float32", tuple(slot.shape)))
    if rng.random() < 0.3:
        root = side.Checkpoint(objects[0], **optimizers)
    else:
        root = side.Checkpoint(**optimizers, model=objects[0], Alias=pick(objects))

    def values():
        found = [each.numpy() for each in leaves + [o.get_slot(v, n) for o, v, n in slots]]
        return [bits(each)[1:] for each in found]

    return root, values, used


SEEDS = range(150 if QUICK else 400)


@pytest.mark.parametrize("seed", SEEDS)
def test_files_are_identical_and_cross(seed, tmp_path):
    write, read = ("save", "restore") if seed % 2 else ("write", "read")
    ours, our_values, _ = build(OURS, seed, 1)
    theirs, their_values, _ = build(THEIRS, seed, 1)
    our_prefix = getattr(ours, write)(tmp_path / "ours" / "c")
    their_prefix = getattr(theirs, write)(str(tmp_path / "theirs" / "c"))
    assert files(our_prefix) == files(their_prefix)
    if write == "save":
        states = [(tmp_path / side / "checkpoint").read_bytes() for side in ("ours", "theirs")]
        assert states[0] == states[1]

    for side, prefix, saved in (
        (OURS, their_prefix, their_values),
        (THEIRS, our_prefix, our_values),
    ):
        target, values, _ = build(side, seed, 2, with_slots=seed % 3 == 0)
        getattr(target, read)(prefix).assert_consumed()
        assert values() == saved()


def test_the_graphs_have_every_dtype():
    assert set().union(*(build(OURS, seed, 1)[2] for seed in SEEDS)) == set(STORED)
