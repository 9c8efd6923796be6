"""Tensors as private views of their files. The checksums are taken of those very pages."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.common.checksum import Scheme
from checkpoint.storage import ReadFile, system
from checkpoint.support.workers import Job, Workers
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array

_STEP = 1 << 24


class Checked(NamedTuple):
    """A range of a file that has a checksum."""

    offset: int
    size: int
    crc: int
    scheme: Scheme


class Extent(NamedTuple):
    """Where a tensor's elements lie in a file, as they would in memory."""

    file: ReadFile
    offset: int
    strides: Sequence[int] | None  # In bytes, unless in C order.
    within: Checked | None


class MappedReads:
    def __init__(self) -> None:
        self._mappings: dict[ReadFile, mmap.mmap | None] = {}
        self._ranges: dict[tuple[ReadFile, Checked], str] = {}  # Each with a tensor in it.

    def view(self, key: str, dtype: DType, shape: Shape, extent: Extent) -> Array | None:
        """Return a view, to be used once `check` has passed, or None if there can be none."""
        file, offset, strides, within = extent
        if offset % dtype.dtype.alignment:
            return None
        if file not in self._mappings:
            self._mappings[file] = file.private_mapping()
        if (mapping := self._mappings[file]) is None:
            return None
        if within:
            self._ranges.setdefault((file, within), key)
        return np.ndarray(shape, dtype.dtype, mapping, offset, strides)

    def check(self, workers: Workers) -> None:
        jobs: list[Job] = []
        crcs: dict[tuple[ReadFile, int, int], int] = {}

        def take(file: ReadFile, start: int, size: int, scheme: Scheme) -> None:
            mapping = self._mappings[file]
            assert mapping is not None
            # Touching a page that the disk cannot give would kill the process, and a read raises.
            is_loaded = size > mmap.PAGESIZE * 16 and system.load_pages(mapping, start, size)
            data = (
                memoryview(mapping)[start : start + size] if is_loaded else file.read(start, size)
            )
            crcs[file, start, size] = scheme.update(data, 0)

        for file, checked in self._ranges:
            for start, size in _steps(checked):
                jobs.append((size, functools.partial(take, file, start, size, checked.scheme)))
        workers.expect(sum(size for size, _ in jobs))
        workers.run(jobs)
        for (file, checked), key in self._ranges.items():
            crc = 0
            for start, size in _steps(checked):
                crc = checked.scheme.join(crc, crcs[file, start, size], size)
            if checked.scheme.as_stored(crc) != checked.crc:
                file.check_unchanged()
                raise CorruptCheckpointError(
                    f"{file.path}: tensor {key!r} is damaged: it fails its checksum"
                )


def _steps(checked: Checked) -> list[tuple[int, int]]:
    stop = checked.offset + checked.size
    return [(start, min(_STEP, stop - start)) for start in range(checked.offset, stop, _STEP)]
