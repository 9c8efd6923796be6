"""`ProcessGroup`: the processes that save or restore together, under torch or JAX.

They communicate only through the key-value store that torch.distributed and jax.distributed each
run anyway. Unlike a collective, the store can be used during training, and shows which rank is
absent.
"""

from __future__ import annotations

import abc
import contextlib
import operator
import sys
import time
import zlib
from typing import Any

from checkpoint import errors

# torch has no public API for a process group's store or backend.
_store_lookup = operator.attrgetter("_get_process_group_store")
_backend_lookup = operator.attrgetter("_get_backend")
_device_lookup = operator.attrgetter("_device_types")


def _timeout_of(group: Any) -> float | None:
    """Return a torch process group's timeout, which is private and differs from its store's."""
    with contextlib.suppress(AttributeError, RuntimeError, IndexError):
        backend = _backend_lookup(group)(_device_lookup(group)[0])
        return float(operator.attrgetter("options._timeout")(backend).total_seconds())
    return None


class ProcessGroup(abc.ABC):
    """The ranks of a group, and the key-value store that they share. Rank 0 coordinates.

    `name` identifies the group: it is the same in every `ProcessGroup` that wraps that group.
    """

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
        """Wait for a key and return its value. Any exception means that the key will not come."""

    @abc.abstractmethod
    def delete(self, key: str) -> None: ...


class TorchProcessGroup(ProcessGroup):
    def __init__(self, group: Any = None) -> None:
        c10d = sys.modules["torch"].distributed.distributed_c10d
        self.name = group = group or c10d.GroupMember.WORLD
        self.rank, self.size = group.rank(), group.size()
        self._store = _store_lookup(c10d)(group)
        self.timeout = _timeout_of(group) or self._store.timeout.total_seconds()

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, zlib.compress(value, 1))  # TCPStore takes 8 MB at most.

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def get(self, key: str, timeout: float) -> bytes:
        start = time.monotonic()
        # Poll, because a blocking wait would keep other threads from using the store.
        while not self.has(key):
            if (waited := time.monotonic() - start) > timeout:
                raise TimeoutError(f"no answer within {max(timeout, self.timeout):g} seconds")
            time.sleep(min(0.0002 + waited / 50, 0.1))
        return zlib.decompress(self._store.get(key))

    def delete(self, key: str) -> None:
        self._store.delete_key(key)


class JaxProcessGroup(ProcessGroup):
    timeout = 1800

    def __init__(self) -> None:
        self.name = JaxProcessGroup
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


def running_group() -> ProcessGroup | None:
    """Return the group of all processes, if torch.distributed or jax.distributed is running."""
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return TorchProcessGroup()
    jax = sys.modules.get("jax._src.distributed")
    return JaxProcessGroup() if jax and jax.global_state.client else None


def place_in_job() -> str:
    """Return what ends this rank's key for a `PerRank`. No state fits another number of ranks."""
    group = running_group()
    return f"{group.rank}-of-{group.size}" if group else "0-of-1"


def group_of(process_group: Any) -> ProcessGroup:
    if process_group is True:
        if group := running_group():
            return group
    elif "torch" in sys.modules and hasattr(process_group, "rank"):
        return TorchProcessGroup(process_group)
    raise errors.UsageError(
        "process_group: expected a torch process group, or True once torch.distributed or "
        f"jax.distributed is initialized; found {process_group!r}"
    )
