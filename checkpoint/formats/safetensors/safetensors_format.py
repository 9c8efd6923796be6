"""safetensors files: a u64 header size, a JSON header, then the tensors' bytes.

The safetensors package needs every tensor in memory to write, so it cannot convert in a stream.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checkpoint.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsavableError,
    UsageError,
)
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.formats.common import diagnosis
from checkpoint.formats.common.weight_map import (
    INDEX_SUFFIX,
    beside,
    is_index,
    joined_shards,
    read_weight_map,
)
from checkpoint.formats.format import Candidate, Export, Format, Writer
from checkpoint.formats.leaves import Block, Leaf, View, checked_shape, unreadable_leaf
from checkpoint.formats.source import Info, Source
from checkpoint.storage import ReadFile, Storage, pathnames
from checkpoint.support.phrases import is_text
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tag import ARRAY, Tag
from checkpoint.tensor.tensors import CHUNK, Array, Lazy, stored_bytes

_MAX_HEADER = 100_000_000  # The format's own limit.
_DEFAULT_SHARD_SIZE = 5 * 10**9
_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _NAMES.items()}
# TensorFlow lacks these, or does not pack them. They are read as bytes, along the last axis.
_PACKED = {
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F4": ("float4_e2m1fn_x2", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
}
_PACKED_CODES = {name: (code, bits) for code, (name, bits) in _PACKED.items()}
_INVALID = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class Safetensors(Source):
    """One file, or the shards that a JSON index names."""

    description = "safetensors"

    def __init__(self, storage: Storage, path: str) -> None:
        super().__init__(storage, path)
        metadata: dict[str, str] = {}
        self.metadata = metadata

        def read(shard: str) -> dict[str, Leaf]:
            return _read_header(self.open_file(shard), metadata)

        self.leaves = joined_shards(storage, path, read) if is_index(path) else read(path)
        # `save_model` stores a tied weight once, and notes its other names in the metadata.
        # Any other note may look the same, so only a live object of that name makes one a tie.
        self.ties = {
            name: stored
            for name, stored in metadata.items()
            if stored in self.leaves and name not in self.leaves and name != "format"
        }


def _read_header(file: ReadFile, metadata: dict[str, str]) -> dict[str, Leaf]:
    """Return the file's tensors, and add its metadata to `metadata`."""
    size = int.from_bytes(file.read(0, min(8, file.size)), "little")
    if size > min(file.size - 8, _MAX_HEADER):
        what = diagnosis.identify(file)
        cause = (
            f"it is {what}" if what and "safetensors" not in what else "it is damaged or cut short"
        )
        raise CorruptCheckpointError(f"{file.path} has no whole safetensors header: {cause}")
    found = {}
    ranges: list[tuple[int, int, str]] = []
    try:
        for name, entry in json.loads(file.read(8, size)).items():
            if name == "__metadata__":
                texts = entry.items() if isinstance(entry, dict) else ()
                metadata |= {key: text for key, text in texts if isinstance(text, str)}
                continue
            code, (start, stop) = entry["dtype"], entry["data_offsets"]
            layout = _layout(code, checked_shape(entry["shape"]))
            if not is_text(name):
                raise ValueError(f"the name {name!r} is not valid text")
            is_range = type(start) is type(stop) is int and 0 <= start <= stop
            if not is_range or (layout and stop - start != layout.dtype.nbytes(layout.shape)):
                raise ValueError(f"the bytes of tensor {name!r} do not fit its shape")
            if 8 + size + stop > file.size:
                raise CorruptCheckpointError(diagnosis.too_short(file, name, 8 + size + stop))
            found[name] = _leaf(Block(file, 8 + size + start, stop - start), code, layout)
            ranges += [(start, stop, name)] if stop > start else []
        for (_, stop, name), (start, _, other) in itertools.pairwise(sorted(ranges)):
            if start < stop:
                raise ValueError(f"the bytes of tensors {name!r} and {other!r} overlap")
    except CheckpointError:
        raise
    except _INVALID as error:
        raise CorruptCheckpointError(
            f"{file.path}: its safetensors header is damaged: {error!s:.200}"
        ) from None
    return found


def _leaf(block: Block, code: str, layout: Info | None) -> Leaf:
    if layout is None:
        problem = f"its dtype {code!r} is unknown, or its rows do not fill whole bytes"
        return unreadable_leaf(code, problem)
    view = View(block, *layout)
    if code in _PACKED:
        name, bits = _PACKED[code]
        view.tag = (ARRAY if bits == 6 else Tag("torch")).adding(bit_type=name)
    return view


