"""numpy's .npz archives, through `zipfile` and numpy's own array format. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from checkpoint.errors import (
    CheckpointError,
    CorruptCheckpointError,
    UnsavableError,
    storage_errors,
)
from checkpoint.formats import wire
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.formats.bundle.elements import object_array, string_items
from checkpoint.formats.format_record import Candidate, Export, Format, Writer, refuse_shards
from checkpoint.formats.source import Info, WholeTensors
from checkpoint.storage import ReadFile, Storage, WriteFile
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes, tensors
from checkpoint.tensor.tensors import Array

_MAX_DEFLATE_RATIO = 1032


class _Reading(io.RawIOBase):
    def __init__(self, file: ReadFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._file.size - self._position, 0)
        data = (
            self._file.read(self._position, left if size < 0 else min(size, left)) if left else b""
        )
        self._position += len(data)
        return data


class _Writing(io.RawIOBase):
    def __init__(self, file: WriteFile) -> None:
        self._file, self._position = file, 0

    def write(self, data: Any) -> int:
        self._file.write(self._position, data)
        self._position += len(data)
        return len(data)


class Npz(WholeTensors):
    description = "npz"

    def __init__(self, storage: Storage, path: str) -> None:
        self.path = path
        with storage_errors(f"read {path}"):
            self._file = storage.open(path)
        self._tensors: dict[str, Info] = {}
        with self._blaming("its list of arrays"):
            self._archive = zipfile.ZipFile(_Reading(self._file))
        for member in self._archive.infolist():
            if member.filename.endswith(".npy"):
                with self._blaming(repr(member.filename)):
                    self._tensors[member.filename.removesuffix(".npy")] = self._describe(member)

    def _describe(self, member: zipfile.ZipInfo) -> Info:
        with self._archive.open(member) as stream:
            is_first_version = npy.read_magic(stream) == (1, 0)
            read_header = (
                npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            )
            shape, _, numpy_dtype = read_header(stream)
        dtype = None if numpy_dtype.hasobject else dtypes.from_numpy(numpy_dtype)
        if dtype is None:
            raise ValueError(f"it holds {numpy_dtype}, not numbers or strings")
        shape = wire.parse_shape(wire.shape_proto(shape))
        if math.prod(shape) * max(numpy_dtype.itemsize, 1) > min(
            member.file_size, self._file.size * _MAX_DEFLATE_RATIO
        ):
            raise ValueError(f"it is too small for the shape {shape}")
        return Info(dtype, shape)

    @contextlib.contextmanager
    def _blaming(self, part: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except (
            *(zipfile.BadZipFile, zlib.error, wire.Malformed, tokenize.TokenError, SyntaxError),
            *(ValueError, TypeError, EOFError, OSError, RuntimeError, OverflowError),
        ) as error:
            raise CorruptCheckpointError(
                f"{self.path}: cannot read {part}: {error!s:.200}"
            ) from None

    @property
    def tensors(self) -> Mapping[str, Info]:
        return self._tensors

    def load(self, key: str) -> Array:
        with self._blaming(repr(key)), self._archive.open(key + ".npy") as stream:
            array: Array = npy.read_array(stream, allow_pickle=False)
            if array.dtype.kind in "SU":
                return object_array(string_items(array), array.size).reshape(array.shape)
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def close(self) -> None:
        self._file.close()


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
    with committing_file(storage, path) as file, zipfile.ZipFile(_Writing(file), "w") as archive:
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
