"""Ctrl-C, and a second save as from a signal handler, at each line of the library in turn."""

import gc
import os
import sys
import threading
import warnings

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from checkpoint.support import workers
from tests.helpers import QUICK, continuing, open_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at Linux's descriptors")
LIBRARY = os.path.dirname(checkpoint.__file__)
BLOCKING = CheckpointOptions(durable=False, threads=2)
BACKGROUND = CheckpointOptions(durable=False, threads=2, enable_async=True)
MODES = pytest.mark.parametrize("options", [BLOCKING, BACKGROUND], ids=["blocking", "background"])


class Tracer:
    """Calls `act` when this thread comes to `place`: a line, and which visit of it."""

    def __init__(self, place=None, act=None):
        self.places, self.has_acted = {}, False
        self._place, self._act, self._visits = place, act, {}

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(LIBRARY):
            return None
        # Tracing is slow, so a tracer that knows its place watches only that file, until it acts.
        if self._place and (self.has_acted or frame.f_code.co_filename != self._place[0][0]):
            return None
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            visit = self._visits[line] = self._visits.get(line, 0) + 1
            # A `with` line is visited again before its exit, and a commit comes once for each file.
            if visit <= (8 if line[0].endswith(_RUN_FOR_EACH_FILE) else 2):
                self.places[line, visit] = None
            if (line, visit) == self._place:
                self.has_acted = True
                self._act()
        return self

    def run(self, action):
        previous = sys.gettrace()
        sys.settrace(self)
        try:
            action()
        finally:
            sys.settrace(previous)


# These hold no file, lock or thread, so a sample of their lines will do.
_ONLY_COMPUTING = (
    "/graph/",
    "/values/",
    "/protocol/",
    "/tensor/",
    "/table.py",
    "/wire.py",
    "/index.py",
    "/elements.py",
)
_RUN_FOR_EACH_FILE = ("commit.py", "rotation.py", "staging_folder.py", "locks.py", "cleanup.py")


class Run:
    """Each save is of a new version. Every other one overwrites the only checkpoint."""

    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        self.root = Checkpoint(w=np.zeros(10_000), n=0)
        self.manager = CheckpointManager(self.root, folder, 1, options=options)

    def advance(self):
        self.root.n += 1
        self.root.w[:] = self.root.n

    def save(self, number=None):
        self.manager.save(number)
        self.manager.sync()

    def resumed(self):
        root = Checkpoint(w=np.zeros(10_000), n=0)
        CheckpointManager(root, self.folder, 1).restore_or_initialize()
        assert (root.w == root.n).all()
        return root.n

    def check_nothing_is_held(self):
        assert open_files(self.folder) == [] and gc.isenabled()
        descriptor = os.open(self.folder, os.O_RDONLY)
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(descriptor)


def at_each_line(run, action, act):
    """Yield a tracer for each place that `action` passes, after a new whole save."""
    tracer = Tracer()
    for _ in range(2):  # The first time, modules are imported.
        run.save(1)
        run.advance()
        (tracer := Tracer()).run(action)
    assert len(tracer.places) > 500
    acted = []
    for number, place in enumerate(tracer.places):
        if number % 8 and any(part in place[0][0] for part in _ONLY_COMPUTING):
            continue
        if QUICK and number % 4 and not place[0][0].endswith(_RUN_FOR_EACH_FILE):
            continue
        run.save(1)
        # The note of an interrupted save stays until one of its name ends, as after a kill.
        assert len(set(os.listdir(run.folder)) - {"checkpoint.notes.json"}) == 3
        run.advance()
        yield (each := Tracer(place, act))
        acted.append(each.has_acted)
    # Threads make the path differ a little from run to run, so a few places are not met again.
    assert sum(acted) > max(100, 0.8 * len(acted))


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def tmp_path(folder_in_memory):
    return folder_in_memory


