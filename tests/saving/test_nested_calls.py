"""Saves that meet signal handlers, subclasses, forks, copies and the interpreter's exit."""

import copy
import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from checkpoint.api.session import session_of
from checkpoint.formats.bundle import commit
from checkpoint.save_util import serialize_graph_view
from checkpoint.saving.joint_save import _steps_in
from checkpoint.support.cleanup import always, guarded
from tests.helpers import VALUE, Node, needs_fork, needs_thread_signals, open_files, python
from tests.saving.test_background import ASYNC, held


def test_a_registered_saver_takes_part_in_a_background_save(prefix, tmp_path):
    class Own(Node):
        pass

    def save(trackables, file_prefix):
        checkpoint.save_tensors(file_prefix, {"own": np.arange(3)})
        return file_prefix

    checkpoint.register_checkpoint_saver(
        "Test", "own", lambda obj: isinstance(obj, Own), save, lambda **_: None
    )
    root, (release, options) = Checkpoint(own=Own(), a=np.ones(3)), held()
    root.write(prefix, options)
    release.set()
    root.sync()
    assert checkpoint.load_variable(prefix, "own").tolist() == [0, 1, 2]
    assert all(name.startswith("ckpt.") for name in os.listdir(tmp_path))


def test_a_save_that_begins_as_the_interpreter_exits_is_finished(tmp_path):
    program = """
from checkpoint.saving import background
from trackable import Trackable
begun = threading.Event()
class Slow(Trackable):
    def _serialize_to_tensors(self):
        begun.set()
        while not background._exiting:
            time.sleep(0.01)
        return {"n": numpy.ones(1)}
slow = CheckpointOptions(enable_async=True, progress=lambda *_: time.sleep(0.2))
threading.Thread(target=Checkpoint(s=Slow()).write, args=("c", slow)).start()
begun.wait()
"""
    imports = "import threading, time, numpy\nfrom checkpoint import Checkpoint, CheckpointOptions"
    python("-c", imports + program, cwd=tmp_path)
    assert checkpoint.load_variable(tmp_path / "c", "s/.ATTRIBUTES/n") == 1


def test_a_subclass_may_wait_in_sync_for_a_thread_that_saves(prefix):
    go = threading.Event()

    class Threaded(Checkpoint):
        def sync(self):
            if threading.current_thread() is not thread:
                go.set()
                thread.join(20)
                assert not thread.is_alive()
            super().sync()

    root = Threaded(n=1)
    thread = threading.Thread(target=lambda: go.wait() and root.write(prefix))
    thread.start()
    root.read(prefix).assert_consumed()


def test_waiting_for_a_save_that_waits_for_us_is_refused(tmp_path, monkeypatch):
    other, switch = Checkpoint(n=2), commit._ByRenaming._switch

    def as_a_handler_would(*arguments):
        monkeypatch.undo()
        other.write(tmp_path / "other", ASYNC)
        with pytest.raises(checkpoint.CheckpointError, match="from inside another save"):
            other.sync()
        switch(*arguments)

    monkeypatch.setattr(commit._ByRenaming, "_switch", as_a_handler_would)
    Checkpoint(n=1).write(tmp_path / "first")
    other.sync()
    saved = [checkpoint.load_variable(tmp_path / n, "n" + VALUE) for n in ("first", "other")]
    assert saved == [1, 2]


@needs_thread_signals
def test_a_handler_can_save_while_the_main_thread_only_waits(tmp_path):
    manager, (release, options) = CheckpointManager(Checkpoint(n=1), tmp_path, 5), held()

    def handler(*_):
        release.set()
        manager.save()

    manager.save(options=options)
    previous = signal.signal(signal.SIGALRM, handler)
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGALRM)).start()
    try:
        manager.sync()
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert len(manager.checkpoints) == 2


def test_a_save_that_is_not_due_does_not_wait_for_the_last(tmp_path):
    release, options = held()
    manager = CheckpointManager(
        Checkpoint(n=1), tmp_path, 5, step_counter=lambda: 1, checkpoint_interval=5, options=options
    )
    assert manager.save() and manager.save() is None and not manager.checkpoints
    release.set()
    manager.sync()


@needs_fork
def test_a_forked_childs_thread_is_not_taken_for_the_background_save(tmp_path):
    program = """
import os, threading
from checkpoint import Checkpoint, CheckpointOptions
root, release = Checkpoint(n=1), threading.Event()
root.write("parent", CheckpointOptions(enable_async=True, progress=lambda *_: release.wait(60)))
if not (child := os.fork()):
    thread = threading.Thread(target=root.write, args=("child/c",))
    thread.start()
    thread.join()
    os._exit(0)
os.waitpid(child, 0)
release.set()
"""
    python("-c", program, cwd=tmp_path)
    assert checkpoint.load_variable(tmp_path / "child/c", "n" + VALUE) == 1


def test_a_dropped_copy_frees_its_snapshot_and_no_thread_stays_listed(prefix):
    root, before = Checkpoint(a=np.ones(10)), set(threading.enumerate())
    root.sync()
    twin = copy.copy(root)
    asks = CheckpointOptions(enable_async=True, progress=lambda *_: threading.current_thread())
    twin.write(prefix, asks)
    twin.sync()
    session = weakref.ref(session_of(twin))
    del twin
    root.sync()
    assert session() is None and set(threading.enumerate()) <= before


def test_an_interrupted_read_closes_its_files_without_the_collector(prefix, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    root = Checkpoint(a=np.ones(10))
    root.write(prefix)
    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt):
            root.read(prefix, CheckpointOptions(progress=interrupt))
        assert not open_files(tmp_path)
    finally:
        gc.enable()


def test_what_a_handler_raises_during_cleanup_is_not_swallowed():
    class Preempted(Exception):
        pass

    raised = [Preempted]

    def cleanup():
        if raised:
            raise raised.pop()

    with pytest.raises(Preempted):
        guarded(lambda: always(cleanup))()


def test_the_steps_that_ranks_compare_may_be_in_plain_data():
    root = Checkpoint(
        step=np.int64(3), state={"global_step": 4, "iteration": np.int32(5), "epoch": 1}, n=2
    )
    tensors = serialize_graph_view(checkpoint.ObjectGraphView(root)).tensors
    assert _steps_in(tensors) == {"step": 3, "state/global_step": 4, "state/iteration": 5}
