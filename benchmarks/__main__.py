"""Run the benchmarks. With --docs, run those of docs/performance.md and update that page."""

import argparse
import gc
import json
import os
import tempfile

from benchmarks.single_files import single_files

os.environ.update(JAX_PLATFORMS="cpu", AWS_EC2_METADATA_DISABLED="true", TF_CPP_MIN_LOG_LEVEL="3")

from benchmarks import contenders, measure, ranks, report, workloads
from benchmarks.contenders import Orbax, Ours, Plain, SafetensorsNumpy, SafetensorsTorch, TensorFlow
from benchmarks.incremental import incremental
from benchmarks.managed import finiteness
from benchmarks.many_parameters import many_parameters
from benchmarks.other_formats import other_formats
from benchmarks.store import store
from benchmarks.trainers import trainers
from benchmarks.zero_folder import zero_folder
from checkpoint import CheckpointOptions
from tests.interop.launching import launch

PEERS = [TensorFlow, SafetensorsNumpy, SafetensorsTorch, contenders.TorchSave, Orbax, Plain]
OPERATIONS = ["save", "save with fsync", "restore"]
ONE_PASS = "restore, one pass"


def entries(layers, *kinds, suffix=""):
    return {kind.name + suffix: (kind(layers), layers) for kind in kinds}


def large(results, rounds):
    layers = workloads.arrays(workloads.gpt2_shapes())
    disk = contenders.DiskAlone(workloads.size(layers))
    racers = entries(layers, Ours, *PEERS)
    times = measure.race(racers | {disk.name: (disk, layers)}, rounds, restores=False)
    times |= measure.large_restores([contender for contender, _ in racers.values()], rounds)
    results.large, floor = times, times.pop((disk.name, "save with fsync"))

    def safetensors(operation):
        return min(times[kind.name, operation] for kind in (SafetensorsNumpy, SafetensorsTorch))

    for operation in OPERATIONS[:2]:
        results.at_most(
            f"Large {operation} / safetensors",
            times["ours", operation] / safetensors(operation),
            0.8,
        )
    results.note(
        f"The same for the disk alone, {floor:.0f} ms", floor / safetensors("save with fsync")
    )
    for operation, limit in ("restore", 1.5), (measure.COLD, 0.9):
        ratio = times["ours", operation] / safetensors(operation)
        results.at_most(f"Large {operation} / safetensors", ratio, limit)
    results.at_most(
        "Large restore / TensorFlow", times["ours", "restore"] / times["TensorFlow", "restore"], 0.6
    )
    results.at_most(
        "Large restore in one pass / safetensors",
        times["ours", ONE_PASS] / safetensors("restore"),
        1.3,
    )


def in_torch(results, rounds):
    layers = workloads.arrays(workloads.gpt2_shapes())
    racers = entries(layers, Ours, contenders.OursInTorch)
    times = measure.race(racers, rounds)
    for operation in "save", "restore":
        ratio = times[contenders.OursInTorch.name, operation] / times["ours", operation]
        results.at_most(f"Large in torch tensors / in numpy, {operation}", ratio, 1.1)


def background(results, rounds):
    times = measure.background(3)
    label = "The pause for a background save / one copy in memory"
    results.at_most(label, times["blocked"] / times["copy"], 1.3, shown=True)
    first = times["blocked at first"] / times["copy"]
    results.note("The same for the first one, which allocates", first, shown=True)


