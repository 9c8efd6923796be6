"""Cached files are read through a mapping, which must never cost the process its life."""

import os
import subprocess
import sys

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointOptions
from checkpoint.formats.common import checksum, transfer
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
    return start_waiting(path, f"import os; os.truncate({path!r}, 0)")


def start_waiting(path, program):
    writer = subprocess.Popen([sys.executable, "-c", program])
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


@pytest.mark.parametrize("cold", [False, True])
def test_a_file_that_nobody_wrote_to_is_checksummed_once(prefix, data, monkeypatch, cold):
    sizes = []

    def counting(part, crc):
        sizes.append(len(part))
        return checksum.crc32c(part, crc)

    scheme = checksum.MASKED._replace(update=counting)
    monkeypatch.setattr(transfer.Transfer.__init__, "__defaults__", (scheme,))
    if cold:
        LocalStorage().open(data).drop_from_cache()
    root = Checkpoint(w=np.zeros_like(VALUES))
    root.read(prefix)
    assert np.array_equal(root.w, VALUES) and 1 <= sum(sizes) / VALUES.nbytes < 1.5


def test_a_write_between_the_two_passes_is_still_noticed(prefix, data):
    program = f"f = open({data!r}, 'r+b'); f.seek({VALUES.nbytes - 8}); f.write(b'x'); f.close()"
    writers = []

    def progress(done, total):
        if done > total * 0.51 and not writers:
            writers.append(start_waiting(data, program))
        elif done > total * 0.51:
            writers[0].wait(20)

    with pytest.raises(checkpoint.CorruptCheckpointError, match="fails its checksum"):
        Checkpoint(w=np.zeros_like(VALUES)).read(
            prefix, CheckpointOptions(progress=progress, threads=1)
        )
