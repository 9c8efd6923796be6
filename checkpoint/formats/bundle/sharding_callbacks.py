"""TensorFlow's way for users to say which tensors, and which slices, go into which data file."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from checkpoint.errors import UsageError, positive
from checkpoint.formats.bundle.shards import Item, Part, flatten, split_into_shards
from checkpoint.graph import keys
from checkpoint.options import CheckpointOptions
from checkpoint.tensor import regions, tensors
from checkpoint.tensor.tensors import Array, Lazy, describe

Shard = dict[str, dict[Any, Any]]  # Key -> slice spec, which is "" for a whole tensor -> tensor.


class ShardableTensor:
    """One tensor of a save, or one slice of it. `trackable` is the object that it belongs to."""

    device = "/device:CPU:0"

    def __init__(self, key: str, value: Array | Lazy, part: Part | None, trackable: Any) -> None:
        self.checkpoint_key = self.name = key
        self.slice_spec = _spec_of(part)
        self.trackable = trackable
        self.dtype = tensors.dtype_of(value)
        self.shape = value.shape
        self._value = value

    @property
    def tensor(self) -> Array | None:
        """The value as an array, or None if there is nothing to save."""
        return tensors.load(self._value, self.checkpoint_key)

    def __repr__(self) -> str:
        return f"<ShardableTensor {self.checkpoint_key} {describe(self.dtype, self.shape)}>"


class ShardingCallback(abc.ABC):
    """Base class for `experimental_sharding_callback`."""

    description = ""

    @abc.abstractmethod
    def __call__(self, shardable_tensors: Sequence[ShardableTensor]) -> Sequence[Shard]:
        """Return a dict for each data file. Together they must hold exactly what was given."""


class ShardByTaskPolicy(ShardingCallback):
    """One data file for each process, which is the default."""

    description = "One data file for each process."

    def __call__(self, shardable_tensors: Sequence[ShardableTensor]) -> Sequence[Shard]:
        return _split(shardable_tensors, None)


class MaxShardSizePolicy(ShardingCallback):
    """Data files of at most `max_shard_size` bytes, as with the option of that name."""

    description = "Data files of limited size."

    def __init__(self, max_shard_size: int) -> None:
        self.max_shard_size = positive("max_shard_size", max_shard_size)

    def __call__(self, shardable_tensors: Sequence[ShardableTensor]) -> Sequence[Shard]:
        return _split(shardable_tensors, self.max_shard_size)


def shards_of(
    items: list[Item], options: CheckpointOptions, owners: Mapping[str, Any]
) -> list[list[Item]]:
    """Divide `items` among data files. `owners` maps escaped paths to the live objects."""
    callback, limit = options.experimental_sharding_callback, options.max_shard_size
    if callback is not None and limit:
        raise UsageError("give max_shard_size or experimental_sharding_callback, not both")
    # The built-in policies are not called, because that would load every lazy tensor at once.
    if callback is None or type(callback) in (ShardByTaskPolicy, MaxShardSizePolicy):
        return split_into_shards(items, getattr(callback, "max_shard_size", limit))
    loaded = ((key, tensors.load(value, key), value, part) for key, value, part in items)
    items = [
        (key, _typed_like(array, value), part)
        for key, array, value, part in loaded
        if array is not None
    ]
    given = [ShardableTensor(*i, owners.get(i[0].partition(keys.ATTRIBUTES)[0])) for i in items]
    return _checked(callback(given), items)


def _typed_like(array: Array, original: Array | Lazy) -> Array | Lazy:
    """Give `array` the quantized dtype of `original`, if any, which numpy alone cannot express."""
    dtype = tensors.dtype_of(original)
    if dtype and dtype is not tensors.dtype_of(array) and dtype.dtype == array.dtype:
        return Lazy(lambda: array, dtype, array.shape)
    return array


def _checked(shards: Sequence[Shard], given: list[Item]) -> list[list[Item]]:
    originals = {key: value for key, value, _ in given}
    slices: dict[str, list[tuple[Any, Any]]] = {}
    result: list[list[Item]] = []
    for shard in shards:
        named = {}
        for key, parts in shard.items():
            if key not in originals:
                raise UsageError(f"the sharding callback added the tensor {key!r}")
            own = [
                (getattr(spec, "spec", spec) or "", _typed_like(as_array, originals[key]))
                for spec, value in parts.items()
                for as_array in [tensors.as_array(value, key)]
            ]
            slices.setdefault(key, []).extend(own)
            named[key] = tensors.from_slices(own, key)
        result += [flatten(named)] if named else []
    for key, expected in _contents(given).items():
        if key not in slices:
            raise UsageError(f"the sharding callback left out the tensor {key!r}")
        if len(slices[key]) > 1 and any(not spec for spec, _ in slices[key]):
            raise UsageError(f"the sharding callback gave the tensor {key!r} more than once")
        found = _contents(flatten({key: tensors.from_slices(slices[key], key)}))[key]
        if found != expected:
            raise UsageError(
                f"the sharding callback changed the tensor {key!r}: expected {expected[1]:,} "
                f"elements of {expected[0]}, found {found[1]:,} of {found[0]}"
            )
    return result


def _contents(items: list[Item]) -> dict[str, tuple[str, int]]:
    """Return each tensor's dtype and shape as text, and how many of its elements `items` hold."""
    contents: dict[str, tuple[str, int]] = {}
    for key, value, part in items:
        assert value.shape is not None
        count = contents.get(key, ("", 0))[1] + regions.volume(regions.whole(value.shape))
        contents[key] = describe(tensors.dtype_of(value), (part or value).shape), count
    return contents


def _spec_of(part: Part | None) -> str:
    return regions.shape_and_slice(*part) if part else ""


def _split(given: Sequence[ShardableTensor], limit: int | None) -> list[Shard]:
    items: list[Item] = []
    for each in given:
        key = each.checkpoint_key
        items += flatten({key: tensors.from_slices([(each.slice_spec, each.tensor)], key)})
    shards: list[Shard] = []
    for in_shard in split_into_shards(items, limit):
        shards.append({})
        for key, value, part in in_shard:
            shards[-1].setdefault(key, {})[_spec_of(part)] = tensors.load(value, key)
    return shards
