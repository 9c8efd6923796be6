"""Saves to interrupt, and the means to stop them before each file operation."""

import contextlib
import itertools
import os
import shutil
import stat
from pathlib import Path
from unittest import mock

import numpy as np

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from tests.helpers import VALUE, continuing

OPERATIONS = ["open", "write", "pwritev", "fsync", "link", "replace", "unlink", "mkdir", "rmdir"]
if os.name == "nt":  # It has no pwritev, and a file is renamed before it is deleted.
    OPERATIONS[OPERATIONS.index("pwritev")] = "rename"
OLD, NEW = 1, 2
SIZE = 1000


@contextlib.contextmanager
def before_each_operation(callback):
    """Call `callback(name, *args)` before each file operation. If it returns True, skip that."""
    inside = []

    def wrap(name, real):
        def wrapper(*args, **kwargs):
            if not inside:
                inside.append(name)
                try:
                    if callback(name, *args) is True:
                        return None
                finally:
                    inside.pop()
            return real(*args, **kwargs)

        return wrapper

    with mock.patch.multiple(os, **{name: wrap(name, getattr(os, name)) for name in OPERATIONS}):
        yield


def model(version):
    return Checkpoint(**{name: np.full(SIZE, version, np.int64) for name in "abc"})


def options(shards):
    # Three arrays of 8,000 bytes; the object graph fits beside the last.
    return CheckpointOptions(max_shard_size=None if shards == 1 else 9000, threads=1)


def arrays(version):
    return {name + VALUE: np.full(SIZE, version, np.int64) for name in "abc"}


def version_of(values):
    """The one version that all values have. A mixture fails."""
    [version] = np.unique(np.concatenate(list(values))).tolist()
    return version


def read_version(path):
    return version_of(checkpoint.restore_tensors(path, list(arrays(0))).values())


class Scenario:
    """`save(folder, version)` writes what `path(folder)` then gives."""

    def __init__(self, name, save, path=lambda folder: f"{folder}/c", links=True):
        self.name, self._save, self.path, self._links = name, save, path, links

    def save(self, folder, version):
        refuse = mock.patch.object(os, "link", side_effect=PermissionError("no hard links"))
        with contextlib.nullcontext() if self._links else refuse:
            self._save(Path(folder), version)

    def __repr__(self):
        return self.name


def overwrite(before, after, links=True):
    def save(folder, version):
        shards = before if version == OLD else after
        model(version).write(folder / "c", options(shards))
        assert (folder / f"c.data-00000-of-{shards:05d}").exists()

    return Scenario(f"{before}-to-{after}" + "-without-links" * (not links), save, links=links)


def merge(folder, version):
    parts = [
        checkpoint.save_tensors(folder.parent / f"parts-of-{folder.name}" / str(i), dict([item]))
        for i, item in enumerate(arrays(version).items())
    ]
    checkpoint.merge_checkpoints(parts, folder / "c")


def numbered(folder, version):
    root = model(version)
    root.save_counter.assign(version - 1)
    root.save(folder / "c")


def managed(folder, version):
    continuing(CheckpointManager(model(version), folder, max_to_keep=1)).save(
        version, metric=-version
    )


SCENARIOS = [
    *(overwrite(*shards) for shards in [(1, 1), (3, 3), (1, 3), (3, 1)]),
    overwrite(1, 1, links=False),
    overwrite(3, 3, links=False),
    Scenario("named", lambda folder, n: checkpoint.save_tensors(folder / "c", arrays(n))),
    Scenario("v1", lambda folder, n: checkpoint.save_tensors(folder / "c", arrays(n), "v1")),
    Scenario("merge", merge),
    Scenario("save", numbered, checkpoint.latest_checkpoint),
    Scenario("manager", managed, checkpoint.latest_checkpoint),
]


def folders_left_by_a_kill(scenario, tmp_path):
    """Return a copy of the folder as it is before each operation of a second save, and after it."""
    live, copies = tmp_path / "live", []

    def copy(*_):
        copies.append(shutil.copytree(live, tmp_path / f"stop-{len(copies)}"))

    scenario.save(live, OLD)
    with before_each_operation(copy):
        scenario.save(live, NEW)
    copy()
    return copies


class Disk:
    """What a power cut may leave of one folder.

    A file has the content it had at its last fsync, or none. Each name refers to any of the files
    it has referred to since the folder's last fsync, whatever became of the other names.
    """

    def __init__(self, folder):
        self._folder = folder
        self._descriptors = []  # Held open, so that no inode number is used twice.
        self._history = {}
        self._content = {os.stat(p).st_ino: p.read_bytes() for p in folder.iterdir()}
        self._folder_synced()

    def _names(self):
        names = {p.name: p.stat().st_ino for p in self._folder.iterdir() if p.is_file()}
        for name, inode in names.items():
            if inode not in self._history.get(name, ()):
                self._descriptors.append(os.open(self._folder / name, os.O_RDONLY))
        return names

    def _folder_synced(self):
        self._history = {name: {inode} for name, inode in self._names().items()}

    def sync(self, descriptor):
        status = os.fstat(descriptor)
        if status.st_ino == self._folder.stat().st_ino:
            self._folder_synced()
        elif stat.S_ISREG(status.st_mode):
            self._descriptors.append(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY))
            self._content[status.st_ino] = Path(f"/proc/self/fd/{descriptor}").read_bytes()

    def outcomes(self):
        names = self._names()
        for name in {*names, *self._history}:
            self._history.setdefault(name, {None}).add(names.get(name))
        for inodes in itertools.product(*self._history.values()):
            chosen = zip(self._history, inodes, strict=True)
            yield frozenset((name, self._content.get(i, b"")) for name, i in chosen if i)

    def close(self):
        for descriptor in self._descriptors:
            os.close(descriptor)
