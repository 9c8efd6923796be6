"""`save` and `load`, beside the libraries whose formats they write."""

import collections
import functools
import gc
import tempfile

import safetensors.torch
import torch

import checkpoint
from benchmarks import contenders, measure, workloads

UNSYNCED = checkpoint.CheckpointOptions(durable=False)
SAVES = {
    "torch.save": lambda state, folder: torch.save(state, f"{folder}/m.pt"),
    "ours as .pt": lambda state, folder: checkpoint.save(state, f"{folder}/m.pt", UNSYNCED),
    "save_file": lambda state, folder: safetensors.torch.save_file(state, f"{folder}/m"),
    "ours as .safetensors": lambda state, folder: checkpoint.save(
        state, f"{folder}/m", UNSYNCED, format="safetensors"
    ),
}
LOADS = {
    "load_file": ("save_file", lambda folder: safetensors.torch.load_file(f"{folder}/m")),
    ".safetensors": ("ours as .safetensors", lambda f: checkpoint.load(f"{f}/m", mmap=True)),
    ".pt": ("ours as .pt", lambda folder: checkpoint.load(f"{folder}/m.pt", mmap=True)),
}


def state_dict(shapes):
    arrays = contenders.flat(workloads.arrays(shapes))
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def save_times(state, rounds):
    size, samples = sum(tensor.nbytes for tensor in state.values()), collections.defaultdict(list)
    for counts, name in measure.in_rotation(SAVES, rounds):
        with tempfile.TemporaryDirectory() as folder:
            save = functools.partial(SAVES[name], state)
            samples[name] += [measure.timed_save(save, folder, size)] * counts
    return measure.medians(samples)


def load_times(state, rounds):
    def sums(tensors):
        return {name: tensor.sum().item() for name, tensor in tensors.items()}

    expected, samples = sums(state), collections.defaultdict(list)
    for counts, name in measure.in_rotation(LOADS, rounds):
        (writer, load), found = LOADS[name], []
        with tempfile.TemporaryDirectory() as folder:
            SAVES[writer](state, folder)
            measure.read_through(folder)
            duration = measure.timed(lambda: found.append(sums(load(folder))))  # noqa: B023
        assert found == [expected], name
        samples[name] += [duration] * counts
    return measure.medians(samples)


def print_peak(name):
    state = state_dict(workloads.gpt2_shapes(10))
    with tempfile.TemporaryDirectory() as folder, measure.memory_peak() as peak:
        SAVES[name](state, folder)
    print(*peak)


def single_files(results, rounds):
    state = state_dict(workloads.gpt2_shapes())
    gc.freeze()
    saves, loads = save_times(state, rounds), load_times(state, rounds)
    many = save_times(state_dict(workloads.many_shapes()), rounds // 2)
    print({name: round(duration) for name, duration in (saves | loads).items()})
    for suffix, peer, limit in (".pt", "torch.save", 0.65), (".safetensors", "save_file", 0.9):
        ours = f"ours as {suffix}"
        results.at_most(f"`save` as {suffix} / `{peer}`", saves[ours] / saves[peer], limit, True)
        results.note("The same for 10,000 small tensors", many[ours] / many[peer], shown=True)
        label = "A verified, mapped `load` of it and one pass over the tensors / `load_file`"
        if peer == "save_file":
            results.at_most(label, loads[suffix] / loads["load_file"], 2.2, shown=True)
        else:  # A zip's kind of checksum is slower.
            results.note(label, loads[suffix] / loads["load_file"], shown=True)
        program = f"from benchmarks.single_files import print_peak; print_peak({ours!r})"
        peak = float(measure.run_python("-c", program))
        results.at_most(f"Extra memory for 5 GB as {suffix}, in MB", peak, 64, shown=True)
