"""The tensor that a save stores for an object with a `TensorAdapter`."""

from __future__ import annotations

from typing import Any

import numpy as np

from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.tensor import regions, tensors
from checkpoint.tensor.tensors import Sliced, Tensor


def stored_tensor(obj: Any, adapter: TensorAdapter, label: str) -> Tensor:
    if not adapter.is_spread(obj):
        return tensors.as_tensor(adapter.value(obj), label)
    dtype, shape = adapter.layout(obj)
    assert shape is not None
    if 0 in shape:
        return np.empty(shape, dtype)
    parts, replicas = [], []
    for box, value, copy, copies in adapter.local_parts(obj):
        if regions.volume(box):
            part = tensors.as_part(value, regions.shape_of(box), label)
            parts.append((regions.extents_of(box), part))
            replicas.append((copy, copies))
    return Sliced(shape, parts, replicas)
