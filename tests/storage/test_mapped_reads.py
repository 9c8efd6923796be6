"""Cached files are read through a mapping, which must never cost the process its life."""

import os
import subprocess
import sys

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointOptions
from checkpoint.storage import LocalStorage

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps files")
VALUES = np.arange(10**7)


@pytest.fixture
def data(prefix, tmp_path):
    kind = subprocess.check_output(["stat", "-f", "-c%T", tmp_path], text=True).strip()
    if kind not in ("ext2/ext3", "xfs", "btrfs", "tmpfs"):
        pytest.skip(f"leases are not tested on {kind}")
    return Checkpoint(w=VALUES).write(prefix) + ".data-00000-of-00001"


def start_truncating(path):
    """Return a process that is now waiting for our lease, in order to empty the file."""
    writer = subprocess.Popen([sys.executable, "-c", f"import os; os.truncate({path!r}, 0)"])
    while writer.poll() is None:
        with open("/proc/locks") as locks:
            if any("BREAKING" in line and f":{os.stat(path).st_ino} " in line for line in locks):
                return writer
    raise AssertionError("the writer did not have to wait")


def test_a_writer_waits_for_the_range_in_use_and_no_longer(data):
    file = LocalStorage().open(data)
    cache = file.cache()
    with cache.view(0, 1 << 22) as view:
        writer = start_truncating(data)
        assert view == VALUES.tobytes()[: 1 << 22]
    with cache.view(1 << 22, 1 << 22) as view:
        assert view is None
    assert writer.wait(20) == 0


def test_a_file_that_is_emptied_during_a_restore_is_an_error(prefix, data):
    writers = []

    def progress(done, total):
        if done > 1 << 22 and not writers:
            writers.append(start_truncating(data))

    options = CheckpointOptions(progress=progress, threads=1)
    with pytest.raises(checkpoint.CorruptCheckpointError, match="cut short"):
        Checkpoint(w=np.zeros_like(VALUES)).read(prefix, options)
    assert writers[0].wait(20) == 0


@pytest.mark.parametrize("evicted", [(0, 0), (1 << 21, 1 << 23), (1 << 25, 0)])
def test_any_part_may_have_left_the_cache(prefix, data, evicted):
    with open(data, "rb") as file:
        os.posix_fadvise(file.fileno(), *evicted, os.POSIX_FADV_DONTNEED)
    root, before = Checkpoint(w=np.zeros_like(VALUES)), len(os.listdir("/proc/self/fd"))
    root.read(prefix, CheckpointOptions(verify_first=False))
    assert np.array_equal(root.w, VALUES) and len(os.listdir("/proc/self/fd")) <= before
