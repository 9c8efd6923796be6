"""A folder that fails at times, as a network mount does, and waiting for copies into it."""

import contextlib
import errno
import os
from unittest import mock

from checkpoint.saving import background

CALLS = ["open", "stat", "lstat", "listdir", "scandir", "mkdir", "replace", "link", "unlink"]


@contextlib.contextmanager
def outage(folder, after=0):
    """Fail every call that names `folder`, but for the first `after`. None lets all succeed."""
    calls = []

    def wrap(real):
        def wrapper(*args, **kwargs):
            if after is not None and any(str(arg).startswith(str(folder)) for arg in args[:2]):
                calls.append(real)
                if len(calls) > after:
                    raise OSError(errno.EIO, "the mount is away")
            return real(*args, **kwargs)

        return wrapper

    with mock.patch.multiple(os, **{name: wrap(getattr(os, name)) for name in CALLS}):
        try:
            yield
        finally:
            wait_for_copies()


def wait_for_copies():
    """Unlike `sync`, this neither tries again nor raises."""
    while background._running:
        for thread in list(background._running):
            thread.wait()
    background._unheard.clear()  # They would fail the test process at its exit.