@pytest.fixture(autouse=True)
def small_jobs_get_threads(monkeypatch):
    monkeypatch.setattr(workers, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr("checkpoint.formats.common.file_writer._WINDOW", 1 << 16)


@pytest.mark.parametrize(
    ("options", "number"),
    [(BLOCKING, 1), (BLOCKING, 2), (BACKGROUND, 2)],
    ids=["overwriting", "rotating", "background"],
)
def test_ctrl_c_at_each_line_of_a_save(options, number, tmp_path):
    run = Run(tmp_path, options)
    for tracer in at_each_line(run, lambda: run.save(number), interrupt):
        try:
            tracer.run(lambda: run.save(number))
            assert not tracer.has_acted, f"swallowed at {tracer._place}"
        except KeyboardInterrupt:
            run.root.w[:] = -1  # A writer that is still running must not see this.
            run.manager.sync()
        run.check_nothing_is_held()
        assert run.resumed() in (run.root.n - 1, run.root.n), tracer._place
        run.advance()


def test_ctrl_c_at_each_line_of_a_resume(tmp_path):
    run = Run(tmp_path, BLOCKING)
    for tracer in at_each_line(run, run.manager.restore_or_initialize, interrupt):
        try:
            tracer.run(run.manager.restore_or_initialize)
            assert not tracer.has_acted, f"swallowed at {tracer._place}"
        except KeyboardInterrupt:
            pass
        if open_files(tmp_path):  # A file that was being opened goes with the traceback.
            gc.collect()
        run.check_nothing_is_held()
        run.advance()


@pytest.mark.parametrize(
    ("options", "caller"),
    [(BLOCKING, "the same manager"), (BACKGROUND, "the same manager"), (BLOCKING, "a new one")],
    ids=["blocking", "background", "by another manager"],
)
def test_a_second_save_at_each_line(options, caller, tmp_path):
    run, outcomes = Run(tmp_path, options), set()

    def save_now():
        other = Checkpoint(w=run.root.w, n=run.root.n)
        manager = (
            run.manager
            if caller == "the same manager"
            else continuing(CheckpointManager(other, tmp_path, 1))
        )
        try:
            manager.save(1, options=BLOCKING)
            outcomes.add("saved")
        except checkpoint.CheckpointError as error:
            assert "SaveOnSignal" in str(error)
            outcomes.add("refused")

    for tracer in at_each_line(run, lambda: run.save(1), save_now):
        tracer.run(lambda: run.save(1))
        run.check_nothing_is_held()
        assert run.resumed() == run.root.n, tracer._place
    assert "saved" in outcomes and ("refused" in outcomes or options is BACKGROUND)


def test_threads_take_turns(tmp_path):
    root, names, absent = Checkpoint(w=np.ones(100)), [], []
    manager = CheckpointManager(root, tmp_path / "run", None, options=BACKGROUND)

    def work(thread):
        for i in range(15):
            prefix = root.write(tmp_path / f"{thread}-{i}", BACKGROUND)
            root.sync()
            absent.extend([] if os.path.exists(prefix + ".index") else [prefix])
            names.append(manager.save())

    threads = [threading.Thread(target=work, args=[n]) for n in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    manager.sync()
    assert absent == [] and sorted(names) == sorted(manager.checkpoints) and len(set(names)) == 45


@MODES
def test_a_callback_cannot_save_the_checkpoint_that_called_it(options, prefix):
    root = Checkpoint(w=np.ones(100))
    nested = CheckpointOptions(
        enable_async=options.enable_async, progress=lambda *_: root.write(prefix)
    )
    with pytest.raises(ValueError, match="called again"), warnings.catch_warnings(action="error"):
        root.write(prefix, nested)
        root.sync()


@pytest.mark.parametrize("size", [100_000, 3 * 2**20], ids=["through a copy", "through the cache"])
@pytest.mark.parametrize("order", "CF")
def test_the_checksum_is_that_of_the_bytes_written(size, order, prefix, monkeypatch):
    array, write = np.zeros((size // 2, 2), np.float32, order), os.pwritev

    def write_between_changes(*arguments):
        array[...] += 1
        written = write(*arguments)
        array[...] += 1
        return written

    monkeypatch.setattr(os, "pwritev", write_between_changes)
    Checkpoint(w=array).write(prefix)
    assert array.min() > 0
    Checkpoint(w=np.empty_like(array)).read(prefix)
