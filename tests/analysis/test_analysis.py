import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint import CheckpointError
from checkpoint.analysis import Analyser, FactConflict, TensorFact, ops, unify

SHAPES = st.tuples(st.lists(st.sampled_from([None, 1, 2]), max_size=2), st.booleans()).map(
    lambda both: [*both[0], ...] if both[1] else both[0]
)
FACTS = st.builds(TensorFact, st.sampled_from([None, "float32", "int32"]), SHAPES) | st.builds(
    TensorFact, value=st.sampled_from([1, 2, [1, 2], [np.nan], [[1.0]]])
)


def both(*facts):
    with contextlib.suppress(FactConflict):
        return None if None in facts else unify(*facts)


@settings(max_examples=600)
@given(FACTS, FACTS, FACTS)
def test_unify_is_commutative_associative_and_idempotent(a, b, c):
    assert both(a, b) == both(b, a)
    assert both(both(a, b), c) == both(a, both(b, c))
    assert both(a, a) == a and both(both(a, b), b) == both(a, b)
    # The laws above would also hold if any two facts that differ were in conflict.
    for less in TensorFact(), TensorFact(a.dtype):
        assert unify(a, less) == a


def test_what_unify_learns():
    assert unify(TensorFact("int8", [2, ...]), TensorFact(None, [None, 3])) == TensorFact(
        "int8", [2, 3]
    )
    with pytest.raises(FactConflict, match=r"\?\[2, \?, ...\] conflicts with int8\[2\]"):
        unify(TensorFact(None, [2, None, ...]), TensorFact("int8", [2]))


def random_step(rng, x):
    """An operation on `x`, how often it takes `x`, and what numpy makes of it."""
    axis = int(rng.integers(-x.ndim, x.ndim)) if x.ndim else None
    steps = [(ops.Cast("float64"), 1, [x.astype("f8")]), (ops.Stack(-1), 2, [np.stack([x, x], -1)])]
    steps += [(ops.Squeeze(), 1, [x.squeeze()]), (ops.Mean([1, 3]), 2, [x])]
    steps += [(ops.Reshape([1, -1]), 1, [x.reshape(1, x.size)]), (ops.Transpose(), 1, [x.T])]
    if axis is not None:
        n, order = x.shape[axis], rng.permutation(x.ndim).tolist()
        cut = int(rng.integers(n + 1))
        widths = [(0, 2 * (i == axis % x.ndim)) for i in range(x.ndim)]
        steps += [
            (ops.Transpose(order), 1, [x.transpose(order)]),
            (ops.Slice(axis, cut), 1, [x.take(range(cut, n), axis)]),
            (ops.Pad(axis, n + 2, 7), 1, [np.pad(x, widths, constant_values=7)]),
            (ops.Split(axis, [-1, n - cut]), 1, np.split(x, [cut], axis)),
            (ops.Concat(axis), 3, [np.concatenate([x] * 3, axis)]),
            *[(ops.Squeeze(axis), 1, [x.squeeze(axis)]) for _ in range(n == 1)],
        ]
    return steps[rng.integers(len(steps))]


@pytest.mark.parametrize("seed", range(200))
def test_inferred_facts_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    values = {"in": rng.integers(9, size=rng.integers(1, 4, rng.integers(4))).astype("f4")}
    forwards, partial = Analyser(), Analyser()
    for step in range(6):
        source = str(rng.choice(list(values)))
        op, count, results = random_step(rng, np.asarray(values[source]))
        names = [f"{step}.{i}" for i in range(len(results))]
        values.update(zip(names, results, strict=True))
        for analyser in forwards, partial:
            analyser.add(op, [source] * count, names)
    true = {edge: TensorFact(value.dtype, value.shape) for edge, value in values.items()}
    assert forwards.inputs == ["in"]
    forwards.analyse({"in": true["in"]})
    assert forwards.facts == true
    partial.analyse({edge: true[edge] for edge in partial.outputs})  # Backwards it knows less,
    assert {
        edge: unify(fact, true[edge]) for edge, fact in partial.facts.items()
    } == true  # but no lie.
    for edge, value in forwards.run({"in": values["in"]}).items():
        np.testing.assert_array_equal(value, values[edge], strict=True)


def test_sizes_are_inferred_backwards():
    analyser = Analyser()
    analyser.add(ops.Split(), ["x"], ["a", "b", "c"])
    analyser.add(ops.Reshape([-1, -1]), ["a"], ["grid"])
    analyser.add(ops.Transpose(), ["b"], ["t"])
    analyser.hint("x", TensorFact("int8", [10]))
    analyser.analyse({"grid": TensorFact(None, [2, 3]), "t": TensorFact(None, [1])})
    assert analyser.facts["c"] == TensorFact("int8", [3]) and analyser.outputs == ["c", "grid", "t"]


def test_a_conflict_names_the_node_the_operation_and_both_facts():
    analyser = Analyser()
    analyser.add(ops.Transpose(), ["x"], ["y"], name="flip")
    analyser.hint("x", TensorFact("int8", [2, 3]))
    with pytest.raises(
        FactConflict, match=r"flip: transpose\(\).*\?\[2, 3\] conflicts with int8\[3, 2\]"
    ):
        analyser.analyse({"y": TensorFact(None, [2, 3])})
    analyser.analyse()
    assert analyser.facts["y"] == TensorFact("int8", [3, 2])


def test_a_cycle_is_refused():
    analyser = Analyser()
    analyser.add(ops.Cast(), ["a"], ["b"])
    analyser.add(ops.Cast(), ["b"], ["a"])
    with pytest.raises(CheckpointError, match="form a cycle"):
        analyser.analyse()


def test_constants_are_folded_and_the_unused_is_pruned():
    analyser = Analyser()
    analyser.add(ops.Concat(), ["x", "cast"], ["y"])
    analyser.add(ops.Cast("int8"), ["c"], ["cast"])
    analyser.add(ops.Constant(np.array([1.5, 2.5])), [], ["c"])
    analyser.add(ops.Transpose(), ["other"], ["unused"])
    analyser.simplify(["y"])
    assert [type(node.op) for node in analyser.plan()] == [ops.Constant, ops.Concat]
    assert analyser.inputs == ["x"] and analyser.run({"x": np.int8([0])})["y"].tolist() == [0, 1, 2]
