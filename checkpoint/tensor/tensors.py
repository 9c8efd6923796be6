"""The forms a tensor takes on its way between live objects and files."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from checkpoint.errors import CheckpointError, UnsavableError, UsageError
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Box, Extents, Shape
from trackable import SaveSpec
from trackable.saveables import given_tensor

Array = np.ndarray[Any, Any]
CHUNK = 1 << 20  # Elements. All sources use the same, so that their chunks line up.


class Variant:
    """One element of a variant tensor: a VariantTensorDataProto, kept exactly as it was stored."""

    __slots__ = ("serialized",)

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized

    @property
    def proto(self) -> Any:
        from checkpoint._proto.tensor_pb2 import VariantTensorDataProto

        return VariantTensorDataProto.FromString(self.serialized)

    @property
    def type_name(self) -> str:
        return str(self.proto.type_name)

    @property
    def metadata(self) -> bytes:
        return bytes(self.proto.metadata)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variant) and self.serialized == other.serialized

    def __hash__(self) -> int:
        return hash(self.serialized)

    def __repr__(self) -> str:
        return f"<Variant {self.type_name!r}, {len(self.serialized)} bytes>"


class Lazy(NamedTuple):
    """A tensor that is computed only when it is written, and dropped afterwards."""

    load: Callable[[], Any]
    dtype: DType | None = None
    shape: Shape | None = None


class Sliced(NamedTuple):
    """Some or all of a tensor of `shape`, in parts."""

    shape: Shape
    parts: list[tuple[Extents, Array | Lazy]]
    # Set if other processes hold the rest: for each part, its replica number and replica count.
    replicas: list[tuple[int, int]] | None = None


Tensor = Array | Lazy | Sliced


class Read(NamedTuple):
    """A request to copy a stored tensor, or the `box` of it, into an array of that shape."""

    key: str
    into: Array | None  # With None, the stored bytes are only checked.
    box: Box | None = None


def dtype_of(tensor: Tensor) -> DType | None:
    if isinstance(tensor, Lazy):
        return tensor.dtype
    if isinstance(tensor, Sliced):
        return dtype_of(tensor.parts[0][1]) if tensor.parts else None
    if tensor.dtype == object and tensor.size and isinstance(tensor.flat[0], Variant):
        return dtypes.VARIANT
    return dtypes.from_numpy(tensor.dtype)


def describe(dtype: object, shape: Shape | None) -> str:
    return f"{dtype}" + ("" if shape is None else f"[{', '.join(map(str, shape))}]")


def chunks_of(array: Array) -> Iterator[Array]:
    """Yield the elements in C order, `CHUNK` at a time."""
    flat = array.reshape(-1)
    return (flat[start : start + CHUNK] for start in range(0, flat.size, CHUNK))


def as_array(value: Any, label: str) -> Array:
    """Return `value` as an array of a type that can be stored, without a copy where possible."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise UnsavableError(f"{label}: a masked array would lose its mask; save the two apart")
    try:
        if isinstance(value, bool | int | float | str | bytes | list | tuple) and not isinstance(
            value, np.number
        ):
            from trackable import Variable

            value = Variable(value)  # Python values get TensorFlow's default types.
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise UnsavableError(f"{label}: {type(value).__name__} is no tensor: {error}") from error
    dtype = dtype_of(array)
    if dtype is None:
        raise UnsavableError(f"{label}: a checkpoint has no dtype for {array.dtype}")
    if array.dtype == object:
        allowed = Variant if dtype is dtypes.VARIANT else (str, bytes)
        for kind in set(map(type, array.reshape(-1))):
            if not issubclass(kind, allowed):
                raise UnsavableError(f"{label}: expected numbers or strings, found {kind.__name__}")
    return array


def as_tensor(value: Any, label: str) -> Tensor:
    """Accept what a user may give as one tensor: an array, a `SaveSpec`, or several slices."""
    if type(value) is np.ndarray and dtypes.stored_as_is(value.dtype):
        return value
    if isinstance(value, Lazy | Sliced):
        return value
    if isinstance(value, SaveSpec):
        return from_slices([(value.slice_spec, value)], label)
    if isinstance(value, Mapping):
        return from_slices(list(value.items()), label)
    if isinstance(value, list) and value and isinstance(value[0], SaveSpec):
        return from_slices([(spec.slice_spec, spec) for spec in value], label)
    return as_array(value, label)


