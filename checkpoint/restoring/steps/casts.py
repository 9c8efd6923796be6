"""Restoring a float tensor from another float type, where its holder's adapter allows that."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from checkpoint.catalog.stored_values import info_of
from checkpoint.errors import Misfit
from checkpoint.formats.source import Source
from checkpoint.graph.matching.pairs import Pair
from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.restoring.ledger import Fate, Ledger
from checkpoint.restoring.steps.step import Stage, Step
from checkpoint.tensor import dtypes, floats, tensors
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.tensors import Array


def cast_of(source: Source, pair: Pair, key: str) -> tuple[DType, DType] | None:
    """Return the saved and the live type, if those are two types of floats."""
    assert isinstance(pair.adapter, TensorAdapter)
    old, new = info_of(source, key).dtype, dtypes.find_dtype(pair.adapter.layout(pair.obj)[0])
    return (old, new) if new and new is not old and old.is_floating and new.is_floating else None


def converted(values: Array, dtype: DType) -> Array:
    # The frameworks go by way of float32, which can round otherwise than a direct cast.
    if np.float64 not in (values.dtype, dtype.dtype) or min(values.itemsize, dtype.size) < 4:
        values = values.astype(np.float32, copy=False)
    return values.astype(dtype.dtype, copy=False)


def range_checks(pair: Pair, key: str, old: DType, new: DType) -> Iterator[Step]:
    """Yield the step that refuses values which are too large for the live type, if any can be."""
    assert isinstance(pair.adapter, TensorAdapter)

    def check(arrays: list[Array]) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            chunks = (chunk for array in arrays for chunk in tensors.chunks_of(array))
            large = (chunk for chunk in chunks if not floats.is_within(chunk, new))
            lost = sum(floats.count_overflows(chunk, converted(chunk, new)) for chunk in large)
        if lost:
            raise Misfit(f"expected values that {new} can hold, found {lost:,} of {old} beyond it")

    if floats.largest(new) < floats.largest(old):
        boxes = pair.adapter.local_regions(pair.obj)
        yield Step(
            pair, Stage.CHECK, [(key, b) for b in ([None] if boxes is None else boxes)], check
        )


def check_unscaled(ledger: Ledger, pair: Pair, old: DType, new: DType) -> None:
    """Refuse to widen small floats while a tensor that may be their scale is left behind."""
    if not floats.is_widening_quantized(old, new) or pair.variable or not pair.parent:
        return
    graph = ledger.graph
    beside = {**graph.children[pair.parent.node], **graph.children[pair.node]}
    for name, node in beside.items():
        fate = ledger.fate_of(node)
        is_left = graph.tensor_key(node) and fate in (Fate.WAITING, Fate.UNUSED)
        is_refused = floats.names_a_scale(name) and fate in (Fate.EXCLUDED, Fate.SKIPPED)
        if node != pair.node and (is_left or is_refused):
            raise Misfit(floats.scale_is_lost(old, new, graph.path(node)))
