"""tf.data's iterator state: a variant tensor with one element for each group of named values.

An element's metadata is the group's name and its keys, joined by "@@". Its tensors are the values,
or one variant that holds them all as a single Snappy stream. TensorFlow reads both forms.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from checkpoint._proto.tensor_pb2 import CompressedElement, TensorProto, VariantTensorDataProto
from checkpoint.formats.bundle.elements import object_array
from checkpoint.formats.common import wire
from checkpoint.formats.common.tensor_proto import decode_values, encode_values, from_bytes
from checkpoint.tensor import dtypes, tensors
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array, Variant, stored_bytes

TYPE_NAME = "tensorflow::Iterator"
DELIMITER = "@@"
_COMPRESSED = "tensorflow.data.CompressedElement"

Groups = dict[str, dict[str, Array]]


def encode(groups: Mapping[str, Mapping[str, Array]]) -> Array:
    elements = []
    for name, values in sorted(groups.items()):
        metadata = wire.key_bytes(DELIMITER.join([name, *values]))
        protos = map(_tensor_proto, values.values())
        element = VariantTensorDataProto(type_name=TYPE_NAME, metadata=metadata, tensors=protos)
        elements.append(Variant(element.SerializeToString()))
    return object_array(elements, len(elements))


def _tensor_proto(array: Array) -> TensorProto:
    dtype = tensors.dtype_of(array)
    assert dtype is not None
    proto = TensorProto(dtype=dtype.as_datatype_enum, tensor_shape=wire.shape_proto(array.shape))
    if dtype.size:
        proto.tensor_content = stored_bytes(array).tobytes()
    else:
        proto.MergeFromString(encode_values(array, dtype))
    return proto


def decode(elements: Iterable[Any], subject: str) -> Groups:
    groups = {}
    with wire.blaming(subject):
        for element in elements:
            if not isinstance(element, Variant) or (proto := element.proto).type_name != TYPE_NAME:
                raise wire.Malformed(f"expected a {TYPE_NAME} variant, found {element!r:.80}")
            name, *keys = wire.key_text(proto.metadata).split(DELIMITER)
            values = list(map(_tensor, proto.tensors))
            only = values[0].item() if len(values) == 1 and values[0].ndim == 0 else None
            if isinstance(only, Variant) and only.type_name == _COMPRESSED:
                values = _uncompressed(CompressedElement.FromString(only.metadata))
            if len(keys) != len(values):
                raise wire.Malformed(
                    f"group {name!r} has {len(keys)} keys for {len(values)} values"
                )
            groups[name] = dict(zip(keys, values, strict=True))
    return groups


def _dtype_and_shape(dtype: int, shape: Any) -> tuple[dtypes.DType, Shape]:
    if dtype not in dtypes.BY_NUMBER:
        raise wire.Malformed(f"a value has the unknown dtype {dtype}")
    return dtypes.BY_NUMBER[dtype], wire.parse_shape(shape)


def _tensor(proto: TensorProto) -> Array:
    dtype, shape = _dtype_and_shape(proto.dtype, proto.tensor_shape)
    if dtype.size or not proto.tensor_content:
        return decode_values(proto.SerializeToString(), dtype, shape)
    # All lengths as varints, then all elements.
    lengths, start = wire.read_varints(proto.tensor_content, math.prod(shape))
    items = _split(proto.tensor_content[start:], lengths.tolist())
    if dtype is dtypes.VARIANT:
        variants = [
            Variant(VariantTensorDataProto.FromString(i).SerializeToString()) for i in items
        ]
        return object_array(variants, len(variants)).reshape(shape)
    return object_array(items, len(items)).reshape(shape)


def _uncompressed(element: CompressedElement) -> list[Array]:
    if element.version != 0:
        raise wire.Malformed(f"expected compression version 0, found {element.version}")
    components = element.component_metadata
    sizes = [sum(component.uncompressed_bytes) for component in components]
    values = []
    for component, data in zip(components, _split(wire.unsnappy(element.data), sizes), strict=True):
        dtype, shape = _dtype_and_shape(component.dtype, component.tensor_shape)
        if dtype is dtypes.VARIANT:
            values.append(_tensor(TensorProto.FromString(data)))
        elif dtype.size:
            values.append(from_bytes(data, dtype, shape))
        elif len(component.uncompressed_bytes) == math.prod(shape):
            strings = _split(data, list(component.uncompressed_bytes))
            values.append(object_array(strings, len(strings)).reshape(shape))
        else:
            raise wire.Malformed("a string value does not have one length for each element")
    return values


def _split(data: bytes, sizes: list[int]) -> list[bytes]:
    if sum(sizes) != len(data):
        raise wire.Malformed(f"expected {sum(sizes):,} bytes of values, found {len(data):,}")
    ends = np.cumsum(sizes, dtype=np.int64).tolist()
    return [data[end - size : end] for end, size in zip(ends, sizes, strict=True)]