def load(tensor: Array | Lazy, label: str) -> Array | None:
    """Return the array that `tensor` stands for, or None if its function chose to save nothing."""
    if not isinstance(tensor, Lazy):
        return tensor
    try:
        value = tensor.load()
    except (CheckpointError, MemoryError, OSError):
        raise
    except Exception as error:
        raise UnsavableError(f"{label}: computing the value raised {error!r}") from error
    if value is None and tensor.shape is None:
        return None
    array = as_array(value, label)
    promised, found = tensor.dtype, dtype_of(array)
    # In numpy a quantized type looks like a plain integer, and an empty variant like a string.
    twin = promised and array.dtype == promised.dtype and (promised.size or not array.size)
    if (promised and found is not promised and not twin) or tensor.shape not in (None, array.shape):
        raise UnsavableError(
            f"{label}: expected {describe(promised, tensor.shape)}, "
            f"found {describe(found, array.shape)}"
        )
    return array


def slice_extents(spec: Any, label: str) -> tuple[Shape, Extents]:
    """Read a shape_and_slice string, or a pair of the full shape and Python slices."""
    try:
        if isinstance(spec, str):
            return regions.parse_shape_and_slice(spec)
        if not (isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[0], tuple | list)):
            raise UsageError(f"expected a string or (full shape, slices), found {spec!r}")
        shape, index = tuple(map(operator.index, spec[0])), spec[1]
        box, rest = regions.split_index(index, shape)
        if any(step != slice(None, None, 1) for step in rest[:-1]):
            raise UsageError(f"expected slices with step 1, found {index!r}")
        regions.check_bounds(index, shape)
    except (UsageError, TypeError) as error:
        raise UsageError(f"{label}: {error}") from None
    pairs = zip(regions.extents_of(box), shape, strict=True)
    return shape, tuple(regions.WHOLE_AXIS if e == (0, size) else e for e, size in pairs)


def from_slices(slices: list[tuple[Any, Any]], label: str) -> Tensor:
    if len(slices) == 1 and slices[0][0] == "":
        return as_part(slices[0][1], None, label)
    shapes, parts = set(), []
    for spec, value in slices:
        shape, extents = slice_extents(spec, label)
        if math.prod(shape) > regions.MAX_ELEMENTS or len(shape) > regions.MAX_RANK:
            raise UsageError(f"{label}: the shape {shape} is impossibly large")
        expected = regions.shape_of(regions.box_of(extents, shape))
        part = as_part(value, expected, label)
        if part.shape != expected:
            raise UsageError(f"{label}: slice {spec!r} has shape {expected}, found {part.shape}")
        shapes.add(shape)
        parts.append((extents, part))
    kinds = {dtype_of(part) for _, part in parts} - {None}
    if len(shapes) != 1 or len(kinds) > 1:
        raise UsageError(
            f"{label}: expected slices of one tensor, found shapes {shapes} and dtypes {kinds}"
        )
    shape = shapes.pop()
    overlap = regions.find_overlap([regions.box_of(extents, shape) for extents, _ in parts], shape)
    if overlap:
        first, second = map(regions.describe_box, overlap)
        raise UsageError(f"{label}: slices {first} and {second} overlap")
    return Sliced(shape, parts)


def as_part(value: Any, shape: Shape | None, label: str) -> Array | Lazy:
    """Accept an array or a `SaveSpec` as the whole of a tensor, or as a slice of `shape`."""
    if isinstance(value, Lazy):
        return value
    if not isinstance(value, SaveSpec):
        return as_array(value, label)
    dtype = dtypes.find_dtype(value.dtype)
    if dtype is None and value.dtype is not None:
        raise UnsavableError(f"{label}: a checkpoint has no dtype for {value.dtype}")
    if callable(compute := given_tensor(value)):
        return Lazy(compute, dtype, shape)
    array = as_array(value.tensor, label)
    if dtype is None or dtype is dtype_of(array) or value.dtype == array.dtype:
        return array
    return Lazy(lambda: array, dtype, array.shape)


def stored_bytes(array: Array) -> Array:
    """Return the elements in C order and little-endian, as flat bytes; a view where possible."""
    if not dtypes.stored_as_is(array.dtype):
        array = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def layout_of(tensor: Array | Lazy) -> tuple[DType, Shape]:
    """Return the dtype and shape of a tensor that is known to have both."""
    dtype = dtype_of(tensor)
    assert dtype is not None and tensor.shape is not None
    return dtype, tensor.shape


def size_of(tensor: Array | Lazy) -> int:
    """Return the bytes that a tensor of numbers takes."""
    dtype, shape = layout_of(tensor)
    return dtype.nbytes(shape)
