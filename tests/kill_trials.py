"""Kill writers at random moments: `python -m tests.kill_trials [KILLS] [FOLDER]`.

After each SIGKILL the checkpoint must be whole, and no older than the last save that returned.
"""

import os
import random
import signal
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from checkpoint import Checkpoint, CheckpointError, CheckpointManager, CheckpointOptions, save
from tests.helpers import continuing


def model(version):
    return Checkpoint(**{name: np.full(100_000, version, np.int64) for name in "abc"})


def restored_version(path):
    root = model(-1)
    root.read(path, on_unused="ignore")
    [version] = np.unique([root.a, root.b, root.c]).tolist()
    return version


def overwrite(folder, version):
    limit = 900_000 if version % 5 < 2 else None  # 1 to 1, 1 to 3, 3 to 3 and 3 to 1 shards.
    model(version).write(folder / "c", CheckpointOptions(max_shard_size=limit))


def manage(folder, version):
    manager = continuing(CheckpointManager(model(version), folder, max_to_keep=2))
    manager.save(version, options=CheckpointOptions(enable_async=version % 2 == 1))
    manager.sync()


def save_file(folder, version):
    format = ["torch", "safetensors", "npz", "torch", "safetensors", "objects"][version % 6]
    arrays = {name: getattr(model(version), name) for name in "abc"}
    save(arrays | {"version": version}, folder / "c", format=format)


WRITERS = {
    "overwrite": (overwrite, lambda folder: folder / "c"),
    "manager": (manage, Path),
    "file": (save_file, lambda folder: folder / "c"),
}


def kill_one(write, folder, version, delay):
    """Return the last version whose save returned."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            while True:
                write(folder, version := version + 1)
                os.write(writing, struct.pack("q", version))
        finally:
            os._exit(1)
    os.close(writing)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL, "the writer failed by itself"
    with open(reading, "rb") as pipe:
        done = pipe.read()
    return struct.unpack("q", done[-8:])[0] if done else version


def main(kills, base):
    rng, lost, mid_save = random.Random(0), 0, 0
    for name, (write, path_in) in WRITERS.items():
        folder, version = Path(base) / name, 0
        start = time.monotonic()
        write(folder, version)
        duration = time.monotonic() - start
        for _ in range(kills // len(WRITERS)):
            promised = kill_one(write, folder, version, rng.uniform(0, 0.03 + 3 * duration))
            mid_save += any(entry.startswith(".") for entry in os.listdir(folder))
            try:
                version = restored_version(path_in(folder))
                lost += version < promised
            except (CheckpointError, ValueError):
                lost += 1
        write(folder, version + 1)
        print(f"{name}: {version} saves, leaving {sorted(os.listdir(folder))}")
    print(f"{kills} kills, {lost} lost; {mid_save} left files in staging")
    return lost


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[2] if len(sys.argv) > 2 else None) as work:
        sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1200, work) > 0)
