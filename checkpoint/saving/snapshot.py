"""Copying an object graph's values, so that training can go on while they are written."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from checkpoint.support.workers import Job, Workers
from checkpoint.tensor import regions, tensors
from checkpoint.tensor.tensors import Array, Lazy, Sliced, Tensor

_SPAN = 1 << 23
_SMALL = 1 << 16
_TINY = 1 << 12  # A new array of this size costs less than looking for last time's.

Buffers = dict[tuple[str, int], Array]  # By key, and position among the key's slices.


class Snapshot:
    """It takes over the `spare` buffers of an earlier one."""

    def __init__(self, spare: Buffers) -> None:
        self.buffers: Buffers = {}
        self._spare = spare
        self._jobs: list[Job] = []

    def copy_all(self, live: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return what stands for each tensor. The large ones are filled by `finish`."""
        plain, copy = np.ndarray, self._copy
        return {
            key: each.copy() if type(each) is plain and each.nbytes <= _TINY else copy(key, each)
            for key, each in live.items()
        }

    def copy(self, key: str, tensor: Array | Lazy) -> Array | Lazy:
        """Return what stands for a tensor that is in no graph. It is filled by `finish`."""
        return self._copy_part(key, 0, tensor)

    def finish(self, workers: Workers) -> None:
        # Free the unused buffers before filling new ones, so that the two never add up.
        self._spare.clear()
        workers.run(self._jobs)

    def _copy(self, key: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Sliced):
            parts = [(x, self._copy_part(key, i, part)) for i, (x, part) in enumerate(tensor.parts)]
            return tensor._replace(parts=parts)
        return self._copy_part(key, 0, tensor)

    def _copy_part(self, key: str, position: int, value: Array | Lazy) -> Array | Lazy:
        array = tensors.load(value, key)
        if array is None:
            return Lazy(lambda: None)
        buffer = self._spare.pop((key, position), None)
        if buffer is None or (buffer.dtype, buffer.shape) != (array.dtype, array.shape):
            buffer = np.empty_like(array, subok=False)
        self.buffers[key, position] = buffer
        if isinstance(value, Lazy) or array.nbytes <= _SMALL:
            buffer[...] = array
            return (
                Lazy(lambda: buffer, value.dtype, array.shape)
                if isinstance(value, Lazy)
                else buffer
            )
        target, source = (buffer.T, array.T) if buffer.flags.f_contiguous else (buffer, array)
        for box in regions.slabs(source.shape, max(_SPAN // source.itemsize, 1)):
            index: Any = regions.index_of(box)
            part = source[index]
            self._jobs.append((part.nbytes, functools.partial(np.copyto, target[index], part)))
        return buffer
