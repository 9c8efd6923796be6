"""Writing and reading an iterator's state as named scalars, tensors and buffers."""

from __future__ import annotations

import abc
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from checkpoint.errors import CorruptCheckpointError, MismatchError, TensorNotFoundError, UsageError
from checkpoint.formats.common import iterator_state
from checkpoint.graph.live.current_save import in_this_save
from checkpoint.support.phrases import did_you_mean
from checkpoint.tensor import dtypes, tensors
from checkpoint.tensor.tensors import Array, describe
from trackable import SaveSpec, Trackable, legacy_saveable_name

_FULL_NAME = "60d899aa0d8ce4351e7c3b419e92d25b|"  # The prefix by which tf.data marks a full name.


def full_name(name: str, key: str) -> str:
    """Return the single key that tf.data uses for some values in the place of (name, key)."""
    return f"{_FULL_NAME}{name}:{key}"


def _address(name: str, key: str | None) -> tuple[str, str]:
    if key is not None:
        return name, key
    if not name.startswith(_FULL_NAME) or ":" not in name:
        raise UsageError(f"expected a name and a key, or a key from full_name; found {name!r}")
    return name.removeprefix(_FULL_NAME).rpartition(":")[0], name


class GraphDataset(NamedTuple):
    """A dataset saved by tf.data itself. It cannot run here, but is written back unchanged."""

    output_node: bytes
    graph_def: bytes


