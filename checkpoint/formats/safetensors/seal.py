"""The checksum of a header that we wrote, and how such a header is told from a rewritten one.

A tool that rewrites a file may copy our metadata, which then describes other tensors. It does not
copy our spacing, though. There is some at each end of the header, so one flipped bit cannot make a
damaged header of ours pass for another tool's.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.common import checksum

MAX_HEADER = 100_000_000  # The format's own limit.
METADATA = "__metadata__"
# Our keys in the metadata. Each checksum is eight hexadecimal digits.
HEADER_CRC, TENSOR_CRCS, NOTES = (
    "checkpoint.crc32c",
    "checkpoint.tensors.crc32c",
    "checkpoint.notes",
)
OUR_KEYS = HEADER_CRC, TENSOR_CRCS, NOTES
_START, _END = f'{{"{METADATA}"  :{{"{HEADER_CRC}":"'.encode(), b"}  }"


def sealed(metadata: Mapping[str, str], entries: Mapping[str, Any]) -> bytes:
    """Return the header, with its size in front."""
    text = json.dumps({METADATA: metadata, **entries}, separators=(",", ":")).encode()
    rest = b'",' + text[len(f'{{"{METADATA}":{{') : -len(b"}}")] + _END
    rest += b" " * (-(len(_START) + 8 + len(rest)) % 8)
    return (len(_START) + 8 + len(rest)).to_bytes(8, "little") + _START + _crc(rest) + rest


def is_sealed(header: bytes, path: str) -> bool:
    """Tell whether we wrote this header. Raises if we did, and it has changed since."""
    has_end = header.rstrip(b" ").endswith(_END) and f'"{NOTES}"'.encode() in header
    if not (header.startswith(_START) or has_end):
        return False
    rest = header[len(_START) + 8 :]
    if header[: len(_START) + 8] != _START + _crc(rest):
        raise CorruptCheckpointError(
            f"{path}: its safetensors header fails its checksum: it is damaged, or another tool "
            "has edited it in place"
        )
    return True


def _crc(data: bytes) -> bytes:
    return b"%08x" % checksum.crc32c(data)
