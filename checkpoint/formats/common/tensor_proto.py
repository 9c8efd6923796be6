"""Values in the typed fields of a TensorProto, as V1 files and variants hold them."""

from __future__ import annotations

import math

import numpy as np

from checkpoint._proto.tensor_pb2 import TensorProto
from checkpoint.formats.bundle.elements import object_array, string_items
from checkpoint.formats.common import wire
from checkpoint.tensor import dtypes
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array, Variant, describe

# Dtype name -> field, and the numpy type whose bits go into it.
_FIELDS = {
    "float32": ("float_val", "<f4"),
    "float64": ("double_val", "<f8"),
    "complex64": ("scomplex_val", "<f4"),
    "complex128": ("dcomplex_val", "<f8"),
    "float16": ("half_val", "<u2"),
    "bfloat16": ("half_val", "<u2"),
    "int64": ("int64_val", "<i8"),
    "uint32": ("uint32_val", "<u4"),
    "uint64": ("uint64_val", "<u8"),
    "bool": ("bool_val", "?"),
    **{
        quantized + name: ("int_val", np.dtype(name).newbyteorder("<").str)
        for name in ("int8", "uint8", "int16", "uint16", "int32")
        for quantized in ("", "q")
    },
}


def encode_values(array: Array, dtype: DType) -> bytes:
    """Return a serialized TensorProto that has only its value field."""
    proto = TensorProto()
    if dtype is dtypes.STRING:
        proto.string_val.extend(string_items(array))
    elif dtype is dtypes.VARIANT:
        proto.variant_val.extend(variant.proto for variant in array.reshape(-1))
    elif dtype.name not in _FIELDS:
        proto.tensor_content = array.tobytes()
    elif array.size:
        field, carrier = _FIELDS[dtype.name]
        little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        values = little.reshape(-1).view(carrier)
        if values.dtype.kind == "f":  # Packed floats are the raw bytes, NaN payloads included.
            return _packed_header(field, values.nbytes) + values.tobytes()
        for start in range(0, values.size, 1 << 16):
            getattr(proto, field).extend(values[start : start + (1 << 16)].tolist())
    return bytes(proto.SerializeToString())


def decode_values(serialized: bytes, dtype: DType, shape: Shape) -> Array:
    """Return the values of a serialized TensorProto, whose dtype and shape are already known."""
    count = math.prod(shape)
    field, carrier = _FIELDS.get(dtype.name, ("float8_val", "u1"))
    if np.dtype(carrier).kind == "f":
        header = _packed_header(field, count * dtype.size)
        if serialized.startswith(header) and len(serialized) == len(header) + count * dtype.size:
            return from_bytes(memoryview(serialized)[len(header) :], dtype, shape)
    proto = TensorProto.FromString(serialized)
    if dtype is dtypes.STRING:
        values = object_array(proto.string_val, len(proto.string_val))
    elif dtype is dtypes.VARIANT:
        variants = [Variant(each.SerializeToString()) for each in proto.variant_val]
        values = object_array(variants, len(variants))
    elif proto.tensor_content or dtype.name not in _FIELDS:
        return from_bytes(proto.tensor_content or proto.float8_val, dtype, shape)
    else:
        stored = getattr(proto, field)
        wide = np.int64 if field in ("int_val", "half_val") else carrier
        return from_bytes(np.fromiter(stored, wide, len(stored)).astype(carrier).data, dtype, shape)
    if values.size != count:
        raise wire.Malformed(f"expected {describe(dtype, shape)}, found {values.size:,} values")
    return values.reshape(shape)


def from_bytes(data: bytes | memoryview, dtype: DType, shape: Shape) -> Array:
    """View little-endian bytes as a tensor."""
    size = memoryview(data).nbytes
    if not dtype.size or size != dtype.nbytes(shape):
        raise wire.Malformed(f"expected {describe(dtype, shape)}, found {size:,} bytes")
    values = np.frombuffer(data, np.uint8).view(dtype.dtype).reshape(shape)
    return values if np.little_endian else values.byteswap()


def _packed_header(field: str, size: int) -> bytes:
    number = TensorProto.DESCRIPTOR.fields_by_name[field].number
    return wire.varint(number << 3 | 2) + wire.varint(size)
