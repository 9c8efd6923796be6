"""Live plain data as the attributes of a node, with its types intact."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from checkpoint.errors import UnsavableError
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.negotiation import Composite
from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.tensor import tensors
from checkpoint.tensor.tensors import Array, Tensor
from checkpoint.values.config_types import atom_of, record_of
from checkpoint.values.document import ATTRIBUTE, Encoder
from checkpoint.values.stored_tensor import stored_tensor
from checkpoint.values.tensor_tags import tag_of
from trackable.watchers import unwrap


def from_scalar(array: Array, like: Any) -> Any:
    """Return a variable's saved value as what takes the place of the plain value `like`."""
    if array.ndim or isinstance(like, np.generic):
        return array[()]
    value = array.item()
    if isinstance(value, bytes) and value == value.decode(errors="replace").encode():
        return value.decode()
    return value


def encode(state: Any, label: str) -> dict[str, Tensor]:
    """Return the attributes that hold `state`."""
    encoder = _LiveEncoder(label)
    return {ATTRIBUTE: encoder.document(state), **encoder.tensors}


class _LiveEncoder(Encoder):
    def __init__(self, label: str) -> None:
        super().__init__(label)
        self._lister = Lister()

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        return super().encode(unwrap(value), path)

    def configuration(self, value: Any, path: tuple[Any, ...]) -> dict[str, Any] | None:
        kind = type(value)
        if isinstance(value, enum.Enum):
            # A member whose value is no plain data is still known by its name.
            is_plain = self._lister.is_plain((value.value,))
            held = self.encode(value.value, (*path, "value")) if is_plain else value.name
            return {"enum": [kind.__name__, value.name, held]}
        if atom := atom_of(kind):
            return {atom.tag: self.items([atom.to_data(value)], path)}
        adapter = self._lister.adapter_of(kind)
        if isinstance(adapter, Composite) and (found := adapter.parts(value)):
            return {"parts": [found[0], self.pairs(found[1], path)]}
        if (record := record_of(kind)) and not isinstance(adapter, TensorAdapter):
            return {"record": [kind.__name__, self.pairs(record.fields(value), path)]}
        return None

    def other(self, value: Any, path: tuple[Any, ...]) -> Any:
        label = self.label + "".join(f"[{step!r}]" for step in path)
        adapter = self._lister.adapter_of(type(value))
        if isinstance(value, np.generic):
            tag = "scalar"
        elif isinstance(adapter, TensorAdapter):
            tag, value = tag_of(value, adapter), stored_tensor(value, adapter, label)
        else:
            raise UnsavableError(
                f"{label}: {type(value).__name__} cannot be saved: expected plain data or a tensor"
            )
        return self.attach(tag, tensors.as_tensor(value, label))
