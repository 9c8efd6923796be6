"""`Trainer(plugins=[CheckpointIO()])`, for both `lightning` and `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from checkpoint.adapters.pytorch.pickling import Pickled
from checkpoint.errors import (
    CheckpointNotFoundError,
    MismatchError,
    UnsavableError,
    UsageError,
    storage_errors,
    warn,
)
from checkpoint.formats.bundle.commit import committing_checkpoint_file, remove_bundle
from checkpoint.integrations import hyperparameters, lightning_strategies, patches, stock_files
from checkpoint.integrations.data_writer import DataWriter
from checkpoint.integrations.lightning_callers import Caller, unwatched_caller
from checkpoint.integrations.lightning_loading import HYPERPARAMETERS, built_module, for_a_resume
from checkpoint.opening.opener import opened
from checkpoint.options import (
    DEFAULTS,
    CheckpointOptions,
    refuse_trainable_only,
    run_write_callbacks,
)
from checkpoint.runs.listing import Listing, committed
from checkpoint.runs.save_folder import SaveFolder, Staged, is_of_the_prefix
from checkpoint.runs.saves import Save
from checkpoint.saving.background import can_run_in_background
from checkpoint.storage import PathArg, path_text, pathnames
from checkpoint.storage.interface import RenamingStorage
from checkpoint.support.cleanup import guarded
from checkpoint.support.phrases import some_of

__all__ = ["CheckpointIO", "load_from_checkpoint"]

T = TypeVar("T")

_PACKAGES = ("lightning", "lightning_fabric")
_VERSION = "pytorch-lightning_version"

_plugins: weakref.WeakSet[CheckpointIO] = weakref.WeakSet()


class CheckpointIO:
    """Writes Lightning's own `.ckpt` files through our engine, and resumes without their code."""

    def __init__(self, options: CheckpointOptions | None = None) -> None:
        self._options = options or DEFAULTS
        refuse_trainable_only(self._options)
        if self._options.process_group:
            raise UsageError("Lightning saves on rank 0 alone, so process_group cannot apply")
        stock_files.check_options(self._options)
        # With `save_last`, each save is followed at once by another.
        self._writer = DataWriter(max_snapshots=2)
        self._latest: dict[str, SaveFolder] = {}  # By the folder that it is in.
        self._named: set[str] = set()  # The hyperparameters that a warning has named.
        self._tried: set[str] = set()  # The classes of the saves that are known to resume.
        self._has_tried_a_folder = False
        self._watched: list[Any] = []  # Those of Lightning's objects that have been made to wait.
        self._until_teardown = contextlib.ExitStack()
        _register(_imported() or [n for n in _PACKAGES if importlib.util.find_spec(n)])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._options,)  # Lightning pickles plugins for new processes.

    def __bool__(self) -> bool:
        """Lightning tells a plugin nothing before the first save, but asks this as it sets up."""
        if strategy := lightning_strategies.about_to_get_the_plugin(sys._getframe(1)):  # noqa: SLF001
            lightning_strategies.check(strategy, self._options)
            if lightning_strategies.is_model_parallel(strategy):
                # Every rank reads the whole file, so they share its pages.
                load = functools.partial(for_a_resume, options=self._options, mmap=True)
                lightning_strategies.connect(strategy, self, load)
        return True

    @guarded
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathArg, storage_options: Any = None
    ) -> None:
        """Write Lightning's dict. A save that anyone is told of is whole when this returns."""
        options, queue = self._options, self._writer.queue
        if storage_options is not None:
            options = attrs.evolve(options, storage_options=storage_options)
        target = _folder_at(path, options)
        self._refuse_other_folder(target)
        pickled = None if options.incremental else stock_files.pickled(checkpoint, target.path)
        is_tried = pickled.names <= self._tried if pickled else self._has_tried_a_folder
        in_background = options.enable_async and is_tried and can_run_in_background()
        if caller := unwatched_caller() if in_background else None:
            self._wait_where_saves_are_read(caller)
            queue.make_room()
        else:
            queue.wait()
        options = attrs.evolve(options, enable_async=bool(caller))
        if pickled:
            self._save_file(pickled, target, options)
        else:
            self._save_folder(checkpoint, target, options)
        if not is_tried and _VERSION in checkpoint:
            self._try_to_resume(target)
            if pickled:
                self._tried |= pickled.names
            else:
                self._has_tried_a_folder = True
        self._latest[target.parent] = target

    def _refuse_other_folder(self, target: SaveFolder) -> None:
        """A save takes the place of whatever has its name, so that must be a checkpoint."""
        if not (isinstance(target.storage, RenamingStorage) and target.is_folder()):
            return
        self._writer.queue.wait_for(target.path)
        if not target.is_folder():
            return
        with storage_errors(f"read {target.path}"):
            names = sorted(target.storage.names_in(target.path))
        # What a killed writer leaves beside the prefix is hidden.
        is_ours = target.is_incremental() or target.is_unfinished()
        others = [n for n in names if not (is_ours and (is_of_the_prefix(n) or n[0] == "."))]
        if others or not (is_ours or self._options.incremental):
            held = f" with {some_of(others)}" if others else ""
            raise UsageError(
                f"{target.path} is a folder{held}, which a checkpoint must not replace. Give the "
                f"checkpoint a name of its own, such as {pathnames.join(target.path, 'a.ckpt')}"
            )

    def _save_file(self, pickled: Pickled, target: SaveFolder, options: CheckpointOptions) -> None:
        files = stock_files.StockFiles(self._writer.queue, options, options.enable_async)
        content, storage = files.torch_file("", pickled), target.storage

        def write() -> None:
            if isinstance(storage, RenamingStorage) and target.is_folder():
                with contextlib.closing(Staged(target)) as staged:
                    with committing_checkpoint_file(storage, staged.path) as file:
                        content(file)
                    staged.commit()
            else:
                with committing_checkpoint_file(storage, target.path) as file:
                    content(file)
                if pathnames.is_url(target.path):  # There a folder may have the same name.
                    remove_bundle(storage, target.prefix)
            run_write_callbacks(options, target.path)

        files.finish(write, target.path)

    def _save_folder(self, data: Any, target: SaveFolder, options: CheckpointOptions) -> None:
        # The folder has no pickle, so a hyperparameter that is an object is left out.
        staged = Staged(target)
        self._until_teardown.callback(staged.close)
        self._writer.save_into(staged, self._savable(data), options)

    def _try_to_resume(self, saved: SaveFolder) -> None:
        try:
            for_a_resume(saved.path, self._options, is_trial=True)
        except MismatchError as error:
            raise UnsavableError(
                f"the save was written, but could not be resumed: {error}"
            ) from None

    def _wait_where_saves_are_read(self, caller: Caller) -> None:
        _plugins.add(self)
        queue = self._writer.queue
        # `ModelCheckpoint` picks a free name by asking for files, which may not be there yet.
        self._call_before(
            caller.callback,
            "file_exists",
            lambda filepath, trainer: queue.wait_for(_folder_at(filepath, self._options).path),
        )
        # This method calls every `on_train_end`, and Lightning's teardown comes only after those.
        self._call_before(caller.trainer.fit_loop, "on_run_end", queue.wait)

    def _call_before(self, owner: Any, name: str, wait: Callable[..., None]) -> None:
        if any(each is owner for each in self._watched):
            return
        stock = getattr(owner, name)

        def method(*arguments: Any, **keywords: Any) -> Any:
            wait(*arguments, **keywords)
            return stock(*arguments, **keywords)

        self._watched.append(owner)
        self._until_teardown.enter_context(patches.on_instance(owner, name, method))

    def _savable(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        data = dict(checkpoint) if _VERSION in checkpoint else checkpoint
        for key, class_key in HYPERPARAMETERS.items():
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
        given = _text_of(path)
        if (folder := _folder_at(path, self._options)).is_unfinished():
            given = self._stand_in(folder)
        loaded = for_a_resume(given, self._options)
        self._writer.start_run(SaveFolder.at(given, self._options))
        return loaded

    def _stand_in(self, unfinished: SaveFolder) -> str:
        """Lightning takes the newest name for the last save, even if a kill left it unfinished.

        That can be an incremental save in a store, or a folder that an earlier release began.
        """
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
        folder = _folder_at(path, self._options)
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
        self._watched.clear()
        self._latest.clear()
        self._writer.start_run()
        with self._until_teardown:
            self._writer.queue.close()


def _text_of(path: PathArg) -> str:
    """Lightning normalizes a `file://` URL as if it were a path, which leaves one slash."""
    return path_text(re.sub("^(file|local):/(?!/)", "/", path) if isinstance(path, str) else path)


def _folder_at(path: PathArg, options: CheckpointOptions) -> SaveFolder:
    return SaveFolder.at(_text_of(path), options)


def _saves_beside(folder: SaveFolder) -> list[Save]:
    with storage_errors(f"read {folder.parent}"):
        saves = Listing(folder.storage, folder.parent).named_saves()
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


def load_from_checkpoint(
    cls: type[T], path: PathArg, *, options: CheckpointOptions | None = None, **keywords: Any
) -> T:
    """Like `cls.load_from_checkpoint`, whose keywords it takes. It also reads our folders."""
    for plugin in list(_plugins):
        plugin.wait()
    built: T = built_module(cls, _text_of(path), options, keywords)
    return built


def _imported() -> list[str]:
    return [name for name in _PACKAGES if name in sys.modules]


def _register(packages: Iterable[str]) -> None:
    """Each of the two packages has an abstract class of its own, and importing either is slow."""
    for name in packages:
        fabric = "lightning.fabric" if name == "lightning" else name
        importlib.import_module(f"{fabric}.plugins").CheckpointIO.register(CheckpointIO)


_register(_imported())
