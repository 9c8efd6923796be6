"""The safetensors container: one file, or shards with a JSON index."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from checkpoint.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsavableError,
    UsageError,
    over_limit,
)
from checkpoint.formats.bundle.commit import committing_checkpoint_file
from checkpoint.formats.common import checksum, notes
from checkpoint.formats.common.file_writer import FileWriter
from checkpoint.formats.common.weight_map import (
    INDEX_SUFFIX,
    beside,
    check_index_size,
    read_weight_map,
)
from checkpoint.formats.format import Export
from checkpoint.formats.safetensors import seal
from checkpoint.formats.safetensors.element_types import entry_of
from checkpoint.graph.keys import ATTRIBUTES
from checkpoint.storage import WriteFile, pathnames
from checkpoint.storage.interface import DiscardingFile
from checkpoint.support.workers import Workers
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array, Lazy, layout_of, size_of

DEFAULT_SHARD_SIZE = 5 * 10**9

Named = Mapping[str, Array | Lazy]


def _entry(export: Export, name: str, tensor: Array | Lazy) -> tuple[str, Shape] | None:
    key = export.objects.further_names.get(name, name) if export.objects else name
    return None if name == seal.METADATA else entry_of(*layout_of(tensor), export.bit_type(key))


def check_tensors(export: Export) -> None:
    for name, tensor in () if export.objects else export.tensors.items():
        if _entry(export, name, tensor) is None:
            kind = export.bit_type(name) or layout_of(tensor)[0]
            raise UnsavableError(
                f"{name}: safetensors cannot hold {kind}; exclude it, or choose another format"
            )
    if export.options.experimental_sharding_callback is not None:
        raise UsageError(
            "safetensors cannot hold slices of a tensor; for shards use max_shard_size"
        )


def check(export: Export) -> None:
    check_tensors(export)
    if export.options.max_shard_size and not export.path.lower().endswith(INDEX_SUFFIX):
        raise UsageError(f"{export.path}: for shards, name their index, {export.path}.index.json")


def write(export: Export) -> None:
    """Write one file or, if the path is that of a JSON index, shards beside it."""
    python_values = export.objects.python_values if export.objects else ()

    def holds(key: str) -> bool:
        is_plain = key in python_values and ATTRIBUTES not in key  # The others are numpy's.
        return not is_plain and bool(_entry(export, key, export.tensors[key]))

    named, our_notes = notes.split(export, holds)
    if export.path.lower().endswith(INDEX_SUFFIX):
        return _write_shards(export, named, our_notes)
    workers = export.workers()
    workers.expect(sum(map(size_of, named.values())))
    with committing_checkpoint_file(export.storage, export.path) as file:
        write_file(file, export, named, our_notes, workers)


def shards_of(named: Named, limit: int) -> list[dict[str, Array | Lazy]]:
    shards: list[dict[str, Array | Lazy]] = [{}]
    used = 0
    for name, tensor in named.items():
        if shards[-1] and used + size_of(tensor) > limit:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += size_of(tensor)
    return shards


def _write_shards(export: Export, named: Named, our_notes: notes.Notes) -> None:
    storage, path, workers = export.storage, export.path, export.workers()
    shards = shards_of(named, export.options.max_shard_size or DEFAULT_SHARD_SIZE)
    workers.expect(size := sum(map(size_of, named.values())))
    old: set[str] = set()
    with contextlib.suppress(CheckpointNotFoundError, CorruptCheckpointError):
        old = set(read_weight_map(storage, path).values())
    stem = pathnames.basename(path)[: -len(INDEX_SUFFIX)].removesuffix(".safetensors")
    for base in stem, stem + "-new":  # The files that the live index names are never replaced.
        names = [f"{base}-{i + 1:05d}-of-{len(shards):05d}.safetensors" for i in range(len(shards))]
        if old.isdisjoint(names):
            break
    weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    check_index_size(text := json.dumps(index, indent=2).encode(), path)
    unwanted = set(names)
    try:
        for name, shard in zip(names, shards, strict=True):
            with committing_checkpoint_file(storage, beside(path, name)) as file:
                write_file(file, export, shard, our_notes, workers)
        if storage.puts_can_arrive_late:  # An index that arrives after all needs its shards.
            unwanted.clear()
        with committing_checkpoint_file(storage, path) as file:
            file.write(0, text)
    finally:
        with contextlib.suppress(CheckpointError, OSError):
            live = set(read_weight_map(storage, path).values()) if storage.is_file(path) else set()
            for name in (unwanted | {n for n in old if n.startswith(stem + "-")}) - live:
                storage.remove(beside(path, name))


def write_file(
    file: WriteFile, export: Export, named: Named, our_notes: notes.Notes, workers: Workers
) -> None:
    # The widest types go first, so that every tensor is aligned for readers that map the file.
    named = dict(sorted(named.items(), key=lambda item: -layout_of(item[1])[0].size))
    entries: dict[str, Any] = {}
    size = 0
    for name, tensor in named.items():
        code, shape = _entry(export, name, tensor) or ("", ())
        bounds = [size, size := size + size_of(tensor)]
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": bounds}
    metadata = {"format": "pt", **export.metadata, seal.NOTES: notes.encode(our_notes)}

    def header(crcs: list[int]) -> bytes:
        digits = "".join(f"{crc:08x}" for crc in crcs)
        return seal.sealed(metadata | {seal.TENSOR_CRCS: digits}, entries)

    first = header([0] * len(named))
    if len(first) > seal.MAX_HEADER:
        excess = over_limit("its header", len(first), seal.MAX_HEADER, "bytes")
        raise excess.unsavable(export.path, 'The format "objects" has no such limit')
    if not file.in_order:
        return file.write(0, header(_write_tensors(file, first, named, workers)))
    # The header has the checksums, and cannot be written last here. So they are taken beforehand.
    expected = _write_tensors(DiscardingFile(), b"", named, Workers(threads=workers.threads))
    file.reserve(0, len(first) + size)
    found = _write_tensors(file, header(expected), named, workers)
    if changed := [name for name, a, b in zip(named, expected, found, strict=True) if a != b]:
        raise UnsavableError(
            f"{export.path}: {changed[0]} changed while it was being written; save it while "
            "nothing trains it, or with enable_async"
        )


def _write_tensors(file: WriteFile, header: bytes, named: Named, workers: Workers) -> list[int]:
    writer = FileWriter(file, workers, checksum.CRC32C)
    writer.add_bytes(header)
    spans = [writer.add_tensor(tensor, name) for name, tensor in named.items()]
    writer.flush()
    return list(map(writer.checksum, spans))
