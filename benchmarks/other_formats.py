"""Reading the files of torch and safetensors, beside their own libraries."""

import tempfile

import numpy as np
import torch

from benchmarks import contenders, measure, workloads
from checkpoint import Checkpoint


def read_by_us(peer):
    class Reader(peer):
        name = f"ours, from {peer.name}"

        def __init__(self, layers):
            super().__init__(layers)
            self.root = Checkpoint(self.live)

        def restore(self, folder):
            self.root.read(f"{folder}/c")

    return Reader


def other_formats(results, rounds):
    layers = workloads.arrays(workloads.gpt2_shapes())
    for peer, label, limit in (
        (contenders.SafetensorsTorch, "a safetensors file / safetensors", 1.1),
        (contenders.TorchSave, "a torch file, with its CRCs / `torch.load(mmap=True)`", 2),
    ):
        ours = read_by_us(peer)
        times = measure.race({kind.name: (kind(layers), layers) for kind in (ours, peer)}, rounds)
        ratio = times[ours.name, "restore"] / times[peer.name, "restore"]
        results.at_most(f"Large restore from {label}", ratio, limit)
    with tempfile.TemporaryDirectory() as folder:
        arrays = contenders.flat(layers * 10)
        largest = max(array.nbytes for array in arrays.values()) / 1e6
        torch.save(
            {name: torch.from_numpy(np.copy(a)) for name, a in arrays.items()}, f"{folder}/c"
        )
        command = "-m", "checkpoint.cli"
        times = measure.commands({"ls": (*command, "ls", f"{folder}/c")}, 3 * rounds)
        results.at_most(
            "`ckpt ls` of a 5 GB torch file / `import numpy`", times["ls"] / times["numpy"], 4
        )
        peak = measure.process_peak(*command, "convert", f"{folder}/c", f"{folder}/ours")
        results.at_most("Whole process in MB, converting that file", peak, round(largest + 300))
