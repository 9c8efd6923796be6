"""From a live tensor to its tag, and from a tag and an array back to a tensor of that type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.protocol.registry import adapter_of_tag
from checkpoint.tensor.tag import ARRAY, BYTES_SCALAR, SCALAR, TEXT, TEXT_OBJECTS, TEXT_SCALAR, Tag
from checkpoint.tensor.tensors import Array


def _text_objects(strings: Array) -> Array:
    return np.array([item.decode() for item in strings.flat], object).reshape(strings.shape)


def _text(strings: Array) -> Array:
    texts = _text_objects(strings)
    fixed_width = texts.astype(str)  # This drops the NULs that a text ends in.
    return fixed_width if fixed_width.tolist() == texts.tolist() else texts


_NUMPY_MAKERS: dict[Tag, Callable[[Array], Any]] = {
    ARRAY: lambda array: array,
    SCALAR: lambda array: array[()],
    TEXT: _text,
    TEXT_OBJECTS: _text_objects,
    TEXT_SCALAR: lambda array: np.str_(array.item().decode()),
    BYTES_SCALAR: lambda array: np.bytes_(array.item()),
}


def tag_of_scalar(dtype: np.dtype[Any]) -> Tag:
    return {"U": TEXT_SCALAR, "S": BYTES_SCALAR}.get(dtype.kind, SCALAR)


def tag_of(value: Any, adapter: TensorAdapter) -> Tag:
    if isinstance(value, np.ndarray) and value.dtype.kind in "UTO":
        if value.dtype.kind != "O":
            return TEXT
        return TEXT_OBJECTS if value.size and isinstance(value.flat[0], str) else ARRAY
    return Tag.parse(adapter.type_tag(value))


def rebuilt(tag: Tag, array: Array, like: Any = None) -> Any:
    if make := _NUMPY_MAKERS.get(tag) or _NUMPY_MAKERS.get(Tag(tag.family)):
        return make(array)
    return adapter_of_tag(tag).rebuild(str(tag), array, like)
