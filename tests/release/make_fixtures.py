"""Has a release write its folder of fixtures: `python -m tests.release.make_fixtures VERSION`.

It needs the peers' environment and the git history. The tests need neither.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASES = {"0.1.0": "6a450b0", "0.2.0": "568affe"}
ROOT = Path(__file__).parents[2]
FOLDERS = {version: ROOT / "tests" / "fixtures" / "release" / version for version in RELEASES}


def write_with_the_release(checkout, folder):
    import numpy as np

    import checkpoint
    from tests.docs import blocks
    from tests.release import runs
    from tests.release.surface import surface

    assert Path(checkpoint.__file__).is_relative_to(checkout)
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    console = "".join(block for page in pages for block in blocks(page, "console"))
    examples = {
        "pages": {page.name: "\n".join(blocks(page)) for page in pages if blocks(page)},
        "scripts": {path.name: path.read_text() for path in sorted(checkout.glob("examples/*.py"))},
        "commands": re.findall(r"^\$ ckpt (.*)", console, re.MULTILINE),
    }
    for name, document in ("surface", surface()), ("examples", examples):
        (folder / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")

    def write(named_runs):
        for name, run in named_runs.items():
            root = run.make(0)
            run.advance(root)
            root.write(folder / name)
            np.savez(folder / f"{name}-expected.npz", **run.state(root))

    write(runs.RUNS)
    runs.train_with_a_manager(folder / "manager", [5, 1, 3, 4])
    from tests.release import peer_runs  # Once torch is imported, its generator is saved too.

    write(peer_runs.RUNS)
    os.environ["KERAS_BACKEND"] = "torch"
    model = peer_runs.keras_model()
    model.set_weights([np.full((3, 2), 4), np.full(2, 5)])
    checkpoint.Checkpoint(model=model).write(folder / "keras_on_torch")
    if (checkout / "checkpoint" / "integrations").exists():
        from tests.release import trainer_runs

        for name, train in trainer_runs.RUNS.items():
            train(folder / name, trainer_runs.SAVED_STEP)


if __name__ == "__main__" and len(sys.argv) > 2:
    write_with_the_release(Path(sys.argv[2]), FOLDERS[sys.argv[1]])
elif __name__ == "__main__":
    version = sys.argv[1]
    shutil.rmtree(FOLDERS[version], ignore_errors=True)
    FOLDERS[version].mkdir()
    with tempfile.TemporaryDirectory() as old:
        command = f"git archive {RELEASES[version]} | tar -x -C {old}"
        subprocess.run(command, shell=True, check=True, cwd=ROOT)
        shutil.rmtree(f"{old}/tests")
        subprocess.run(
            [sys.executable, "-P", "-m", "tests.release.make_fixtures", version, old],
            env={**os.environ, "PYTHONPATH": f"{old}{os.pathsep}{ROOT}", "JAX_PLATFORMS": "cpu"},
            check=True,
        )
