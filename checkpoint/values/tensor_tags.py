"""Tags that say what type a saved tensor had, and the way back from an array to that type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.protocol.registry import adapter_of_tag
from checkpoint.tensor.tensors import Array


def _text(strings: Array) -> Array:
    texts = np.array([item.decode() for item in strings.flat], object).reshape(strings.shape)
    fixed_width = texts.astype(str)  # This drops the NULs that a text ends in.
    return fixed_width if fixed_width.tolist() == texts.tolist() else texts


# How to rebuild each kind of numpy value. Other tags belong to adapters.
_NUMPY_MAKERS: dict[str, Callable[[Array], Any]] = {
    "array": lambda array: array,
    "scalar": lambda array: array[()],
    "text": _text,
}


def tag_of(value: Any, adapter: TensorAdapter) -> str:
    if isinstance(value, np.ndarray) and value.dtype.kind in "UTO":
        holds_text = value.dtype.kind != "O" or (value.size and isinstance(value.flat[0], str))
        return "text" if holds_text else "array"
    return adapter.type_tag(value)


def rebuilt(tag: str, array: Array, like: Any = None) -> Any:
    if make := _NUMPY_MAKERS.get(tag.partition(":")[0]):
        return make(array)
    return adapter_of_tag(tag).rebuild(tag, array, like)
