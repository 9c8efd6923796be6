"""Restoring plain data and objects that have a `StateAdapter`, which take their value whole."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.stored_values import Attributes, decoded, expect, info_of, key_of
from checkpoint.catalog.subtree import Builder, Subtree
from checkpoint.errors import Misfit, silenced
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.form import Form
from checkpoint.graph.live import builtin
from checkpoint.graph.matching.pairs import Pair
from checkpoint.protocol.adapter import Adapter, Kind, StateAdapter
from checkpoint.restoring.ledger import Ledger
from checkpoint.restoring.replacements import is_in_a_pytree
from checkpoint.restoring.snapshots import copied
from checkpoint.restoring.steps.step import Reads, Stage, Step, remembering
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Array, describe
from checkpoint.values import document
from checkpoint.values.config_types import record_of
from checkpoint.values.decoder import from_scalar
from checkpoint.values.tensor_tags import rebuilt
from trackable.first_values import Snapshot

_ALIKE_DICTS = (dict, collections.OrderedDict)


def state_step(
    catalog: Catalog, ledger: Ledger, pair: Pair, adapter: StateAdapter, saved: Attributes
) -> Step:
    """Return the step for a node that has a value of its own: a document, or one tensor."""
    source, obj, form = catalog.source, _target(pair), catalog.graph.forms.get(pair.node)
    give = functools.partial(adapter.with_state, obj)
    if adapter.is_plain and keys.VARIABLE_VALUE in saved:
        return _single_value_step(source, pair, saved[keys.VARIABLE_VALUE], form)
    if form and (tag := form.tag) and keys.VARIABLE_VALUE in saved:
        # The object's state, such as a generator's, was saved in its place.
        ledger.enter_whole(pair)
        reads = [(saved[keys.VARIABLE_VALUE], None)]
        return _giving_step(pair, adapter, reads, give, lambda arrays: rebuilt(tag, arrays[0]))
    expect(source, key_of(saved, document.ATTRIBUTE), dtypes.STRING, ())
    reads = [(key, None) for key in saved.values() if info_of(source, key)]
    ledger.enter_whole(pair)

    def decode(arrays: list[Array]) -> Any:
        state, missing, unused = decoded(source, saved, arrays, lambda: _live_state(obj, adapter))
        ledger.enter_whole(pair, (), missing, unused)
        return state

    if adapter.is_plain:
        return _giving_step(pair, adapter, reads, give, decode)
    # Decoding asks the object for its present state, and even that may change it.
    return _giving_step(pair, adapter, reads, lambda arrays: give(decode(arrays)), list)


def _target(pair: Pair) -> Any:
    """Plain data is refilled in place, but a pytree that holds it must stay wholly as it is."""
    is_shielded = pair.adapter.is_plain and is_in_a_pytree(pair)
    return copy.deepcopy(pair.obj) if is_shielded else pair.obj


def _single_value_step(source: Source, pair: Pair, key: str, form: Form | None) -> Step:
    obj, info = pair.obj, info_of(source, key)
    if obj is not None and info.shape:
        found = describe(info.dtype, info.shape)
        raise Misfit(f"expected a single value, found {found}; None would take that")
    tag = form.tag if obj is None and form else None

    def build(arrays: list[Array]) -> Any:
        return rebuilt(tag, arrays[0]) if tag else from_scalar(arrays[0], obj)

    return Step(pair, Stage.BUILD, [(key, None)], build)


def _live_state(obj: Any, adapter: StateAdapter) -> Any:
    # An object may be unable to tell its state before it has been given one.
    with contextlib.suppress(Exception), silenced():
        return adapter.state(obj)


def takes_containers(pair: Pair) -> bool:
    """Tell whether the object could be given containers. A number or a string could not."""
    if pair.adapter is builtin.PLAIN_VALUE:
        return pair.obj is None or isinstance(pair.obj, tuple | frozenset)
    return pair.adapter.value_kind is Kind.STATE


def containers_step(
    catalog: Catalog, ledger: Ledger, pair: Pair, live_tensors: dict[int, Any]
) -> Step:
    """Give saved containers to an empty one, to None, or to an object with `load_state_dict`."""
    obj, adapter = _target(pair), pair.adapter
    assert isinstance(adapter, StateAdapter)
    subtree = Subtree(catalog.source, catalog.graph, pair.node)
    ledger.enter_whole(pair, subtree.values)

    def decode(arrays: list[Array]) -> Any:
        builder = Builder(subtree, arrays, live_tensors)
        data = builder.build(pair.node)
        # Other data that shares a tensor with this must get the same object.
        tensors = filter(catalog.graph.tensor_key, subtree.values)
        live_tensors.update({node: builder.build(node) for node in tensors})
        return data

    def apply(data: Any) -> Any:
        if adapter is builtin.PLAIN_CONTAINER and type(data) in _ALIKE_DICTS:
            # The caller may hold on to this one, so it is filled although its class is another.
            if isinstance(obj, dict) and type(obj) is not collections.Counter and not obj:
                obj.update(data)
                getattr(obj, "__dict__", {}).update(getattr(data, "__dict__", {}))
                return obj
            if record := record_of(type(obj)):
                data = record.with_fields(obj, data)
        if adapter is builtin.PLAIN_CONTAINER and isinstance(obj, list) and type(data) is list:
            obj[:] = data  # It may be of a subclass.
            return obj
        return adapter.with_state(obj, data)

    return _giving_step(pair, adapter, subtree.reads, apply, decode)


def first_value_step(pair: Pair, first: Any) -> Step:
    """Give changed data the value that it had after construction."""
    obj, adapter = pair.obj, pair.adapter
    assert isinstance(adapter, StateAdapter)

    def decode(_: list[Array]) -> Any:
        return first.value() if isinstance(first, Snapshot) else copy.copy(first)

    return _giving_step(pair, adapter, [], functools.partial(adapter.with_state, obj), decode)


def _giving_step(
    pair: Pair,
    adapter: StateAdapter,
    reads: Reads,
    apply: Callable[[Any], Any],
    decode: Callable[[list[Array]], Any],
) -> Step:
    obj = pair.obj
    remember = remembering(
        lambda: copied(adapter.state(obj)), functools.partial(adapter.with_state, obj)
    )
    if type(adapter).snapshot is not Adapter.snapshot:
        remember = functools.partial(adapter.snapshot, obj)
    # A tuple is immutable, but the lists inside it are refilled in place.
    stage = Stage.BUILD if adapter.immutable and not isinstance(obj, tuple) else Stage.UNDOABLE
    return Step(pair, stage, reads, apply, remember, decode)
