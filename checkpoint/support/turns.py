"""`Turns`: a first-come, first-served thread lock that no interruption can leave locked."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator

from checkpoint.support.cleanup import always, current_call, guarded_context


class _Ticket:
    def __init__(self) -> None:
        self.process, self.thread, self.call = os.getpid(), threading.get_ident(), current_call()


class Turns:
    """A lock held by the first thread in a queue. Joining and leaving are each one atomic step."""

    def __init__(self) -> None:
        self._queue: list[_Ticket] = []

    def _tickets(self) -> list[_Ticket]:
        # A forked child inherits the tickets of its parent's threads, but not the threads.
        return [ticket for ticket in self._queue.copy() if ticket.process == os.getpid()]

    def _own(self) -> _Ticket | None:
        return next((t for t in self._tickets() if t.thread == threading.get_ident()), None)

    def is_joined(self) -> bool:
        """Tell whether this thread holds the lock or waits for it, and so must not queue again."""
        return self._own() is not None

    def holds_up(self, thread: int | None) -> bool:
        """Tell whether `thread` is queued behind the current thread."""
        threads, own = [ticket.thread for ticket in self._tickets()], threading.get_ident()
        return own in threads and thread in threads[threads.index(own) + 1 :]

    def is_joined_by_this_call(self) -> bool:
        own = self._own()
        return own is not None and own.call is current_call()

    @guarded_context
    def taken(self) -> Iterator[None]:
        ticket, pause = _Ticket(), 0.0001

        def leave() -> None:
            if ticket in self._queue:
                self._queue.remove(ticket)

        always(leave)
        try:
            self._queue.append(ticket)
            while self._tickets()[0] is not ticket:
                time.sleep(pause := min(pause * 2, 0.005))
            yield
        finally:
            leave()
