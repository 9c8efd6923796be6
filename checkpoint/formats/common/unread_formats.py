"""Knowing the files that are whole, but of a format that we do not read."""

from __future__ import annotations

import re
import zlib
from collections.abc import Collection

from checkpoint.formats.common import diagnosis, wire
from checkpoint.formats.common.archive import Archive
from checkpoint.formats.common.streams import stream_of
from checkpoint.formats.common.tar_directory import tar_members
from checkpoint.storage import ReadFile, Storage
from checkpoint.support.phrases import some_of

_UNPACK = "Unpack it first"
_BY_FIRST_BYTES = {
    b"GGUF": ("a GGUF model", ""),
    b"ZF0x": ("a joblib file", ""),
    b"BZh": ("a bzip2 file", _UNPACK),
    b"\xfd7zXZ\0": ("an xz file", _UNPACK),
    b"\x5d\0\0\x80\0": ("an LZMA file", _UNPACK),
    b"\x5d\0\0\x40\0": ("an LZMA file", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("a Zstandard file", _UNPACK),
    b"\x04\x22\x4d\x18": ("an LZ4 file", _UNPACK),
    b"7z\xbc\xaf\x27\x1c": ("a 7z archive", _UNPACK),
    b"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
    b"PK\x05\x06": ("a zip archive with nothing in it", ""),
}
# A flatbuffer has its identifier at byte 4.
_FLATBUFFERS = {
    b"TFL3": "a TFLite model",
    b"PTMF": "a mobile TorchScript model, as a flatbuffer",
    b"ET12": "an ExecuTorch program",
    b"ORTM": "an ONNX Runtime model",
}
# By a member's name within the zip's one folder.
_ZIPS = {
    ".data/extern_modules": "an archive of torch.package",
    "archive_format": "a .pt2 archive with only compiled models",
    "model.json": "a TorchScript model from before torch 1.3",
}
# These protocols have no mark, but a dict, a list or an object is first put into the memo.
_OLD_PICKLE = re.compile(rb"(\([dl]|c[\w.]+\n\w+\n)p[01]\n|([}\]]|c[\w.]+\n\w+\n)q[\0\1]")
_MAX_FIELDS = 100_000
_ONNX_VERSION, _ONNX_GRAPH = b"\x08", 7


def unread_kind(file: ReadFile, storage: Storage) -> tuple[str, str] | None:
    """Return a phrase such as "a GGUF model", and any advice. A damaged archive raises."""
    head = file.read(0, min(file.size, 512))
    if head.startswith(diagnosis.ZIP):
        members = {} if diagnosis.is_cut_zip(file) else Archive(file, storage).members
        # In a zip that was cut short, the list that is found may be that of a zip inside it.
        return _zip(members) if any(not each.header_offset for each in members.values()) else None
    if diagnosis.is_tar(head):
        return f"a tar archive of {some_of(list(tar_members(file, storage))) or 'nothing'}", _UNPACK
    if found := next((v for k, v in _BY_FIRST_BYTES.items() if head.startswith(k)), None):
        return found
    if head[4:8] in _FLATBUFFERS:
        return _FLATBUFFERS[head[4:8]], ""
    if _is_deflated_pickle(head):
        return "a joblib file, or another pickle compressed with zlib", ""
    if _OLD_PICKLE.match(head) and file.read(file.size - 1, 1) == b".":
        return "a pickle of protocol 0 or 1", "Pickle it again with a later one"
    if head.startswith(_ONNX_VERSION) and _ONNX_GRAPH in _fields(file, storage):
        return "an ONNX model", ""
    if head.startswith(b"\x0a") and len(_fields(file, storage)) > 1:
        return "a protocol buffer, such as a frozen TensorFlow graph or a Caffe model", ""
    return None


def _zip(names: Collection[str]) -> tuple[str, str]:
    inner = {name.partition("/")[2] for name in names}
    if not inner.isdisjoint(["version", ".data/version"]):  # torch's writer puts it into each.
        for name, what in _ZIPS.items():
            if name in inner:
                return what, ""
    return f"a zip archive of {some_of(list(names))}", _UNPACK


def _is_deflated_pickle(head: bytes) -> bool:
    try:
        return zlib.decompressobj().decompress(head, 1) == b"\x80"
    except zlib.error:
        return False


def _fields(file: ReadFile, storage: Storage) -> set[int]:
    """Return the numbers of the fields, if the file is exactly one message of protobuf."""
    stream, position, found = stream_of(file, storage), 0, set()
    for _ in range(_MAX_FIELDS):
        if position >= file.size:
            break
        stream.seek(position)
        try:
            tag, at = wire.read_varint(data := stream.read(20), 0)
            value, at = wire.read_varint(data, at)
        except wire.Malformed:
            break
        if tag < 8 or tag & 7 not in (0, 2):  # These models have only numbers and messages on top.
            break
        found.add(tag >> 3)
        position += at + (value if tag & 7 else 0)
    return found if position == file.size else set()
