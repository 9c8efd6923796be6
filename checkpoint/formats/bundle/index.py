"""The index of a V2 bundle: a header under the empty key, then an entry for each tensor."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from checkpoint._proto.files_pb2 import (
    BundleEntries,
    BundleEntryProto,
    BundleHeaderProto,
    SerializedEntries,
)
from checkpoint._proto.tensor_pb2 import TensorShapeProto, VersionDef
from checkpoint.errors import CorruptCheckpointError, over_limit
from checkpoint.formats.bundle.table import Table
from checkpoint.formats.bundle.table_layout import encode_unsorted
from checkpoint.formats.common import wire
from checkpoint.storage import ReadFile, Storage
from checkpoint.support.collector import collector_paused
from checkpoint.tensor import dtypes
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Extents, Shape

STATE_FILE = "checkpoint"
SAVED_MODEL_PREFIX = ("variables", "variables")  # The steps to a SavedModel's bundle.
TRAINERS_PREFIX = "state"  # The prefix of the save in each folder that a trainer integration makes.
INDEX_SUFFIX = ".index"
DATA_SUFFIX = re.compile(r"\.data-([0-9]{5,})-of-([0-9]{5,})\Z")
MAX_INDEX_SIZE = 1 << 30
_FETCH_WHOLE = 1 << 28  # All of an index is read, so one request is the cheapest way.
_PARSED_AT_ONCE = 512  # Entries. A call of protobuf costs more than parsing one.
_VERSION = 1


def data_path(prefix: str, shard: int, shard_count: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{shard_count:05d}"


def open_index(storage: Storage, prefix: str) -> ReadFile:
    return storage.open(prefix + INDEX_SUFFIX, fetch_whole=_FETCH_WHOLE)


class Entry(NamedTuple):
    """Where a tensor is stored. An entry with `slices` has no bytes; each slice has an entry."""

    dtype: DType
    shape: Shape
    shard: int = 0
    offset: int = 0
    size: int = 0
    crc: int = 0
    slices: tuple[Extents, ...] = ()


class Index(NamedTuple):
    shard_count: int
    big_endian: bool
    tensors: dict[str, Entry]
    pieces: dict[tuple[str, Extents], Entry]  # The slices of tensors.


def check_version(version: VersionDef, path: str) -> None:
    if version.min_consumer > _VERSION or _VERSION in version.bad_consumers:
        raise CorruptCheckpointError(
            f"{path} needs a reader of format version {max(version.min_consumer, _VERSION + 1)}; "
            f"this one reads version {_VERSION}"
        )


def read_header(file: ReadFile) -> BundleHeaderProto:
    with wire.blaming(file.path):
        return _parse_header(Table(file).header())


def _parse_header(value: bytes | None) -> BundleHeaderProto:
    if value is None:
        raise wire.Malformed("it has no header")
    header: BundleHeaderProto = BundleHeaderProto.FromString(value)
    if header.num_shards < 0 or header.endianness not in (header.LITTLE, header.BIG):
        raise wire.Malformed("its header is invalid")
    return header


def read_index(file: ReadFile) -> Index:
    with wire.blaming(file.path):
        if file.size > MAX_INDEX_SIZE:
            raise over_limit("the index", file.size, MAX_INDEX_SIZE, "bytes")
        keys, values = Table(file).read_all()
    with wire.blaming(file.path), collector_paused():
        header = _parse_header(values[0] if keys[:1] == [b""] else None)
        check_version(header.version, file.path)
        tensors = _parse_entries(keys[1:], values[1:])
        pieces = {}
        for name, entry in [item for item in tensors.items() if item[1].slices]:
            for extents in entry.slices:
                key = wire.key_text(wire.slice_key(wire.key_bytes(name), extents))
                if key in tensors:
                    pieces[name, extents] = tensors.pop(key)
    return Index(header.num_shards, header.endianness == header.BIG, tensors, pieces)


def _parse_entries(keys: list[bytes], values: list[bytes]) -> dict[str, Entry]:
    entries = {}
    forms: dict[tuple[int, bytes], tuple[DType, Shape]] = {}
    new, starts = tuple.__new__, range(0, len(values), _PARSED_AT_ONCE)
    batches = (_parse_together(values[start : start + _PARSED_AT_ONCE]) for start in starts)
    for key, proto in zip(keys, itertools.chain.from_iterable(batches), strict=True):
        form, size = (proto.dtype, proto.shape), proto.size
        if form not in forms:
            shape = wire.parse_shape(TensorShapeProto.FromString(form[1]))
            forms[form] = dtypes.by_number(form[0]), shape
        dtype, shape = forms[form]
        slices = () if size else tuple(wire.parse_extents(s, shape) for s in proto.slices)
        entries[key.decode("utf-8", "surrogateescape")] = new(
            Entry, (dtype, shape, proto.shard_id, proto.offset, size, proto.crc32c, slices)
        )
    return entries


def _parse_together(values: list[bytes]) -> list[BundleEntryProto]:
    together = SerializedEntries(entries=values).SerializeToString()
    return BundleEntries.FromString(together).entries[:]


class Records(NamedTuple):
    """The entries of an index, encoded and in no order."""

    keys: list[bytes]
    values: list[bytes]


def encode_records(tensors: dict[str, Entry], pieces: dict[tuple[str, Extents], Entry]) -> Records:
    keys = [name.encode("utf-8", "surrogateescape") for name in tensors]
    keys += [wire.slice_key(wire.key_bytes(name), extents) for name, extents in pieces]
    return Records(keys, _encode_entries([*tensors.values(), *pieces.values()]))


def _encode_entries(entries: Sequence[Entry]) -> list[bytes]:
    """Entries differ mostly in offset (field 4) and checksum (field 6), so the rest is shared."""
    if not entries:
        return []
    types, shapes, shards, offsets, sizes, crcs, slices = zip(*entries, strict=True)
    numbers = map(attrgetter("as_datatype_enum"), types)
    before, between = zip(*map(_entry_template, numbers, shapes, shards, sizes), strict=True)
    fields = before, wire.varint_fields(4, offsets), between, wire.fixed32_fields(6, crcs)
    values = list(map(b"".join, zip(*fields, strict=True)))
    for place in itertools.compress(itertools.count(), slices):
        extents = map(wire.extents_proto, slices[place])
        values[place] += BundleEntryProto(slices=extents).SerializeToString()
    return values


@functools.lru_cache(maxsize=1024)
def _entry_template(dtype: int, shape: Shape, shard: int, size: int) -> tuple[bytes, bytes]:
    stored_shape = wire.shape_proto(shape).SerializeToString()
    before = BundleEntryProto(dtype=dtype, shape=stored_shape, shard_id=shard)
    return before.SerializeToString(), BundleEntryProto(size=size).SerializeToString()


def encode_index(records: Records, shard_count: int, big_endian: bool = False) -> bytes:
    header = BundleHeaderProto(
        num_shards=shard_count,
        endianness="BIG" if big_endian else "LITTLE",
        version=VersionDef(producer=_VERSION),
    )
    index = encode_unsorted([b"", *records.keys], [header.SerializeToString(), *records.values])
    if len(index) > MAX_INDEX_SIZE:
        excess = over_limit("the index", len(index), MAX_INDEX_SIZE, "bytes")
        raise excess.unsavable(f"a checkpoint of {len(records.keys):,} tensors")
    return index
