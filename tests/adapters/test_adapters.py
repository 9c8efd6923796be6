import fractions
import random

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, GlobalRandomState
from tests.helpers import FIXTURES, VALUE, Node, files, python
from trackable import Variable


@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        np.random.default_rng,
        np.random.RandomState,
        lambda n: np.random.Generator(np.random.Philox(n)),
    ],
)
def test_generators_anywhere_in_the_graph(make, prefix):
    saved, fresh = make(1), make(2)
    saved.random()
    Checkpoint(m=Node(v=Variable(1), rngs=[saved], system=random.SystemRandom())).write(prefix)
    Checkpoint(m=Node(v=Variable(1), rngs=[fresh])).read(prefix).assert_consumed()
    assert fresh.random() == saved.random()


def test_global_generators_and_no_framework_is_imported(prefix):
    program = f"""
import random, sys, numpy, checkpoint
root = checkpoint.Checkpoint(rng=checkpoint.GlobalRandomState())
getattr(root, sys.argv[1])({prefix!r})
print(random.gauss(), numpy.random.randn(), {{"torch", "jax", "fsspec"}} & set(sys.modules))
"""
    first, second = (python("-c", program, call).stdout for call in ("write", "read"))
    assert first == second and first.endswith("set()\n")


class Counter:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
        assert "poison" not in state, "cannot"


def test_a_state_dict_object_that_refuses_undoes_the_generators(prefix):
    Checkpoint(a=GlobalRandomState(), z=Counter(poison=(1, np.ones(2)))).write(prefix)
    random.random()
    before, counter = random.getstate(), Counter(n=1)
    with pytest.raises(checkpoint.MismatchError, match="z did not accept.*cannot"):
        Checkpoint(a=GlobalRandomState(), z=counter).read(prefix)
    assert (random.getstate(), counter.state) == (before, {"n": 1})


def test_unsavable_state_is_named_by_its_place():
    with pytest.raises(checkpoint.UnsavableError, match=r"c\['steps'\]\[1\]: builtin_function"):
        Checkpoint(c=Counter(steps=[1, print])).object_graph()


def test_a_users_adapters_for_immutable_types(prefix):
    class Ratio(fractions.Fraction):
        pass

    class Box:
        def __init__(self, content):
            self.content = content

    class RatioAdapter(checkpoint.TensorAdapter):
        immutable = True

        def layout(self, obj):
            return np.int64, (2,)

        def value(self, obj):
            return np.array(obj.as_integer_ratio())

        def with_value(self, obj, value):
            return Ratio(*value.tolist())

    class BoxAdapter(checkpoint.Adapter):
        immutable = True

        def children(self, obj):
            return {"content": list(obj.content)}  # A list that exists only for the walk.

        def with_children(self, obj, replacements):
            return Box(tuple(replacements["content"]))

    checkpoint.register_adapter(Ratio, RatioAdapter())
    checkpoint.register_adapter(lambda cls: cls is Box, BoxAdapter())
    Checkpoint(m=Node(box=Box((Ratio(1, 3),)))).write(prefix)
    assert checkpoint.load_variable(prefix, "m/box/content/0" + VALUE).tolist() == [1, 3]
    model = Node(box=Box((Ratio(0),)))
    Checkpoint(m=model).read(prefix).assert_consumed()
    assert model.box.content == (Ratio(1, 3),)


def test_the_golden_rank_state_of_version_1(prefix):
    golden = FIXTURES / "golden" / "per-rank-v1"
    saved = Checkpoint(own=checkpoint.PerRank({"position": 3, "w": np.ones(2)}))
    root = Checkpoint(own=checkpoint.PerRank({"position": 0, "w": np.zeros(2)}))
    root.read(golden).assert_consumed()
    assert (root.own.value["position"], root.own.value["w"].tolist()) == (3, [1, 1])
    # The small checkpoint inside has forms since those exist.
    assert files(saved.write(prefix)) == files(FIXTURES / "golden" / "per-rank-v1-with-forms")


class Halves:
    """A sharded tensor of which this process happens to hold both parts."""

    def __init__(self, *parts):
        self.parts = list(parts)


class HalvesAdapter(checkpoint.TensorAdapter):
    type_family = "halves"

    def layout(self, obj):
        return np.float64, (4,)

    def value(self, obj):
        return np.concatenate(obj.parts)

    def with_value(self, obj, value):
        raise AssertionError("it has regions")

    def local_regions(self, obj):
        return [((0, 2),), ((2, 4),)]

    def with_parts(self, obj, parts):
        obj.parts = list(parts)
        return obj

    def rebuild(self, tag, value, like):
        return Halves(value[:2], value[2:])


def test_a_users_tensors_restore_by_region_and_come_back_inside_plain_data(prefix):
    checkpoint.register_adapter(Halves, HalvesAdapter())
    saved = Halves(np.ones(2), np.full(2, 2.0))
    Checkpoint(t=np.arange(4.0), c=Counter(t=saved)).write(prefix)
    root = Checkpoint(t=Halves(), c=Counter())
    root.read(prefix).assert_consumed()
    assert [part.tolist() for part in root.t.parts] == [[0, 1], [2, 3]]
    assert root.c.state["t"].parts[1].tolist() == [2, 2]
