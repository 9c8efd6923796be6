"""One save of the Trainer. Its own code fills a staged folder, and we write the large files."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from checkpoint.errors import storage_errors
from checkpoint.integrations import peft_state, stock_files, trainer_folders, trainer_objects
from checkpoint.integrations.data_writer import DataWriter
from checkpoint.integrations.listeners import is_stock, listens
from checkpoint.integrations.stock_files import Content, StockFiles
from checkpoint.integrations.trainer_ranks import from_all_ranks
from checkpoint.integrations.trainer_weights import BESIDE_ADAPTERS, unwrapped
from checkpoint.options import CheckpointOptions, run_write_callbacks
from checkpoint.runs.save_folder import SaveFolder, Staged
from checkpoint.saving.background import can_run_in_background

# Each of these modules has safetensors' `save_file` under a name of its own.
_SAVE_FILE_USERS = ("safetensors.torch", "transformers.modeling_utils", "peft.peft_model")
# A class that overrides one of these may use the files as soon as the stock method has returned.
_SAVING_METHODS = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler")
_LARGE_FILES = ("*.safetensors", "optimizer.pt")
_STATE_FILES = (*_LARGE_FILES, "*.index.json", "scheduler.pt", "scaler.pt", "rng_state*.pth")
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
            self._drop_staged()
            raise
        self._drop_staged()

    def _drop_staged(self) -> None:
        """After a commit there is nothing left to drop."""
        if self.staged:
            self.staged.close()
        self.staged = None


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


def save(
    trainer: Any, run: Run, options: CheckpointOptions, trial: Any, stock_save: Callable[[], None]
) -> None:
    """Every rank calls this in the place of the stock `_save_checkpoint`, which is `stock_save`."""
    arguments, output = trainer.args, trainer._get_output_dir(trial=trial)
    target = SaveFolder.at(os.path.join(output, f"checkpoint-{trainer.state.global_step}"), options)
    run.wait()
    if arguments.should_save:
        hidden = os.path.join(target.parent, _NOT_PUSHED) if arguments.push_to_hub else None
        run.staged = Staged(target, target.name, hidden)
    told = from_all_ranks((run.staged and run.staged.path, _has_listener(trainer)))
    places = [run.staged and run.staged.path, *(path for path, _ in told)]
    # A rank that shares no disk with a rank that saves writes where it would without us.
    place = next((p for p in places if p and os.path.isdir(os.path.dirname(p))), target.path)
    must_wait = any(has_listener for _, has_listener in told) or not can_run_in_background()
    options = attrs.evolve(options, enable_async=options.enable_async and not must_wait)
    files = _TakenFiles(run, target, place, options)
    with (
        files.taking(),
        replaced(trainer, "_get_output_dir", lambda *_, **__: os.path.dirname(place)),
        replaced(trainer, "_push_from_checkpoint", lambda *_: None),
    ):
        stock_save()
    _note_best(trainer, output, place)
    writes_files = run.staged and not options.incremental
    if outside := writes_files and peft_state.outside_adapters(unwrapped(trainer)):
        files.take_tensors(outside, os.path.join(place, BESIDE_ADAPTERS))
    from_all_ranks(None)  # Each rank has written its generators' state.
    _commit(trainer, run, files, options)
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
        modules = (cls.__module__ for cls in type(obj).__mro__ if name in vars(cls))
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


def _note_best(trainer: Any, output: str, place: str) -> None:
    """The Trainer has looked for its best save among the staged ones."""
    state = trainer.state
    name = f"checkpoint-{state.best_global_step}"
    is_staged = state.best_model_checkpoint == os.path.join(os.path.dirname(place), name)
    best = os.path.join(output, name)
    if is_staged or (state.best_model_checkpoint != best and os.path.isdir(best)):
        state.best_model_checkpoint = best
        if trainer.args.should_save:
            state.save_to_json(os.path.join(place, trainer_folders.STATE_FILE))


def _commit(trainer: Any, run: Run, files: _TakenFiles, options: CheckpointOptions) -> None:
    staged = run.staged
    if staged:
        _keep_files_of_this_run(staged, run.began)
    if options.incremental:
        state = trainer_objects.state_of(trainer, options)
        if staged:
            run.writer.save_into(staged, state, options)
        elif trainer_objects.is_joint(trainer, options):
            prefix = SaveFolder.at(files.place, options).prefix
            run.writer.save(state, prefix, options, files.target.prefix)
    elif staged:

        def write() -> None:
            files.write_the_rest()
            staged.commit()
            run_write_callbacks(options, staged.target.path)

        files.stock.finish(write, staged.target.path)


def _keep_files_of_this_run(staged: Staged, began: float) -> None:
    """A callback or a subclass may have put files in the folder before its save."""
    target = staged.target
    with storage_errors(f"write {target.path}"):
        for folder, _, names in os.walk(target.path):
            for name in names:
                old = os.path.join(folder, name)
                new = os.path.join(staged.path, os.path.relpath(old, target.path))
                is_state = _matches(name, _STATE_FILES) or old.startswith(target.prefix + ".")
                if not (is_state or os.path.lexists(new)) and os.path.getmtime(old) >= began:
                    target.storage.make_folder(os.path.dirname(new))
                    target.storage.copy(old, new)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


class _TakenFiles:
    """Stands in for `torch.save` and `save_file` while the Trainer writes into `place`.

    If a later version of the Trainer writes in another way, its files are still staged and whole.
    """

    def __init__(
        self, run: Run, target: SaveFolder, place: str, options: CheckpointOptions
    ) -> None:
        self.place, self._storage, self._options = place, target.storage, options
        self.target = target
        self._waits = bool(options.enable_async and run.staged and not options.incremental)
        self.stock = StockFiles(run.writer.queue, options, self._waits)
        self._contents: dict[str, Content] = {}
        self._thread = threading.get_ident()

    def _takes(self, path: Any) -> bool:
        if threading.get_ident() != self._thread or not isinstance(path, str | os.PathLike):
            return False
        patterns = _STATE_FILES if self._options.incremental else _LARGE_FILES
        is_inside = os.path.abspath(path).startswith(os.path.join(self.place, ""))
        return is_inside and _matches(os.path.basename(path), patterns)

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        torch_save, save_file = torch.save, sys.modules["safetensors.torch"].save_file

        def our_torch_save(obj: Any, f: Any, *more: Any, **keywords: Any) -> None:
            if more or keywords or not self._takes(f):
                torch_save(obj, f, *more, **keywords)
            elif not self._options.incremental:  # Otherwise the prefix has it.
                pickled = stock_files.pickled(obj, path := os.fspath(f))
                self._take(path, self.stock.torch_file(self._name(path), pickled))

        def our_save_file(tensors: Any, filename: Any, metadata: Any = None) -> None:
            if not self._takes(filename):
                save_file(tensors, filename, metadata)
            elif not self._options.incremental:
                self.take_tensors(tensors, os.fspath(filename), metadata)

        with contextlib.ExitStack() as patches:
            patches.enter_context(replaced(torch, "save", our_torch_save))
            for module in filter(None, map(sys.modules.get, _SAVE_FILE_USERS)):
                for name in [name for name, held in vars(module).items() if held is save_file]:
                    patches.enter_context(replaced(module, name, our_save_file))
            yield
        if self._options.incremental:  # It would list shards that are not there.
            self._storage.remove(os.path.join(self.place, "model.safetensors.index.json"))

    def _name(self, path: str) -> str:
        """Return what is the same in every save, so that a snapshot's memory is used again."""
        return os.path.relpath(path, self.place)

    def take_tensors(self, tensors: Any, path: str, metadata: Any = None) -> None:
        self._take(path, self.stock.safetensors_file(self._name(path), tensors, metadata))

    def _take(self, path: str, content: Content) -> None:
        self._contents[path] = content
        if not self._waits:
            self.write_the_rest()

    def write_the_rest(self) -> None:
        while self._contents:
            path, content = self._contents.popitem()
            with storage_errors(f"write {path}"):
                self._storage.remove(path)
                with self._storage.create(path) as file:
                    content(file)
