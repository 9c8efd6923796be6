import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoint.api.session import session_of
from checkpoint.tensor import dtypes
from trackable import Optimizer, Trackable, Variable

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
SEP = re.escape(os.sep)  # For patterns.
NUMERIC = [d for d in dtypes.ALL if d.size and not d.is_quantized]
CORPUS = Path(os.environ["CHECKPOINT_CORPUS"]) if os.environ.get("CHECKPOINT_CORPUS") else None
# With this, the slowest sweeps take a fixed sample of their cases.
QUICK = bool(os.environ.get("CHECKPOINT_QUICK"))
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
needs_thread_signals = pytest.mark.skipif(os.name == "nt", reason="sends a signal to a thread")


class Node(Trackable):
    def __init__(self, **children):
        for name, child in children.items():
            setattr(self, name, child)


def dense(fill, n=3, m=2):
    return Node(
        kernel=Variable(np.full((n, m), fill, np.float32), name="kernel"),
        bias=Variable(np.full(m, -fill, np.float32), name="bias"),
    )


def adam_for(*variables, fill=0):
    optimizer = Optimizer()
    for i, variable in enumerate(variables):
        optimizer.add_slot(variable, "m", fill * (i + 1))
        optimizer.add_slot(variable, "v", fill * (i + 1) * 10)
    return optimizer


def random_array(rng, dtype, shape):
    """Random bit patterns, NaNs included, or random strings."""
    dtype = dtypes.find_dtype(dtype)
    count = int(np.prod(shape, dtype=int))
    if dtype is dtypes.STRING:
        strings = [rng.bytes(rng.choice([0, 1, 5, 130])) for _ in range(count)]
        return np.fromiter(strings, object, count).reshape(shape)
    bits = {"bool": 1, "int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}
    raw = rng.integers(0, 2 ** bits.get(dtype.name, 8), count * dtype.size, np.uint8)
    return raw.view(dtype.dtype).reshape(shape)


def bits(array):
    """Dtype, shape and exact content."""
    array = np.asarray(array, object) if isinstance(array, bytes) else np.asarray(array)
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def files(prefix):
    """The content of each file of a checkpoint, by suffix."""
    prefix = Path(prefix)
    found = [p for p in prefix.parent.iterdir() if p.name.startswith(prefix.name + ".")]
    return {p.name.removeprefix(prefix.name): p.read_bytes() for p in found}


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def damage(prefix, key):
    from checkpoint.opening.opener import open_source

    with open_source(prefix) as bundle:
        entry = bundle.tensors[key]
        flip(bundle.data_path(entry.shard), entry.offset + entry.size - 1)


def damage_file(path, key):
    """Flip a bit of a tensor in a torch or safetensors file."""
    from checkpoint.opening.opener import open_source

    with open_source(path) as source:
        extent = source.extent(key)
    flip(extent.file.path, extent.offset)


def open_files(folder):
    """The files under `folder` that this process has open."""
    if sys.platform == "win32":
        paths = map(_path_on_windows, range(3, 1024))
        return [path for path in paths if path.startswith(str(folder))]
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc")
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    return [link for link in links if link.startswith(str(folder))]


def _path_on_windows(descriptor):
    import ctypes
    import msvcrt

    name = ctypes.create_unicode_buffer(1024)
    with contextlib.suppress(OSError):
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        if ctypes.windll.kernel32.GetFileType(handle) == 1:  # A file, and no pipe.
            ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, name, len(name), 0)
    return name.value.removeprefix("\\\\?\\")


def symlink(link, target):
    """Windows lets only some users make links, and Wine 8 only pretends to."""
    with contextlib.suppress(*[OSError] * (sys.platform == "win32")):
        link.symlink_to(target)
    if not link.is_symlink():
        pytest.skip("needs symbolic links")


def python(*args, check=True, **kwargs):
    """Run a new interpreter that can import this checkout."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": paths, **kwargs.pop("env", {})}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300, **kwargs)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def corpus(*kinds):
    """Parametrize over the corpus folders whose names begin with one of `kinds`."""
    folders = sorted(p.parent for p in CORPUS.glob("*/expected.json")) if CORPUS else []
    chosen = [folder for folder in folders if folder.name.startswith(kinds or "")]
    assert chosen or not CORPUS, f"CHECKPOINT_CORPUS has no {kinds}"
    return pytest.mark.parametrize("folder", chosen, ids=[folder.name for folder in chosen])


def expected_of(folder):
    expected = json.loads((folder / "expected.json").read_text())
    return str(folder / expected["prefix"]), expected


def digest(value):
    dtype, _, content = bits(value)
    if dtype == np.dtype(object):
        strings = np.asarray(value, object).reshape(-1)
        content = b"".join(len(s).to_bytes(8, "little") + s for s in strings)
    return hashlib.sha256(content).hexdigest()


def continuing(manager):
    """Make a manager the heir of its folder's saves, as a resume would, but change no value."""
    first = f"{manager._run.rotation.folder}/{manager._run.series}-0"
    session_of(manager.checkpoint).restored_paths.add(first)
    return manager
