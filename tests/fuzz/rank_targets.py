"""Targets for folders with files of each rank. Importing this adds them to `TARGETS`."""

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


def in_a_copy(file, folder):
    return (
        shutil.copytree(file.parent, folder / file.parent.relative_to(FIXTURES), dirs_exist_ok=True)
        / file.name
    )


@target(lambda: [bytes([number]) + each["data.pkl"] for number, each in enumerate(MEMBERS)])
def deepspeed(data, folder):
    """The first byte chooses the file whose pickle the rest is."""
    number = sum(data[:1]) % len(FILES)
    with zipfile.ZipFile(file := in_a_copy(FILES[number], folder), "w") as archive:
        for name, content in (MEMBERS[number] | {"data.pkl": data[1:]}).items():
            archive.writestr(f"a/{name}", content)
    use(file if file.name.startswith("zero_pp_rank_1_mp_rank_00_model") else file.parent)


@target(lambda: [WITHOUT_COLLECTIVES.read_bytes()])
def torch_without_collectives(data, folder):
    (file := in_a_copy(WITHOUT_COLLECTIVES, folder)).write_bytes(data)
    accepted(use, file.parent)  # Even the seed is refused here, as its ranks differ.
    use(file)


@target(lambda: [SHARD.read_bytes()])
def torch_rank_shards(data, folder):
    (file := in_a_copy(SHARD, folder)).write_bytes(data)
    use(file.parent)
