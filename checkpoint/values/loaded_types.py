"""The types that saved values get when there are no live objects to take them."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from checkpoint.protocol.registry import adapter_of_tag, frameworks
from checkpoint.tensor.dtypes import find_dtype, from_numpy
from checkpoint.tensor.tag import ARRAY, SCALAR, TEXT, TEXT_SCALAR, Tag
from checkpoint.tensor.tensors import Array
from checkpoint.values.config_types import Atom
from checkpoint.values.decoder import Types
from checkpoint.values.tensor_tags import rebuilt

_KNOWN_RECORDS: dict[str, Any] = {
    name: kind
    for kind in (argparse.Namespace, types.SimpleNamespace)
    for name in (kind.__name__, f"{kind.__module__}.{kind.__name__}")
}


class SavedRecord(types.SimpleNamespace):
    """Stands for an instance of a class that a file names. A subclass has that class's name."""

    def __getitem__(self, name: Any) -> Any:
        return vars(self)[name]

    def __contains__(self, name: Any) -> bool:
        return name in vars(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return saved_record, (type(self).__name__, vars(self))


@functools.lru_cache(maxsize=256)
def _record_type(name: str) -> Any:
    return type(name.encode(errors="replace").decode().replace("\0", "?"), (SavedRecord,), {})


def saved_record(name: str, fields: dict[Any, Any]) -> Any:
    record = (_KNOWN_RECORDS.get(name) or _record_type(name))()
    vars(record).update(fields)
    return record


class LoadedTypes(Types):
    """The rules of `load`. `tags` are those of the file's named tensors."""

    def __init__(self, framework: str | None, has_own_types: bool, tags: Iterable[Tag]) -> None:
        self._framework = framework
        self._keeps_own = has_own_types and framework is None
        # Beside a framework's tensors, a numpy array is meant to be one, as in a generator's state.
        self._keeps_numpy = any(tag.family == framework for tag in tags)
        self._exact: set[tuple[Tag, np.dtype[Any]]] = set()  # Those that a framework has kept.

    def _is_wanted(self, family: str) -> bool:
        return self._keeps_own or family == self._framework

    def tensor(self, tag: Tag, array: Array, like: Any) -> Any:
        is_array = tag.family == ARRAY.family
        if tag.family in (SCALAR.family, TEXT.family) or (is_array and self._keeps_numpy):
            return rebuilt(tag, array)
        if not self._is_wanted(tag.family):
            if self._framework in (None, "numpy") or array.dtype.hasobject:
                return array
            tag = Tag(str(self._framework))
        # The framework may be missing here, may lack this dtype, or may narrow it.
        with contextlib.suppress(ImportError, ValueError, TypeError, KeyError):
            tensor = rebuilt(tag, array)
            if (tag, array.dtype) in self._exact or not _is_narrowed(tag, tensor, array):
                self._exact.add((tag, array.dtype))
                return tensor
        return array

    def composite(self, tag: Tag, parts: dict[str, Any], like: Any) -> Any:
        # Only a live tensor can say how to build a subclass. Any other failure is damage.
        with contextlib.suppress(ImportError):
            if self._is_wanted(tag.family) and "subclass" not in tag.details:
                return super().composite(tag, parts, like)
        return saved_record(str(tag), parts)

    def atom(self, atom: Atom, data: Any, like: Any) -> Any:
        is_foreign = atom.framework and not self._is_wanted(atom.framework)
        return data if is_foreign else super().atom(atom, data, like)

    def record(self, name: str, fields: dict[Any, Any]) -> Any:
        return saved_record(name, fields)


def _is_narrowed(tag: Tag, tensor: Any, array: Array) -> bool:
    # The type of a user's adapter need not have a `dtype`, and gets whatever `rebuild` makes of it.
    if tag.family not in frameworks():
        return False
    return find_dtype(adapter_of_tag(tag).layout(tensor)[0]) is not from_numpy(array.dtype)


class SimplestTypes(Types):
    """Only numpy arrays and the most common built-in types, which every format has alike."""

    def tensor(self, tag: Tag, array: Array, like: Any) -> Any:
        is_text = array.dtype.hasobject and all(type(item) is bytes for item in array.flat)
        if is_text or tag == SCALAR:
            is_decoded = tag.family == TEXT.family or tag == TEXT_SCALAR
            return np.asarray(rebuilt(TEXT if is_decoded else ARRAY, array)).tolist()
        return array

    def composite(self, tag: Tag, parts: dict[str, Any], like: Any) -> Any:
        return parts

    def atom(self, atom: Atom, data: Any, like: Any) -> Any:
        return data

    def container(self, built: Any) -> Any:
        if isinstance(built, collections.defaultdict):
            return dict(built)
        if isinstance(built, tuple) and hasattr(built, "_asdict"):
            return built._asdict()
        if isinstance(built, np.ndarray | np.generic):
            return (
                np.vectorize(str, "O")(built).tolist() if built.dtype != object else built.tolist()
            )
        if isinstance(built, range):
            return built.start, built.stop, built.step
        return list(built) if isinstance(built, collections.deque | frozenset) else built
