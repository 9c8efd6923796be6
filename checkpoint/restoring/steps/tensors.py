"""Restoring an object that has a `TensorAdapter`."""

from __future__ import annotations

from typing import Any

import numpy as np

from checkpoint.catalog.stored_values import expect, info_of
from checkpoint.errors import Misfit
from checkpoint.formats.source import Source
from checkpoint.graph.form import Form
from checkpoint.graph.live.builtin import ARRAY, ArrayAdapter
from checkpoint.graph.matching.pairs import Pair
from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.restoring.steps.casts import converted
from checkpoint.restoring.steps.step import Stage, Step, remembering
from checkpoint.tensor import dtypes
from checkpoint.tensor.strides import SHARES_MEMORY, overlaps_itself
from checkpoint.tensor.tensors import Array, Read, describe


class _NewArrayAdapter(ArrayAdapter):
    """For a numpy array in a pytree. Filling it would leave the old pytree half updated."""

    def with_value(self, obj: Array, value: Array) -> Any:
        return ARRAY.with_value(obj.copy(), value)


NEW_ARRAY = _NewArrayAdapter(immutable=True)


def tensor_step(
    source: Source,
    pair: Pair,
    adapter: TensorAdapter,
    key: str,
    form: Form | None,
    casts: bool = False,
) -> Step | Read:
    """Return a read into the tensor's own memory if it has any, and otherwise a step.

    With `casts`, the saved tensor has another float type, and is converted on its way.
    """
    obj = pair.obj
    given, shape = adapter.layout(obj)
    dtype = dtypes.find_dtype(given)
    if dtype is None and given is not None:
        raise Misfit(f"TensorFlow's format has no dtype for {given}")
    if dtype is dtypes.STRING and info_of(source, key).dtype is dtypes.VARIANT:
        raise Misfit(f"expected {describe(dtype, shape)}, found a variant tensor")
    expect(source, key, None if casts else dtype, shape)
    if objection := adapter.objection(obj, form.type if form and form.kind == "tensor" else None):
        raise Misfit(objection)
    boxes = adapter.local_regions(obj)
    memory = None if boxes and len(boxes) > 1 else adapter.memory(obj)
    if memory is not None:
        if not memory.flags.forc and overlaps_itself(memory.shape, memory.strides, memory.itemsize):
            raise Misfit(SHARES_MEMORY)
        if not casts:
            return Read(key, memory, boxes[0] if boxes else None)
    reads = [(key, box) for box in ([None] if boxes is None else boxes)]

    def apply(parts: list[Array]) -> Any:
        return adapter.with_parts(
            obj, [converted(p, dtype) for p in parts] if casts and dtype else parts
        )

    if adapter.immutable:
        return Step(pair, Stage.BUILD, reads, apply)
    if dtype is dtypes.STRING:  # The strings may turn out to be too long for the live array.
        remember = remembering(lambda: [np.array(adapter.value(obj), object)], apply)
        return Step(pair, Stage.UNDOABLE, reads, apply, remember)
    return Step(pair, Stage.COPY, reads, apply)
