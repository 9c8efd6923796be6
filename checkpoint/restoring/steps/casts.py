"""Restoring a float tensor from another float type, where its holder's adapter allows that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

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

Widened = Mapping[Pair, tuple[DType, DType]]  # Each with its saved and its live type.


def cast_of(source: Source, pair: Pair, key: str) -> tuple[DType, DType] | None:
    """Return the saved and the live type, if those are two types of floats."""
    assert isinstance(pair.adapter, TensorAdapter)
    old, live = info_of(source, key).dtype, pair.adapter.layout(pair.obj)[0]
    new = old if live is old else dtypes.find_dtype(live)
    return (old, new) if new and new is not old and old.is_floating and new.is_floating else None


def converted(values: Array, dtype: DType) -> Array:
    # The frameworks go by way of float32, which can round otherwise than a direct cast.
    if np.float64 not in (values.dtype, dtype.dtype) or min(values.itemsize, dtype.size) < 4:
        values = values.astype(np.float32, copy=False)
    return values.astype(dtype.dtype, copy=False)


class Casts:
    """The casts of one restore."""

    def __init__(self, source: Source, ledger: Ledger) -> None:
        self._source, self._ledger = source, ledger
        self._casts: dict[Pair, tuple[str, DType, DType]] = {}  # Its key, saved and live type.
        self._loaded: set[Pair] = set()  # Those that their loader casts.

    def add(self, pair: Pair, key: str) -> bool:
        """Return whether a tensor is to be cast."""
        is_allowed = pair.parent and pair.parent.adapter.casts_floats
        cast = cast_of(self._source, pair, key) if is_allowed else None
        # Quantized moments have scales too, among the other slots.
        if not cast or (pair.variable and floats.is_widening_quantized(*cast)):
            return False
        self._casts[pair] = key, *cast
        return True

    def add_loaded(self, pairs: Sequence[Pair]) -> Widened:
        """Note the casts that a loader will make, and return those from quantized floats."""
        widened = {}
        for pair in pairs:
            key, cast = self._ledger.graph.tensor_key(pair.node), None
            with contextlib.suppress(TypeError):  # It may be a tensor that has no layout to tell.
                if key and isinstance(pair.adapter, TensorAdapter):
                    cast = cast_of(self._source, pair, key)
            if key and cast:
                self._casts[pair] = key, *cast
                self._loaded.add(pair)
                if floats.is_widening_quantized(*cast):
                    self._check_unscaled(pair, *cast)
                    widened[pair] = cast
        return widened

    def finish(self) -> set[Pair]:
        """Enter the casts in the ledger, which has all other fates. Return the refused ones."""
        ledger, refused = self._ledger, set()
        for pair, (_, old, new) in list(self._casts.items()):
            try:
                if pair not in self._loaded and floats.is_widening_quantized(old, new):
                    self._check_unscaled(pair, old, new)
            except Misfit as misfit:
                ledger.reasons[pair] = str(misfit)
                ledger.enter(Fate.SKIPPED, [pair])
                refused.add(pair)
            if ledger.live.get(pair) is not Fate.RESTORED:
                del self._casts[pair]
        ledger.enter_live(Fate.CAST, (pair.path for pair in self._casts))
        return refused

    def range_checks(self) -> Iterator[Step]:
        """Yield a step for each tensor that may have values which are too large for its type."""
        for pair, (key, old, new) in self._casts.items():
            assert isinstance(pair.adapter, TensorAdapter)
            if floats.largest(new) < floats.largest(old):
                boxes = pair.adapter.local_regions(pair.obj)
                reads = [(key, box) for box in ([None] if boxes is None else boxes)]
                yield Step(pair, Stage.CHECK, reads, functools.partial(_check_range, old, new))

    def _check_unscaled(self, pair: Pair, old: DType, new: DType) -> None:
        """Refuse to widen quantized floats while a tensor that may be their scale is left."""
        assert pair.parent
        ledger, graph = self._ledger, self._ledger.graph
        for name, node in {**graph.children[pair.parent.node], **graph.children[pair.node]}.items():
            # A loader tells only afterwards what it has left.
            is_left = (
                pair not in self._loaded and graph.tensor_key(node) and not ledger.is_taken(node)
            )
            is_kept_out = ledger.fate_of(node) in (Fate.EXCLUDED, Fate.SKIPPED)
            if node != pair.node and (is_left or (is_kept_out and floats.names_a_scale(name))):
                raise Misfit(floats.scale_is_lost(old, new, graph.path(node)))


def _check_range(old: DType, new: DType, arrays: list[Array]) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        chunks = (chunk for array in arrays for chunk in tensors.chunks_of(array))
        large = (chunk for chunk in chunks if not floats.is_within(chunk, new))
        lost = sum(floats.count_overflows(chunk, converted(chunk, new)) for chunk in large)
    if lost:
        raise Misfit(f"expected values that {new} can hold, found {lost:,} of {old} beyond it")
