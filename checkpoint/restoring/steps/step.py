"""`Step`: how one live object gets a value that cannot be read straight into its memory."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from checkpoint.errors import CorruptCheckpointError, silenced
from checkpoint.formats.source import Source, TensorInfo
from checkpoint.graph import keys
from checkpoint.graph.form import Form
from checkpoint.graph.live import builtin
from checkpoint.graph.live.negotiation import Guarded
from checkpoint.graph.matching.pairs import Pair
from checkpoint.protocol.adapter import StateAdapter, TensorAdapter
from checkpoint.restoring.report import Report
from checkpoint.tensor import dtypes
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.strides import SHARES_MEMORY, overlaps_itself
from checkpoint.tensor.tensors import Array, Read, describe
from checkpoint.values import document, encoder
from checkpoint.values.decoder import FOR_A_RESTORE, Decoded, Types, decode
from checkpoint.values.tensor_tags import rebuilt

Undo = Callable[[], object]
Attributes = dict[str, str]  # Those of a saved node: name -> key.

_ATTRIBUTE_PHRASES = {
    keys.VARIABLE_VALUE: "a variable",
    keys.PYTHON_STATE: "a PythonState string",
    document.ATTRIBUTE: "plain Python data",
}


class Stage(enum.Enum):
    """When a step runs, which follows from whether it can fail and whether it changes anything."""

    BUILD = enum.auto()  # Makes a new object and changes nothing.
    HOOK = enum.auto()  # Runs user code that may fail, so it goes first and is undone if need be.
    COPY = enum.auto()  # Cannot fail, so its values are checked early and read only when due.


class Step(NamedTuple):
    pair: Pair
    stage: Stage
    reads: Sequence[tuple[str, Box | None]]
    apply: Callable[[list[Array]], Any]  # Returns the object, or what takes its place.
    remember: Callable[[], Undo] | None = None  # Notes the object's state, to go back to.
    report: Report | None = None


class Conflict(Exception):
    """The saved value does not fit the live object."""


def describe_saved(saved: Attributes) -> str:
    phrases = (_ATTRIBUTE_PHRASES[name] for name in saved if name in _ATTRIBUTE_PHRASES)
    return next(phrases, f"the values {list(saved)}")


def key_of(saved: Attributes, attribute: str) -> str:
    if attribute not in saved:
        raise Conflict(f"expected {_ATTRIBUTE_PHRASES[attribute]}, found {describe_saved(saved)}")
    return saved[attribute]


def info_of(source: Source, key: str) -> TensorInfo:
    info = source.find(key)
    if info is None:
        raise CorruptCheckpointError(
            f"{source.path} is damaged: its object graph names tensor {key!r}, "
            "which its index lacks"
        )
    return info


def expect(
    source: Source, key: str, dtype: DType | None, shape: Shape | None, label: str = ""
) -> None:
    """Raise `Conflict` unless the tensor has this dtype and shape. None accepts any."""
    info = info_of(source, key)
    if (dtype is not None and dtype is not info.dtype) or shape not in (None, info.shape):
        found = describe(info.dtype, info.shape)
        raise Conflict(f"{label}expected {describe(dtype or 'any', shape)}, found {found}")


def remembering(get: Callable[[], Any], put: Callable[[Any], object]) -> Callable[[], Undo]:
    return lambda: functools.partial(put, get())


def tensor_step(
    source: Source, pair: Pair, adapter: TensorAdapter, key: str, form: Form | None
) -> Step | Read:
    """Return a read into the tensor's own memory if it has any, and otherwise a step."""
    obj = pair.obj
    given, shape = adapter.layout(obj)
    dtype = dtypes.find_dtype(given)
    if dtype is None and given is not None:
        raise Conflict(f"TensorFlow's format has no dtype for {given}")
    if dtype is dtypes.STRING and info_of(source, key).dtype is dtypes.VARIANT:
        raise Conflict(f"expected {describe(dtype, shape)}, found a variant tensor")
    expect(source, key, dtype, shape)
    tag = form.type if form and form.kind == "tensor" else None
    if isinstance(adapter, Guarded) and (objection := adapter.objection(obj, tag)):
        raise Conflict(objection)
    boxes = adapter.local_regions(obj)
    memory = None if boxes and len(boxes) > 1 else adapter.memory(obj)
    if memory is not None:
        if not memory.flags.forc and overlaps_itself(memory.shape, memory.strides, memory.itemsize):
            raise Conflict(SHARES_MEMORY)
        return Read(key, memory, boxes[0] if boxes else None)
    reads = [(key, box) for box in ([None] if boxes is None else boxes)]
    apply = functools.partial(adapter.with_parts, obj)
    if adapter.immutable:
        return Step(pair, Stage.BUILD, reads, apply)
    if dtype is dtypes.STRING:  # The strings may turn out to be too long for the live array.
        remember = remembering(lambda: [np.array(adapter.value(obj), object)], apply)
        return Step(pair, Stage.HOOK, reads, apply, remember)
    return Step(pair, Stage.COPY, reads, apply)


