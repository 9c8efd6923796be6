import gc
import os
import threading
from unittest import mock

import numpy as np
import pytest

from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from checkpoint.support.collector import collector_paused
from tests.crashes import before_each_operation
from tests.helpers import python


def test_the_collector_runs_during_all_file_operations(tmp_path):
    states = []
    options = CheckpointOptions(progress=lambda *_: states.append(gc.isenabled()))
    manager = CheckpointManager(Checkpoint(w=np.ones(10**6)), tmp_path, 1, options=options)
    with before_each_operation(lambda *_: states.append(gc.isenabled())):
        manager.save()
        manager.restore_or_initialize()
    assert len(states) > 20 and all(states)


def test_a_pause_that_ends_just_as_another_begins_leaves_it_on():
    """The other thread's pause ends right after we have seen that the collector is off."""
    other, is_enabled = collector_paused(), gc.isenabled
    other.__enter__()

    def look_and_lose_the_race():
        seen = is_enabled()
        thread = threading.Thread(target=other.__exit__, args=(None, None, None))
        thread.start()
        thread.join()
        return seen

    try:
        with mock.patch.object(gc, "isenabled", look_and_lose_the_race), collector_paused():
            pass
        assert gc.isenabled()
    finally:
        gc.enable()


def test_a_collector_that_the_user_turned_off_stays_off(prefix):
    gc.disable()
    try:
        Checkpoint(n=1).read(Checkpoint(n=2).write(prefix))
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_walk_has_its_collector_on(prefix):
    program = f"""
import gc, os, threading, checkpoint, trackable
inside, forked = threading.Event(), threading.Event()
class Slow(trackable.Trackable):
    def _trackable_children(self):
        inside.set()
        forked.wait()
        return {{}}
saving = threading.Thread(target=checkpoint.Checkpoint(m=Slow()).write, args=[{prefix!r}])
saving.start()
inside.wait()
if os.fork() == 0:
    os._exit(gc.isenabled())
print(gc.isenabled(), os.waitstatus_to_exitcode(os.wait()[1]))
forked.set()
"""
    assert python("-c", program).stdout == "False 1\n"
