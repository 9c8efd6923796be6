"""Hashing tensors by their bytes as stored in a file, whatever their layout in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import xxhash

from checkpoint.support.workers import Job, Workers
from checkpoint.tensor import regions, tensors
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, Lazy, stored_bytes

T = TypeVar("T")
# The most bytes in a slab, the piece of a tensor that one thread hashes. Files record digests, so
# this size is part of their format.
_SLAB = 1 << 21
_MAX_LOADED = 1 << 24


def slab_hash(data: Any) -> bytes:
    return xxhash.xxh3_128_digest(data)


def joined(hashes: Iterable[bytes]) -> bytes:
    """Return a tensor's digest, given the hash of each of its slabs."""
    return slab_hash(b"".join(hashes))


def slabs_of(shape: Shape, itemsize: int) -> list[Box]:
    return list(regions.slabs(shape, _SLAB // itemsize))


def over_slabs(
    values: Iterable[tuple[str, Array | Lazy]], function: Callable[[Array], T], workers: Workers
) -> list[list[T]]:
    """For each named numeric tensor, return the results of `function` on its slabs' bytes."""
    results: list[list[Any]] = []
    jobs: list[Job] = []
    loaded = 0

    def run(result: list[Any], place: int, slab: Array) -> None:
        result[place] = function(stored_bytes(slab))

    for name, value in values:
        array = tensors.load(value, name)
        assert array is not None
        if array.nbytes <= _SLAB >> 5:
            results.append([function(stored_bytes(array))])
            continue
        slabs = [array[regions.index_of(box)] for box in slabs_of(array.shape, array.itemsize)]
        results.append([None] * len(slabs))
        jobs += ((s.nbytes, functools.partial(run, results[-1], i, s)) for i, s in enumerate(slabs))
        loaded += array.nbytes if isinstance(value, Lazy) else 0
        if loaded > _MAX_LOADED:
            workers.run(jobs)
            jobs, loaded = [], 0
    workers.run(jobs)
    return results


def digests_of(values: Iterable[tuple[str, Array | Lazy]], workers: Workers) -> list[bytes]:
    return list(map(joined, over_slabs(values, slab_hash, workers)))
