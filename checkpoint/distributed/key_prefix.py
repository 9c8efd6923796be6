"""`Circle`: a name for the keys of this job's ranks that no earlier job has used.

A store can outlive a job, as torchrun's does, and still hold that job's keys. The count of restarts
cannot tell two attempts apart, because each node counts its own. So rank 0 makes up a name, and
tells it to each rank that greets it.
"""

from __future__ import annotations

import itertools
import os
import time

from checkpoint.distributed.process_groups import Team
from checkpoint.support.turns import Turns


def random_key() -> str:
    return f"checkpoint/{os.urandom(8).hex()}"


class Circle:
    def __init__(self) -> None:
        self.name = random_key()  # Rank 0's counts.
        self.meeting_numbers = itertools.count(1)
        self._has_joined = False
        self._answered: dict[int, bytes] = {}  # By rank, the last greeting.
        self._admitted: set[int] = set()
        self._turns = Turns()

    def join(self, team: Team, timeout: float) -> str:
        """Return the name, on any rank but 0. Until it has joined, `name` is its greeting."""
        with self._turns.taken():
            if not self._has_joined:
                team.put(f"checkpoint/greeting/{team.rank}", self.name.encode())
                name = team.get(self.name, timeout).decode()
                team.put(f"{name}/joined/{team.rank}", b"+")
                self.name, self._has_joined = name, True
        return self.name

    def admit(self, team: Team, rank: int, deadline: float) -> None:
        """On rank 0, answer a rank until it has joined. An old greeting may be there first."""
        greeting, pause = f"checkpoint/greeting/{rank}", 0.0002
        while rank not in self._admitted:
            if team.has(f"{self.name}/joined/{rank}"):
                self._admitted.add(rank)
            elif team.has(greeting) and (key := team.get(greeting, 1)) != self._answered.get(rank):
                team.put(key.decode(), self.name.encode())
                self._answered[rank] = key
            elif time.monotonic() > deadline:
                raise TimeoutError(f"no answer within {team.timeout:g} seconds")
            else:
                time.sleep(pause := min(pause * 1.5, 0.1))
