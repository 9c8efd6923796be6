"""A process that keeps all its saves, and `ckpt prune` at work beside it."""

import json
import subprocess
import sys

import numpy as np

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from tests.helpers import ROOT, VALUE

# Every tenth save is a milestone, the third is the best, and the last five have turned. It fails
# if a save that it wants is ever not there.
WRITER = """
import json, sys
sys.path.insert(0, sys.argv[1])
import numpy as np
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, load_variable

folder, mirror, settings, count = json.loads(sys.argv[2])
options = CheckpointOptions(storage_options=settings)
root = Checkpoint(w=np.zeros(2))
manager = CheckpointManager(
    root, folder, None, keep_best=1, keep_every=10, mirror=mirror, options=options
)
for step in range(1, count + 1):
    root.w[...] = step, np.nan if step > count - 5 else 0
    manager.save(metric=abs(step - 3))
    for wanted in {step, min(step, 3), min(step, count - 5)}:
        path = f"{folder}/ckpt-{wanted}"
        assert load_variable(path, "w/.ATTRIBUTES/VARIABLE_VALUE", options)[0] == wanted
    if step == 1:
        print(flush=True)
manager.sync()
"""


def prune_beside_a_live_run(ckpt, folder, mirror, settings, count):
    flags = [f"--storage-option={name}={value}" for name, value in settings.items()]

    def prune():
        return ckpt("prune", folder, "--keep", 1, "--json", *flags)["deleted"]

    arguments = json.dumps([folder, mirror, settings, count])
    command = [sys.executable, "-c", WRITER, str(ROOT), arguments]
    deleted = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
        writer.stdout.readline()
        while writer.poll() is None:
            deleted += prune()
    assert writer.returncode == 0 and deleted
    prune()

    options = CheckpointOptions(storage_options=settings)
    root = Checkpoint(w=np.zeros(2))
    history = CheckpointManager(root, folder, None, options=options).history
    wanted = sorted({3, count - 5, count, *range(10, count, 10)})
    assert [record.path for record in history] == [f"{folder}/ckpt-{n}" for n in wanted]
    for place, numbers in (folder, wanted), (mirror, range(1, count + 1) if mirror else []):
        for n in numbers:
            assert checkpoint.load_variable(f"{place}/ckpt-{n}", "w" + VALUE, options)[0] == n
