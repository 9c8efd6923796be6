"""Processes that save or restore together, and how they agree.

All they need is the key-value store that torch.distributed and jax.distributed each run anyway.
Unlike a collective, it can be used beside training, and it tells which rank is absent.
"""

from __future__ import annotations

import abc
import contextlib
import json
import os
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from checkpoint import errors

_KINDS = (
    errors.CheckpointNotFoundError,
    errors.CorruptCheckpointError,
    errors.MismatchError,
    errors.UnsavableError,
    errors.UsageError,
    errors.StorageError,  # For anything else.
)
_meetings: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


class Team(abc.ABC):
    """Rank 0 leads. `name` is the same for every object that stands for this group."""

    name: object
    rank: int
    size: int
    timeout: float

    @abc.abstractmethod
    def put(self, key: str, value: bytes) -> None: ...

    @abc.abstractmethod
    def has(self, key: str) -> bool: ...

    @abc.abstractmethod
    def get(self, key: str, timeout: float) -> bytes:
        """Wait for a key. Any exception means that it will not come."""

    @abc.abstractmethod
    def delete(self, key: str) -> None: ...


class TorchTeam(Team):
    def __init__(self, group: Any = None) -> None:
        c10d = sys.modules["torch"].distributed.distributed_c10d
        self.name = group = group or c10d._get_default_group()
        self.rank, self.size = group.rank(), group.size()
        self._store = c10d._get_process_group_store(group)
        self.timeout = self._store.timeout.total_seconds()

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, zlib.compress(value, 1))  # TCPStore takes 8 MB at most.

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def get(self, key: str, timeout: float) -> bytes:
        start = time.monotonic()
        while not self.has(key):  # A blocking wait would stall other threads' use of it.
            if (waited := time.monotonic() - start) > timeout:
                raise TimeoutError(f"no answer within {max(timeout, self.timeout):g} seconds")
            time.sleep(min(0.0002 + waited / 50, 0.1))
        return zlib.decompress(self._store.get(key))

    def delete(self, key: str) -> None:
        self._store.delete_key(key)


class JaxTeam(Team):
    timeout = 1800

    def __init__(self) -> None:
        self.name = JaxTeam
        state = sys.modules["jax._src.distributed"].global_state
        self.rank, self.size, self._client = state.process_id, state.num_processes, state.client

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def has(self, key: str) -> bool:
        try:
            self._client.key_value_try_get_bytes(key)
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return False
        return True

    def get(self, key: str, timeout: float) -> bytes:
        return bytes(self._client.blocking_key_value_get_bytes(key, max(int(timeout * 1000), 1000)))

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)


def running_team() -> Team | None:
    """Return all the processes of whichever engine has been started."""
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return TorchTeam()
    jax = sys.modules.get("jax._src.distributed")
    return JaxTeam() if jax and jax.global_state.client else None


def team_of(process_group: Any) -> Team:
    if process_group is True:
        if team := running_team():
            return team
    elif "torch" in sys.modules and hasattr(process_group, "rank"):
        return TorchTeam(process_group)
    raise errors.UsageError(
        "process_group: expected a torch process group, or True once torch.distributed or "
        f"jax.distributed is initialized; found {process_group!r}"
    )


class Meeting:
    """One save or restore. Every rank makes its meetings, and holds their rounds, in one order."""

    def __init__(self, team: Team) -> None:
        self.team = team
        _meetings[team.name] = _meetings.get(team.name, 0) + 1
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self._name = f"checkpoint/{restart}/{_meetings[team.name]}"
        self.rounds = 0

    def round(self, work: Callable[[], bytes], decide: Callable[[list[bytes]], bytes]) -> bytes:
        """All do `work`, the leader decides on the results, and all get that or the first error.

        A store can outlive a job. So a result names a random key for its verdict, and a verdict
        names a random key for the next round: nothing that a dead job left can end a meeting.
        """
        team, self.rounds = self.team, self.rounds + 1
        failure: BaseException | None = None
        try:
            message = b"+" + work()
        except BaseException as error:
            message, failure = _report(team.rank, error), error
        try:
            message = self._follow(message) if team.rank else self._lead(message, decide)
        except errors.CheckpointError:
            if failure is None:
                raise
        if failure is not None:
            raise failure
        if message[:1] != b"+":
            kind, text = json.loads(message)
            raise _KINDS[kind](text)
        return message[1:]

    def _follow(self, message: bytes) -> bytes:
        team, reply_to = self.team, random_key()
        with self.reaching(0):
            team.put(f"{self._name}/{team.rank}", reply_to.encode() + message)
            if message[:1] == b"+":  # One that has failed knows the outcome already.
                self._name, message = _split(team.get(reply_to, 2 * team.timeout))
                team.delete(reply_to)
                team.put(reply_to + "/heard", b"+")
        return message

    def _lead(self, own: bytes, decide: Callable[[list[bytes]], bytes]) -> bytes:
        team, messages, listeners = self.team, [own], []
        deadline = time.monotonic() + team.timeout
        for rank in range(1, team.size):
            try:
                with self.reaching(rank):
                    key = f"{self._name}/{rank}"
                    reply_to, message = _split(team.get(key, deadline - time.monotonic()))
                    team.delete(key)
                listeners += [reply_to] if message[:1] == b"+" else []
            except errors.StorageError as error:
                message = _report(None, error)
            messages.append(message)
        verdict = next((message for message in messages if message[:1] != b"+"), b"")
        try:
            verdict = verdict or b"+" + decide([message[1:] for message in messages])
        except BaseException as error:
            verdict = _report(0, error)
            raise
        finally:
            self._name = random_key()
            with contextlib.suppress(Exception):  # The outcome stands, whoever fails to hear it.
                for key in listeners:
                    team.put(key, self._name.encode() + verdict)
                for key in listeners:  # The store may live in our process, which may soon end.
                    team.get(key + "/heard", min(team.timeout, 30))
                    team.delete(key + "/heard")
        return verdict

    @contextlib.contextmanager
    def reaching(self, rank: int) -> Iterator[None]:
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
        """A round in which every rank must get the same result."""

        def decide(results: list[bytes]) -> bytes:
            if others := [rank for rank, result in enumerate(results) if result != results[0]]:
                raise errors.MismatchError(f"rank {others[0]} has other {what} than rank 0")
            return then()

        return self.round(work, decide)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Tell the others of a failure that comes before the first round."""
        try:
            yield
        except BaseException as error:
            if self.rounds:
                raise
            failure = error
        else:
            return

        def fail() -> bytes:
            raise failure

        self.agree("state", fail)


def random_key() -> str:
    return f"checkpoint/{os.urandom(8).hex()}"


_KEY_SIZE = len(random_key())


def _split(message: bytes) -> tuple[str, bytes]:
    return message[:_KEY_SIZE].decode(), message[_KEY_SIZE:]


def _report(rank: int | None, error: BaseException) -> bytes:
    kind = next((i for i, cls in enumerate(_KINDS) if isinstance(error, cls)), len(_KINDS) - 1)
    cause = str(error) if isinstance(error, errors.CheckpointError) else repr(error)
    return json.dumps([kind, cause if rank is None else f"on rank {rank}: {cause}"]).encode()
