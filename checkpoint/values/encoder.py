"""Live plain data as the attributes of a node, with its types intact."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from checkpoint.errors import UnsavableError
from checkpoint.protocol.adapter import Adapter, TensorAdapter
from checkpoint.tensor import tensors
from checkpoint.tensor.tag import BYTES
from checkpoint.tensor.tensors import Tensor
from checkpoint.values.config_types import atom_of, record_of
from checkpoint.values.document import ATTRIBUTE, Encoder
from checkpoint.values.other_arrays import content_of, dtype_data, is_other_array
from checkpoint.values.stored_tensor import stored_tensor
from checkpoint.values.tensor_tags import tag_of, tag_of_scalar
from checkpoint.values.traits import SURVEY, Traits
from trackable.watchers import unwrap


class Classifier(Protocol):
    """What the encoder must know of live values. The graph's `Lister` knows it."""

    def adapter_of(self, cls: type) -> Adapter | None: ...

    def is_plain(self, value: Any) -> bool: ...

    def has_objects(self, value: Any) -> bool: ...


def encode(state: Any, label: str, classifier: Classifier) -> dict[str, Tensor]:
    """Return the attributes that hold `state`."""
    encoder = _LiveEncoder(label, classifier, SURVEY.get().traits)
    return {ATTRIBUTE: encoder.document(state), **encoder.tensors}


def inline(
    value: Any, classifier: Classifier, traits: Mapping[int, Traits], label: str = "__dict__"
) -> Any:
    """Return JSON that has all of `value`, even its tensors."""
    return _LiveEncoder(label, classifier, traits, is_inline=True).encode(value, ())


def encode_metadata(
    metadata: Mapping[str, Mapping[str, Any]], classifier: Classifier
) -> dict[str, dict[str, Any]]:
    return _LiveEncoder("metadata", classifier, {}).metadata(metadata)


class _LiveEncoder(Encoder):
    def __init__(
        self,
        label: str,
        classifier: Classifier,
        traits: Mapping[int, Traits],
        is_inline: bool = False,
    ) -> None:
        super().__init__(label, traits, is_inline)
        self._classifier = classifier

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        return super().encode(unwrap(value), path)

    def configuration(self, value: Any, path: tuple[Any, ...]) -> dict[str, Any] | None:
        kind = type(value)
        if isinstance(value, enum.Enum):
            # A member whose value is no plain data is still known by its name.
            is_plain = self._classifier.is_plain((value.value,))
            held = self.encode(value.value, (*path, "value")) if is_plain else value.name
            return {"enum": [kind.__name__, value.name, held]}
        if atom := atom_of(kind):
            return {atom.tag: self.items([atom.to_data(value)], path)}
        adapter = self._classifier.adapter_of(kind)
        if adapter and (found := adapter.parts(value)):
            return {"parts": [found[0], self.pairs(found[1], path)]}
        if (record := record_of(kind)) and not isinstance(adapter, TensorAdapter):
            return {"record": [kind.__name__, self.pairs(record.fields(value), path)]}
        return None

    def _other_array(self, value: Any, path: tuple[Any, ...]) -> dict[str, Any]:
        dtype, held = dtype_data(value.dtype), content_of(value)
        content = self.items(held, path) if isinstance(held, list) else self.attach(BYTES, held)
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"ndarray": [dtype, shape, content]}

    def other(self, value: Any, path: tuple[Any, ...]) -> Any:
        label = self.label + "".join(f"[{step!r}]" for step in path)
        adapter = self._classifier.adapter_of(type(value))
        if is_other_array(value):
            return self._other_array(value, path)
        if isinstance(value, np.generic):
            tag, value = tag_of_scalar(value.dtype), np.asarray(value)
        elif isinstance(adapter, TensorAdapter):
            tag, value = tag_of(value, adapter), stored_tensor(value, adapter, label)
        else:
            raise UnsavableError(
                f"{label}: {type(value).__name__} cannot be saved: expected plain data or a tensor"
            )
        return self.attach(tag, tensors.as_tensor(value, label))
