"""`KeyPrefix`: a name for the keys of this job's ranks that no earlier job has used.

A store can outlive a job, as torchrun's does, and still hold that job's keys. The count of restarts
cannot tell two attempts apart, because each node counts its own. So rank 0 makes up a name, and
tells it to each rank that greets it.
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
        self.name = random_key()  # Rank 0's counts.
        self.rendezvous_numbers = itertools.count(1)
        self._has_joined = False
        self._answered: dict[int, bytes] = {}  # By rank, the last greeting.
        self._admitted: set[int] = set()
        self._turns = Turns()

    def join(self, group: ProcessGroup, timeout: float) -> str:
        """Return the name, on any rank but 0. Until it has joined, `name` is its greeting."""
        with self._turns.taken():
            if not self._has_joined:
                group.put(f"checkpoint/greeting/{group.rank}", self.name.encode())
                name = group.get(self.name, timeout).decode()
                group.put(f"{name}/joined/{group.rank}", b"+")
                self.name, self._has_joined = name, True
        return self.name

    def admit(self, group: ProcessGroup, rank: int, deadline: float) -> None:
        """On rank 0, answer a rank until it has joined. An old greeting may be there first."""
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
