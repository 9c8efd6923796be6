import copy
import os
import signal
import threading
import tracemalloc

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from tests.api.test_named_tensors import Partitioned
from tests.graph.test_serialization import Text
from tests.helpers import VALUE, adam_for, dense, files, needs_fork, needs_thread_signals, python
from trackable import SaveSpec, Trackable

ASYNC = CheckpointOptions(enable_async=True)


def held():
    """Options whose write stops before its commit until the event is set."""
    release = threading.Event()
    return release, CheckpointOptions(enable_async=True, progress=lambda *_: release.wait(60))


class Computed(Trackable):
    n = 1

    def _serialize_to_tensors(self):
        return {"n": SaveSpec(lambda: np.array(self.n), dtype=np.int64)}


def test_the_file_is_the_state_at_the_call(tmp_path, monkeypatch):
    layer = dense(1)
    root = Checkpoint(
        layer=layer,
        opt=adam_for(layer.bias, fill=1),
        big=np.random.default_rng(0).random((1500, 1500)).T,
        text=Text("a"),
        lazy=Computed(),
        parts=Partitioned(1, (0, 1), (1, 4)),
        history=[1],
    )
    blocking = root.write(tmp_path / "blocking")
    monkeypatch.chdir(tmp_path)
    gate = threading.Event()
    real = checkpoint.saving.save_plan.write_bundle
    monkeypatch.setattr(
        checkpoint.saving.save_plan, "write_bundle", lambda *a: gate.wait(60) and real(*a)
    )
    root.write("background", ASYNC)
    layer.kernel *= 0
    root.big[:] = root.lazy.n = 0
    root.text.text = "b"
    root.history.append(2)
    monkeypatch.chdir(tmp_path.parent)
    gate.set()
    root.sync()
    assert files(tmp_path / "background") == files(blocking)


def test_one_snapshot_is_held_and_reused(prefix):
    root = Checkpoint(a=np.zeros(10**7, np.uint8))
    # On Windows each thread that writes has a buffer of its own.
    options = ASYNC if os.name != "nt" else CheckpointOptions(enable_async=True, threads=1)
    tracemalloc.start()
    for n in range(1, 5):
        root.a[:] = n
        root.write(prefix, options)
    root.sync()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 10**7 < peak < 1.5 * 10**7
    assert checkpoint.load_variable(prefix, "a" + VALUE).min() == 4


@pytest.mark.parametrize("call", ["sync", "write", "save", "read"])
def test_a_failure_is_raised_once_by_the_next_call(call, prefix, tmp_path):
    (tmp_path / "file").touch()
    root = Checkpoint(n=1)
    root.write(tmp_path / "file" / "c", ASYNC)
    with pytest.raises(checkpoint.StorageError, match="file is not a folder"):
        getattr(root, call)(*[prefix][: call != "sync"])
    assert root.save(prefix, ASYNC) == prefix + "-1"
    copy.deepcopy(root).sync()
    root.restore(tmp_path).assert_consumed()


def test_the_interpreter_waits_and_reports_a_failure(tmp_path):
    program = """
import atexit, time, numpy
from checkpoint import *
slow = CheckpointOptions(enable_async=True, progress=lambda *_: time.sleep(0.1))
Checkpoint(a=numpy.ones(10**6)).write("dropped", slow)
open("file", "w").close()
Checkpoint(a=1).write("file/c", slow)
atexit.register(Checkpoint(a=numpy.ones(10**6)).write, "late", slow)
"""
    ended = python("-c", program, cwd=tmp_path, check=False)
    assert "A background save failed: cannot write" in ended.stderr and ended.returncode == 1
    assert all(
        checkpoint.load_variable(tmp_path / n, "a" + VALUE).all() for n in ("dropped", "late")
    )


FAILING = """
import atexit, contextlib, multiprocessing, sys
from checkpoint import *
def save(then=lambda root: None):
    root = Checkpoint(a=1)
    root.write("file/c", CheckpointOptions(enable_async=True))
    then(root)
def handle(root):
    with contextlib.suppress(StorageError):
        root.sync()
def in_child(method, *arguments):
    child = multiprocessing.get_context(method).Process(target=save, args=arguments)
    child.start()
    child.join()
    sys.exit(40 + child.exitcode)
if __name__ == "__main__":
    atexit.register(print, "the exit hook ran")
    log = open("log", "w")
    log.write("never flushed by the program")
    %s
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("save()", 1),
        ("save(); sys.exit(0)", 1),
        ("save(handle)", 0),
        pytest.param("in_child('fork')", 41, marks=needs_fork),
        ("in_child('spawn')", 41),
        pytest.param("in_child('fork', handle)", 40, marks=needs_fork),
    ],
)
def test_a_failure_that_no_call_raised_fails_the_program(ending, status, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "train.py").write_text(FAILING % ending)
    ended = python("train.py", cwd=tmp_path, check=False)
    assert (ended.returncode, ended.stdout) == (status, "the exit hook ran\n"), ended.stderr
    assert ("save of file/c failed" in ended.stderr) == (status in (1, 41))
    assert (tmp_path / "log").read_text() == "never flushed by the program"


def test_retention_waits_for_the_commit(tmp_path):
    manager = CheckpointManager(Checkpoint(n=1), tmp_path, max_to_keep=1)
    first = manager.save()
    release, options = held()
    second = manager.save(options=options)
    assert manager.checkpoints == [first] and os.path.exists(first + ".index")
    release.set()
    manager.sync()
    assert manager.checkpoints == [second] and len(os.listdir(tmp_path)) == 4


@needs_thread_signals
def test_sync_still_waits_after_ctrl_c(prefix):
    root, (release, options) = Checkpoint(n=1), held()
    root.write(prefix, options)
    main = threading.main_thread().ident
    threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGALRM)).start()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        root.sync()
    signal.signal(signal.SIGALRM, previous)
    threading.Timer(0.1, release.set).start()
    root.sync()
    assert os.path.exists(prefix + ".index")
