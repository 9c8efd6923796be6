"""Targets for archives, .npy and .pt2 files. Importing this adds them to `TARGETS`."""

import gzip
import io
import tarfile
import zipfile

import numpy as np

from tests.fuzz.foreign_targets import use
from tests.fuzz.targets import SEPARATOR, target
from tests.helpers import FIXTURES

WRAPPED = FIXTURES / "wrapped"


def use_bytes(data, folder):
    (folder / "file").write_bytes(data)
    use(folder / "file")


def npy_seeds():
    for array in np.ones((2, 3), ">f4").T, np.array(["ab"]), np.array({"a": np.ones(1)}):
        np.save(stream := io.BytesIO(), array)
        yield stream.getvalue()


@target(lambda: list(npy_seeds()))
def npy(data, folder):
    use_bytes(data, folder)


def tar_seeds():
    data = next(npy_seeds())
    for kind in tarfile.PAX_FORMAT, tarfile.GNU_FORMAT:
        with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=kind) as archive:
            member = tarfile.TarInfo("a" * 100 + "/model_weights.ckpt")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        yield stream.getvalue()[:2560]


@target(lambda: list(tar_seeds()))
def tar(data, folder):
    """Each header gets a valid checksum."""
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    use_bytes(data, folder)


def wrapper_seeds():
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", '{"steps": 3}')
        archive.writestr("policy.pth", gzip.decompress((WRAPPED / "net.pt.gz").read_bytes()))
    return [
        stream.getvalue(),
        gzip.compress(next(npy_seeds())),
        (WRAPPED / "old.nemo").read_bytes(),
    ]


@target(wrapper_seeds)
def wrapper(data, folder):
    """A whole file, which may also be of a format that we only name."""
    use_bytes(data, folder)


def members(name):
    with zipfile.ZipFile(WRAPPED / name) as archive:
        return {each: archive.read(each) for each in archive.namelist()}


def zip_target(name, *endings):
    """The input takes the place of the members with these endings, behind valid checksums."""
    stored = members(name)
    chosen = [next(n for n in stored if n.endswith(ending)) for ending in endings]

    def parse(data, folder):
        given = dict(zip(chosen, data.split(SEPARATOR), strict=False))
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
            for member, content in (stored | given).items():
                archive.writestr(member, content)
        use_bytes(stream.getvalue(), folder)

    parse.__name__ = name.replace(".", "_")
    target(lambda: [SEPARATOR.join(stored[each] for each in chosen)])(parse)


zip_target("net.pt2", "weights_config.json", "constants_config.json")
zip_target("mobile.ptl", "data.pkl", "constants.pkl")
