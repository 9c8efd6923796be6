"""One save of the Trainer. Its own code fills a staged folder, and we write the large files."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from checkpoint.errors import storage_errors
from checkpoint.integrations import (
    patches,
    stock_files,
    trainer_files,
    trainer_folders,
    trainer_objects,
)
from checkpoint.integrations.data_writer import DataWriter
from checkpoint.integrations.listeners import is_stock, listens
from checkpoint.integrations.stock_files import Content, StockFiles
from checkpoint.integrations.trainer_ranks import from_all_ranks
from checkpoint.integrations.trainer_weights import outside_adapters, unwrapped
from checkpoint.options import CheckpointOptions, run_write_callbacks
from checkpoint.runs.save_folder import TRAINERS_STATE_FILE, SaveFolder, Staged, is_of_the_prefix
from checkpoint.saving.background import can_run_in_background

# Each of these modules has safetensors' `save_file` under a name of its own.
_SAVE_FILE_USERS = ("safetensors.torch", "transformers.modeling_utils", "peft.peft_model")
_FSDP_SAVERS = ("save_fsdp_model", "save_fsdp_optimizer")
# A class that overrides one of these may use the files as soon as the stock method has returned.
_SAVING_METHODS = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler")
_NOT_PUSHED = "_saving"  # A push to the Hub leaves out the folders that begin with an underscore.


class Run:
    """What the mixin keeps. It is apart from the Trainer's attributes, whose names may grow."""

    def __init__(self) -> None:
        self.writer = DataWriter()
        self.passed_over: set[str] = set()  # The folders that the resume found not to be whole.
        self.began = time.time()
        self.staged: Staged | None = None

    def wait(self) -> None:
        try:
            self.writer.queue.wait()
        except Exception:
            self.drop_staged()
            raise
        self.drop_staged()

    def drop_staged(self) -> None:
        """After a commit there is nothing left to drop."""
        if self.staged:
            self.staged.close()
        self.staged = None


class _StagedFolder(Staged):
    """It takes along what a callback or a subclass has put into `checkpoint-N` during this run."""

    def __init__(
        self, target: SaveFolder, beside: str | None, began: float, adapters: list[str]
    ) -> None:
        super().__init__(target, target.name, beside)
        self._began, self._adapters = began, adapters

    def commit(self) -> None:
        top = self.target.path
        # The state of an earlier save must go even if the disk's clock is ahead of ours.
        has_a_save = os.path.exists(os.path.join(top, TRAINERS_STATE_FILE))
        for folder, _, names in os.walk(top):
            for name in (os.path.relpath(os.path.join(folder, each), top) for each in names):
                is_stale = has_a_save and trainer_files.is_own(name, self._adapters)
                if not (is_stale or is_of_the_prefix(name)):
                    with storage_errors(f"write {top}"), contextlib.suppress(FileNotFoundError):
                        self._keep_if_new(os.path.join(top, name), os.path.join(self.path, name))
        super().commit()

    def _keep_if_new(self, old: str, new: str) -> None:
        status = os.stat(old)  # A copy may have the modification time of its original.
        if max(status.st_mtime, status.st_ctime) >= self._began and not os.path.lexists(new):
            self.target.storage.make_folder(os.path.dirname(new))
            try:
                os.link(old, new)  # Unlike a copy, it also gets what is still being written.
            except OSError:
                self.target.storage.copy(old, new)


def save(
    trainer: Any, run: Run, options: CheckpointOptions, trial: Any, stock_save: Callable[[], None]
) -> None:
    """Every rank calls this in the place of the stock `_save_checkpoint`, which is `stock_save`."""
    arguments, output = trainer.args, trainer._get_output_dir(trial=trial)
    target = SaveFolder.at(os.path.join(output, f"checkpoint-{trainer.state.global_step}"), options)
    adapters = list(getattr(unwrapped(trainer), "peft_config", None) or ())
    run.wait()
    if arguments.should_save:
        hidden = os.path.join(target.parent, _NOT_PUSHED) if arguments.push_to_hub else None
        run.staged = _StagedFolder(target, hidden, run.began, adapters)
    told = from_all_ranks((run.staged and run.staged.path, _has_listener(trainer)))
    places = [run.staged and run.staged.path, *(path for path, _ in told)]
    # A rank that shares no disk with a rank that saves writes where it would without us.
    place = next((p for p in places if p and os.path.isdir(os.path.dirname(p))), target.path)
    must_wait = any(has_listener for _, has_listener in told) or not can_run_in_background()
    options = attrs.evolve(options, enable_async=options.enable_async and not must_wait)
    files = _TakenFiles(run, target, place, options, adapters)
    with (
        files.taking(),
        patches.on_instance(trainer, "_get_output_dir", lambda *_, **__: os.path.dirname(place)),
        patches.on_instance(trainer, "_push_from_checkpoint", lambda *_: None),
    ):
        stock_save()
    # Once all ranks have told this, each has written its generators' state.
    if any(from_all_ranks(run.staged and os.path.isdir(place))):
        _note_best(trainer, output, place)
        _commit(trainer, run, files, options)
    else:  # The program has replaced the Trainer's method by one that saves elsewhere.
        run.drop_staged()
    if must_wait:
        from_all_ranks(None)
    if arguments.push_to_hub:
        trainer._push_from_checkpoint(os.path.join(output, target.name))
    if run.staged:
        run.passed_over.discard(target.path)
        kept = trainer.state.best_model_checkpoint, arguments.save_total_limit
        passed_over = frozenset(run.passed_over)
        run.writer.queue.then(
            lambda: trainer_folders.rotate(target, *kept, passed_over, options), target.path
        )


