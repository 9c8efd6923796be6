"""The one table of file formats. CONTRIBUTING.md says how to add one."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Container, Iterator

from checkpoint.formats.format import Candidate, Format, Writer
from checkpoint.storage import Storage, pathnames

# Each module has a `FORMAT`. The first that recognizes a path opens it, and later ones are then
# not even imported.
MODULES = [
    "checkpoint.formats.bundle.bundle_format",
    "checkpoint.formats.v1.v1_format",
    "checkpoint.formats.safetensors.safetensors_format",
    "checkpoint.formats.equinox_file",
    "checkpoint.formats.npz",
    "checkpoint.formats.pytorch.distributed_folder",  # Its metadata is a pickle too.
    "checkpoint.formats.pytorch.torch_format",
    "checkpoint.formats.keras.keras_format",
    "checkpoint.formats.orbax_folder",
    "checkpoint.formats.npy",
    "checkpoint.formats.pytorch.export_format",
    "checkpoint.formats.wrappers.stable_baselines",
    "checkpoint.formats.wrappers.nemo",
    "checkpoint.formats.wrappers.gzip_file",
    "checkpoint.formats.flax_msgpack",
    "checkpoint.formats.huggingface.huggingface_format",
    "checkpoint.formats.pytorch.deepspeed_folder",
    "checkpoint.formats.safetensors.rank_shards",
]
# A destination with one of these endings was hardly meant as the prefix of a checkpoint.
UNWRITTEN_SUFFIXES = (".h5", ".keras", ".onnx", ".index")


def formats() -> Iterator[Format]:
    return (importlib.import_module(name).FORMAT for name in MODULES)


def format_of_content(candidate: Candidate) -> Format | None:
    return next((each for each in formats() if each.recognizes(candidate)), None)


def format_of_name(path: str) -> Format | None:
    return next((each for each in formats() if each.fits_name(path)), None)


def writers() -> dict[str, tuple[Format, Writer]]:
    return {writer.name: (each, writer) for each in formats() for writer in each.writers}


def usual_name_among(names: Container[str]) -> str | None:
    """Of several files with a name that a model's weights usually have, its library takes this."""
    return next((name for each in formats() for name in each.usual_names if name in names), None)


def markers() -> set[str]:
    """Return the names of the files by which the formats that are folders are known."""
    return {name for each in formats() for name in each.markers}


def checkpoint_among(storage: Storage, folder: str, names: Collection[str]) -> str | None:
    """Return the checkpoint that a folder with these names stands for, though it has no marker."""
    found = (each.checkpoint_in(storage, folder, names) for each in formats() if each.checkpoint_in)
    return next(filter(None, found), None)


def is_unfinished(storage: Storage, folder: str, previous: str | None) -> bool:
    """Tell whether a marked folder lacks its commit. `previous` is that of the step before."""
    tests = (each.is_unfinished for each in formats() if each.is_unfinished)
    return any(test(storage, folder, previous) for test in tests)


def is_marked(storage: Storage, folder: str) -> bool:
    """Tell whether the folder is itself a save of a format that is a folder."""
    if any(storage.is_file(pathnames.join(folder, name)) for name in markers()):
        return True
    return any(
        each.is_unmarked_save(storage, folder) for each in formats() if each.is_unmarked_save
    )
