"""Saying what a file is when it is not the checkpoint file it was taken for."""

from __future__ import annotations

from checkpoint.storage import ReadFile

_BY_FIRST_BYTES = {
    b"version https://git-lfs": "a Git LFS pointer, not the data; fetch it with `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer, not the data; fetch it with `git annex get`",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file",
    b"\x93NUMPY": "a numpy .npy array; open it with numpy.load",
    b"GGUF": "a GGUF model file",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"<!doctype html": "a web page, which a failed download leaves behind",
    b"<html": "a web page, which a failed download leaves behind",
    **dict.fromkeys(
        (bytes([0x80, protocol]) for protocol in range(2, 6)),
        "a pickle, as from an old torch.save",
    ),
}


def is_safetensors(head: bytes) -> bool:
    return head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < 2**32


def identify(file: ReadFile) -> str | None:
    """Return a phrase such as "an HDF5 file", or None if the content is not recognized."""
    head = file.read(0, min(file.size, 512))
    if not head:
        return "empty, perhaps from a download or copy that failed"
    if is_safetensors(head):
        return "a safetensors file"
    if head.startswith(b"PK\x03\x04"):
        names = head + file.read(max(file.size - 65536, 0), min(file.size, 65536))
        if b"PK\x05\x06" not in names:  # The signature of the record that ends every zip.
            return "a zip archive that was cut short, as by an unfinished download or copy"
        if b"data.pkl" in names:
            return "a torch.save file, perhaps with a damaged list of members"
        if b"model.weights.h5" in names:
            return "a .keras archive, perhaps with a damaged list of members"
        return "a numpy .npz archive" if b".npy" in names else "a zip archive; unpack it first"
    if head[257:262] == b"ustar":
        return "a tar archive; unpack it first"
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
