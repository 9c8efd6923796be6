"""This checkout beside the last release, each in new processes: `python -m benchmarks.release`."""

import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release.make_fixtures import RELEASES, ROOT

ROUNDS = 7
WORKLOADS = ["large", "large in torch", "many"]


def print_times(workload, folder):
    """Restore before anything is saved, as a real resume does. Then time a warm process."""
    from benchmarks import contenders, measure, workloads

    shapes = workloads.many_shapes() if workload == "many" else workloads.gpt2_shapes()
    layers = workloads.arrays(shapes)
    ours = (contenders.OursInTorch if "torch" in workload else contenders.Ours)(layers)
    if not os.listdir(folder):
        return ours.save(folder)
    measure.read_through(folder)
    first = measure.timed(ours.restore, folder)
    times = measure.race({"": (ours, layers)}, 3)
    print(json.dumps({"first restore": first} | {name: t for (_, name), t in times.items()}))


def main():
    from benchmarks.measure import medians

    with tempfile.TemporaryDirectory() as work:
        old = Path(work, "release")
        old.mkdir()
        command = f"git archive {[*RELEASES.values()][-1]} checkpoint trackable | tar -x -C {old}"
        subprocess.run(command, shell=True, check=True, cwd=ROOT)
        versions = {"release": f"{old}{os.pathsep}{ROOT}", "now": str(ROOT)}

        def run(version, *arguments):
            command = [sys.executable, "-P", "-m", "benchmarks.release", *arguments]
            env = {**os.environ, "PYTHONPATH": versions[version]}
            return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout

        for workload in os.environ.get("WORKLOADS", ",".join(WORKLOADS)).split(","):
            samples = collections.defaultdict(list)
            with tempfile.TemporaryDirectory() as folder:
                run("release", workload, folder)
                for number in range(ROUNDS):
                    for version in list(versions)[:: -1 if number % 2 else 1]:
                        for name, time in json.loads(run(version, workload, folder)).items():
                            samples[name, version].append(time)
            times = medians(samples)
            for name in dict.fromkeys(name for name, _ in times):
                before, now = times[name, "release"], times[name, "now"]
                print(f"{workload}, {name}: {now:.0f} ms / {before:.0f} ms = {now / before:.2f}")


if __name__ == "__main__":
    print_times(*sys.argv[1:]) if sys.argv[1:] else main()
