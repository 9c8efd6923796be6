"""Reading safetensors files, with the checksums and the notes of those that we wrote."""

from __future__ import annotations

import itertools
import json
from typing import NamedTuple

from checkpoint.errors import CheckpointError, CorruptCheckpointError, OverLimit, over_limit
from checkpoint.formats.common import checksum, diagnosis, notes
from checkpoint.formats.common.weight_map import is_index, joined_shards
from checkpoint.formats.leaves import Block, Leaf, View, checked_shape, unreadable_leaf
from checkpoint.formats.safetensors import seal
from checkpoint.formats.safetensors.element_types import PACKED, layout_of
from checkpoint.formats.source import Info, Source
from checkpoint.storage import ReadFile, Storage
from checkpoint.support.phrases import is_text
from checkpoint.tensor.tag import ARRAY, Tag

_INVALID = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class _Header(NamedTuple):
    leaves: dict[str, Leaf]
    metadata: dict[str, str]  # Without our own keys.
    notes: notes.Notes | None  # None unless we wrote the file.


class Safetensors(Source):
    """One file, or the shards that a JSON index names."""

    description = "safetensors"

    def __init__(self, storage: Storage, path: str) -> None:
        super().__init__(storage, path)
        headers: list[_Header] = []

        def read(shard: str) -> dict[str, Leaf]:
            headers.append(read_header(self.open_file(shard)))
            return headers[-1].leaves

        self.leaves = joined_shards(storage, path, read) if is_index(path) else read(path)
        self.metadata = {key: text for each in headers for key, text in each.metadata.items()}
        self.has_checksums = all(each.notes for each in headers)
        if not is_index(path) and headers[0].notes:
            notes.join(self, headers[0].notes)
        # `save_model` stores a tied weight once, and notes its other names in the metadata.
        # Any other note may look the same, so only a live object of that name makes one a tie.
        self.ties = {
            name: stored
            for name, stored in self.metadata.items()
            if stored in self.leaves and name not in self.leaves and name != "format"
        }


def read_header(file: ReadFile) -> _Header:
    size = int.from_bytes(file.read(0, min(8, file.size)), "little")
    # A length that was damaged is unlikely to lead to the end of a header.
    if seal.MAX_HEADER < size <= file.size - 8 and _ends_a_header(file, 8 + size):
        raise over_limit("its header", size, seal.MAX_HEADER, "bytes").in_file(file.path)
    if size > min(file.size - 8, seal.MAX_HEADER):
        what = diagnosis.identify(file)
        cause = (
            f"it is {what}" if what and "safetensors" not in what else "it is damaged or cut short"
        )
        raise CorruptCheckpointError(f"{file.path} has no whole safetensors header: {cause}")
    text = file.read(8, size)
    is_ours, found = seal.is_sealed(text, file.path), {}
    ranges: list[tuple[int, int, str]] = []
    try:
        entries = json.loads(text)
        given = entries.pop(seal.METADATA, None)
        metadata = given if isinstance(given, dict) else {}
        our_notes = notes.decode(metadata[seal.NOTES], file.path) if is_ours else None
        for number, (name, entry) in enumerate(entries.items()):
            code, (start, stop) = entry["dtype"], entry["data_offsets"]
            layout = layout_of(code, checked_shape(entry["shape"]))
            if not is_text(name):
                raise ValueError(f"the name {name!r} is not valid text")
            is_range = type(start) is type(stop) is int and 0 <= start <= stop
            if not is_range or (layout and stop - start != layout.dtype.nbytes(layout.shape)):
                raise ValueError(f"the bytes of tensor {name!r} do not fit its shape")
            if 8 + size + stop > file.size:
                raise CorruptCheckpointError(diagnosis.too_short(file, name, 8 + size + stop))
            digits = slice(8 * number, 8 * number + 8)
            crc = int(metadata[seal.TENSOR_CRCS][digits], 16) if is_ours else None
            block = Block(file, 8 + size + start, stop - start, crc, checksum.CRC32C)
            found[name] = _leaf(block, code, layout)
            ranges += [(start, stop, name)] if stop > start else []
        for (_, stop, name), (start, _, other) in itertools.pairwise(sorted(ranges)):
            if start < stop:
                raise ValueError(f"the bytes of tensors {name!r} and {other!r} overlap")
    except OverLimit as error:
        raise error.in_file(file.path) from None
    except CheckpointError:
        raise
    except _INVALID as error:
        raise CorruptCheckpointError(
            f"{file.path}: its safetensors header is damaged: {error!s:.200}"
        ) from None
    theirs = {k: v for k, v in metadata.items() if isinstance(v, str) and k not in seal.OUR_KEYS}
    return _Header(found, theirs, our_notes)


def _ends_a_header(file: ReadFile, position: int) -> bool:
    """Its last entry closes just before the whole does, with only spaces between and after."""
    return file.read(position - 128, 128).replace(b" ", b"").endswith(b"}}")


def _leaf(block: Block, code: str, layout: Info | None) -> Leaf:
    if layout is None:
        problem = f"its dtype {code!r} is unknown, or its rows do not fill whole bytes"
        return unreadable_leaf(code, problem)
    view = View(block, *layout)
    if code in PACKED:
        name, bits = PACKED[code]
        view.tag = (ARRAY if bits == 6 else Tag("torch")).adding(bit_type=name)
    return view
