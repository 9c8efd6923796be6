"""The parts of tests/release that need PyTorch and JAX."""

import pytest

from tests.docs import PEERS
from tests.helpers import python
from tests.interop.launching import as_the_only_rank
from tests.release import peer_runs, runs
from tests.release.make_fixtures import FOLDER
from tests.release.test_compatibility import EXAMPLES


@pytest.mark.parametrize("name", peer_runs.RUNS)
def test_its_files(name):
    runs.check(peer_runs.RUNS[name], FOLDER / name)


@pytest.mark.parametrize("page", [n for n, code in EXAMPLES["pages"].items() if PEERS.search(code)])
def test_the_examples_in_its_docs(page, tmp_path):
    with as_the_only_rank() as env:
        python("-c", EXAMPLES["pages"][page], cwd=tmp_path, env=env)


@pytest.mark.parametrize("name", ["train_torch.py", "train_jax.py"])
def test_its_training_scripts(name, tmp_path):
    (tmp_path / name).write_text(EXAMPLES["scripts"][name])
    python(name, "run", cwd=tmp_path)
    assert (tmp_path / "run" / "checkpoint").exists()
