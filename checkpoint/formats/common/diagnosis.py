"""Saying what a file is when it is not the checkpoint file it was taken for."""

from __future__ import annotations

from checkpoint.errors import UsageError
from checkpoint.storage import ReadFile, Storage

ZIP, GZIP = b"PK\x03\x04", b"\x1f\x8b\x08"
_BY_FIRST_BYTES = {
    b"version https://git-lfs": "a Git LFS pointer, not the data; fetch it with `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer, not the data; fetch it with `git annex get`",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file",
    b"\x93NUMPY": "a numpy .npy array",
    b"GGUF": "a GGUF model file",
    GZIP: "a gzip file",
    b"<!doctype html": "a web page, which a failed download leaves behind",
    b"<html": "a web page, which a failed download leaves behind",
    **dict.fromkeys(
        (bytes([0x80, protocol]) for protocol in range(2, 6)),
        "a pickle, as from an old torch.save",
    ),
}


def is_safetensors(head: bytes) -> bool:
    return head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < 2**32


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def is_cut_zip(file: ReadFile) -> bool:
    return b"PK\x05\x06" not in _tail(file)  # The signature of the record that ends every zip.


def _tail(file: ReadFile) -> bytes:
    size = min(file.size, 65536 + 22)  # That record, and the longest comment.
    return file.read(file.size - size, size)


def unread(path: str, what: str, advice: str = "") -> UsageError:
    """Return the error for a file that may well be whole. No resume passes over such a file."""
    advice = advice or "Open it with its own library, and save the weights from there"
    return UsageError(f"{path} is {what}, which this library does not read. {advice}")


def refuse_if_unread(file: ReadFile, storage: Storage) -> None:
    from checkpoint.formats.common.unread_formats import unread_kind  # Readers start faster.

    if found := unread_kind(file, storage):
        raise unread(file.path, *found)


def identify(file: ReadFile) -> str | None:
    """Return a phrase such as "an HDF5 file", or None if the content is not recognized."""
    head = file.read(0, min(file.size, 512))
    if not head:
        return "empty, perhaps from a download or copy that failed"
    if is_safetensors(head):
        return "a safetensors file"
    if head.startswith(ZIP):
        if is_cut_zip(file):
            return "a zip archive that was cut short, as by an unfinished download or copy"
        names = head + _tail(file)
        if b"data.pkl" in names:
            return "a torch.save file"
        if b"model.weights.h5" in names:
            return "a .keras archive"
        return "a numpy .npz archive" if b".npy" in names else "a zip archive"
    if is_tar(head):
        return "a tar archive"
    for start, what in _BY_FIRST_BYTES.items():
        if head.startswith(start) or head.lstrip().lower().startswith(start):
            return what
    return None


def not_a_table(file: ReadFile, expected: str = "a TensorFlow checkpoint file") -> str:
    """Explain a file that lacks the footer of an index or a V1 checkpoint."""
    what = identify(file)
    if what:
        return f"{file.path} is not {expected}: it is {what}"
    if file.read(0, min(file.size, 2)) == b"\0\0":  # The first two bytes of every table.
        return (
            f"{file.path} ends after {file.size:,} bytes without its footer: it is damaged "
            "or was cut short, as by an unfinished download or copy"
        )
    return f"{file.path} is not {expected}: it begins with {file.read(0, min(file.size, 16))!r}"


def too_short(file: ReadFile, key: str, needed: int) -> str:
    """Explain a data file that ends before one of its tensors does."""
    what = identify(file) if file.size < 1 << 16 else None
    cause = f"it is {what}" if what else "it was cut short, as by an unfinished download or copy"
    return f"{file.path} has {file.size:,} bytes, but tensor {key!r} needs {needed:,}: {cause}"
