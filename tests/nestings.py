"""Nestings of containers, tensors and plain values, and what a restore of them must give."""

import collections
import warnings

import numpy as np
from hypothesis import strategies as st

from checkpoint import Checkpoint, CheckpointError, CheckpointOptions

Point = collections.namedtuple("Point", "x y")
PLAIN = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text("aé", max_size=2)
)
ARRAYS = st.builds(
    lambda fill, shape, dtype: np.full(shape, fill).astype(dtype),
    st.integers(1, 9),
    st.sampled_from([(), (0,), (2,), (1, 2)]),
    st.sampled_from(["f4", "i8", "U1"]),
)
KEYS = st.sampled_from(["a", "b", "a.b", "a/b", "0", 0, 1])
TARGETS = st.sampled_from(["none", "empty", "alike", "mixed"])


def nestings(tensors):
    def containers(inner):
        items, pairs = st.lists(inner, max_size=3), st.dictionaries(KEYS, inner, max_size=3)
        return st.one_of(
            items,
            pairs,
            items.map(tuple),
            items.map(lambda each: collections.deque(each, 5)),
            pairs.map(collections.OrderedDict),
            st.builds(Point, inner, inner),
        )

    return st.recursive(tensors | PLAIN, containers, max_leaves=6).filter(is_not_like_nothing)


def is_not_like_nothing(value):
    """TensorFlow saves [()] as it does [], and so must we while there is no value beside it."""

    def leaves(item):
        inside = item.values() if isinstance(item, dict) else item
        return (
            [x for each in inside for x in leaves(each)] if is_container(item) and item else [item]
        )

    empty = [leaf for leaf in leaves(value) if is_container(leaf)]
    return len(empty) < len(leaves(value)) or () not in empty or value == ()


def is_container(value):
    return isinstance(value, list | tuple | dict | collections.deque)


def rebuilt(container, convert):
    if isinstance(container, dict):
        return type(container)({key: convert(item) for key, item in container.items()})
    items = [convert(item) for item in container]
    if isinstance(container, collections.deque):
        return collections.deque(items, container.maxlen)
    return Point(*items) if isinstance(container, Point) else type(container)(items)


def target_for(value, how, random):
    """Return what a fresh run would have in the place of `value`."""
    choice = random.choice(["none", "empty", "alike", "alike"]) if how == "mixed" else how
    if choice == "alike" and is_container(value):
        return rebuilt(value, lambda item: target_for(item, how, random))
    if choice == "alike" and isinstance(value, np.ndarray):
        return np.zeros_like(value)
    if choice == "alike":
        return value * 0 if hasattr(value, "shape") else type(value)()
    if choice == "empty" and is_container(value) and not isinstance(value, Point):
        return (
            collections.deque(maxlen=5) if isinstance(value, collections.deque) else type(value)()
        )
    return None


def described(value):
    """Return something that is equal for two values only if their types and contents are."""
    if isinstance(value, dict):
        return type(value).__name__, [(key, described(item)) for key, item in value.items()]
    if is_container(value):
        extra = getattr(value, "_fields", None), getattr(value, "maxlen", None)
        return type(value).__name__, extra, list(map(described, value))
    if hasattr(value, "shape"):
        is_text = str(value.dtype).startswith("<U")
        dtype = "text" if is_text else str(value.dtype)
        return type(value).__name__, dtype, tuple(value.shape), value.tolist()
    return type(value).__name__, value


def outcome(value, target, prefix):
    """Return "equal", "warning" or "error", and fail on anything else."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            Checkpoint(x=value, step=1).write(prefix, CheckpointOptions(durable=False))
            root = Checkpoint(x=target, step=0)
            status = root.read(prefix)
        except CheckpointError:
            return "error"
    if said:
        return "warning"
    assert described(root.x) == described(value)
    status.assert_consumed()
    return "equal"
