"""Checking that a node's stored values are what a reader expects, and decoding its plain data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from checkpoint.errors import CorruptCheckpointError, Misfit, OverLimit
from checkpoint.formats.source import Source, TensorInfo
from checkpoint.graph import keys
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array, describe
from checkpoint.values import document
from checkpoint.values.decoder import FOR_A_RESTORE, Decoded, Types, decode

Attributes = dict[str, str]  # Those of a saved node: name -> key.

_ATTRIBUTE_PHRASES = {
    keys.VARIABLE_VALUE: "a variable",
    keys.PYTHON_STATE: "a PythonState string",
    document.ATTRIBUTE: "plain Python data",
}


def describe_saved(saved: Attributes) -> str:
    phrases = (_ATTRIBUTE_PHRASES[name] for name in saved if name in _ATTRIBUTE_PHRASES)
    return next(phrases, f"the values {list(saved)}")


def key_of(saved: Attributes, attribute: str) -> str:
    if attribute not in saved:
        raise Misfit(f"expected {_ATTRIBUTE_PHRASES[attribute]}, found {describe_saved(saved)}")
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
    """Raise `Misfit` unless the tensor has this dtype and shape. None accepts any."""
    info = info_of(source, key)
    if (dtype is not None and dtype is not info.dtype) or shape not in (None, info.shape):
        found = describe(info.dtype, info.shape)
        raise Misfit(f"{label}expected {describe(dtype or 'any', shape)}, found {found}")


def decoded(
    source: Source,
    saved: Attributes,
    arrays: Sequence[Array],
    live: Callable[[], Any],
    types: Types = FOR_A_RESTORE,
) -> Decoded:
    try:
        return decode(dict(zip(saved, arrays, strict=True)), live, types)
    except OverLimit as error:
        raise error.in_file(f"{source.path}: {saved[document.ATTRIBUTE]!r}") from None
    except ValueError as error:
        key = saved[document.ATTRIBUTE]
        raise CorruptCheckpointError(f"{source.path}: {key!r}: {error}") from None
