"""Writing or copying one object in S3, with several parts on their way at once."""

from __future__ import annotations

import contextlib
import errno
import queue
from typing import Any

from checkpoint.storage import uploads
from checkpoint.storage.interface import Bytes, WriteFile
from checkpoint.storage.uploads import as_os_errors, part_size
from checkpoint.support.cleanup import always, guarded
from checkpoint.support.workers import Background

_PART_SIZE = 1 << 23
_MAX_IN_FLIGHT = 1 << 27  # Bytes. One part is sent even if it is larger.
_COPY_PART_SIZE = 1 << 27
_CHANGED = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_PARTS_PER_DOUBLING = 64  # Beyond the plan. The parts that are left then hold 2.5 TB or more.


def _address(fs: Any, path: str) -> dict[str, str]:
    return dict(zip(["Bucket", "Key"], fs.split_path(path), strict=False))


class _Multipart:
    """One multipart upload, which begins with its first part."""

    def __init__(self, fs: Any, path: str) -> None:
        self._fs, self._target = fs, _address(fs, path)
        self.parts: list[dict[str, Any]] = []
        self._senders: list[Background] = []
        self._ended: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._in_flight = 0
        # The client may add a checksum to each part unasked. S3 wants back only a chosen one.
        chosen = fs.s3_additional_kwargs.get("ChecksumAlgorithm")
        self._receipts = ["ETag", *([f"Checksum{chosen.upper()}"] if chosen else [])]

    def _call(self, method: str, **arguments: Any) -> Any:
        with as_os_errors():
            return self._fs.call_s3(method, **self._target, **arguments)

    def send(self, method: str, at_once: int, **arguments: Any) -> None:
        if not self.parts:
            self._target["UploadId"] = self._call("create_multipart_upload")["UploadId"]
        self.wait_for(at_once - 1)
        part: dict[str, Any] = {"PartNumber": len(self.parts) + 1}
        self.parts.append(part)

        def send() -> None:
            try:
                answer = self._call(method, **arguments, **part)
                answer = answer.get("CopyPartResult", answer)
                part.update({name: answer[name] for name in self._receipts if name in answer})
                self._ended.put(None)
            except Exception as error:
                self._ended.put(error)

        self._senders.append(Background(send))
        self._in_flight += 1
        try:
            self._senders[-1].start()
        except RuntimeError:  # No thread can be started, as when the interpreter is ending.
            send()

    def wait_for(self, most_in_flight: int) -> None:
        while self._in_flight > most_in_flight or not self._ended.empty():
            failure = self._ended.get()
            self._in_flight -= 1
            if failure:
                raise failure

    def complete(self) -> None:
        self.wait_for(0)
        self._call("complete_multipart_upload", MultipartUpload={"Parts": self.parts})
        del self._target["UploadId"]

    def abandon(self) -> None:
        """Abort the upload once all senders have ended. A later part would be kept, and billed."""
        for sender in self._senders:
            sender.settle_start()
            sender.wait()
        if "UploadId" in self._target:
            with contextlib.suppress(OSError):
                self._call("abort_multipart_upload")
            del self._target["UploadId"]


class S3Upload(WriteFile):
    """A multipart upload in equal parts, but for the last. A file under one part is one request."""

    in_order = True

    def __init__(self, fs: Any, path: str, connections: int) -> None:
        super().__init__()
        self._fs, self._path, self._connections = fs, path, connections
        self._upload, self._part_size = _Multipart(fs, path), _PART_SIZE
        self._pieces: list[bytes] = []  # The bytes gathered for the next part.
        self._size = self._gathered = 0
        always(self.abandon)

    def reserve(self, offset: int, size: int) -> None:
        if not self._upload.parts:
            self._part_size = part_size(self._part_size, offset + size)

    def reserve_about(self, size: int) -> None:
        self.reserve(0, size)

    def write(self, offset: int, *pieces: Bytes) -> None:
        assert offset == self._size
        for piece in [memoryview(each) for each in pieces]:
            while piece:
                size = min(len(piece), self._part_size - self._gathered)
                self._pieces.append(bytes(piece[:size]))
                piece, self._size, self._gathered = (
                    piece[size:],
                    self._size + size,
                    self._gathered + size,
                )
                if self._gathered == self._part_size:
                    self._send_part()

    def written(self, offset: int, size: int) -> None:
        pass

    def _send_part(self) -> None:
        body, self._pieces, self._gathered = b"".join(self._pieces), [], 0
        at_once = min(self._connections, max(_MAX_IN_FLIGHT // self._part_size, 1))
        self._upload.send("upload_part", at_once, Body=body)
        # Tensors that are computed as they are written may have had no size to plan with.
        beyond = len(self._upload.parts) - uploads.PLANNED_PARTS
        if beyond >= 0 and beyond % _PARTS_PER_DOUBLING == 0:
            self._part_size = min(2 * self._part_size, uploads.MAX_PART_SIZE)

    def finish(self) -> None:
        try:
            if not self._upload.parts:
                with as_os_errors():
                    _put_if_unchanged(self._fs, self._path, b"".join(self._pieces))
                return
            if self._pieces:
                self._send_part()
            self._upload.complete()
        finally:
            self.abandon()

    def abandon(self) -> None:
        self._pieces = []
        self._upload.abandon()


@guarded
def copy_within_s3(fs: Any, source: str, target: str, connections: int) -> None:
    """s3fs's own copy makes too many parts of a large file, and sends no key for the source."""
    given = fs.s3_additional_kwargs.items()
    arguments = {
        f"CopySource{name}": value for name, value in given if name.startswith("SSECustomer")
    }
    arguments["CopySource"] = _address(fs, source)
    with as_os_errors():
        before = fs.info(source)
        if (size := before["size"]) <= _COPY_PART_SIZE:
            fs.call_s3("copy_object", **_address(fs, target), **arguments)
            return
    upload, step = _Multipart(fs, target), part_size(_COPY_PART_SIZE, size)
    always(upload.abandon)
    for start in range(0, size, step):
        span = f"bytes={start}-{min(start + step, size) - 1}"
        upload.send("upload_part_copy", connections, CopySourceRange=span, **arguments)
    # Each part is a request of its own, and the store would join those of two versions.
    upload.wait_for(0)
    with as_os_errors():
        if fs.info(source).get("ETag") != before.get("ETag"):
            raise OSError(errno.ESTALE, "it was replaced while it was being copied")
    upload.complete()


def _put_if_unchanged(fs: Any, path: str, data: bytes) -> None:
    """Put an object on the condition that the one we saw is still there.

    The client retries a request whose connection drops, and the first may still arrive, after any
    number of newer puts. With the condition the store refuses it.
    """
    for _ in range(3):
        try:
            version = fs.info(path).get("ETag")
        except FileNotFoundError:
            version = None
        try:
            fs.pipe_file(path, data, **{"IfMatch": version} if version else {"IfNoneMatch": "*"})
            return
        except Exception as error:
            cause: Any = error.__cause__ or error
            if uploads.is_not_implemented(error) or "ParamValidation" in type(cause).__name__:
                break  # The server, or an old client, does not support conditional puts.
            # Retry on a change, which our own first request may have made.
            if uploads.error_code(cause) not in _CHANGED:
                raise
    fs.pipe_file(path, data)
