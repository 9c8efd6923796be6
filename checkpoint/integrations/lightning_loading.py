"""Reading Lightning's checkpoints, its own files and our folders, without running their code."""

from __future__ import annotations

import contextlib
import inspect
import io
import pickle
from collections.abc import Container
from typing import Any, NamedTuple

from checkpoint.api.save_and_load import loaded
from checkpoint.errors import MismatchError, storage_errors, warn
from checkpoint.formats.common.streams import stream_of
from checkpoint.formats.format import library
from checkpoint.formats.source import Source
from checkpoint.graph.saved.selection import Selection
from checkpoint.integrations import hyperparameters
from checkpoint.options import CheckpointOptions
from checkpoint.runs.save_folder import SaveFolder
from checkpoint.storage import storage_for
from checkpoint.support.phrases import some_of
from checkpoint.tensor.tag import Tag

# The keys of a module's and of a data module's hyperparameters, each with that of their class.
HYPERPARAMETERS = {f"{n}hyper_parameters": f"{n}hparams_type" for n in ("", "datamodule_")}
_CLI_INSTANTIATORS = [
    f"{n}.cli.instantiate_module" for n in ("lightning.pytorch", "pytorch_lightning")
]


class _Loaded(NamedTuple):
    data: dict[str, Any]
    lost: list[str]  # The paths of the state that needs its class. Hyperparameters are no state.


def _load(path: str, options: CheckpointOptions | None, mmap: bool = False) -> _Loaded:
    library("torch", "torch", path)
    names: Container[str] = ()

    def types(source: Source, tags: list[Tag]) -> hyperparameters.LightningTypes:
        nonlocal names
        names = source.pickled_names
        return hyperparameters.LightningTypes(tags)

    data = loaded(path, types, Selection(None, None), options, mmap=mmap, modules_as_records=True)
    if not isinstance(data, dict):
        raise MismatchError(f"{path}: expected Lightning's dict, found a {type(data).__name__}")
    not_state = {*HYPERPARAMETERS, *HYPERPARAMETERS.values()}
    state = {key: value for key, value in data.items() if key not in not_state}
    return _Loaded(data, list(hyperparameters.records_in(state, names=names)))


def for_a_resume(path: str, options: CheckpointOptions, is_trial: bool = False) -> dict[str, Any]:
    """Return Lightning's dict, or raise if any of its state could not come back as it was."""
    is_folder = SaveFolder.at(path, options).is_committed()
    try:
        data, lost = _load(path, options, mmap=is_trial)
        problem = lost and f"{path} holds {some_of(lost)} as objects of their own classes"
    except MismatchError as error:
        if is_folder:
            raise
        problem = str(error)
    if not problem:
        return data
    if is_folder and not is_trial:  # It has no pickle, so there is no other way to read it.
        warn(f"{problem}. They come back as records with the same fields")
        return data
    with contextlib.suppress(pickle.UnpicklingError):
        if not is_folder:
            return _with_allowed_classes(path, options)
    raise MismatchError(
        f"{problem}, and a resume runs no code of a file. Save dicts or state dicts in their "
        "place, or allow the file's classes with torch.serialization.add_safe_globals"
    )


def _with_allowed_classes(path: str, options: CheckpointOptions) -> dict[str, Any]:
    """torch's safe loader makes the classes that this program has allowed. The file is checked."""
    storage = storage_for(path, options)
    with storage_errors(f"read {path}"), contextlib.closing(storage.open(path)) as file:
        stream = stream_of(file, storage)
        data: dict[str, Any] = library("torch", "torch", path).load(
            stream, "cpu", weights_only=True
        )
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