def _layout(code: str, shape: Shape) -> Info | None:
    if code in _NAMES:
        return Info(dtypes.BY_NAME[_NAMES[code]], shape)
    row_bits = math.prod(shape[-1:]) * _PACKED[code][1] if code in _PACKED else 1
    if row_bits % 8:
        return None
    return Info(dtypes.BY_NAME["uint8"], (*shape[:-1], row_bits // 8) if shape else ())


def _entry(tensor: Lazy, bit_type: str | None) -> tuple[str, Shape]:
    shape = tensor.shape or ()
    code, bits = _PACKED_CODES.get(bit_type or "", ("", 0))
    if code and (shape or bits == 8) and math.prod(shape[-1:]) * 8 % bits == 0:
        return code, (*shape[:-1], shape[-1] * 8 // bits) if shape else ()
    return _CODES[str(tensor.dtype)], shape


def _check(export: Export) -> None:
    for name, tensor in export.tensors.items():
        if str(tensor.dtype) not in _CODES or name == "__metadata__":
            raise UnsavableError(
                f"{name}: safetensors cannot hold {tensor.dtype}; exclude it or take only weights"
            )
    if export.options.experimental_sharding_callback is not None:
        raise UsageError(
            "safetensors cannot hold slices of a tensor; for shards use max_shard_size"
        )
    if export.options.max_shard_size and not export.path.lower().endswith(INDEX_SUFFIX):
        raise UsageError(f"{export.path}: for shards, name their index, {export.path}.index.json")


def _write(export: Export) -> None:
    """Write one file or, if the path is that of a JSON index, shards beside it."""
    storage, path, named = export.storage, export.path, export.tensors
    limit, workers = export.options.max_shard_size, Workers(export.options)
    workers.expect(sum(map(_size, named.values())))
    if not path.lower().endswith(INDEX_SUFFIX):
        return _write_file(export, path, list(named.items()), workers)
    shards: list[list[tuple[str, Lazy]]] = [[]]
    used = 0
    for name, tensor in named.items():
        if shards[-1] and used + _size(tensor) > (limit or _DEFAULT_SHARD_SIZE):
            shards.append([])
            used = 0
        shards[-1].append((name, tensor))
        used += _size(tensor)
    old: set[str] = set()
    with contextlib.suppress(CheckpointNotFoundError, CorruptCheckpointError):
        old = set(read_weight_map(storage, path).values())
    stem = pathnames.basename(path)[: -len(INDEX_SUFFIX)].removesuffix(".safetensors")
    for base in stem, stem + "-new":  # The files that the live index names are never replaced.
        names = [f"{base}-{i + 1:05d}-of-{len(shards):05d}.safetensors" for i in range(len(shards))]
        if old.isdisjoint(names):
            break
    weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key, _ in shard}
    index = {"metadata": {"total_size": sum(map(_size, named.values()))}, "weight_map": weight_map}
    unwanted = set(names)
    try:
        for name, shard in zip(names, shards, strict=True):
            _write_file(export, beside(path, name), shard, workers)
        if storage.puts_can_arrive_late:  # An index that arrives after all needs its shards.
            unwanted.clear()
        with committing_file(storage, path) as file:
            file.write(0, json.dumps(index, indent=2).encode())
    finally:
        with contextlib.suppress(CheckpointError, OSError):
            live = set(read_weight_map(storage, path).values()) if storage.is_file(path) else set()
            for name in (unwanted | {n for n in old if n.startswith(stem + "-")}) - live:
                storage.remove(beside(path, name))


def _size(tensor: Lazy) -> int:
    assert tensor.dtype is not None and tensor.shape is not None
    return tensor.dtype.nbytes(tensor.shape)


def _write_file(
    export: Export, path: str, items: Sequence[tuple[str, Lazy]], workers: Workers
) -> None:
    # The widest types go first, so that every tensor is aligned for readers that map the file.
    items = sorted(items, key=lambda item: -(item[1].dtype or dtypes.BOOL).size)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **export.metadata}}
    offset = 0
    for name, tensor in items:
        bounds = [offset, offset := offset + _size(tensor)]
        code, shape = _entry(tensor, export.bit_types.get(name))
        header[name] = {"dtype": code, "shape": shape, "data_offsets": bounds}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with committing_file(export.storage, path) as file:
        file.reserve(0, 8 + len(text) + offset)
        file.write(0, len(text).to_bytes(8, "little"), text)
        offset = 8 + len(text)
        for name, tensor in items:
            for data in _slabs(np.asarray(tensors.load(tensor, name))):
                file.write(offset, data)
                offset += len(data)
                workers.advance(len(data))


def _slabs(array: Array) -> Iterator[bytes]:
    for box in regions.slabs(array.shape, CHUNK):
        yield stored_bytes(np.asarray(array[regions.index_of(box)])).tobytes()


def _recognizes(candidate: Candidate) -> bool:
    # The usual index is known by its suffix, unless it turns out to list torch's files.
    is_of_variant = is_index(candidate.path) and not candidate.path.lower().endswith(INDEX_SUFFIX)
    return is_of_variant or diagnosis.is_safetensors(candidate.head)


FORMAT = Format(
    _recognizes,
    lambda candidate: Safetensors(candidate.storage, candidate.path),
    suffixes=(INDEX_SUFFIX, ".safetensors"),
    # transformers looks for the single file first, and diffusers for the index.
    usual_names=(
        *("model.safetensors", "model.safetensors" + INDEX_SUFFIX),
        "diffusion_pytorch_model.safetensors" + INDEX_SUFFIX,
        "diffusion_pytorch_model.safetensors",
        *("adapter_model.safetensors", "adapter_model.safetensors" + INDEX_SUFFIX),
    ),
    writers=(
        Writer(
            "safetensors",
            _check,
            _write,
            separator=".",
            holds_metadata=True,
            bit_types=_PACKED_CODES,
        ),
    ),
)
