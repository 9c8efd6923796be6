"""Restoring an object that has a `TensorAdapter`."""

from __future__ import annotations

import functools

import numpy as np

from checkpoint.catalog.stored_values import expect, info_of
from checkpoint.errors import Misfit
from checkpoint.formats.source import Source
from checkpoint.graph.form import Form
from checkpoint.graph.matching.pairs import Pair
from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.restoring.steps.step import Stage, Step, remembering
from checkpoint.tensor import dtypes
from checkpoint.tensor.strides import SHARES_MEMORY, overlaps_itself
from checkpoint.tensor.tensors import Read, describe


def tensor_step(
    source: Source, pair: Pair, adapter: TensorAdapter, key: str, form: Form | None
) -> Step | Read:
    """Return a read into the tensor's own memory if it has any, and otherwise a step."""
    obj = pair.obj
    given, shape = adapter.layout(obj)
    dtype = dtypes.find_dtype(given)
    if dtype is None and given is not None:
        raise Misfit(f"TensorFlow's format has no dtype for {given}")
    if dtype is dtypes.STRING and info_of(source, key).dtype is dtypes.VARIANT:
        raise Misfit(f"expected {describe(dtype, shape)}, found a variant tensor")
    expect(source, key, dtype, shape)
    if objection := adapter.objection(obj, form.type if form and form.kind == "tensor" else None):
        raise Misfit(objection)
    boxes = adapter.local_regions(obj)
    memory = None if boxes and len(boxes) > 1 else adapter.memory(obj)
    if memory is not None:
        if not memory.flags.forc and overlaps_itself(memory.shape, memory.strides, memory.itemsize):
            raise Misfit(SHARES_MEMORY)
        return Read(key, memory, boxes[0] if boxes else None)
    reads = [(key, box) for box in ([None] if boxes is None else boxes)]
    apply = functools.partial(adapter.with_parts, obj)
    if adapter.immutable:
        return Step(pair, Stage.BUILD, reads, apply)
    if dtype is dtypes.STRING:  # The strings may turn out to be too long for the live array.
        remember = remembering(lambda: [np.array(adapter.value(obj), object)], apply)
        return Step(pair, Stage.UNDOABLE, reads, apply, remember)
    return Step(pair, Stage.COPY, reads, apply)
