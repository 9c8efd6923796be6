"""From a live tensor to its tag, and from a tag and an array back to a tensor of that type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.protocol.registry import adapter_of_tag
from checkpoint.tensor.tag import ARRAY, SCALAR, TEXT, Tag
from checkpoint.tensor.tensors import Array


def _text(strings: Array) -> Array:
    texts = np.array([item.decode() for item in strings.flat], object).reshape(strings.shape)
    fixed_width = texts.astype(str)  # This drops the NULs that a text ends in.
    return fixed_width if fixed_width.tolist() == texts.tolist() else texts


_NUMPY_MAKERS: dict[str, Callable[[Array], Any]] = {
    ARRAY.family: lambda array: array,
    SCALAR.family: lambda array: array[()],
    TEXT.family: _text,
}


def tag_of(value: Any, adapter: TensorAdapter) -> Tag:
    if isinstance(value, np.ndarray) and value.dtype.kind in "UTO":
        holds_text = value.dtype.kind != "O" or (value.size and isinstance(value.flat[0], str))
        return TEXT if holds_text else ARRAY
    return Tag.parse(adapter.type_tag(value))


def rebuilt(tag: Tag, array: Array, like: Any = None) -> Any:
    if make := _NUMPY_MAKERS.get(tag.family):
        return make(array)
    return adapter_of_tag(tag).rebuild(str(tag), array, like)