def many(results, rounds):
    layers = workloads.arrays(workloads.many_shapes())
    peers = [kind for kind in PEERS if kind is not Orbax]
    racers = entries(layers, Ours, *peers) | entries(layers[:250], Orbax, suffix=" (a tenth)")
    results.many = times = measure.race(racers, rounds // 2)
    times |= measure.first_saves([Ours, TensorFlow], layers, 3)
    for operation, label in ("first save",) * 2, ("save", "later saves"), ("restore",) * 2:
        ratio = times["TensorFlow", operation] / times["ours", operation]
        results.at_least(f"Many: TensorFlow / ours, {label}", ratio, 20)
    for operation, limit in ("save", 0.9), ("restore", 2):
        ratio = times["ours", operation] / times[SafetensorsNumpy.name, operation]
        results.at_most(f"Many: {operation} / `safetensors.numpy`", ratio, limit)


def grown(results, label, small, big, rounds, against_plain=False):
    """Compare time per byte, or time relative to plain I/O."""
    racers = entries(small, Ours) | entries(big, Ours, suffix="+")
    if against_plain:  # On our arrays: two models of 5 GB would leave no room for the page cache.
        for name, (ours, layers) in list(racers.items()):
            racers[name.replace(Ours.name, Plain.name)] = Plain.over(ours.values()), layers
    times = measure.race(racers, rounds)
    for operation in OPERATIONS:
        scale = workloads.size(big) / workloads.size(small)
        if against_plain:
            scale = times[Plain.name + "+", operation] / times[Plain.name, operation]
        ratio = times["ours+", operation] / times["ours", operation] / scale
        results.at_most(f"{label}, {operation}", ratio, 1.3)
        if against_plain:
            ours, plain = (times[kind.name + "+", operation] for kind in (Ours, Plain))
            results.note(f"Our {ours:,.0f} ms for that / plain I/O's {plain:,.0f}", ours / plain)


def growth(results, rounds):
    layers, one = map(workloads.arrays, (workloads.gpt2_shapes(), workloads.one_tensor_shapes()))
    grown(results, "Per byte: one 1 GB tensor / large", layers, one, 15)  # The disk is erratic.
    layers = workloads.arrays(workloads.many_shapes())
    grown(results, "Per variable: 100,000 / many", layers, layers * 10, 5)


def long_run(results, rounds):
    for metric, label in (None, ""), (1.0, ", with metrics"):
        early, late = measure.saves_of_a_long_run(metric)
        results.at_most(f"Keeping everything{label}: save 2,000 / save 50", late / early, 3)


def huge(results, rounds):
    layers = workloads.arrays(workloads.gpt2_shapes())
    grown(results, "Against plain I/O: 5 GB / large", layers, layers * 10, 5, against_plain=True)


def memory(results, rounds):
    for copies, size in (1, "498 MB"), (10, "5 GB"):
        for order, label in ("C", ""), ("F", ", transposed"):
            peak = measure.extra_memory(copies, order)
            results.at_most(f"Extra memory for {size}{label}, in MB", peak, 64, shown=not label)


def surgery(results, rounds):
    with tempfile.TemporaryDirectory() as folder:
        layers = workloads.arrays(workloads.gpt2_shapes()) * 10
        largest = max(array.nbytes for layer in layers for array in layer.values()) / 1e6
        views = workloads.our_checkpoint(layers, wrap=lambda array: array.view())
        source = views.write(f"{folder}/c", CheckpointOptions(durable=False))
        command = "-m", "checkpoint.cli"
        times = measure.commands(
            {name: (*command, name, source) for name in ("ls", "tree")}, 3 * rounds
        )
        for name in "ls", "tree":
            results.at_most(
                f"`ckpt {name}` of 5 GB / `import numpy`", times[name] / times["numpy"], 4
            )
        peak = measure.process_peak(*command, "convert", source, f"{folder}/c.safetensors")
        results.at_most("Whole process in MB, converting 5 GB", peak, round(2 * largest + 200))
        os.remove(f"{folder}/c.safetensors")
        for arguments in (
            ("verify", source),
            ("diff", source, source),
            ("average", source, source, "-o", f"{folder}/m"),
        ):
            label = f"The same for `ckpt {arguments[0]}`; the largest tensor has {largest:.0f}"
            results.note(label, measure.process_peak(*command, *arguments))
    times = measure.analysis([10_000, 100_000])
    results.note("Analysing 100,000 tensors / 10,000", times[100_000] / times[10_000], "about 10")


def distributed(results, rounds):
    with tempfile.TemporaryDirectory() as folder:
        outputs = launch(ranks.race, 2, folder)
    found = [json.loads(output.splitlines()[-1]) for output in outputs]
    for operation in "save", "restore":
        ours, theirs = (found[0][f"{name} {operation}"] for name in ("ours", ranks.PEER))
        results.at_most(f"A {operation} by 2 ranks / {ranks.PEER}", ours / theirs, 1, shown=True)
    results.at_most("Extra memory of a rank in MB", max(each["ours memory"] for each in found), 128)
    for workload in "large", "many":
        with tempfile.TemporaryDirectory() as folder:
            ddp = json.loads(launch(ranks.comparing, 2, folder, workload)[0].splitlines()[-1])
        # The pause has the same work either way, so its limit only allows for noise.
        for name, limit in ("save", 1.25), ("bytes", 1), ("pause", 1.1):
            ratio = ddp[f"compared {name}"] / ddp[f"unchecked {name}"]
            results.at_most(f"DDP, {workload}, {name}: comparing replicas / not", ratio, limit)
    for name in "equal", "different":
        results.note(f"Bytes that a rank sends to compare 10,000 tensors, if {name}", ddp[name])
    for count in 64, 1024:
        seconds, size = ranks.merge_seconds(count)
        results.note(
            f"Seconds to merge {count:,} ranks' indexes into one of {size:.1f} MB", seconds
        )


def start_up(results, rounds):
    times = measure.start_up(3 * rounds)
    results.at_most(
        "Start and read one tensor / `import numpy`", times["ours"] / times["numpy"], 2, True
    )
    results.note("The same with TensorFlow", times["TensorFlow"] / times["numpy"])


PARTS = {
    part.__name__: part
    for part in (
        start_up,
        large,
        many,
        many_parameters,
        single_files,
        incremental,
        background,
        finiteness,
        store,
        in_torch,
        growth,
        long_run,
        huge,
        memory,
        surgery,
        other_formats,
        zero_folder,
        trainers,
        distributed,
    )
}

FOR_THE_DOCS = [
    *("large", "many", "single_files", "incremental", "background", "trainers", "store"),
    *("many_parameters", "finiteness", "distributed", "memory", "start_up"),
]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--docs", action="store_true")
arguments = parser.parse_args()
if arguments.docs and arguments.parts:
    parser.error("--docs takes its figures from one run of its own parts")
results = report.Results()
for name in FOR_THE_DOCS if arguments.docs else arguments.parts or PARTS:
    PARTS[name](results, arguments.rounds)
    gc.unfreeze()
    gc.collect()
print(results.markdown())
if arguments.docs:
    results.write_docs()
