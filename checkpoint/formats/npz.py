"""numpy's .npz archives: a zip of arrays in numpy's own format. Nothing is unpickled."""

from __future__ import annotations

import functools
import io
import math
import zipfile
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from checkpoint.errors import (
    OverLimit,
    StorageError,
    UnsavableError,
)
from checkpoint.formats.bundle.commit import committing_checkpoint_file
from checkpoint.formats.bundle.elements import object_array, string_items
from checkpoint.formats.common import notes, wire
from checkpoint.formats.common.npy_header import read_header
from checkpoint.formats.common.streams import stream_of
from checkpoint.formats.common.zip_directory import ZipDirectory
from checkpoint.formats.common.zip_writer import Member, write_zip
from checkpoint.formats.format import Candidate, Export, Format, Graph, Writer, refuse_shards
from checkpoint.formats.leaves import Leaf, damaged_leaf, unreadable_leaf
from checkpoint.formats.source import Source
from checkpoint.graph.keys import ATTRIBUTES, GRAPH_KEY
from checkpoint.storage import Storage
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.expansion import MAX_DEFLATE_RATIO
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tag import TEXT
from checkpoint.tensor.tensors import Array, Lazy

_STEP = 1 << 22
_NOTES = "checkpoint.notes"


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
                    self.leaves[key] = self._leaf(member, directory)
                except (StorageError, MemoryError):
                    raise
                except OverLimit as error:
                    self.leaves[key] = unreadable_leaf("npy", OverLimit(str(error)))
                except Exception as error:
                    self.leaves[key] = damaged_leaf("npy", str(error))
        if _NOTES in self.leaves:
            self._take_notes()

    def _take_notes(self) -> None:
        """numpy hands the notes on like any array, so a script may have written them again."""
        text = self.read(_NOTES).tobytes()
        if not text.startswith(b'{"version":'):  # It is someone's own array of that name.
            return
        our_notes = notes.decode(text, self.path)
        del self.leaves[_NOTES]
        if notes.fit(our_notes, self._archive, _NOTES + ".npy", self.path):
            notes.join(self, our_notes)

    def _leaf(self, member: zipfile.ZipInfo, directory: ZipDirectory) -> Leaf:
        if reason := directory.why_unread(member):
            return unreadable_leaf("npy", f"it is {reason}")
        with self._archive.open(member) as stream:
            shape, is_fortran, numpy_dtype = read_header(stream, member.file_size)
            start = stream.tell()
        dtype = None if numpy_dtype.hasobject else dtypes.from_numpy(numpy_dtype)
        shape = wire.parse_shape(wire.shape_proto(shape))
        count, room = math.prod(shape), self._file.size * MAX_DEFLATE_RATIO
        # The checksum is reached only by reading a member to its very end.
        fits = start + count * numpy_dtype.itemsize == member.file_size
        if dtype is None and (fits or numpy_dtype.hasobject):  # Nothing states a pickle's size.
            return unreadable_leaf("npy", f"it holds {numpy_dtype}, not numbers or strings")
        if dtype is None or not fits or count > room:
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
    if not head.startswith(b"PK\x03\x04"):
        return False
    stop = 30 + int.from_bytes(head[26:28], "little")
    if stop > len(head):
        return any(name.endswith(".npy") for name in candidate.members[:1])
    return head[30:stop].endswith(b".npy")


def _holds(export: Export, key: str) -> bool:
    dtype = tensors.layout_of(export.tensors[key])[0]
    if key == _NOTES:
        return False
    if dtype is dtypes.STRING:
        return not (export.objects and (key == GRAPH_KEY or ATTRIBUTES in key))
    is_same = bool(dtype.size and dtype.dtype.isbuiltin == 1) and not export.bit_type(key)
    return is_same and not (export.objects and dtype.is_quantized)


def _check(export: Export) -> None:
    refuse_shards(export.options, "npz")
    for name, tensor in () if export.objects else export.tensors.items():
        if not _holds(export, name):
            dtype = tensors.dtype_of(tensor)
            raise UnsavableError(f"{name}: an .npz file cannot hold {dtype}; cast or exclude it")


def _member(name: str, tensor: Array | Lazy) -> Member:
    dtype, shape = tensors.layout_of(tensor)
    if dtype is dtypes.STRING:
        npy.write_array(stream := io.BytesIO(), np.asarray(tensor), allow_pickle=False)
        return Member(name + ".npy", stream.getvalue())
    header = {"descr": dtype.dtype.newbyteorder("<").str, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(stream := io.BytesIO(), header)
    return Member(name + ".npy", stream.getvalue(), tensor)


def _fixed_width(export: Export, key: str) -> Array | None:
    """Return strings as numpy stores them, or None if that would cut zeros off their ends."""
    array = np.asarray(tensors.load(export.tensors[key], key))
    items = string_items(array)
    if any(item.endswith(b"\0") for item in items):
        if export.objects is None:
            raise UnsavableError(f"{key}: an .npz file would cut the zeros off its strings")
        return None
    tag, objects = export.tags.get(key), export.objects
    is_text = objects and (key in objects.python_values or (tag and tag.family == TEXT.family))
    texts = np.array([item.decode() for item in items], str) if is_text else np.array(items, bytes)
    return texts.reshape(array.shape)


def _write(export: Export) -> None:
    held = {key: tensor for key, tensor in export.tensors.items() if _holds(export, key)}
    texts = {
        key: _fixed_width(export, key)
        for key, tensor in held.items()
        if tensors.dtype_of(tensor) is dtypes.STRING
    }
    named, our_notes = notes.split(export, lambda key: texts.get(key, held.get(key)) is not None)
    keys = export.objects.further_names if export.objects else {}
    members = []
    for name, tensor in named.items():
        text = texts.get(keys.get(name, name))
        members.append(_member(name, tensor if text is None else text))

    def last(checksums: dict[str, int]) -> Member:
        text = notes.encode(our_notes | {"members": notes.digest(checksums)})
        return _member(_NOTES, np.frombuffer(text.encode(), np.uint8))

    # numpy lists the notes among the arrays, so they are left out where they would say nothing.
    needs_notes = export.objects and not (export.objects.is_flat and not our_notes["bytes"])
    with committing_checkpoint_file(export.storage, export.path) as file:
        write_zip(file, members, export.workers(), last if needs_notes else None)


FORMAT = Format(
    _recognizes,
    lambda candidate: Npz(candidate.storage, candidate.path),
    suffixes=(".npz",),
    writers=(Writer("npz", _check, _write, graph=Graph.OF_A_SAVE),),
)
