"""Our notes in another library's file: all of a checkpoint that the format has no place for.

That is the object graph, the plain values, and tensors of types that it lacks. With them the file
has the same tensors and graph as a bundle would. docs/formats.md specifies the encoding.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import json
import math
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.bundle import elements
from checkpoint.formats.common.streams import blaming
from checkpoint.formats.format import Export
from checkpoint.formats.leaves import Leaf, View, checked_shape, in_memory
from checkpoint.formats.source import Source
from checkpoint.graph.keys import ATTRIBUTES, GRAPH_KEY
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, Lazy, stored_bytes

VERSION = 1
MAX_SIZE = 1 << 30
_MAX_INLINE = 1 << 24  # Beyond this many bytes in all, values go among the file's tensors.
_BYTE = dtypes.BY_NAME["uint8"]

Notes = dict[str, Any]


def split(export: Export, has_type: Callable[[str], bool]) -> tuple[dict[str, Array | Lazy], Notes]:
    """Return the tensors for the file, by name, and the notes.

    `has_type` tells by its key whether the file can hold a value as it is.
    """
    objects = export.objects
    if objects is None:
        return dict(export.tensors), {"version": VERSION}
    hidden = {key for key in objects.further_names.values() if ATTRIBUTES in key}
    named = {k: t for k, t in export.tensors.items() if has_type(k) and k not in hidden}
    inline, as_bytes, room = {}, {}, _MAX_INLINE
    for key in sorted(export.tensors.keys() - named.keys(), key=lambda k: (k != GRAPH_KEY, k)):
        dtype, shape = tensors.layout_of(tensor := export.tensors[key])
        stored: Array | Lazy
        if dtype.size and key not in objects.python_values:
            load = functools.partial(_bytes_of, tensor, key)
            stored = Lazy(load, _BYTE, (dtype.nbytes(shape),))
        elif (stored := _bytes_of(tensor, key)).size <= room:
            inline[key] = [dtype.name, shape, base64.b64encode(stored.data).decode()]
            room -= stored.size
            continue
        name = f"{key} ({export.bit_type(key) or dtype} as bytes)"
        while name in export.tensors or name in objects.further_names:
            name += "~"
        named[name], as_bytes[key] = stored, [dtype.name, shape, name]
    copies = {
        name: export.tensors[key] for name, key in objects.further_names.items() if has_type(key)
    }
    notes = {"inline": inline, "bytes": as_bytes, "copies": list(copies)}
    return named | copies, {"version": VERSION, "live": objects.is_live, **notes}


def _bytes_of(tensor: Array | Lazy, key: str) -> Array:
    dtype, array = tensors.layout_of(tensor)[0], tensors.load(tensor, key)
    assert array is not None
    if dtype.size:
        return stored_bytes(array)
    return np.frombuffer(elements.encode(dtype, array)[0], np.uint8)


def encode(notes: Notes) -> str:
    return json.dumps(notes, separators=(",", ":"))


def decode(text: str | bytes, path: str) -> Notes:
    with blaming(path, "its notes"):
        notes: Notes = json.loads(text)
        version = notes["version"]
    if version != VERSION:
        raise CorruptCheckpointError(
            f"{path}: expected notes of version {VERSION}, found {version!r:.20}; "
            "a newer release may read it"
        )
    return notes


def digest(checksums: Mapping[str, int]) -> str:
    """Return what ties notes to the other members of their zip."""
    return hashlib.sha256(json.dumps(sorted(checksums.items())).encode()).hexdigest()


def fit(notes: Notes, archive: zipfile.ZipFile, own_name: str, path: str) -> bool:
    """Tell whether no tool has changed the zip. Raises if it only seems so because of damage."""
    others = {each.filename: each.CRC for each in archive.infolist() if each.filename != own_name}
    if notes.get("members") == digest(others):
        return True
    with blaming(path, "its members"):
        if name := archive.testzip():
            raise ValueError(f"{name!r} is damaged")
    return False


def join(source: Source, notes: Notes) -> None:
    """Undo `split`, for a source that has the file's tensors as its leaves."""
    if "inline" not in notes:
        return
    leaves, source.is_native = source.leaves, True
    with blaming(source.path, "its notes"):
        for name in notes["copies"]:
            del leaves[name]
        for key, (dtype_name, shape, name) in notes["bytes"].items():
            leaves[key] = _in_bytes(leaves.pop(name), *_layout(dtype_name, shape), key)
        for key, (dtype_name, shape, text) in notes["inline"].items():
            stored = np.frombuffer(base64.b64decode(text, validate=True), np.uint8)
            leaves[key] = in_memory(_from_bytes(stored, *_layout(dtype_name, shape)))
            leaves[key].dtype = dtypes.BY_NAME[dtype_name]  # Empty variants look like strings.
        source.noted_graph = source.read(GRAPH_KEY).item()
        del leaves[GRAPH_KEY]


def _layout(dtype_name: str, shape: Any) -> tuple[DType, Shape]:
    return dtypes.BY_NAME[dtype_name], checked_shape(shape)


def _from_bytes(stored: Array, dtype: DType, shape: Shape) -> Array:
    _check_size(stored.size, dtype, shape)
    if dtype.size:
        return stored.view(dtype.dtype).reshape(shape)
    return elements.decode(dtype, stored.tobytes(), math.prod(shape)).reshape(shape)


def _check_size(size: int, dtype: DType, shape: Shape) -> None:
    if size != dtype.nbytes(shape) if dtype.size else size < math.prod(shape):
        raise ValueError(f"{size:,} bytes cannot be {tensors.describe(dtype, shape)}")


def _in_bytes(raw: Leaf, dtype: DType, shape: Shape, key: str) -> Leaf:
    if raw.problem:
        return raw
    _check_size(raw.dtype.nbytes(raw.shape), dtype, shape)
    if isinstance(raw, View) and dtype.size:
        return View(raw.block, dtype, shape, raw.start)

    def load(box: Box) -> Array:
        if isinstance(raw, View):
            raw.block.check(f"tensor {key!r}")
        stored = stored_bytes(raw.load(regions.whole(raw.shape)))
        return np.asarray(_from_bytes(stored, dtype, shape)[regions.index_of(box)])

    return Leaf(dtype, shape, load)
