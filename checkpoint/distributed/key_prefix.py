"""`KeyPrefix`: a prefix for this job's keys in the rendezvous store.

The prefix must be unique to the job, because a store can outlive a restart, as torchrun's does, and
still hold the old keys. The restart count will not do, because each node counts its own. So rank 0
picks a random prefix, and sends it to each other rank in a handshake: the rank posts a random key
as its greeting, rank 0 writes the prefix under that key, and the rank confirms that it has joined.
"""

from __future__ import annotations

import itertools
import os
import time

from checkpoint.distributed.process_groups import ProcessGroup
from checkpoint.support.turns import Turns


def random_key() -> str:
    return f"checkpoint/{os.urandom(8).hex()}"


class KeyPrefix:
    def __init__(self) -> None:
        self.name = random_key()  # Only rank 0's becomes the prefix.
        self.rendezvous_numbers = itertools.count(1)
        self._has_joined = False
        self._answered: dict[int, bytes] = {}  # By rank, the last greeting that rank 0 answered.
        self._admitted: set[int] = set()
        self._turns = Turns()

    def join(self, group: ProcessGroup, timeout: float) -> str:
        """On any rank but 0, return the prefix. The first call sends `name` as the greeting."""
        with self._turns.taken():
            if not self._has_joined:
                group.put(f"checkpoint/greeting/{group.rank}", self.name.encode())
                name = group.get(self.name, timeout).decode()
                group.put(f"{name}/joined/{group.rank}", b"+")
                self.name, self._has_joined = name, True
        return self.name

    def admit(self, group: ProcessGroup, rank: int, deadline: float) -> None:
        """On rank 0, answer each greeting of `rank` until it joins. The first may be stale."""
        greeting, pause = f"checkpoint/greeting/{rank}", 0.0002
        while rank not in self._admitted:
            if group.has(f"{self.name}/joined/{rank}"):
                self._admitted.add(rank)
            elif group.has(greeting) and (key := group.get(greeting, 1)) != self._answered.get(
                rank
            ):
                group.put(key.decode(), self.name.encode())
                self._answered[rank] = key
            elif time.monotonic() > deadline:
                raise TimeoutError(f"no answer within {group.timeout:g} seconds")
            else:
                time.sleep(pause := min(pause * 1.5, 0.1))
