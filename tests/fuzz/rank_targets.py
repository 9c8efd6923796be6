"""Targets for folders with files of each rank. Importing this adds them to `TARGETS`."""

import contextlib
import shutil
import zipfile

from checkpoint.formats.pytorch import zero_weights  # noqa: F401
from tests.fuzz.foreign_targets import use
from tests.fuzz.targets import accepted, target
from tests.helpers import FIXTURES

RUNS = "zero2", "zero3-one-rank", "zero3-without-frozen"
FILES = [file for run in RUNS for file in sorted(FIXTURES.glob(f"deepspeed/{run}/*/*.pt"))]
WITHOUT_COLLECTIVES = FIXTURES / "distributed" / "without-collectives" / "__1.metadata"
SHARD = FIXTURES / "distributed" / "hugging-face" / "shard-00002-model-00001-of-00002.safetensors"


def members(file):
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


MEMBERS = list(map(members, FILES))


@contextlib.contextmanager
def in_a_copy(file, folder):
    """Yield the file in a copy of its folder, and put its content back afterwards."""
    if not (copy := folder / file.relative_to(FIXTURES)).exists():
        shutil.copytree(file.parent, copy.parent)
    try:
        yield copy
    finally:
        shutil.copy(file, copy)


@target(lambda: [bytes([number]) + each["data.pkl"] for number, each in enumerate(MEMBERS)])
def deepspeed(data, folder):
    """The first byte chooses the file whose pickle the rest is."""
    number = sum(data[:1]) % len(FILES)
    with in_a_copy(FILES[number], folder) as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in (MEMBERS[number] | {"data.pkl": data[1:]}).items():
                archive.writestr(f"a/{name}", content)
        use(file if file.name.startswith("zero_pp_rank_1_mp_rank_00_model") else file.parent)


@target(lambda: [WITHOUT_COLLECTIVES.read_bytes()])
def torch_without_collectives(data, folder):
    with in_a_copy(WITHOUT_COLLECTIVES, folder) as file:
        file.write_bytes(data)
        accepted(use, file.parent)  # Even the seed is refused here, as its ranks differ.
        use(file)


@target(lambda: [SHARD.read_bytes()])
def torch_rank_shards(data, folder):
    with in_a_copy(SHARD, folder) as file:
        file.write_bytes(data)
        use(file.parent)
