"""Reading Lightning's checkpoints, its own files and our folders, without running their code."""

from __future__ import annotations

import contextlib
import inspect
import io
import pickle
import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from checkpoint.api.save_and_load import loaded
from checkpoint.errors import MismatchError, storage_errors, warn
from checkpoint.formats.common.streams import stream_of
from checkpoint.formats.format import library
from checkpoint.formats.pytorch.layouts import TorchReader
from checkpoint.formats.source import Source
from checkpoint.graph.saved.selection import Selection
from checkpoint.integrations import hyperparameters
from checkpoint.integrations.lightning_types import LightningTypes
from checkpoint.opening.opener import opened
from checkpoint.options import CheckpointOptions
from checkpoint.runs.save_folder import SaveFolder
from checkpoint.storage import storage_for
from checkpoint.support.phrases import some_of
from checkpoint.tensor.tag import Tag
from checkpoint.values.loaded_types import saved_record

# The keys of a module's and of a data module's hyperparameters, each with that of their class.
HYPERPARAMETERS = {f"{n}hyper_parameters": f"{n}hparams_type" for n in ("", "datamodule_")}
# The rest of torch's message advises `weights_only=False`, which the plugin does not follow.
_TORCHS_REASON = re.compile(r"WeightsUnpickler error:\s*(.+)")
_CLI_INSTANTIATORS = [
    f"{n}.cli.instantiate_module" for n in ("lightning.pytorch", "pytorch_lightning")
]


class _Loaded(NamedTuple):
    data: dict[str, Any]
    lost: list[str]  # The paths of the state that needs its class. Hyperparameters are no state.


def _load(
    path: str, options: CheckpointOptions | None, mmap: bool = False, without: Sequence[str] = ()
) -> _Loaded:
    """`without` has the keys of Lightning's dict to pass over."""
    library("torch", "torch", path)
    names: Container[str] = ()

    def types(source: Source, tags: list[Tag]) -> LightningTypes:
        nonlocal names
        names = source.pickled_names
        for key, leaf in source.leaves.items():
            if leaf.problem and key.partition("/")[0] not in without:  # This is no damage.
                raise MismatchError(f"{path}: cannot load {key}: {leaf.problem}")
        return LightningTypes(tags, names)

    data = loaded(
        path, types, Selection(None, without), options, mmap=mmap, modules_as_records=True
    )
    if not isinstance(data, dict):
        raise MismatchError(f"{path}: expected Lightning's dict, found a {type(data).__name__}")
    data |= {key: saved_record("NotLoaded", {}) for key in without}
    not_state = {*HYPERPARAMETERS, *HYPERPARAMETERS.values()}
    state = {key: value for key, value in data.items() if key not in not_state}
    return _Loaded(data, list(hyperparameters.records_in(state, names=names)))


def for_a_resume(
    path: str, options: CheckpointOptions, is_trial: bool = False, mmap: bool = False
) -> dict[str, Any]:
    """Return Lightning's dict, or raise if any of its state could not come back as it was."""
    if SaveFolder.at(path, options).is_incremental():
        return _from_a_folder(path, options, is_trial)
    mmap = mmap or is_trial
    with contextlib.suppress(MismatchError):
        data, lost = _load(path, options, mmap)
        if not lost:
            return data
    try:
        return _with_torchs_loader(path, options)
    except pickle.UnpicklingError as error:
        reason = _TORCHS_REASON.search(str(error))
        refusal = reason[1] if reason else str(error)
    # A resume does not need the hyperparameters, so nothing in them may stop it.
    with opened(path, options) as source:
        graph = source.graph()
    without = [key for key in HYPERPARAMETERS if key in graph.children[graph.root]]
    try:
        data, lost = _load(path, options, mmap, without)
        if not lost:
            return data
        problem = _as_objects(path, lost)
    except MismatchError as error:
        problem = str(error)
    raise MismatchError(
        f"{problem}, and a resume runs no code of a file. Save dicts or state dicts in their "
        "place, or allow their classes with torch.serialization.add_safe_globals. A class that "
        "pickles itself in its own way is left to torch's safe loader, which must then take the "
        f"whole file. It says: {refusal}"
    )


def _as_objects(path: str, lost: list[str]) -> str:
    return f"{path} holds {some_of(lost)} as objects of their own classes"


def _from_a_folder(path: str, options: CheckpointOptions, is_trial: bool) -> dict[str, Any]:
    data, lost = _load(path, options, mmap=is_trial)
    if lost and is_trial:
        raise MismatchError(
            f"{_as_objects(path, lost)}, and a resume runs no code of a file. Save dicts or state "
            "dicts in their place. A dataclass or an enum comes back if you allow it with "
            "torch.serialization.add_safe_globals; any other class needs incremental=False too"
        )
    if lost:  # It has no pickle, so there is no other way to read it.
        warn(f"{_as_objects(path, lost)}. They come back as records with the same fields")
    return data


def _with_torchs_loader(path: str, options: CheckpointOptions) -> dict[str, Any]:
    """It makes only the classes that this program has allowed, but checks no checksum."""
    storage = storage_for(path, options)
    with storage_errors(f"read {path}"), contextlib.closing(storage.open(path)) as file:
        if archive := TorchReader(storage).archive(file):
            has_checksums = any(member.CRC for member in archive.members.values())
            for name in archive.members if has_checksums else ():
                archive.block(name).check(name)
        stream = stream_of(file, storage)
        data = library("torch", "torch", path).load(stream, "cpu", weights_only=True)
    if not isinstance(data, dict):
        raise MismatchError(f"{path}: expected Lightning's dict, found a {type(data).__name__}")
    return data


def built_module(module: Any, path: str, options: CheckpointOptions | None, keywords: Any) -> Any:
    data, key = _load(path, options).data, module.CHECKPOINT_HYPER_PARAMS_KEY
    if key in data:
        data[key] = _arguments(module, data, path, keywords)
    class_key = module.CHECKPOINT_HYPER_PARAMS_TYPE
    if str(data.get(class_key)).endswith("DictConfig"):
        data[key] = hyperparameters.as_config(data[key])
        data[class_key] = type(data[key])
    # Lightning has no public way to build a module from data, so it gets a file that we just made.
    library("torch", "torch", path).save(data, file := io.BytesIO())
    del data
    file.seek(0)
    if "weights_only" in inspect.signature(module.load_from_checkpoint).parameters:
        keywords["weights_only"] = False
    return module.load_from_checkpoint(file, **keywords)


def _arguments(cls: Any, data: dict[str, Any], path: str, keywords: dict[str, Any]) -> Any:
    saved = data[cls.CHECKPOINT_HYPER_PARAMS_KEY]
    if not isinstance(saved, dict):
        return saved
    hints = hyperparameters.annotations_of(cls.__init__)
    arguments = {n: hyperparameters.as_declared(v, hints.get(n)) for n, v in saved.items()}
    if arguments.get("_instantiator") not in _CLI_INSTANTIATORS:  # Lightning would import it.
        arguments.pop("_instantiator", None)
    lost = [n for n, v in arguments.items() if any(hyperparameters.records_in(v, str(n)))]
    if wanted := [name for name in lost if name not in keywords]:
        raise MismatchError(
            f"{path}: the hyperparameters {some_of(wanted)} are objects, which a checkpoint cannot "
            "rebuild. Pass them to load_from_checkpoint as keywords"
        )
    return arguments
