"""The measurements. Each returns medians in milliseconds, or megabytes."""

import collections
import contextlib
import functools
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import checkpoint
from benchmarks import contenders, workloads
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions

COLD = "restore, cold disk"
RESTORES = {"restore": "restore", "restore, one pass": "restore_in_one_pass"}


def timed(action, *args):
    gc.collect()
    os.sync()  # Nobody pays for another's unwritten pages or deleted files.
    start = time.perf_counter()
    action(*args)
    return (time.perf_counter() - start) * 1000


def warm(folder, size):
    """A virtual machine hands idle memory back to its host, and whoever needs it next pays up to
    several times the cost of a save. So each save follows a throwaway file of its size.
    """
    with open(f"{folder}/warm", "wb") as file:
        block = bytes(1 << 23)
        for _ in range(size // len(block) * 5 // 4):
            file.write(block)
    os.remove(f"{folder}/warm")


def timed_save(save, folder, size):
    warm(folder, size)
    return timed(save, folder)


def read_through(folder):
    """A virtual machine may evict cached pages that have been idle for a few seconds."""
    os.sync()
    buffer = bytearray(1 << 23)
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def medians(samples):
    return {key: statistics.median(values) for key, values in samples.items()}


def drop_from_cache(folder):
    os.sync()
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_rotation(items, rounds):
    """Yield whether a turn counts, and whose it is. The first round only warms up."""
    items = list(items)
    for number in range(rounds + 1):
        start = number % len(items)
        yield from ((number > 0, each) for each in items[start:] + items[:start])


def timed_restore(contender, method, folder, layers, prepare=read_through):
    contender.clear()
    prepare(folder)
    duration = timed(getattr(contender, method), folder)
    pairs = zip(contender.values(), contenders.flat(layers).values(), strict=True)
    assert all(np.array_equal(*pair) for pair in pairs), (contender.name, method)
    return duration


def one_round(contender, layers, restores):
    size = workloads.size(layers)
    with tempfile.TemporaryDirectory() as folder:
        times = {"save with fsync": timed_save(contender.save_synced, folder, size)}
    if not hasattr(contender, "save"):
        return times
    with tempfile.TemporaryDirectory() as folder:
        times["save"] = timed_save(contender.save, folder, size)
        for operation, method in RESTORES.items() if restores else ():
            if hasattr(contender, method):
                times[operation] = timed_restore(contender, method, folder, layers)
    return times


def race(entries, rounds, restores=True):
    """Time each of `entries`, which is {label: (contender, layers)}."""
    samples = collections.defaultdict(list)
    gc.freeze()  # Nobody pays for the collector scanning the other libraries' objects.
    for counts, label in in_rotation(entries, rounds):
        times = one_round(*entries[label], restores)
        for operation, duration in times.items() if counts else ():
            samples[label, operation].append(duration)
    return medians(samples)


def large_restores(racers, rounds):
    """Have each contender save, and time the restores in a process that never does."""
    with tempfile.TemporaryDirectory() as folder:
        for contender in racers:
            os.mkdir(own := f"{folder}/{type(contender).__name__}")
            contender.save(own)
        program = f"from benchmarks.measure import print_restores as p; p({folder!r}, {rounds})"
        rows = json.loads(run_python("-c", program).splitlines()[-1])
    return {(name, operation): duration for name, operation, duration in rows}


def print_restores(folder, rounds):
    layers, samples = workloads.arrays(workloads.gpt2_shapes()), collections.defaultdict(list)
    racers = {kind: getattr(contenders, kind)(layers) for kind in sorted(os.listdir(folder))}
    ways = [(*item, read_through) for item in RESTORES.items()]
    gc.freeze()
    # Reading from the disk leaves other pages in the cache than a save does, so it comes last.
    for some in ways, [(COLD, "restore", drop_from_cache)]:
        for counts, kind in in_rotation(racers, rounds):
            for operation, method, prepare in some:
                if hasattr(contender := racers[kind], method):
                    taken = timed_restore(contender, method, f"{folder}/{kind}", layers, prepare)
                    samples[contender.name, operation] += [taken] * counts
    print(json.dumps([[*key, value] for key, value in medians(samples).items()]))


def first_saves(kinds, layers, rounds):
    """The first save of new objects, which no library has cached anything for."""
    samples = collections.defaultdict(list)
    for _ in range(rounds):
        for kind in kinds:
            with tempfile.TemporaryDirectory() as folder:
                samples[kind.name, "first save"].append(timed(kind(layers).save, folder))
    return medians(samples)


def background(rounds):
    """Each of three new processes gives one first save, and `rounds` later ones."""
    program = f"from benchmarks.measure import print_background as p; p({rounds})"
    runs = [json.loads(run_python("-c", program)) for _ in range(3)]
    return medians({key: [run[key] for run in runs] for key in runs[0]})


def print_background(rounds):
    layers = workloads.arrays(workloads.gpt2_shapes())
    root, samples = workloads.our_checkpoint(layers), collections.defaultdict(list)
    pairs = [(array.copy(), array) for array in contenders.flat(layers).values()]
    with tempfile.TemporaryDirectory() as folder:
        for round_number in range(rounds + 1):
            blocked = timed(root.write, f"{folder}/c", CheckpointOptions(enable_async=True))
            root.sync()
            samples["blocked" if round_number else "blocked at first"].append(blocked)
            samples["copy"].append(timed(lambda: [np.copyto(*pair) for pair in pairs]))
    print(json.dumps(medians(samples)))


def start_up(rounds):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save_tensors(f"{folder}/c", {"w": np.ones(9, np.float32)})
        read = f".load_variable('{folder}/c', 'w')"
        theirs = commands({"TensorFlow": ("-c", "import tensorflow; tensorflow.train" + read)}, 1)
        return theirs | commands({"ours": ("-c", "import checkpoint; checkpoint" + read)}, rounds)


def commands(arguments, rounds):
    """Time new interpreters in turn, beside one that only imports numpy."""
    samples = collections.defaultdict(list)
    for round_number in range(rounds + 1):
        for name, each in {"numpy": ("-c", "import numpy"), **arguments}.items():
            start = time.perf_counter()
            run_python(*each)
            samples[name] += [(time.perf_counter() - start) * 1000] if round_number else []
    return medians(samples)


def process_peak(*args):
    """The peak resident megabytes of a new interpreter, started from one that is small itself."""
    program = (
        "import resource, subprocess, sys; "
        "subprocess.run([sys.executable, *sys.argv[1:]], check=True, capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(run_python("-c", program, *args)) * 1024e-6


def analysis(counts):
    """Plan a conversion that renames, transposes and casts every tensor."""
    recipe = (
        checkpoint.analysis.Recipe().rename("layer_{n}/w", "b/{n}/k").transpose("b").cast("b", "f2")
    )
    times = {}
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            tensors = dict.fromkeys((f"layer_{i}/w" for i in range(count)), np.ones((2, 3), "f4"))
            source = checkpoint.save_tensors(f"{folder}/c", tensors)
            plan = functools.partial(
                checkpoint.convert, source, source, recipe=recipe, dry_run=True
            )
            times[count] = statistics.median(timed(plan) for _ in range(3 if count < 10**5 else 1))
    return times


def run_python(*args):
    env = {name: v for name, v in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, check=True, capture_output=True, text=True, env=env).stdout


def extra_memory(copies, order):
    """In a new process: the peak beyond the model, of a save and of a restore."""
    program = f"from benchmarks.measure import print_peaks; print_peaks({copies}, {order!r})"
    return max(map(float, run_python("-c", program).split()))


def print_peaks(copies, order):
    layers = workloads.arrays(workloads.gpt2_shapes(copies), order)
    root = workloads.our_checkpoint(layers, wrap=lambda array: array)
    with tempfile.TemporaryDirectory() as folder:
        with memory_peak() as peak:
            root.write(f"{folder}/c")
            root.read(f"{folder}/c")
        print(*peak)


@contextlib.contextmanager
def memory_peak():
    """Yields a list that gets the megabytes by which resident memory rose, at its peak."""

    def status(field):
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) for line in file if line.startswith(field)) * 1024e-6

    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the peak.
    result, before = [], status("VmRSS")
    yield result
    result.append(status("VmHWM") - before)


def saves_of_a_long_run(metric):
    """Return the times of a manager's 50th and 2,000th saves, each as the median of 20."""
    with tempfile.TemporaryDirectory() as folder:
        options = CheckpointOptions(durable=False)
        manager = CheckpointManager(Checkpoint(w=np.ones(10)), folder, None, options=options)
        times = []
        for _ in range(2010):
            start = time.perf_counter()
            manager.save(metric=metric)
            times.append(time.perf_counter() - start)
    return [statistics.median(times[number - 10 : number + 10]) for number in (50, 2000)]
