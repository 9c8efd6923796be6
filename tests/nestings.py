"""Nestings of containers, tensors and plain values, and what a restore of them must give."""

import collections
import copy
import re
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint import (
    Checkpoint,
    CheckpointOptions,
    CheckpointWarning,
    UnsavableError,
)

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
TOP = ("x",)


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

    return st.recursive(tensors | PLAIN, containers, max_leaves=6)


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


def items_of(value):
    if isinstance(value, dict):
        return dict(value)
    return dict(enumerate(value)) if is_container(value) else {}


def everything_in(value):
    return [value, *(each for item in items_of(value).values() for each in everything_in(item))]


def is_empty_tuple(value):
    return isinstance(value, tuple) and not value


def has_no_values(value):
    """Tell whether TensorFlow can express `value` as empty nodes. It knows no deques."""
    return all(isinstance(each, list | tuple | dict) for each in everything_in(value))


def is_one_document(value):
    """Tell whether `value` is saved as plain data. In a list, that may include numpy arrays."""
    leaves = [each for each in everything_in(value) if not is_container(each)]
    tensors = [each for each in leaves if hasattr(each, "shape")]
    if not tensors:
        return bool(leaves) or isinstance(value, collections.deque)
    is_list = isinstance(value, list | collections.deque)
    return is_list and len(tensors) < len(leaves) and all(type(t) is np.ndarray for t in tensors)


def children(container, path):
    """Yield the key and the path of each item."""
    for key in items_of(container):
        yield key, (*path, container._fields[key] if isinstance(container, Point) else key)


def pattern(path):
    return re.escape("/".join(map(str, path)))


def clashes(value, path=TOP):
    """Yield the path and item of each key 0 that would get the same name as a "0" beside it."""
    if not is_one_document(value):
        if {0, "0"} <= items_of(value).keys():
            yield (*path, 0), value[0]
        for key, inner in children(value, path):
            yield from clashes(value[key], inner)


def places(value, target, path=TOP):
    """Yield the path, saved value and live value of each place that is restored as a whole."""
    is_replaced = is_one_document(target) and (
        isinstance(target, collections.deque) or all(map(is_empty_tuple, items_of(value).values()))
    )
    if is_one_document(value) or not items_of(target) or is_replaced:
        yield path, value, target
    else:
        for key, inner in children(value, path):
            yield from places(value[key], target[key], inner)


class Expected(NamedTuple):
    kind: str
    error: type | None = None
    messages: tuple = ()  # A pattern for the error, or one for each warning.
    kept: tuple = ()  # The paths that keep their live values. All else comes back equal.


NO_VALUE = r"has no value for x\b.*; the live values stay as they are"
NO_PLACE = r"has x\b.*, for which the live objects have no place"


def expected(value, target):
    """Return what a save of `value` and a restore into `target` must give."""
    # A child is known by the text of its key.
    if paths := [pattern(path) for path, _ in clashes(value)]:
        cause = "a dict key that leads to state must be a string, not 0"
        return Expected("clashing keys", UnsavableError, (f"(?m)^({'|'.join(paths)}): {cause}",))

    # These are stored as TensorFlow stores them, so restoring them changes nothing.
    found = list(places(value, target))
    if has_no_values(value) and value != () and described(value) != described(target):
        has_more = any(
            is_container(live)
            and not live
            and (path == TOP or live != ())
            and not all(map(is_empty_tuple, items_of(saved).values()))
            for path, saved, live in found
        )
        has_less = None in everything_in(target) or (target == () and not has_more)
        return Expected("no values", None, (NO_VALUE,) * has_less + (NO_PLACE,) * has_more, (TOP,))

    return Expected("equal")


def after(value, target, kept, path=TOP):
    """Return `value`, with what `target` has at the paths in `kept`."""
    if path in kept:
        return target
    if not any(each[: len(path)] == path for each in kept):
        return value
    items = (after(value[k], target[k], kept, inner) for k, inner in children(value, path))
    return rebuilt(value, lambda _: next(items))


def check(value, target, prefix):
    """Fail unless a save and a restore give what the rule says. Return the kind of the input."""
    kind, error, messages, kept = expected(value, target)
    before, result = described(target), described(after(value, target, kept))
    saver, options = Checkpoint(x=value, step=1), CheckpointOptions(durable=False)
    root = Checkpoint(x=copy.deepcopy(target), step=0)
    if error is UnsavableError:
        with pytest.raises(error, match=messages[0]):
            saver.write(prefix, options)
        return kind
    with warnings.catch_warnings(action="error"):
        saver.write(prefix, options)
    if error:
        with pytest.raises(error, match=messages[0]):
            root.read(prefix)
        assert (described(root.x), root.step) == (before, 0)
        return kind
    with warnings.catch_warnings(record=True, action="always") as said:
        status = root.read(prefix)
    assert len(said) == len(messages), [each.message for each in said]
    for each, message in zip(said, messages, strict=True):
        assert each.category is CheckpointWarning and re.search(message, str(each.message))
    assert (described(root.x), root.step) == (result, 1)
    if not messages:
        status.assert_consumed()
    return kind


def check_generated(tensors, examples, prefix):
    """Check that many nestings, of which the large majority must come back equal."""
    kinds = collections.Counter()

    @settings(max_examples=examples)
    @given(value=nestings(tensors), how=TARGETS, random=st.randoms())
    def check_one(value, how, random):
        target = target_for(value, how, random)
        kinds[check(value, target, prefix)] += 1

    check_one()
    assert kinds["equal"] >= 0.85 * examples, kinds
    return kinds
