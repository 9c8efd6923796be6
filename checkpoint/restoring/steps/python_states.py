"""Restoring a `PythonState`, whose `deserialize` has the last word on its own arrays.

Those arrays are saved as on any `Trackable`, in case `serialize` leaves one out. The ones that fit
are put back first, and the others are no fault.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np

from checkpoint.catalog.stored_values import expect, key_of
from checkpoint.errors import Misfit
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.live.children import Lister
from checkpoint.graph.matching.pairs import Pair
from checkpoint.protocol.adapter import Adapter, Kind, TensorAdapter
from checkpoint.restoring.ledger import Fate, Ledger
from checkpoint.restoring.steps.step import Stage, Step
from checkpoint.restoring.steps.tensors import tensor_step
from checkpoint.support.undo import Undo
from checkpoint.tensor import dtypes, tensors
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array


def is_bare_tensor(adapter: Adapter) -> bool:
    return adapter.value_kind is Kind.TENSOR and not adapter.is_trackable


def state_holding(pair: Pair | None) -> Pair | None:
    """Return the `PythonState` that `pair` is, or of which it is a container."""
    while pair and pair.adapter.is_container:
        pair = pair.parent
    return pair if pair and pair.adapter.value_kind is Kind.PYTHON_STATE else None


class StateRestorer:
    """Makes the step of one `PythonState`. Its arrays are added as the plan meets them."""

    def __init__(self, source: Source, ledger: Ledger, pair: Pair, key: str) -> None:
        expect(source, key, dtypes.STRING, ())
        self._source, self._ledger, self._pair = source, ledger, pair
        self._graph = graph = ledger.graph
        self._arrays: list[Pair] = []
        self._reads: list[tuple[str, Box | None]] = [(key, None)]
        self._nodes: set[int] = set()
        if graph.dialect.has_forms:
            for child in graph.children[pair.node].values():
                if graph.kind_of(child) not in ("trackable", "object") or self._is_list(child):
                    self._nodes.update(graph.descendants([child]))
        ledger.enter_whole(pair, self._nodes)

    def _is_list(self, node: int) -> bool:
        forms = (self._graph.forms.get(each) for each in self._graph.descendants([node]))
        return all(not f or f.kind == "tensor" or f.type == "container" for f in forms)

    def step(self) -> Step:
        return Step(self._pair, Stage.UNDOABLE, self._reads, self._apply, self._remember)

    def add_array(self, pair: Pair) -> None:
        self._nodes.add(pair.node)
        self._ledger.enter_saved(Fate.RESTORED, [pair.node])
        adapter = pair.adapter
        assert isinstance(adapter, TensorAdapter) and pair.parent
        if adapter.immutable and pair.parent.adapter.immutable:
            return
        with contextlib.suppress(Misfit):
            key = key_of(self._graph.attributes.get(pair.node, {}), keys.VARIABLE_VALUE)
            tensor_step(self._source, pair, adapter, key, self._graph.forms.get(pair.node))
            self._arrays.append(pair)
            self._reads.append((key, None))

    def _apply(self, values: list[Array]) -> Any:
        for pair, value in zip(self._arrays, values[1:], strict=True):
            with contextlib.suppress(ValueError):  # Strings may be too long for their array.
                _give(pair, value)
        obj, state = self._pair.obj, values[0].item()
        obj.deserialize(state.encode() if isinstance(state, str) else state)
        if (
            not self._graph.dialect.has_forms
        ):  # Only the live object can tell arrays from variables.
            lister, edges = Lister(), self._graph.children[self._pair.node]
            for name, child in obj._trackable_children().items():
                if name in edges and child is not None and lister.has_only_data(child):
                    self._nodes.update(self._graph.descendants([edges[name]]))
            self._ledger.enter_whole(self._pair, self._nodes)
        return obj

    def _remember(self) -> Undo:
        state = np.array(self._pair.obj.serialize(), object)
        return functools.partial(self._apply, [state, *map(_copied, self._arrays)])


def _copied(pair: Pair) -> Array:
    assert isinstance(pair.adapter, TensorAdapter)
    value = tensors.as_part(pair.adapter.value(pair.obj), None, pair.path)
    return np.array(tensors.load(value, pair.path))


def _give(pair: Pair, value: Array) -> None:
    assert isinstance(pair.adapter, TensorAdapter) and pair.parent
    result = pair.adapter.with_value(pair.obj, value)
    if pair.adapter.immutable:
        pair.parent.adapter.with_children(pair.parent.obj, {pair.name: result})
