"""Copying an object graph's values, so that training can go on while they are written."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from checkpoint.graph.live.node_values import Values, values_of
from checkpoint.graph.live.registered_savers import registered_saver_of
from checkpoint.graph.serialization import TrackableData
from checkpoint.protocol.adapter import Kind
from checkpoint.support.workers import Job, Workers
from checkpoint.tensor import regions, tensors
from checkpoint.tensor.tensors import Array, Lazy, Sliced, Tensor

_SPAN = 1 << 23
_SMALL = 1 << 16

Buffers = dict[tuple[str, int], Array]  # By key, and position among the key's slices.


class Snapshot:
    """Pass `stand_in` as the object map, then call `finish`. It takes over `spare` buffers."""

    def __init__(self, spare: Buffers) -> None:
        self.buffers: Buffers = {}
        self._spare = spare
        self._jobs: list[Job] = []

    def stand_in(self, node: TrackableData) -> Values | None:
        # A registered saver writes its files during the call, so it needs no copy.
        if node.adapter.value_kind is Kind.NONE or registered_saver_of(node.trackable):
            return None
        attributes, live = values_of(node.trackable, node.adapter, node.object_name)
        return Values(attributes, {key: self._copy(key, tensor) for key, tensor in live.items()})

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
