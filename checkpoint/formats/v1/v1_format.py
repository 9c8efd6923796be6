"""The single-file V1 format: a table with metadata under the empty key, then a record a slice."""

from __future__ import annotations

import collections
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from checkpoint._proto.files_pb2 import SavedSlice, SavedTensorSlices
from checkpoint.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnsavableError,
    UsageError,
    storage_errors,
)
from checkpoint.formats.bundle.commit import committing_checkpoint_file, remove_bundle
from checkpoint.formats.bundle.index import check_version
from checkpoint.formats.bundle.shards import Item, Part, flatten
from checkpoint.formats.bundle.table import Record, Table, encode_table, is_table
from checkpoint.formats.common import diagnosis, tensor_proto, wire
from checkpoint.formats.common.slices import overlapping, place
from checkpoint.formats.format import Candidate, Export, Format, Writer, refuse_shards
from checkpoint.formats.source import MAX_HELD_FILES, Source, verify_by_reading_twice
from checkpoint.formats.v1 import shard_names
from checkpoint.graph.saved.dialect import SAVER_NAMES
from checkpoint.options import CheckpointOptions
from checkpoint.storage import Storage
from checkpoint.support.cleanup import guarded
from checkpoint.support.workers import Workers
from checkpoint.tensor import regions, tensors
from checkpoint.tensor.dtypes import DType, by_number
from checkpoint.tensor.regions import Box, Extents, Shape
from checkpoint.tensor.tensors import Array, Lazy, Read, Tensor, describe

_MAX_RECORD = 2**31 - 1024  # A record is one protobuf message.
_MAX_RANK = 8  # TensorFlow aborts on more.
# The dtypes that TensorFlow reads from a V1 file, with the most bytes that an element takes.
_WIDTHS = {
    **dict.fromkeys(("int8", "int16", "int32", "int64", "qint8", "qint32", "string"), 10),
    "float16": 3,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
    "bool": 1,
    "uint8": 2,
    "quint8": 2,
    "uint16": 3,
    "uint32": 5,
    "uint64": 10,
}


class Stored(NamedTuple):
    dtype: DType
    shape: Shape
    slices: list[tuple[Extents, Table]]


