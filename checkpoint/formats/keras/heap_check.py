"""The HDF5 library loops for ever on a damaged heap of strings, so we check each that it reads."""

from __future__ import annotations

import io
import struct
from typing import Any

from checkpoint.formats.leaves import Block

# A heap begins with "GCOL", a version and its size. Each object in it has a number, a count of
# references and a size, and then its data, padded to 8 bytes. Number 0 is the free space, whose
# size includes its header.
_HEAP, _OBJECT = struct.Struct("<4s4xQ"), struct.Struct("<H6xQ")


class HeapChecker(io.RawIOBase):
    """Passes reads on to `stream`. The library reads a heap from its first byte."""

    def __init__(self, stream: io.BufferedReader, whole: Block) -> None:
        self._stream, self._whole = stream, whole
        self.is_checking = True  # Tensors may begin with any bytes.
        head = whole.read(0, min(whole.size, 16)).ljust(16, b"\0")
        if head[14 if head[8] < 2 else 10] != 8:  # Where each version of the header says so.
            raise ValueError("its HDF5 header is damaged, or its lengths do not have 8 bytes")

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, count = self._stream.tell(), self._stream.readinto(buffer)
        if self.is_checking and bytes(memoryview(buffer)[:4]) == b"GCOL":
            self._check_heap(start)
        return count

    def _check_heap(self, start: int) -> None:
        file = self._whole.file
        _, size = _HEAP.unpack(Block(file, start, _HEAP.size).read(0, _HEAP.size))
        heap, at = Block(file, start, size).read(0, size), _HEAP.size
        while at + _OBJECT.size <= size:
            number, length = _OBJECT.unpack_from(heap, at)
            step = _OBJECT.size + length + -length % 8 if number else length
            if not _OBJECT.size <= step <= size - at:
                raise ValueError(f"its HDF5 heap at byte {start:,} is damaged")
            at += step
