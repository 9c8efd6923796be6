"""`Trainer(plugins=[CheckpointIO()])`, for both `lightning` and `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import io
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import attrs

from checkpoint.api.save_and_load import loaded
from checkpoint.errors import (
    CheckpointNotFoundError,
    MismatchError,
    UsageError,
    storage_errors,
    warn,
)
from checkpoint.formats.format import library
from checkpoint.formats.source import Source
from checkpoint.graph.saved.selection import Selection
from checkpoint.integrations import hyperparameters
from checkpoint.integrations.data_writer import DataWriter
from checkpoint.opening.opener import opened
from checkpoint.options import DEFAULTS, CheckpointOptions, refuse_trainable_only
from checkpoint.runs.listing import Listing, committed
from checkpoint.runs.save_folder import NAMED_SUFFIX, SaveFolder
from checkpoint.runs.saves import Save, State
from checkpoint.storage import PathArg, path_text
from checkpoint.support.phrases import some_of
from checkpoint.tensor.tag import Tag

__all__ = ["CheckpointIO", "load_from_checkpoint"]

T = TypeVar("T")

_PACKAGES = ("lightning", "lightning_fabric")
_VERSION = "pytorch-lightning_version"
# The keys of a module's and of a data module's hyperparameters, each with that of their class.
_HYPERPARAMETERS = {f"{n}hyper_parameters": f"{n}hparams_type" for n in ("", "datamodule_")}
_CLI_INSTANTIATORS = [
    f"{n}.cli.instantiate_module" for n in ("lightning.pytorch", "pytorch_lightning")
]

_plugins: weakref.WeakSet[CheckpointIO] = weakref.WeakSet()


class CheckpointIO:
    """Writes each of Lightning's checkpoints as a folder of that name, and reads its own too."""

    def __init__(self, options: CheckpointOptions | None = None) -> None:
        self._options = options or DEFAULTS
        refuse_trainable_only(self._options)
        if self._options.process_group:
            raise UsageError("Lightning saves on rank 0 alone, so process_group cannot apply")
        # With `save_last`, each save is followed at once by another.
        self._writer = DataWriter(max_snapshots=2)
        self._latest: dict[str, SaveFolder] = {}  # By the folder that it is in.
        self._named: set[str] = set()  # The hyperparameters that a warning has named.
        _register(_imported() or [n for n in _PACKAGES if importlib.util.find_spec(n)])

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathArg, storage_options: Any = None
    ) -> None:
        """Write Lightning's dict into the folder `path`."""
        options = self._options
        if storage_options is not None:
            options = attrs.evolve(options, storage_options=storage_options)
        folder, data = SaveFolder.at(path, options), self._savable(checkpoint)
        # Should we be killed, an unfinished folder needs an earlier save to stand in for it. What
        # has no version is no trainer's checkpoint, and another process is about to read it.
        can_wait = folder.parent in self._latest and _VERSION in data
        if options.enable_async and can_wait and not folder.is_something_else():
            _plugins.add(self)
            self._writer.queue.wait_for(folder.path)
            folder.begin()
            self._writer.save(data, folder.prefix, options)
            self._writer.queue.then(folder.finish, folder.path)
        else:

            def write(prefix: str) -> None:
                self._writer.save(data, prefix, options)
                self._writer.queue.wait()

            self._writer.queue.wait()
            folder.create(write)
        is_first = folder.parent not in self._latest
        self._latest[folder.parent] = folder
        for save in _saves_beside(folder, NAMED_SUFFIX) if is_first and _VERSION in data else ():
            if save.state is State.UNFINISHED:
                _move_links(other := folder.sibling(save.name), folder)
                other.remove_if_abandoned()

    def _savable(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        data = dict(checkpoint) if _VERSION in checkpoint else checkpoint
        for key, class_key in _HYPERPARAMETERS.items():
            if isinstance(data.get(class_key), type):
                data[class_key] = data[class_key].__name__
            if isinstance(data.get(key), dict):
                data[key], names = hyperparameters.without_objects(data[key])
                if new := [name for name in names if name not in self._named]:
                    self._named.update(new)
                    warn(
                        f"the hyperparameters {some_of(new)} are objects, which are not saved. A "
                        "resume does not need them, and load_from_checkpoint asks for them. To "
                        "silence this, name them in save_hyperparameters(ignore=...)"
                    )
        return data

    def load_checkpoint(
        self, path: PathArg, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors are on the CPU. No code is run, whatever `weights_only` says."""
        self._writer.queue.wait()
        given = path_text(path)
        if (folder := SaveFolder.at(path, self._options)).is_unfinished():
            given = self._stand_in(folder)
        data = _load(given, self._options)
        state = {key: value for key, value in data.items() if key not in _HYPERPARAMETERS}
        if records := list(hyperparameters.records_in(state)):
            warn(
                f"{given} holds {some_of(records)} as instances of classes. They come back as "
                "records with the same fields; save dicts or state dicts instead"
            )
        return data

    def _stand_in(self, unfinished: SaveFolder) -> str:
        for save in committed(_saves_beside(unfinished)):
            with opened(save.path, self._options) as source:
                graph = source.graph()
            if "optimizer_states" in graph.children[graph.root]:
                other = unfinished.sibling(save.name)
                warn(f"the save of {unfinished.path} did not finish; using {other.path}")
                return other.path
        raise CheckpointNotFoundError(
            f"the save of {unfinished.path} did not finish, and no other beside it has an "
            "optimizer's state; remove it"
        )

    def remove_checkpoint(self, path: PathArg) -> None:
        """Remove a checkpoint once every save so far has been committed."""
        folder = SaveFolder.at(path, self._options)
        successor = self._latest.get(folder.parent)

        def remove() -> None:
            if successor and successor.path != folder.path:
                _move_links(folder, successor)
            folder.remove()

        self._writer.queue.then(remove, folder.path)

    def wait(self) -> None:
        """Wait for the background saves and removals, and raise a failure."""
        self._writer.queue.wait()

    def teardown(self) -> None:
        """Wait, and free the snapshots. Lightning calls this when `fit` ends."""
        self._latest.clear()
        self._writer.queue.close()


def _saves_beside(folder: SaveFolder, suffix: str = "") -> list[Save]:
    with storage_errors(f"read {folder.parent}"):
        saves = Listing(folder.storage, folder.parent).named_folders(suffix)
    return [save for save in saves if save.name != folder.name]


def _move_links(old: SaveFolder, new: SaveFolder) -> None:
    """Lightning removes a checkpoint before it moves `last.ckpt`, and may be killed in between."""
    for link in map(old.sibling, os.listdir(old.parent) if os.path.isdir(old.parent) else ()):
        with contextlib.suppress(FileNotFoundError, FileExistsError):  # Lightning is moving it too.
            if (
                link.name.startswith("last")
                and link.is_link()
                and os.readlink(link.path) == old.name
            ):
                os.symlink(new.name, staged := f"{link.path}.{os.getpid()}")
                os.replace(staged, link.path)


def _load(path: str, options: CheckpointOptions | None) -> dict[str, Any]:
    library("torch", "torch", path)

    def types(source: Source, tags: list[Tag]) -> hyperparameters.LightningTypes:
        return hyperparameters.LightningTypes("torch", source.is_native, tags)

    data = loaded(path, types, Selection(None, None), options, modules_as_records=True)
    if not isinstance(data, dict):
        raise MismatchError(f"{path}: expected Lightning's dict, found a {type(data).__name__}")
    return data


def load_from_checkpoint(
    cls: type[T], path: PathArg, *, options: CheckpointOptions | None = None, **keywords: Any
) -> T:
    """Like `cls.load_from_checkpoint`, whose keywords it takes, for our folders and its files."""
    for plugin in list(_plugins):
        plugin.wait()
    module: Any = cls
    given, key = path_text(path), module.CHECKPOINT_HYPER_PARAMS_KEY
    data = _load(given, options)
    if key in data:
        data[key] = _arguments(module, data, given, keywords)
    class_key = module.CHECKPOINT_HYPER_PARAMS_TYPE
    if str(data.get(class_key)).endswith("DictConfig"):
        data[key] = hyperparameters.as_config(data[key])
        data[class_key] = type(data[key])
    # Lightning has no public way to build a module from data, so it gets a file that we just made.
    library("torch", "torch", given).save(data, file := io.BytesIO())
    del data
    file.seek(0)
    if "weights_only" in inspect.signature(module.load_from_checkpoint).parameters:
        keywords["weights_only"] = False
    built: T = module.load_from_checkpoint(file, **keywords)
    return built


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


def _imported() -> list[str]:
    return [name for name in _PACKAGES if name in sys.modules]


def _register(packages: Iterable[str]) -> None:
    """Each of the two packages has an abstract class of its own, and importing either is slow."""
    for name in packages:
        fabric = "lightning.fabric" if name == "lightning" else name
        importlib.import_module(f"{fabric}.plugins").CheckpointIO.register(CheckpointIO)


_register(_imported())