class V1Checkpoint(Source):
    """One or more V1 files. The first is opened now, the others when something is not in it."""

    description = "TensorFlow V1"
    has_checksums = is_native = True
    name_dialect = SAVER_NAMES

    def __init__(self, storage: Storage, path: str, files: Sequence[str]) -> None:
        super().__init__(storage, path)
        self._unopened = collections.deque(files)
        self._tables: list[Table] = []
        self._tensors: dict[str, Stored] = {}
        # Why a shard could not be opened. It is raised only when a read needs that shard.
        self._failure: CheckpointError | None = None
        while self._unopened and not self._tables:
            self._open_next()
        if not self._tables:
            self._raise_failure()

    def _open_next(self) -> None:
        try:
            self._open(self._unopened.popleft())
        except CheckpointError as error:
            self._failure = self._failure or copy.copy(error)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise copy.copy(self._failure)

    def _open(self, path: str) -> None:
        with storage_errors(f"read {path}"):
            file = self.storage.open(path, hold=len(self._tables) < MAX_HELD_FILES)
        if not is_table(file):
            raise CorruptCheckpointError(diagnosis.not_a_table(file))
        found: dict[str, Stored] = {}
        with wire.blaming(path):
            table = Table(file)
            header = SavedTensorSlices.FromString(table.get(b"") or b"")
            if not header.HasField("meta"):
                raise wire.Malformed("it has no list of tensors; a V2 index needs its .index name")
            check_version(header.meta.versions, path)
            for meta in header.meta.tensor:
                name, shape = wire.key_text(meta.name), wire.parse_shape(meta.shape)
                slices = [(wire.parse_extents(each, shape), table) for each in meta.slice]
                stored = Stored(by_number(meta.type), shape, slices)
                known = self._tensors.get(name, stored)
                if name in found or known[:2] != stored[:2]:
                    raise wire.Malformed(f"tensor {name!r} is listed twice, in different ways")
                found[name] = stored
        for name, stored in found.items():
            if self._tensors.setdefault(name, stored) is not stored:
                self._tensors[name].slices.extend(stored.slices)
        self._tables.append(table)

    @property
    def tensors(self) -> Mapping[str, Stored]:
        while self._unopened:
            self._open_next()
        self._raise_failure()
        return self._tensors

    def find(self, key: str) -> Stored | None:
        while key not in self._tensors and self._unopened:
            self._open_next()
        if key not in self._tensors:
            self._raise_failure()
        return self._tensors.get(key)

    def close(self) -> None:
        for table in self._tables:
            table.file.close()

    def check_readable(self, key: str, box: Box | None) -> None:
        self._slices(key, box)

    def _slices(self, key: str, box: Box | None) -> list[tuple[Extents, Table]]:
        info, subject = self.info(key), f"{self.path}: tensor {key!r}"
        if info.dtype.name not in _WIDTHS:
            raise CorruptCheckpointError(f"{subject} is {info.dtype}, which V1 files cannot hold")
        wanted = regions.whole(info.shape) if box is None else box
        while True:
            stored = self._tensors[key].slices
            boxes = [regions.box_of(extents, info.shape) for extents, _ in stored]
            common = [regions.intersect(each, wanted) for each in boxes]
            held = sum(regions.volume(each) for each in common if each is not None)
            if held >= regions.volume(wanted) or not self._unopened:
                break
            self._open_next()
        if held < regions.volume(wanted):
            self._raise_failure()
        used = overlapping(boxes, wanted, info.shape, subject)
        counts: collections.Counter[Table] = collections.Counter()
        for i in used:
            counts[stored[i][1]] += regions.volume(boxes[i])
        for table, count in counts.items():
            if count > table.capacity():  # An element takes at least a byte.
                raise CorruptCheckpointError(
                    f"{subject} is damaged: {count:,} elements cannot fit in {table.file.path}"
                )
        return [stored[i] for i in used]

    def verify(self, reads: Sequence[Read], workers: Workers) -> Callable[[], None]:
        return verify_by_reading_twice(self, reads, workers)

    def fill(self, reads: Sequence[Read], workers: Workers) -> None:
        pieces = [
            (
                table.file.path,
                wire.slice_key(wire.key_bytes(read.key), extents),
                extents,
                table,
                read,
            )
            for read in reads
            for extents, table in self._slices(read.key, read.box)
        ]
        pieces.sort(key=lambda piece: piece[:2])  # File order.
        sizes = [
            stored.dtype.size * regions.volume(regions.box_of(extents, stored.shape))
            for _, _, extents, _, read in pieces
            for stored in [self._tensors[read.key]]
        ]
        workers.expect(sum(sizes))
        for (path, key, extents, table, read), size in zip(pieces, sizes, strict=True):
            dtype, shape, _ = self._tensors[read.key]
            box = regions.box_of(extents, shape)
            with wire.blaming(f"{path}: tensor {read.key!r}"):
                record = table.get(key)
                if record is None:
                    raise wire.Malformed(f"its slice {regions.describe_box(box)} is missing")
                data = SavedTensorSlices.FromString(record).data.data
                del record
                values = tensor_proto.decode_values(data, dtype, regions.shape_of(box))
            if read.into is not None:
                place(values, box, read.into, read.box or regions.whole(shape))
            workers.advance(size)


def _recognizes(candidate: Candidate) -> bool:
    storage, path = candidate.storage, candidate.path
    # Shards are known by their names, because any one of them may be damaged.
    if shard_names.V1_SHARD.search(path) or not storage.is_file(path):
        return bool(shard_names.v1_files(storage, path))
    return shard_names.has_footer(storage, path)


