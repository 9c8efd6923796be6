"""Two gloo ranks: a sharded save against torch's, and the cost of comparing replicas."""

import collections
import contextlib
import json
import os
import shutil
import time
from unittest import mock

import attrs
import numpy as np

from benchmarks import contenders, measure, workloads
from checkpoint import Checkpoint, CheckpointOptions
from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.formats.bundle.index import Entry, encode_index, encode_records
from checkpoint.saving.joint_save import join_ranks
from checkpoint.saving.replicas import Replicas
from checkpoint.tensor import dtypes
from tests.interop.launching import start_torch

PEER = "torch.distributed.checkpoint"
SHAPES = {"large": workloads.gpt2_shapes, "many": workloads.many_shapes}


def race(rank, size, port, folder):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist, mesh = start_torch(rank, size, port), init_device_mesh("cpu", (size,))
    arrays = contenders.flat(workloads.arrays(workloads.gpt2_shapes()))
    state = {n: distribute_tensor(torch.from_numpy(a), mesh, [Shard(0)]) for n, a in arrays.items()}
    expected = [tensor.to_local().clone() for tensor in state.values()]
    root, path, samples = Checkpoint(state=state), f"{folder}/c", collections.defaultdict(list)
    calls = {  # Both sync their files by default.
        "ours": (lambda: root.write(f"{path}/c"), lambda: root.read(f"{path}/c")),
        PEER: (
            lambda: dcp.save(state, checkpoint_id=path),
            lambda: dcp.load(state, checkpoint_id=path),
        ),
    }
    for round_number in range(6):
        for name, pair in calls.items():
            for operation, call in zip(("save", "restore"), pair, strict=True):
                for tensor in state.values() if operation == "restore" else ():
                    tensor.to_local().zero_()
                dist.barrier()
                with measure.memory_peak() as peak:
                    start = time.perf_counter()
                    call()
                    dist.barrier()
                    duration = (time.perf_counter() - start) * 1000
                samples[f"{name} {operation}"] += [duration] if round_number else []
                samples[f"{name} memory"] += peak
            assert all(map(torch.equal, (t.to_local() for t in state.values()), expected))
            if rank == 0:
                shutil.rmtree(path)
                os.sync()
    print(json.dumps(measure.medians(samples) | {"ours memory": max(samples["ours memory"])}))


def comparing(rank, size, port, folder, workload):
    """A DDP save, in which every rank holds all, with and without the comparison of replicas."""
    dist, together = start_torch(rank, size, port), CheckpointOptions(process_group=True)
    layers = workloads.arrays(SHAPES[workload]())
    root = workloads.our_checkpoint(layers)
    path, samples = f"{folder}/c", collections.defaultdict(list)
    ways = {
        "compared": contextlib.nullcontext,
        "unchecked": lambda: mock.patch.object(Replicas, "digests", lambda *_: b""),
    }
    for round_number in range(10):
        for name in sorted(ways, reverse=round_number % 2):
            for operation, is_async in ("save", False), ("pause", True):
                with ways[name]():
                    dist.barrier()
                    start = time.perf_counter()
                    root.write(f"{path}/c", attrs.evolve(together, enable_async=is_async))
                    duration = time.perf_counter() - start
                    root.sync()
                samples[f"{name} {operation}"] += [duration] if round_number else []
                if rank == 0:
                    samples[f"{name} bytes"] = [sum(f.stat().st_size for f in os.scandir(path))]
                    shutil.rmtree(path)
                    os.sync()
    for name in "equal", "different":
        next(iter(layers[0].values())).flat[0] += rank * (name == "different")
        samples[name] = [bytes_sent(workloads.our_checkpoint(layers), f"{path}/c", together)]
    print(json.dumps(measure.medians(samples)))


def bytes_sent(root, prefix, options):
    """What this rank sends in a save before the data files are planned, uncompressed."""
    sent, run_round = [], Rendezvous.round

    def counting(rendezvous, work, decide):
        return run_round(rendezvous, lambda: sent.append(work()) or sent[-1], decide)

    with mock.patch.object(Rendezvous, "round", counting):
        root.write(prefix, options)
    return sum(map(len, sent[:-2]))


def merge_seconds(ranks, tensors=148):
    """What rank 0 does with the others' indexes, each of which has a slice of every tensor."""
    indexes = []
    for rank in range(ranks):
        extents, names = (
            ((rank * 8, 8), (0, 64)),
            [f"model/layers/{i}/kernel" for i in range(tensors)],
        )
        whole = dict.fromkeys(names, Entry(dtypes.FLOAT32, (ranks * 8, 64), slices=(extents,)))
        pieces = {
            (n, extents): Entry(dtypes.FLOAT32, (8, 64), rank, i * 2048, 2048, 1)
            for i, n in enumerate(names)
        }
        indexes.append(encode_index(encode_records(whole, pieces), ranks))
    start = time.perf_counter()
    joined = join_ranks(indexes, dict.fromkeys(names, np.zeros(0)))
    size = len(encode_index(encode_records(joined.tensors, joined.pieces), ranks))
    return time.perf_counter() - start, size / 1e6
