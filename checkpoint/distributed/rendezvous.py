"""`Rendezvous`: how the ranks of a group agree on the outcome of one save or restore."""

from __future__ import annotations

import contextlib
import json
import time
import weakref
from collections.abc import Callable, Iterator

from checkpoint import errors
from checkpoint.distributed.key_prefix import KeyPrefix, random_key
from checkpoint.distributed.process_groups import ProcessGroup
from checkpoint.support.cleanup import guarded_context
from checkpoint.support.phrases import Lines, printable

# The error types that keep their class when they are sent to another rank.
_ERROR_TYPES = (
    errors.CheckpointNotFoundError,
    errors.CorruptCheckpointError,
    errors.TooLargeError,
    errors.MismatchError,
    errors.UnsavableError,
    errors.UsageError,
    errors.StorageError,  # For anything else.
)


# Seconds. A rank that has already failed should not wait the whole timeout to raise its error.
_PATIENCE_AFTER_FAILURE = 30
_key_prefixes: weakref.WeakKeyDictionary[object, KeyPrefix] = weakref.WeakKeyDictionary()


class Rendezvous:
    """The exchange between ranks for one save or restore, as a series of rounds.

    The store's keys are derived from the order of calls, so all ranks must create their
    `Rendezvous` objects, and run their rounds, in the same order.
    """

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self._key_prefix = _key_prefixes.setdefault(group.name, KeyPrefix())
        self._number = next(self._key_prefix.rendezvous_numbers)
        self._name = ""
        self.rounds = 0

    def round(self, work: Callable[[], bytes], decide: Callable[[list[bytes]], bytes]) -> bytes:
        """Run `work` on every rank, and then `decide` on rank 0 with all of their results.

        Every rank gets the verdict: the result of `decide`, or else the first error. Each rank asks
        for it under a random key, and it comes with a random key prefix for the next round. So the
        messages that a rank left in the store when it gave up can never decide a later round.
        """
        group, self.rounds = self.group, self.rounds + 1
        failure: BaseException | None = None
        try:
            message = b"+" + work()
        except BaseException as error:
            message, failure = _encode_error(group.rank, error), error
        try:
            message = self._follow(message) if group.rank else self._lead(message, decide)
        except errors.CheckpointError:
            if failure is None:
                raise
        if failure is not None:
            raise failure
        if message[:1] != b"+":
            kind, text = json.loads(message)
            raise _ERROR_TYPES[kind](Lines("\n".join(map(printable, text.split("\n")))))
        return message[1:]

    def _follow(self, message: bytes) -> bytes:
        group, reply_to = self.group, random_key()
        with self.reaching(0):
            if not self._name:
                patience = group.timeout if message[:1] == b"+" else _PATIENCE_AFTER_FAILURE
                self._name = (
                    f"{self._key_prefix.join(group, min(patience, group.timeout))}/{self._number}"
                )
            group.put(f"{self._name}/{group.rank}", reply_to.encode() + message)
            if message[:1] == b"+":  # A rank that has failed need not wait for the verdict.
                self._name, message = _split(group.get(reply_to, 2 * group.timeout))
                group.delete(reply_to)
                group.put(reply_to + "/heard", b"+")
        return message

    def _lead(self, own: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        group, messages, listeners = self.group, [own], []
        deadline = time.monotonic() + group.timeout
        self._name = self._name or f"{self._key_prefix.name}/{self._number}"
        for rank in range(1, group.size):
            try:
                with self.reaching(rank):
                    self._key_prefix.admit(group, rank, deadline)
                    key = f"{self._name}/{rank}"
                    reply_to, message = _split(group.get(key, deadline - time.monotonic()))
                    group.delete(key)
                listeners += [reply_to] if message[:1] == b"+" else []
            except errors.StorageError as error:
                message = _encode_error(None, error)
            messages.append(message)
        verdict = next((message for message in messages if message[:1] != b"+"), b"")
        try:
            verdict = verdict or b"+" + decide([message[1:] for message in messages])
        except BaseException as error:
            verdict = _encode_error(0, error)
            raise
        finally:
            self._name = random_key()
            with contextlib.suppress(Exception):  # The verdict stands even if a rank misses it.
                for key in listeners:
                    group.put(key, self._name.encode() + verdict)
                for key in listeners:  # Our exit may end the store, so wait until each has read it.
                    group.get(key + "/heard", min(group.timeout, 30))
                    group.delete(key + "/heard")
        return verdict

    @contextlib.contextmanager
    def reaching(self, rank: int) -> Iterator[None]:
        """Turn a failure in the block into a `StorageError` that says `rank` did not take part."""
        try:
            yield
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise errors.StorageError(
                f"rank {rank} did not take part ({cause}); it has died, or the ranks have not all "
                "made the same calls"
            ) from error

    def agree(
        self, what: str, work: Callable[[], bytes], then: Callable[[], bytes] = bytes
    ) -> bytes:
        """Run a round that fails unless `work` gives the same result on every rank."""

        def decide(results: list[bytes]) -> bytes:
            if others := [rank for rank, result in enumerate(results) if result != results[0]]:
                raise errors.MismatchError(f"rank {others[0]} has other {what} than rank 0")
            return then()

        return self.round(work, decide)

    @guarded_context
    def reporting(self) -> Iterator[None]:
        """Send the other ranks any error that the block raises before the first round."""
        try:
            yield
        except BaseException as error:
            if self.rounds or isinstance(error, GeneratorExit):
                raise
            failure = error
        else:
            return

        def fail() -> bytes:
            raise failure

        self.agree("state", fail)


_KEY_SIZE = len(random_key())


def _split(message: bytes) -> tuple[str, bytes]:
    return message[:_KEY_SIZE].decode(), message[_KEY_SIZE:]


def _encode_error(rank: int | None, error: BaseException) -> bytes:
    kind = next(
        (i for i, cls in enumerate(_ERROR_TYPES) if isinstance(error, cls)), len(_ERROR_TYPES) - 1
    )
    cause = str(error) if isinstance(error, errors.CheckpointError) else repr(error)
    return json.dumps([kind, cause if rank is None else f"on rank {rank}: {cause}"]).encode()
