"""The ordinary tensors of a walk, which most nodes are, handled a list at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from checkpoint.graph.live.registered_savers import SAVERS, registered_saver_of
from checkpoint.graph.live.walk import Walk
from checkpoint.protocol.adapter import Kind, TensorAdapter
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Array

T = TypeVar("T")
_DTYPE = attrgetter("dtype")


class Group(NamedTuple):
    """Nodes of one adapter, each with its object and with an array that is stored as it is."""

    adapter: TensorAdapter
    nodes: list[int]
    objects: list[Any]
    arrays: Sequence[Array]


def picked(items: Sequence[T], places: Sequence[int]) -> list[T]:
    return list(map(items.__getitem__, places))


def groups_in(walk: Walk, left_out: Collection[int]) -> Iterator[Group]:
    identities = np.fromiter(map(id, walk.adapters), np.uint64, len(walk.adapters))
    order = np.argsort(identities, kind="stable")
    for numbers in np.split(order, np.flatnonzero(np.diff(identities[order])) + 1):
        adapter, nodes = walk.adapters[numbers[0]], numbers.tolist()
        if not (adapter.value_kind is Kind.TENSOR and isinstance(adapter, TensorAdapter)):
            continue
        if left_out or SAVERS:
            nodes = [
                n for n in nodes if n not in left_out and not registered_saver_of(walk.objects[n])
            ]
        objects, arrays = picked(walk.objects, nodes), None
        with contextlib.suppress(Exception):  # Asked singly, the one that fails gets its name.
            arrays = adapter.values_in_bulk(objects)
        if arrays:
            yield _only_ordinary(Group(adapter, nodes, objects, arrays))  # type: ignore[arg-type]


def _only_ordinary(group: Group) -> Group:
    adapter, nodes, objects, arrays = group
    are_arrays = set(map(type, arrays)) == {np.ndarray}
    if are_arrays and all(map(dtypes.stored_as_is, set(map(_DTYPE, arrays)))):
        return group
    wanted = [type(each) is np.ndarray and dtypes.stored_as_is(each.dtype) for each in arrays]
    places = list(itertools.compress(range(len(nodes)), wanted))
    return Group(adapter, picked(nodes, places), picked(objects, places), picked(arrays, places))
