"""numpy's .npz archives, through `zipfile` and numpy's own array format. Nothing is unpickled."""

from __future__ import annotations

import functools
import io
import math
import zipfile
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from checkpoint.errors import (
    StorageError,
    UnsavableError,
)
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.formats.bundle.elements import object_array, string_items
from checkpoint.formats.common import wire
from checkpoint.formats.common.streams import Writing, stream_of
from checkpoint.formats.common.zip_directory import ZipDirectory
from checkpoint.formats.format import Candidate, Export, Format, Writer, refuse_shards
from checkpoint.formats.leaves import MAX_DEFLATE_RATIO, Leaf, unreadable_leaf
from checkpoint.formats.source import Source
from checkpoint.storage import Storage
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array

_MAX_HEADER = 10_000  # numpy's own limit, which it applies only after reading the header.
_STEP = 1 << 22


class _Header(NamedTuple):
    member: zipfile.ZipInfo
    start: int  # Of the values, within the member.
    dtype: np.dtype[Any]
    shape: Shape
    is_fortran: bool


class Npz(Source):
    description = "npz"
    has_checksums = True

    def __init__(self, storage: Storage, path: str) -> None:
        super().__init__(storage, path)
        self.threads = 1  # All members are read through one stream.
        self._file = self.open_file(path)
        directory = ZipDirectory(stream_of(self._file, storage), path, "its list of arrays")
        self._archive = directory.zip
        for member in self._archive.infolist():
            directory.check_name(member)
            if member.filename.endswith(".npy"):
                key = member.filename.removesuffix(".npy")
                try:
                    self.leaves[key] = self._leaf(member)
                except (StorageError, MemoryError):
                    raise
                except Exception as error:
                    self.leaves[key] = unreadable_leaf("npy", str(error))

    def _leaf(self, member: zipfile.ZipInfo) -> Leaf:
        # numpy uses no other method, and zipfile does not bound what those unpack at a time.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed by another method than deflate")
        with self._archive.open(member) as stream:
            is_first_version = npy.read_magic(stream) == (1, 0)
            length = stream.read(2 if is_first_version else 4)
            if (size := int.from_bytes(length, "little")) > _MAX_HEADER:
                raise ValueError(f"its header has {size:,} bytes; the limit is {_MAX_HEADER:,}")
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_fortran, numpy_dtype = read(io.BytesIO(length + stream.read(size)))
            start = stream.tell()
        dtype = None if numpy_dtype.hasobject else dtypes.from_numpy(numpy_dtype)
        if dtype is None:
            raise ValueError(f"it holds {numpy_dtype}, not numbers or strings")
        shape = wire.parse_shape(wire.shape_proto(shape))
        count, room = math.prod(shape), self._file.size * MAX_DEFLATE_RATIO
        # The checksum is reached only by reading a member to its very end.
        if start + count * numpy_dtype.itemsize != member.file_size or count > room:
            raise ValueError(f"it is damaged: its size does not fit the shape {shape}")
        if member.file_size > room:
            raise ValueError("it claims to be larger than the file can hold")
        header = _Header(member, start, numpy_dtype, shape, is_fortran)
        return Leaf(dtype, shape, functools.partial(_load, self._archive, header))


def _load(archive: zipfile.ZipFile, header: _Header, box: Box) -> Array:
    member, start, dtype, shape, is_fortran = header
    data = np.empty(member.file_size - start, np.uint8)
    with archive.open(member) as stream:
        stream.read(start)
        for at in range(0, data.size, _STEP):
            data[at : at + _STEP].data[:] = stream.read(_STEP)
    array: Array = np.ndarray(shape, dtype, data, order="F" if is_fortran else "C")
    if dtype.kind in "SU":
        array = object_array(string_items(array), array.size).reshape(shape)
    return np.asarray(array[regions.index_of(box)])


def _recognizes(candidate: Candidate) -> bool:
    # A zip begins with its first member: the length of its name at byte 26, and the name at 30.
    head = candidate.head
    first_name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(b"PK\x03\x04") and first_name.endswith(b".npy")


def _check(export: Export) -> None:
    refuse_shards(export.options, "npz")
    for name, tensor in export.tensors.items():
        dtype = tensor.dtype
        if dtype is not dtypes.STRING and not (dtype and dtype.size and dtype.dtype.isbuiltin == 1):
            raise UnsavableError(f"{name}: an .npz file cannot hold {dtype}; cast or exclude it")


def _write(export: Export) -> None:
    storage, path, named, workers = (
        export.storage,
        export.path,
        export.tensors,
        Workers(export.options),
    )
    size = sum(t.dtype.nbytes(t.shape or ()) for t in named.values() if t.dtype)
    workers.expect(size)
    with committing_file(storage, path) as file, zipfile.ZipFile(Writing(file), "w") as archive:
        file.reserve(0, size)
        for name, tensor in named.items():
            array = np.asarray(tensors.load(tensor, name))
            if array.dtype == object:
                if any(item.endswith(b"\0") for item in string_items(array)):
                    raise UnsavableError(
                        f"{name}: an .npz file would cut the zeros off its strings"
                    )
                array = array.astype(bytes)
            with archive.open(name + ".npy", "w", force_zip64=True) as stream:
                npy.write_array(stream, array, allow_pickle=False)
            workers.advance(array.nbytes)
            del array  # Before the next one is read.


FORMAT = Format(
    _recognizes,
    lambda candidate: Npz(candidate.storage, candidate.path),
    suffixes=(".npz",),
    writers=(Writer("npz", _check, _write),),
)
