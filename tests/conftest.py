import importlib.util
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(AWS_EC2_METADATA_DISABLED="true", JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Where h5py cannot be installed, a test ends with a skip at the first file that needs it."""
    try:
        return (yield)
    except Exception as error:
        if "needs the package h5py" in str(error) and not importlib.util.find_spec("h5py"):
            pytest.skip("h5py is not installed")
        raise


@pytest.fixture(autouse=True)
def no_savers_left_behind():
    from checkpoint.graph.live.registered_savers import SAVERS

    yield
    SAVERS.clear()


@pytest.fixture
def prefix(tmp_path):
    return str(tmp_path / "ckpt")


@pytest.fixture
def ckpt(capsys):
    from checkpoint.cli.commands import main

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert stopped.value.code == status, out + err
        return json.loads(out) if "--json" in arguments and out else out + err

    return run


@pytest.fixture
def folder_in_memory():
    """For tests of thousands of saves, which a disk would stretch to minutes."""
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)
