"""Reading the note that a save keeps of a live model. docs/formats.md specifies it."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from attrs.validators import deep_iterable, deep_mapping, in_, instance_of

from checkpoint.errors import CorruptCheckpointError, MismatchError, UnsavableError
from checkpoint.formats.common.streams import blaming
from checkpoint.formats.common.weight_map import plain_file_name
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.tensor import tensors
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array, Lazy

VERSION = 1
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
_NAMES: Any = deep_iterable(instance_of(str), instance_of(list))
_FILES: Any = deep_mapping(
    in_([CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG]), instance_of(str), instance_of(dict)
)


def _subfolder(name: Any) -> str:
    return "" if name == "" else plain_file_name(name)


@attrs.frozen
class Part:
    """What goes into one folder."""

    kind: str = attrs.field(validator=in_(["model", "adapter"]))
    folder: str = attrs.field(default="", converter=_subfolder)
    files: dict[str, str] = attrs.field(factory=dict, validator=_FILES)
    tensors: dict[str, Any] = attrs.field(factory=dict, validator=instance_of(dict))
    ignored: list[str] = attrs.field(factory=list, validator=_NAMES)
    tied: list[str] = attrs.field(factory=list, validator=_NAMES)
    of_base: list[str] = attrs.field(factory=list, validator=_NAMES)
    parameters: int = attrs.field(default=0, validator=instance_of(int))


def text_at(graph: SavedGraph, node: int) -> Any:
    form = graph.forms.get(node)
    return form and form.metadata.get("", {}).get("pretrained")


def parse(text: Any, path: str) -> list[Part]:
    with blaming(path, "its note on the model"):
        note = json.loads(text)
        version, problem = note["version"], note.get("problem")
        if version == VERSION and problem is None:
            parts = [Part(**each) for each in note["parts"]]
            for part in parts:
                for term in part.tensors.values():
                    inputs_of(term)
            return parts
    if version != VERSION:
        raise CorruptCheckpointError(
            f"{path}: expected a note on the model of version {VERSION}, found {version!r:.20}; "
            "a newer release may read it"
        )
    raise UnsavableError(
        f"{path}: the save could not tell what its model's folder would hold ({problem}). "
        "Restore the model, and call its save_pretrained"
    )


def inputs_of(term: Any) -> list[str]:
    if isinstance(term, str):
        return [term]
    parts = [term[1]] if term[0] == "view" else term[1]
    if term[0] not in ("view", "concatenate", "stack") or not parts:
        raise ValueError(f"{term!r:.80} is no term")
    return [name for part in parts for name in inputs_of(part)]


def shared_memory(term: Any) -> str | None:
    """Name the tensor of which `term` is a run of consecutive elements, if it is one."""
    if isinstance(term, str) or term[0] != "view":
        return None
    shape, strides = term[4:]
    is_run = all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))
    return json.dumps(term[1]) if is_run else None


class Terms:
    """Computes tensors from terms. It keeps what the last one was cut from, for the next."""

    def __init__(self, inputs: Mapping[str, Array | Lazy], path: str) -> None:
        self._inputs, self._path = inputs, path
        self._lock = threading.RLock()
        self._last: tuple[Any, Array] | None = None

    def lazy(self, term: Any) -> Array | Lazy:
        if isinstance(term, str):
            return self._inputs[term]
        with blaming(self._path, "its note on the model"):
            return Lazy(lambda: self._load(term), *self._layout(term))

    def _layout(self, term: Any) -> tuple[DType, Shape]:
        if isinstance(term, str):
            return tensors.layout_of(self._inputs[term])
        if term[0] != "view":
            layouts, axis = [self._layout(each) for each in term[1]], term[2]
            dtype, shape = layouts[0][0], list(layouts[0][1])
            if term[0] == "stack":
                shape.insert(range(len(shape) + 1)[axis], len(layouts))
            else:
                shape[axis] = sum(each[axis] for _, each in layouts)
            return dtype, tuple(shape)
        _, inner, expected, offset, shape, strides = term
        dtype, found = self._layout(inner)
        if list(found) != expected:
            raise MismatchError(
                f"{self._path}: the model's folder has parts of {inputs_of(inner)[0]}, so expected "
                f"the shape {expected} that it had at the save, found {list(found)}"
            )
        last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        if not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)) or (
            math.prod(shape) and max(last + 1, math.prod(shape)) > math.prod(found)
        ):
            raise ValueError(f"a view lies outside {inputs_of(inner)[0]}")
        return dtype, tuple(shape)

    def _load(self, term: Any) -> Array:
        if isinstance(term, str):
            return np.asarray(tensors.load(self._inputs[term], term))
        if term[0] != "view":
            join: Any = np.stack if term[0] == "stack" else np.concatenate
            return np.asarray(join([self._load(each) for each in term[1]], term[2]))
        _, inner, _, offset, shape, strides = term
        with self._lock:
            if self._last is None or self._last[0] != inner:
                self._last = None
                self._last = inner, self._load(inner).reshape(-1)
            flat = self._last[1]
        raw = np.ascontiguousarray(flat).view(f"V{flat.itemsize}")[offset:]
        steps = [step * flat.itemsize for step in strides]
        return np.lib.stride_tricks.as_strided(raw, shape, steps).copy().view(flat.dtype)
