"""JAX arrays and PRNG keys. They are immutable, so a restore puts new ones in their place."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from checkpoint.protocol.adapter import StateAdapter, TensorAdapter
from checkpoint.protocol.registry import register_builtin
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, Lazy

_MAKERS = {"jax": jax.device_put} | {
    f"jax:{impl}": functools.partial(jax.random.wrap_key_data, impl=impl)
    for impl in ("threefry2x32", "rbg", "unsafe_rbg")
}
_DICT = 5  # The kind of such a node in a pickled `PyTreeDef`.


def _is_key(obj: Any) -> bool:
    return bool(jax.dtypes.issubdtype(obj.dtype, jax.dtypes.prng_key))


def _placement(obj: Any) -> Any:
    """Return the sharding to restore to, or None if `obj` is not committed to any device."""
    sharding: Any = obj.sharding if getattr(obj, "committed", True) else None
    if not _is_abstract(sharding):
        return sharding
    # What `jax.eval_shape` gives names only the axes. The devices are those of `jax.set_mesh`.
    mesh = jax.sharding.get_mesh()
    if mesh.empty or mesh.shape_tuple != sharding.mesh.shape_tuple:
        return None
    return sharding.update(mesh=mesh)


def _is_abstract(sharding: Any) -> bool:
    return isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


def _data_of(obj: Any) -> Any:
    if not _is_key(obj):
        return obj
    with jax.set_mesh(None):  # JAX refuses to compute on other devices than the current mesh's.
        return jax.random.key_data(obj)


def _device_boxes(obj: Any, sharding: Any, shape: Shape) -> dict[Any, Box]:
    """Return the part that each device of this process holds. A key's own axis is never split."""
    indices = sharding.addressable_devices_indices_map(obj.shape)
    return {device: regions.split_index(index, shape)[0] for device, index in indices.items()}


class ArrayAdapter(TensorAdapter):
    immutable = True
    type_family = "jax"
    # An array in two places is not a tie, because an update replaces it in only one of them.
    has_identity = False

    def layout(self, obj: Any) -> tuple[Any, Shape]:
        stored = obj
        if _is_key(obj):
            stored = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(obj.shape, obj.dtype))
        return stored.dtype, tuple(stored.shape)

    def value(self, obj: Any) -> Any:
        if isinstance(obj, jax.ShapeDtypeStruct):
            raise TypeError("a ShapeDtypeStruct has no value; it can only be restored into")
        array = _data_of(obj)
        if [device.platform for device in array.devices()] == ["cpu"]:
            return np.asarray(array)
        return Lazy(
            functools.partial(_gathered, array), dtypes.find_dtype(array.dtype), array.shape
        )

    def local_parts(self, obj: Any) -> Iterable[tuple[Box, Any, int, int]]:
        array = _data_of(obj)
        places = array.sharding.devices_indices_map(array.shape).values()
        copies = collections.Counter(regions.split_index(at, array.shape)[0] for at in places)
        for shard in array.addressable_shards:
            box = regions.split_index(shard.index, array.shape)[0]
            yield box, self.value(shard.data), shard.replica_id, copies[box]

    def objection(self, obj: Any, saved_tag: str | None) -> str | None:
        sharding = obj.sharding
        if _is_abstract(sharding) and any(sharding.spec) and _placement(obj) is None:
            return (
                f"it is sharded as {sharding.spec} over the axes {dict(sharding.mesh.shape)}, but "
                "names no devices; restore inside jax.set_mesh with that mesh"
            )
        return None

    def is_spread(self, obj: Any) -> bool:
        sharding = _placement(obj)
        return sharding is not None and not sharding.is_fully_addressable

    def with_value(self, obj: Any, value: Array) -> Any:
        return self.with_parts(obj, [value])

    def local_regions(self, obj: Any) -> Sequence[Box] | None:
        sharding = _placement(obj)
        if sharding is None:
            return None
        return list(dict.fromkeys(_device_boxes(obj, sharding, self.layout(obj)[1]).values()))

    def with_parts(self, obj: Any, parts: Sequence[Array]) -> Any:
        sharding, (dtype, shape) = _placement(obj), self.layout(obj)
        # A weakly typed scalar promotes differently, which would change later results.
        weak = obj.weak_type and not shape if not _is_key(obj) else False
        values = [part.item() if weak else part for part in parts]
        boxes = self.local_regions(obj) or ()
        with jax.set_mesh(None):
            if sharding is None:
                array = jax.device_put(values[0])
            else:
                by_box = dict(zip(boxes, values, strict=True))
                places = _device_boxes(obj, sharding, shape).items()
                on = functools.partial(
                    jax.sharding.SingleDeviceSharding, memory_kind=sharding.memory_kind
                )
                arrays = [jax.device_put(by_box[box], on(device)) for device, box in places]
                array = jax.make_array_from_single_device_arrays(shape, sharding, arrays)
            if shape and not _is_key(obj) and obj.weak_type and array.is_fully_addressable:
                array = jax.lax.convert_element_type_p.bind(
                    array, new_dtype=array.dtype, weak_type=True, sharding=None
                )
            if array.dtype != dtype:
                raise TypeError(f"JAX would turn {dtype} into {array.dtype}; set jax_enable_x64")
            return jax.random.wrap_key_data(array, dtype=obj.dtype) if _is_key(obj) else array

    def type_tag(self, obj: Any) -> str:
        tag = f"jax:{jax.random.key_impl(obj)}" if _is_key(obj) else "jax"
        if tag not in _MAKERS:
            raise TypeError(f"keys of type {obj.dtype} cannot be saved inside plain data")
        return tag

    def rebuild(self, tag: str, value: Array, like: Any) -> Any:
        return _MAKERS[tag](value)


class StructureAdapter(StateAdapter):
    """A `PyTreeDef` says what each array of a flat list stands for, so it must not differ."""

    immutable = True
    has_identity = False

    def state(self, obj: Any) -> list[str]:
        leaves = jax.tree.leaves_with_path(obj.unflatten(range(obj.num_leaves)))
        return [jax.tree_util.keystr(path) for path, _ in leaves]

    def with_state(self, obj: Any, state: Any) -> Any:
        ours = self.state(obj)
        if isinstance(state, dict):  # It was pickled.
            ours, state = _outline(obj.__getstate__()), _outline(state["state"])
        if state != ours:
            raise ValueError(f"expected a tree of {ours!s:.200}, found one of {state!s:.200}")
        return obj


def _outline(pickled: Any) -> list[Any]:
    """Return a tree's nodes, each as its keys if it is a dict, and else as its length."""
    return [keys if kind == _DICT else length for kind, length, keys, *_ in pickled[1]]


def _gathered(array: Any) -> Array:
    # np.asarray would cache a host copy on the array itself, for as long as that lives.
    whole = np.empty(array.shape, array.dtype)
    shards = {regions.split_index(s.index, array.shape)[0]: s for s in array.addressable_shards}
    if sum(map(regions.volume, shards)) != whole.size:
        raise TypeError("other processes hold parts of this array")
    with jax.set_mesh(None):
        for shard in shards.values():
            whole[shard.index] = jax.numpy.copy(shard.data)
    return whole


register_builtin(jax.tree_util.PyTreeDef, StructureAdapter())
register_builtin(jax.Array, ArrayAdapter())
register_builtin(jax.ShapeDtypeStruct, ArrayAdapter())