def _open(candidate: Candidate) -> Source:
    path, preferred = candidate.path, candidate.preferred_shard
    files = shard_names.v1_files(candidate.storage, path) or [path]
    if preferred is not None and not 0 <= preferred < len(files):
        raise UsageError(f"{path} has {len(files)} shards, so none is number {preferred}")
    first = path if path in files else files[preferred or 0]
    return V1Checkpoint(candidate.storage, path, [first, *(f for f in files if f != first)])


@guarded
def write_v1(
    storage: Storage, path: str, named: Mapping[str, Tensor], options: CheckpointOptions
) -> None:
    refuse_shards(options, "v1")
    workers = Workers(options)
    header = SavedTensorSlices()
    header.meta.versions.producer = 1
    by_key: dict[bytes, tuple[str, Array | Lazy, Extents]] = {}
    items = [item for item in map(_described, flatten(named, keep_full_slices=True)) if item]
    for name, value, dtype, part in sorted(items, key=lambda item: wire.key_bytes(item[0])):
        raw_name, listed = wire.key_bytes(name), header.meta.tensor
        if not listed or listed[-1].name != raw_name:
            listed.add(
                name=raw_name, shape=wire.shape_proto(part.shape), type=dtype.as_datatype_enum
            )
        listed[-1].slice.append(wire.extents_proto(part.extents))
        by_key[wire.slice_key(raw_name, part.extents)] = name, value, part.extents
        workers.expect(dtype.nbytes(value.shape or ()))

    def records() -> Iterator[Record]:
        yield b"", header.SerializeToString()
        for key in sorted(by_key):
            name, value, extents = by_key[key]
            array, dtype = np.asarray(tensors.load(value, name)), tensors.dtype_of(value)
            assert dtype is not None
            data = tensor_proto.encode_values(array, dtype)
            _check_size(name, dtype, array.shape, len(data))
            stored = SavedSlice(
                name=wire.key_bytes(name), slice=wire.extents_proto(extents), data=data
            )
            yield key, SavedTensorSlices(data=stored).SerializeToString()
            workers.advance(dtype.size * array.size)

    with committing_checkpoint_file(storage, path) as file:
        # A store chooses the size of its parts by this. An integer can take more room than it has.
        file.reserve_about(2 * sum(dtype.nbytes(value.shape or ()) for _, value, dtype, _ in items))
        offset = 0
        for block in encode_table(records()):
            file.write(offset, block)
            offset += len(block)
    remove_bundle(storage, path)  # Every reader would prefer an older V2 save of the same name.


def _check(export: Export) -> None:
    refuse_shards(export.options, "v1")
    for item in flatten(export.tensors, keep_full_slices=True):
        _described(item)


def _described(item: Item) -> tuple[str, Array | Lazy, DType, Part] | None:
    name, value, part = item
    dtype, shape = tensors.dtype_of(value), value.shape
    if dtype is None or shape is None:
        array = tensors.load(value, name)
        if array is None:
            return None
        dtype, shape = dtype or tensors.dtype_of(array), array.shape
        value = Lazy(lambda: array, dtype, shape)
    assert dtype is not None
    if dtype.name not in _WIDTHS or len(shape) > _MAX_RANK:
        raise UnsavableError(
            f"{name}: TensorFlow cannot read {describe(dtype, shape)} from a V1 file; "
            "use the default format"
        )
    _check_size(name, dtype, shape, math.prod(shape) * _WIDTHS[dtype.name])
    return name, value, dtype, part or Part(shape, (regions.WHOLE_AXIS,) * len(shape))


def _check_size(name: str, dtype: DType, shape: Shape, size: int) -> None:
    if size + len(name) > _MAX_RECORD:
        raise UnsavableError(
            f"{name}: {describe(dtype, shape)} may need {size:,} bytes, and a V1 file holds "
            f"{_MAX_RECORD:,} in a slice; save it in slices or use the default format"
        )


def _write(export: Export) -> None:
    write_v1(export.storage, export.path, export.tensors, export.options)


FORMAT = Format(_recognizes, _open, writers=(Writer("v1", _check, _write),))
