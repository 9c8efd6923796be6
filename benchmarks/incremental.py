"""Saves that share what did not change, beside those that write everything."""

import collections
import shutil
import tempfile
from pathlib import Path

from benchmarks import contenders, measure, workloads
from checkpoint import CheckpointOptions


class Run:
    """A series of saves, of which the last few are kept. `changing` picks the arrays that train."""

    def __init__(self, layers, changing, kept=1, **options):
        self.kept = kept
        self.ours, self.options = contenders.Ours(layers), CheckpointOptions(**options)
        self.changing, self.size = changing(self.ours.values()), workloads.size(layers)
        self.folder, self.count, self.added = Path(tempfile.mkdtemp()), 0, 0
        self.step()

    def step(self):
        for array in self.changing:
            array += 1
        self.count += 1
        prefix = self.folder / f"c-{self.count}"
        duration = measure.timed_save(
            lambda _: self.ours.root.write(prefix, self.options), self.folder, self.size
        )
        new = [path.stat() for path in self.folder.glob(f"{prefix.name}.data-*")]
        self.added = sum(each.st_size for each in new if each.st_nlink == 1)
        for path in self.folder.glob(f"c-{self.count - self.kept}.*"):
            path.unlink()
        return duration


def one_percent(arrays):
    return [each for each in arrays if each.shape == (768, 768)][:2]


def incremental(results, rounds):
    layers, samples = workloads.arrays(workloads.gpt2_shapes()), collections.defaultdict(list)
    peer = contenders.SafetensorsTorch(layers)

    def their_step():
        with tempfile.TemporaryDirectory() as folder:
            return measure.timed_save(peer.save_synced, folder, workloads.size(layers))

    runs = {"little": Run(layers, one_percent, kept=10, incremental=True)}
    runs["only one"] = Run(layers, one_percent, incremental=True)
    for durable in True, False:
        runs["all", durable] = Run(layers, list, incremental=True, durable=durable)
        runs["plain", durable] = Run(layers, list, durable=durable)
    steps = {name: run.step for name, run in runs.items()} | {"peer": their_step}
    for counts, name in measure.in_rotation(steps, max(rounds, 10)):
        samples[name if counts else (name, "second")].append(steps[name]())
    for run in runs.values():
        shutil.rmtree(run.folder)
    times, little = measure.medians(samples), runs["little"]
    label = "An incremental save with 1% changed / safetensors' save with fsync"
    results.at_most(label, times["little"] / times["peer"], 0.25, shown=True)
    results.note("The same for the second save", times["little", "second"] / times["peer"])
    results.note(
        "One that reads the shared data back, once in as many saves as are kept / the same",
        times["only one"] / times["peer"],
        shown=True,
    )
    changed = sum(each.nbytes for each in little.changing)
    results.at_most("Bytes that it adds / bytes that changed", little.added / changed, 1.1, True)
    for durable, ending in (True, ""), (False, ", without fsync"):
        ratio = times["all", durable] / times["plain", durable]
        label = f"An incremental save with everything changed / a plain save{ending}"
        results.at_most(label, ratio, 1.3, shown=durable)