def state_step(
    source: Source, pair: Pair, adapter: StateAdapter, saved: Attributes, form: Form | None
) -> Step:
    obj = pair.obj
    if isinstance(adapter, builtin.PlainAdapter) and keys.VARIABLE_VALUE in saved:
        key = saved[keys.VARIABLE_VALUE]
        convert: Callable[[Array], Any] = functools.partial(encoder.from_scalar, like=obj)
        info = info_of(source, key)
        if obj is not None and info.shape:
            found = describe(info.dtype, info.shape)
            raise Conflict(f"expected a single value, found {found}; None would take that")
        if obj is None and form and form.kind == "tensor":
            convert = functools.partial(rebuilt, form.type)
        return Step(pair, Stage.BUILD, [(key, None)], lambda arrays: convert(arrays[0]))
    # An object that is given its whole state has nothing beneath it that could be missing.
    report = Report(pair, is_known=not isinstance(adapter, builtin.PlainAdapter))
    if form and form.kind == "tensor" and keys.VARIABLE_VALUE in saved:
        # The object's state, such as a generator's, was saved in its place.

        def give(arrays: list[Array]) -> Any:
            return adapter.with_state(obj, rebuilt(form.type, arrays[0]))

        return state_giving_step(pair, adapter, [(saved[keys.VARIABLE_VALUE], None)], give, report)
    expect(source, key_of(saved, document.ATTRIBUTE), dtypes.STRING, ())

    def apply(arrays: list[Array]) -> Any:
        live = functools.partial(live_state, pair, adapter)
        state, report.missing, report.unused = decoded(source, saved, arrays, live)
        report.is_known = True
        return adapter.with_state(obj, state)

    reads = [(key, None) for key in saved.values() if info_of(source, key)]
    return state_giving_step(pair, adapter, reads, apply, report)


def decoded(
    source: Source,
    saved: Attributes,
    arrays: Sequence[Array],
    live: Callable[[], Any],
    types: Types = FOR_A_RESTORE,
) -> Decoded:
    try:
        return decode(dict(zip(saved, arrays, strict=True)), live, types)
    except ValueError as error:
        key = saved[document.ATTRIBUTE]
        raise CorruptCheckpointError(f"{source.path}: {key!r}: {error}") from None


def live_state(pair: Pair, adapter: StateAdapter) -> Any:
    # An object may be unable to tell its state before it has been given one.
    with contextlib.suppress(Exception), silenced():
        return adapter.state(pair.obj)


def state_giving_step(
    pair: Pair,
    adapter: StateAdapter,
    reads: Sequence[tuple[str, Box | None]],
    apply: Callable[[list[Array]], Any],
    report: Report,
) -> Step:
    obj = pair.obj
    remember = remembering(
        lambda: copy.deepcopy(adapter.state(obj)), functools.partial(adapter.with_state, obj)
    )
    # A tuple is immutable, but the lists inside it are refilled in place.
    stage = Stage.BUILD if adapter.immutable and not isinstance(obj, tuple) else Stage.HOOK
    return Step(pair, stage, reads, apply, remember, report)
