"""The types that saved values get when there are no live objects to take them."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import re
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from checkpoint.errors import UnsavableError
from checkpoint.tensor.tensors import Array
from checkpoint.values.decoder import Types, Unfit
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


def _family(tag: str) -> str:
    return tag.partition(":")[0]


def without_device(tag: str) -> str:
    return re.sub("device=[^,]*", "", tag)


class LoadedTypes(Types):
    """The rules of `load`. `tags` are those of the file's named tensors."""

    def __init__(self, framework: str | None, has_own_types: bool, tags: Iterable[str]) -> None:
        self._framework = framework
        self._keeps_own = has_own_types and framework is None
        # Beside a framework's tensors, a numpy array is meant to be one, as in a generator's state.
        self._keeps_numpy = any(_family(tag) == framework for tag in tags)

    def _is_wanted(self, family: str) -> bool:
        return self._keeps_own or family == self._framework

    def tensor(self, tag: str, array: Array, like: Any) -> Any:
        family = _family(tag)
        if family in ("scalar", "text") or (family == "array" and self._keeps_numpy):
            return rebuilt(tag, array)
        if self._is_wanted(family):
            wanted = tag
        elif self._framework in ("torch", "jax") and not array.dtype.hasobject:
            wanted = self._framework
        else:
            return array
        # The framework may be missing here, or may lack this dtype.
        with contextlib.suppress(ImportError, ValueError, TypeError, KeyError):
            tensor = rebuilt(wanted, array)
            if wanted != "jax" or tensor.dtype == array.dtype:  # JAX narrows 64 bits by default.
                return tensor
        return array

    def composite(self, tag: str, parts: dict[str, Any], like: Any) -> Any:
        with contextlib.suppress(ImportError, Unfit):
            if self._is_wanted(_family(tag)):
                return super().composite(tag, parts, like)
        return saved_record(tag, parts)

    def atom(self, tag: str, data: Any, like: Any) -> Any:
        is_foreign = tag.startswith("torch.") and not self._is_wanted("torch")
        return data if is_foreign else super().atom(tag, data, like)

    def record(self, name: str, fields: dict[Any, Any]) -> Any:
        return saved_record(name, fields)


class SimplestTypes(Types):
    """Only numpy arrays and the most common built-in types, which every format has alike."""

    def tensor(self, tag: str, array: Array, like: Any) -> Any:
        is_text = array.dtype.hasobject and all(type(item) is bytes for item in array.flat)
        if is_text or tag == "scalar":
            return np.asarray(rebuilt(tag if tag == "text" else "array", array)).tolist()
        return array

    def composite(self, tag: str, parts: dict[str, Any], like: Any) -> Any:
        return parts

    def atom(self, tag: str, data: Any, like: Any) -> Any:
        return data

    def container(self, built: Any) -> Any:
        if isinstance(built, collections.defaultdict):
            return dict(built)
        if isinstance(built, tuple) and hasattr(built, "_asdict"):
            return built._asdict()
        if isinstance(built, range):
            return built.start, built.stop, built.step
        return list(built) if isinstance(built, collections.deque | frozenset) else built


class TorchFileTypes(SimplestTypes):
    """What `torch.load` takes with `weights_only=True`."""

    def __init__(self) -> None:
        self.pickled_classes: set[str] = set()  # Those whose instances became dicts.

    def record(self, name: str, fields: dict[Any, Any]) -> Any:
        self.pickled_classes.update([name] if "." in name else [])
        return fields

    def tensor(self, tag: str, array: Array, like: Any) -> Any:
        value = super().tensor(tag, array, like)
        if value is not array:
            return value
        try:
            return rebuilt(without_device(tag) if _family(tag) == "torch" else "torch", array)
        except (TypeError, KeyError):
            kind = "an input pipeline's or a rank's state" if array.dtype.hasobject else array.dtype
            raise UnsavableError(
                f"torch has no type for {kind}; exclude it or take only weights"
            ) from None

    def composite(self, tag: str, parts: dict[str, Any], like: Any) -> Any:
        with contextlib.suppress(Unfit):
            return Types.composite(self, tag, parts, like)
        return parts

    def atom(self, tag: str, data: Any, like: Any) -> Any:
        return Types.atom(self, tag, data, like) if tag.startswith("torch.") else data