def _has_listener(trainer: Any) -> bool:
    def is_overridden(obj: Any, name: str) -> bool:
        classes = [cls for cls in type(obj).__mro__ if name in vars(cls)]
        modules = [cls.__module__ for cls in classes]
        # A program may also have wrapped the method in the stock class itself.
        layers = (layer for cls in classes for layer in _layers(vars(cls)[name]))
        modules += (getattr(layer, "__globals__", {}).get("__name__", "") for layer in layers)
        is_own = any(not (is_stock(m) or m.startswith("checkpoint.")) for m in modules)
        return is_own or name in vars(obj)

    return (
        trainer.args.push_to_hub
        # The save that a signal asked for is followed by the end of the process.
        or getattr(trainer.args, "enable_jit_checkpoint", False)
        or any(listens(callback, "on_save") for callback in trainer.callback_handler.callbacks)
        or any(is_overridden(trainer, name) for name in _SAVING_METHODS)
        or is_overridden(unwrapped(trainer), "save_pretrained")
    )


def _layers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _note_best(trainer: Any, output: str, place: str) -> None:
    """The Trainer has looked for its best save among the staged ones."""
    state = trainer.state
    name = f"checkpoint-{state.best_global_step}"
    is_staged = state.best_model_checkpoint == os.path.join(os.path.dirname(place), name)
    best = os.path.join(output, name)
    if is_staged or (state.best_model_checkpoint != best and os.path.isdir(best)):
        state.best_model_checkpoint = best
        if trainer.args.should_save:
            state.save_to_json(os.path.join(place, TRAINERS_STATE_FILE))


def _commit(trainer: Any, run: Run, files: _TakenFiles, options: CheckpointOptions) -> None:
    staged = run.staged
    if options.incremental:
        state = trainer_objects.state_of(trainer, options)
        if staged:
            run.writer.save_into(staged, state, options)
        elif trainer_objects.is_joint(trainer, options):
            prefix = SaveFolder.at(files.place, options).prefix
            run.writer.save(state, prefix, options, files.target.prefix)
        return
    outside = outside_adapters(trainer)
    if staged:
        if outside:
            files.take_tensors(outside, os.path.join(files.place, trainer_files.BESIDE_ADAPTERS))

        def write() -> None:
            files.write_the_rest()
            staged.commit()
            run_write_callbacks(options, staged.target.path)

        files.stock.finish(write, staged.target.path)


class _TakenFiles:
    """Stands in for `torch.save` and `save_file` while the Trainer writes into `place`.

    If a later version of the Trainer writes in another way, its files are still staged and whole.
    """

    def __init__(
        self,
        run: Run,
        target: SaveFolder,
        place: str,
        options: CheckpointOptions,
        adapters: list[str],
    ) -> None:
        self.place, self._storage, self._options = place, target.storage, options
        self._in_background = bool(options.enable_async and run.staged and not options.incremental)
        self.stock = StockFiles(run.writer.queue, options, self._in_background)
        self.target = target
        self._contents: dict[str, Content] = {}
        self._adapters = adapters

    def _takes(self, path: Any) -> bool:
        if not isinstance(path, str | os.PathLike):
            return False
        if (name := self._name(os.fspath(path))).startswith(os.pardir + os.sep):
            return False
        if self._options.incremental:  # The prefix holds only the Trainer's own state.
            return trainer_files.is_own(name, self._adapters)
        return trainer_files.matches(os.path.basename(name), *trainer_files.LARGE)

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        def our_torch_save(stock: Any, obj: Any, f: Any, *more: Any, **keywords: Any) -> None:
            if more or keywords or not self._takes(f):
                stock(obj, f, *more, **keywords)
            elif not self._options.incremental:  # Otherwise the prefix has it.
                pickled = stock_files.pickled(obj, path := os.fspath(f))
                self._take(path, self.stock.torch_file(self._name(path), pickled))

        def our_save_file(stock: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
            if not self._takes(filename):
                stock(tensors, filename, metadata)
            elif not self._options.incremental:
                self.take_tensors(tensors, os.fspath(filename), metadata)

        def our_save_fsdp(stock: Any, *arguments: Any, **keywords: Any) -> None:
            if not (self._options.incremental and self.place in arguments):
                stock(*arguments, **keywords)

        # Another thread may have patched it already.
        save_file = inspect.unwrap(sys.modules["safetensors.torch"].save_file)
        with contextlib.ExitStack() as held:
            held.enter_context(patches.in_this_thread(torch, "save", our_torch_save))
            trainers = sys.modules["transformers.trainer"]
            for name in vars(trainers).keys() & _FSDP_SAVERS:
                held.enter_context(patches.in_this_thread(trainers, name, our_save_fsdp))
            for module in filter(None, map(sys.modules.get, _SAVE_FILE_USERS)):
                for name, value in list(vars(module).items()):
                    if inspect.isfunction(value) and inspect.unwrap(value) is save_file:
                        held.enter_context(patches.in_this_thread(module, name, our_save_file))
            yield
        if self._options.incremental:  # It would list shards that are not there.
            self._storage.remove(os.path.join(self.place, trainer_files.INDEX))

    def _name(self, path: str) -> str:
        """Return what is the same in every save, so that a snapshot's memory is used again."""
        return os.path.relpath(path, self.place)

    def take_tensors(self, tensors: Any, path: str, metadata: Any = None) -> None:
        self._take(path, self.stock.safetensors_file(self._name(path), tensors, metadata))

    def _take(self, path: str, content: Content) -> None:
        self._contents[path] = content
        if not self._in_background:
            self.write_the_rest()

    def write_the_rest(self) -> None:
        while self._contents:
            path, content = self._contents.popitem()
            with storage_errors(f"write {path}"):
                self._storage.remove(path)
                with self._storage.create(path) as file:
                    content(file)
