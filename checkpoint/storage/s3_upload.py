"""Writing one object to S3, with several parts on their way at once."""

from __future__ import annotations

import contextlib
import queue
from typing import Any

from checkpoint.storage.interface import Bytes, WriteFile
from checkpoint.storage.uploads import as_os_errors, part_size
from checkpoint.support.cleanup import always
from checkpoint.support.workers import Background

_PART_SIZE = 1 << 23
_MAX_IN_FLIGHT = 1 << 27  # Bytes. One part is sent even if it is larger.
_CHANGED = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class S3Upload(WriteFile):
    """A multipart upload in equal parts, but for the last. A file under one part is one request."""

    in_order = True

    def __init__(self, fs: Any, path: str, connections: int) -> None:
        super().__init__()
        self._fs, self._path, self._connections = fs, path, connections
        self._target = dict(zip(["Bucket", "Key"], fs.split_path(path), strict=False))
        self._part_size = _PART_SIZE
        self._pieces: list[bytes] = []  # The bytes gathered for the next part.
        self._size = 0
        self._parts: list[dict[str, Any]] = []
        self._senders: list[Background] = []
        self._ended: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._in_flight = 0
        always(self.abandon)

    def reserve(self, offset: int, size: int) -> None:
        if not self._parts:
            self._part_size = part_size(self._part_size, offset + size)

    def reserve_about(self, size: int) -> None:
        self.reserve(0, size)

    def write(self, offset: int, *pieces: Bytes) -> None:
        assert offset == self._size
        for piece in [memoryview(each) for each in pieces]:
            while piece:
                size = min(len(piece), self._part_size - self._size % self._part_size)
                self._pieces.append(bytes(piece[:size]))
                piece, self._size = piece[size:], self._size + size
                if self._size % self._part_size == 0:
                    self._send_part()

    def written(self, offset: int, size: int) -> None:
        pass

    def _call(self, method: str, **arguments: Any) -> Any:
        with as_os_errors():
            return self._fs.call_s3(method, **self._target, **arguments)

    def _send_part(self) -> None:
        if not self._parts:
            self._target["UploadId"] = self._call("create_multipart_upload")["UploadId"]
        body, self._pieces = b"".join(self._pieces), []
        self._wait_for(min(self._connections, max(_MAX_IN_FLIGHT // self._part_size, 1)) - 1)
        part: dict[str, Any] = {"PartNumber": len(self._parts) + 1}
        self._parts.append(part)

        def send() -> None:
            try:
                answer = self._call("upload_part", Body=body, **part)
                part.update(
                    {name: answer[name] for name in ("ETag", "ChecksumSHA256") if name in answer}
                )
                self._ended.put(None)
            except Exception as error:
                self._ended.put(error)

        self._senders.append(Background(send))
        self._in_flight += 1
        try:
            self._senders[-1].start()
        except RuntimeError:  # No thread can be started, as when the interpreter is ending.
            send()

    def _wait_for(self, most_in_flight: int) -> None:
        while self._in_flight > most_in_flight or not self._ended.empty():
            failure = self._ended.get()
            self._in_flight -= 1
            if failure:
                raise failure

    def finish(self) -> None:
        try:
            if not self._parts:
                with as_os_errors():
                    _put_if_unchanged(self._fs, self._path, b"".join(self._pieces))
                return
            if self._pieces:
                self._send_part()
            self._wait_for(0)
            self._call("complete_multipart_upload", MultipartUpload={"Parts": self._parts})
            del self._target["UploadId"]
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Abort the upload once all senders have ended. A later part would be kept, and billed."""
        self._pieces = []
        for sender in self._senders:
            sender.settle_start()
            sender.wait()
        if "UploadId" in self._target:
            with contextlib.suppress(OSError):
                self._call("abort_multipart_upload")
            del self._target["UploadId"]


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
            code = (getattr(cause, "response", None) or {}).get("Error", {}).get("Code")
            if code in ("NotImplemented", "501") or "ParamValidation" in type(cause).__name__:
                break  # The server, or an old client, does not support conditional puts.
            # Retry on a change, which our own first request may have made.
            if code not in _CHANGED:
                raise
    fs.pipe_file(path, data)
