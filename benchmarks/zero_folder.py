"""Converting a ZeRO-3 folder to safetensors, beside DeepSpeed's script. It needs DeepSpeed."""

import collections
import importlib.util
import json
import os
import shutil
import sys
import tempfile

import torch

import checkpoint
from benchmarks import measure, workloads

RANKS = 2
# A small interpreter starts the command, because a child's peak counts its parent's memory.
MEASURED = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True, capture_output=True)
wall, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([wall, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024e-6]))
"""
MEASURES = "wall time in s", "processor time in s", "peak in MB"


def save(rank, folder):
    """With plain SGD the folder has only weights, which is the most work for its size."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(LOCAL_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would need a compiler.
    meeting = f"file://{folder}/meeting"
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=RANKS)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = torch.nn.ParameterList(map(torch.rand, shapes()))
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        config=config | {"zero_optimization": {"stage": 3, "reduce_bucket_size": 1000}},
    )
    engine.save_checkpoint(f"{folder}/run")


def shapes():
    return [shape for layer in workloads.gpt2_shapes(4) for shape in layer.values()]


def zero_folder(results, rounds):
    if not importlib.util.find_spec("deepspeed"):
        print("zero_folder is left out: it needs DeepSpeed (pip install deepspeed)")
        return
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    samples = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        # Spawning from here would run the benchmarks' main module again in each rank.
        program = "import torch; from benchmarks.zero_folder import RANKS, save; "
        measure.run_python("-c", f"{program}torch.multiprocessing.spawn(save, [{folder!r}], RANKS)")
        run = f"{folder}/run"
        outputs = {name: f"{folder}/{name}" for name in ("ours", "DeepSpeed")}
        commands = {
            "ours": ("-m", "checkpoint.cli", "convert", run, f"{folder}/ours/model.safetensors"),
            "DeepSpeed": (
                f"{run}/zero_to_fp32.py",
                run,
                outputs["DeepSpeed"],
                "--safe_serialization",
            ),
        }
        for counts, name in measure.in_rotation(commands, min(rounds, 3)):
            shutil.rmtree(outputs[name], ignore_errors=True)
            measure.read_through(run)
            figures = json.loads(measure.run_python("-c", MEASURED, *commands[name]))
            for what, figure in zip(MEASURES, figures, strict=True):
                samples[name, what] += [figure] * counts
        assert checkpoint.diff(*outputs.values()) == []
    found = measure.medians(samples)
    for (name, what), figure in found.items():
        results.note(f"Converting a 2 GB ZeRO-3 folder, {name}: {what}", figure)
    wall, _, peak = MEASURES
    largest = max(4 * torch.Size(shape).numel() for shape in shapes()) / 1e6
    results.at_most("Our peak in MB beyond its largest tensor", found["ours", peak] - largest, 200)
    results.at_most("Our time / DeepSpeed's", found["ours", wall] / found["DeepSpeed", wall], 1)
