"""The parts of tests/release that need PyTorch, JAX or a trainer."""

import shutil

import pytest
import torch

from tests.helpers import python
from tests.interop.launching import as_the_only_rank
from tests.release import peer_runs, runs, trainer_runs
from tests.release.make_fixtures import FOLDERS
from tests.release.test_compatibility import EXAMPLES, each_release, pages


@each_release
@pytest.mark.parametrize("name", peer_runs.RUNS)
def test_its_files(version, name):
    runs.check(peer_runs.RUNS[name], FOLDERS[version] / name)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("name", trainer_runs.RUNS)
def test_its_trainers_folders_resume(name, tmp_path):
    train, last = trainer_runs.RUNS[name], trainer_runs.LAST_STEP
    resumed = train(shutil.copytree(FOLDERS["0.2.0"] / name, tmp_path / "resumed"), last)
    assert resumed.steps_run == last - trainer_runs.SAVED_STEP
    # Another processor wrote the first steps, and may round differently.
    torch.testing.assert_close(resumed.state_dict(), train(tmp_path / "whole", last).state_dict())


@pytest.mark.parametrize(("version", "page"), pages(need_peers=True))
def test_the_examples_in_its_docs(version, page, tmp_path):
    with as_the_only_rank() as env:
        python("-c", EXAMPLES[version]["pages"][page], cwd=tmp_path, env=env)


@each_release
@pytest.mark.parametrize("name", ["train_torch.py", "train_jax.py"])
def test_its_training_scripts(version, name, tmp_path):
    (tmp_path / name).write_text(EXAMPLES[version]["scripts"][name])
    python(name, "run", cwd=tmp_path)
    assert (tmp_path / "run" / "checkpoint").exists()
