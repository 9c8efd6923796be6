"""S3 over slow connections, beside boto3's transfer manager. It needs SeaweedFS's `weed`."""

import collections
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import boto3
import numpy as np

from benchmarks import contenders, measure, workloads
from checkpoint import CheckpointOptions
from tests.interop.servers import SeaweedFS


@contextlib.contextmanager
def slow_link(port):
    command = [sys.executable, "-m", "benchmarks.slow_link", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
        try:
            yield f"http://127.0.0.1:{int(proxy.stdout.readline())}"
        finally:
            proxy.kill()


def store(results, rounds):
    layers = workloads.arrays(workloads.gpt2_shapes())
    ours, samples = contenders.Ours(layers), collections.defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        SeaweedFS(Path(folder)).running() as server,
        slow_link(server.port) as endpoint,
    ):
        options = CheckpointOptions(storage_options=server.settings | {"endpoint_url": endpoint})
        login = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **login)
        contenders.Plain.over(ours.values()).save(folder)

        def our_turn(key):
            yield measure.timed(ours.root.write, f"s3://bucket/{key}/c", options)
            ours.clear()
            yield measure.timed(ours.root.read, f"s3://bucket/{key}/c", options)
            assert all(map(np.array_equal, ours.values(), contenders.flat(layers).values()))

        def their_turn(key):
            yield measure.timed(client.upload_file, f"{folder}/c", "bucket", f"{key}/c")
            yield measure.timed(client.download_file, "bucket", f"{key}/c", f"{folder}/back")

        peaks, turns = [], measure.in_rotation([our_turn, their_turn], min(rounds, 3))
        for number, (counts, turn) in enumerate(turns):
            with measure.memory_peak() as peak:
                for operation, duration in zip(["save", "restore"], turn(number), strict=True):
                    samples[turn, operation] += [duration] * counts
            peaks += peak if turn is our_turn else []
    times = measure.medians(samples)
    for operation, theirs in ("save", "upload"), ("restore", "download"):
        ratio = times[our_turn, operation] / times[their_turn, operation]
        label = f"A {operation} on S3, at 20 MB/s for each connection / boto3's {theirs}"
        results.at_most(label, ratio, 1.3, shown=True)
        results.note("The same in seconds", times[our_turn, operation] / 1000)
    results.at_most("Extra memory on S3, in MB", max(peaks), 256, shown=True)