class StorableDataset(abc.ABC):
    """A dataset that can be a value in iterator state.

    A reader finds the subclass by its `output_node`, which is stored in the place of tf.data's.
    """

    output_node: ClassVar[bytes]
    by_output_node: ClassVar[dict[bytes, type[StorableDataset]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.by_output_node.setdefault(cls.output_node, cls)

    @abc.abstractmethod
    def stored_form(self, store: Callable[[Array], int]) -> Any:
        """Return a JSON definition. `store` keeps an array and returns its number."""

    @staticmethod
    @abc.abstractmethod
    def from_stored_form(definition: Any, load: Callable[[int], Array]) -> StorableDataset: ...


class StateWriter:
    """Collects values. Each method takes `name, key, value`, or `full_name(name, key), value`."""

    def __init__(self) -> None:
        self._groups: iterator_state.Groups | None = {}

    def write_scalar(self, *address_and_value: Any) -> None:
        """Write a number or a string. An `int` is stored as int64, and a `float` as float64."""
        *address, value = address_and_value
        if np.ndim(value):
            raise UsageError(f"{address}: expected a scalar, found shape {np.shape(value)}")
        self.write_tensor(*address, value)

    def write_tensor(self, *address_and_value: Any) -> None:
        """Write a copy of an array, or a dataset."""
        *address, value = address_and_value
        if len(address) not in (1, 2):
            raise UsageError("expected name, key and value, or a full name and a value")
        name, key = _address(address[0], address[1] if len(address) == 2 else None)
        if self._groups is None:
            raise UsageError(f"cannot write {key!r} of {name!r}: the data has been released")
        if iterator_state.DELIMITER in f"{name}@ @{key}@":
            raise UsageError(
                f"{name!r}, {key!r}: a name cannot contain '@@', or have '@' at an end"
            )
        if isinstance(value, StorableDataset):
            value = self._as_graph(name, key, value)
        if isinstance(value, GraphDataset):
            self.write_tensor(name, key + ".is_dataset", b"")
            self.write_tensor(name, key + ".output_node", value.output_node)
            value = value.graph_def
        exact = value if isinstance(value, str | bytes) else np.asarray(value)
        self._groups.setdefault(name, {})[key] = tensors.as_array(exact, f"{name}:{key}").copy()

    def _as_graph(self, name: str, key: str, dataset: StorableDataset) -> GraphDataset:
        arrays: list[Array] = []

        def store(array: Array) -> int:
            self.write_tensor(name, f"{key}.array[{len(arrays)}]", array)
            arrays.append(array)
            return len(arrays) - 1

        return GraphDataset(dataset.output_node, json.dumps(dataset.stored_form(store)).encode())

    def write_elements(self, name: str, elements: Sequence[Sequence[Any]]) -> None:
        """Write a buffer. Each element is a list of components: tensors or datasets."""
        self.write_scalar(name, "num_elements", len(elements))
        for i, components in enumerate(elements):
            self.write_scalar(f"{name}::{i}", "num_components", len(components))
            for j, component in enumerate(components):
                self.write_tensor(f"{name}::{i}", f"component[{j}]", component)

    def release(self) -> Array:
        """Return the state as a variant tensor. Nothing can be written afterwards."""
        groups, self._groups = self._groups, None
        if groups is None:
            raise UsageError("the data has already been released")
        return iterator_state.encode(groups)


class StateReader:
    """Reads the variant tensor of an iterator, ours or tf.data's.

    Each method takes `name, key`, which finds a full-name key too, or just the full name.
    """

    def __init__(self, variants: Iterable[Any]) -> None:
        self._groups = iterator_state.decode(variants, "the iterator state")

    def keys(self) -> list[tuple[str, str]]:
        """Return each (name, key), with the key as it is stored."""
        return [(name, key) for name, values in self._groups.items() for key in values]

    def contains(self, name: str, key: str | None = None) -> bool:
        """Tell whether the state has a value under this name and key."""
        return self._find(*_address(name, key)) is not None

    def _find(self, name: str, key: str) -> Array | None:
        values = self._groups.get(name, {})
        return values.get(key, values.get(full_name(name, key)))

    def _array(self, name: str, key: str) -> Array:
        value = self._find(name, key)
        if value is None:
            near = (
                did_you_mean(key, self._groups[name])
                if name in self._groups
                else did_you_mean(name, self._groups)
            )
            raise TensorNotFoundError(f"the iterator state has no {key!r} under {name!r}.{near}")
        return value

    def read_scalar(self, name: str, key: str | None = None) -> Any:
        """Return a Python number, or bytes."""
        value = self._array(*_address(name, key))
        if value.ndim:
            found = describe(tensors.dtype_of(value), value.shape)
            raise MismatchError(
                f"{key or name!r} in the iterator state: expected a scalar, found {found}"
            )
        return value.item()

    def read_tensor(self, name: str, key: str | None = None) -> Any:
        """Return an array, or the dataset that was written."""
        name, key = _address(name, key)
        if not self.contains(name, key + ".is_dataset"):
            return self._array(name, key).copy()
        graph = GraphDataset(
            self.read_scalar(name, key + ".output_node"), self.read_scalar(name, key)
        )
        kind = StorableDataset.by_output_node.get(graph.output_node)
        if kind is None:
            return graph
        try:
            definition = json.loads(graph.graph_def)
            return kind.from_stored_form(
                definition, lambda i: self._array(name, f"{key}.array[{i}]").copy()
            )
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            raise CorruptCheckpointError(
                f"the dataset {key!r} of {name!r} is invalid: {error}"
            ) from None

    def read_elements(self, name: str) -> list[list[Any]]:
        """Return a buffer's elements. A position that tf.data left unused has no components."""
        return [
            [
                self.read_tensor(group, f"component[{j}]")
                for j in self._count(group, "num_components")
            ]
            for group in (f"{name}::{i}" for i in self._count(name, "num_elements"))
        ]

    def _count(self, name: str, key: str) -> range:
        count = self.read_scalar(name, key)
        if type(count) is not int:
            raise CorruptCheckpointError(
                f"{key!r} of {name!r}: expected a count, found {count!r:.40}"
            )
        return range(count)


@legacy_saveable_name("ITERATOR")  # With "_STATE", this gives tf.data's own attribute and key.
class Resumable(Trackable, abc.ABC):
    """Base class for an iterator that a `Checkpoint` saves through these two methods alone."""

    @abc.abstractmethod
    def save_state(self, writer: StateWriter) -> None:
        """Write everything that is needed to resume from the current position."""

    @abc.abstractmethod
    def restore_state(self, reader: StateReader) -> None:
        """Resume from the values that `save_state` wrote."""

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return {}  # An iterator's attributes are the data that it reads, not its state.

    def _serialize_to_tensors(self) -> Mapping[str, Any]:
        def state() -> Array:
            writer = StateWriter()
            self.save_state(writer)
            return writer.release()

        return {"_STATE": SaveSpec(in_this_save(state), dtype=dtypes.VARIANT)}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> None:
        self.restore_state(StateReader(restored_tensors["_STATE"].reshape(-1)))
