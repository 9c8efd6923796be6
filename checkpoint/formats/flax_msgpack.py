"""The files of `flax.serialization`: nested msgpack maps, with arrays as an extension type."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np

from checkpoint.formats.common.streams import blaming, stream_of
from checkpoint.formats.format import Format, library
from checkpoint.formats.leaves import Block, Leaf, View, checked_shape, unreadable_leaf
from checkpoint.formats.source import Source
from checkpoint.formats.tree import Budget, hold_tree
from checkpoint.storage import ReadFile, Storage
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array
from checkpoint.values.document import MAX_DEPTH, too_deep

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4  # Only Orbax writes the last.
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_CONTAINERS = _MAPS | _LISTS
# By the first byte of an extension value, how many bytes of its length follow. Then comes its type.
_LENGTH_BYTES = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_FIXED_LENGTHS = {0xD4 + power: 2**power for power in range(5)}
_CHUNKED = "__msgpack_chunked_array__"


class FlaxFile(Source):
    description = "Flax"

    def __init__(self, storage: Storage, path: str) -> None:
        super().__init__(storage, path)
        file = self.open_file(path)
        with blaming(path, "its tree"):
            hold_tree(self, tree_in(file, storage, "flax"), Budget(file.size), itemize=True)


def tree_in(file: ReadFile, storage: Storage, extra: str) -> Any:
    """Return a file's nested data, with a `Leaf` for each array. `extra` installs msgpack."""
    parser = _Parser(library("msgpack", extra, file.path), file, stream_of(file, storage))
    tree = parser.value(0)
    if parser.position != file.size:
        raise ValueError("other data follows it")
    return tree


class _Parser:
    """msgpack would read every array to get past it. So we ask it for one small item at a time."""

    def __init__(self, msgpack: Any, file: ReadFile, stream: io.BufferedReader) -> None:
        self._msgpack, self._file, self._stream = msgpack, file, stream
        self.position = 0

    def _ask(self, method: str) -> Any:
        self._stream.seek(self.position)
        limit = min(self._file.size + 256, 2**31 - 1)
        unpacker = self._msgpack.Unpacker(self._stream, read_size=256, max_buffer_size=limit)
        try:
            answer = getattr(unpacker, method)()
        except self._msgpack.OutOfData:
            raise ValueError("it ends early: it is damaged or was cut short") from None
        self.position += unpacker.tell()
        return answer

    def _peek(self, size: int) -> bytes:
        self._stream.seek(self.position)
        return self._stream.read(size).ljust(size, b"\0")

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep()
        head = self._peek(6)
        if head[0] in _MAPS:
            count = self._ask("read_map_header")
            found = {self._key(): self.value(depth + 1) for _ in range(count)}
            return _joined(found) if _CHUNKED in found else found
        if head[0] in _LISTS:
            return [self.value(depth + 1) for _ in range(self._ask("read_array_header"))]
        if head[0] not in _LENGTH_BYTES and head[0] not in _FIXED_LENGTHS:
            return self._ask("unpack")
        width = _LENGTH_BYTES.get(head[0], 0)
        size = _FIXED_LENGTHS.get(head[0]) or int.from_bytes(head[1 : 1 + width])
        block = Block(self._file, self.position + 2 + width, size)
        self.position = block.offset
        found = self._extension(head[1 + width], block, depth)
        self.position = block.offset + size
        return found

    def _key(self) -> Any:
        if self._peek(1)[0] in _CONTAINERS:
            raise ValueError("it has a container as a key")
        key = self.value(MAX_DEPTH)
        if type(key) not in (str, int):
            raise ValueError(f"it has a {type(key).__name__} as a key")
        return key

    def _extension(self, kind: int, block: Block, depth: int) -> Any:
        if kind == _COMPLEX:
            return complex(*self.value(depth + 1))
        if kind == _TUPLE:
            items = tuple(self.value(depth + 1))
            if self.position != block.offset + block.size:
                raise ValueError("the items of a tuple do not fit its size")
            return items
        if kind not in (_ARRAY, _SCALAR) or self._ask("read_array_header") != 3:
            return unreadable_leaf("extension", f"its extension type {kind} is not one of Flax's")
        # The shape, the dtype's name, and last the bytes, after a marker and 1, 2 or 4 of length.
        shape, name = checked_shape(self.value(depth + 1)), self.value(depth + 1)
        dtype = dtypes.BY_NAME.get(name.decode() if isinstance(name, bytes) else name)
        if dtype is None or not dtype.size:
            return unreadable_leaf(str(name), f"its dtype {name!r} is unknown")
        start = self.position - block.offset + 1 + 2 ** ((self._peek(1)[0] - 0xC4) % 3)
        if start + dtype.nbytes(shape) != block.size:
            raise ValueError(f"the bytes of an array do not fit its shape {shape}")
        return View(block, dtype, shape, start)


def _joined(described: dict[Any, Any]) -> Leaf:
    """An array of over 1 GiB is stored flat, in several."""
    shape = checked_shape(list(described["shape"].values()))
    parts = list(described["chunks"].values())
    dtype = parts[0].dtype
    is_flat = all(isinstance(p, View) and len(p.shape) == 1 and p.dtype is dtype for p in parts)
    if not is_flat or sum(part.shape[0] for part in parts) != math.prod(shape):
        raise ValueError(f"the chunks of an array do not fit its shape {shape}")

    def load(box: Box) -> Array:
        flat, start = np.empty(math.prod(shape), dtype.dtype), 0
        for part in parts:
            flat[start : (start := start + part.shape[0])] = part.load(regions.whole(part.shape))
        return np.asarray(flat.reshape(shape)[regions.index_of(box)])

    return Leaf(dtype, shape, load)


def begins_with_map(head: bytes) -> bool:
    """A file has no magic number, but it begins with a map whose first key is a short text."""
    head = head.ljust(64, b"\0")
    at = {0xDE: 3, 0xDF: 5}.get(head[0], 1)
    if head[at] == 0xD9:
        key = head[at + 2 : at + 2 + head[at + 1]]
    else:
        key = head[at + 1 : at + 1 + head[at] - 0xA0] if 0xA0 < head[at] < 0xC0 else b"\0"
    return head[0] in _MAPS - {0x80} and key.decode(errors="replace").isprintable()


FORMAT = Format(
    lambda candidate: begins_with_map(candidate.head),
    lambda candidate: FlaxFile(candidate.storage, candidate.path),
    usual_names=("flax_model.msgpack",),
    usual_suffixes=(".msgpack",),
)
