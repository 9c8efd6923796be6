"""The files of `torch.save` and `save_file`, taken from live tensors and written by our engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from checkpoint.adapters.pytorch import pickling
from checkpoint.adapters.pytorch.torch_tensors import TorchTensorAdapter
from checkpoint.errors import CheckpointError, UnsavableError, UsageError
from checkpoint.formats.common import notes
from checkpoint.formats.common.zip_writer import write_zip
from checkpoint.formats.format import Export
from checkpoint.formats.pytorch.torch_writer import members_of
from checkpoint.formats.safetensors import writer as safetensors
from checkpoint.options import CheckpointOptions, sharding_option
from checkpoint.saving.background import SaveQueue
from checkpoint.saving.snapshot import Snapshot
from checkpoint.storage import WriteFile, storage_for
from checkpoint.support.cleanup import guarded
from checkpoint.support.workers import Workers
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array, Lazy

Content = Callable[[WriteFile], None]


def check_options(options: CheckpointOptions) -> None:
    named = {"trainable_only": options.trainable_only, "process_group": options.process_group}
    option = sharding_option(options) or next(filter(named.get, named), None)
    if option and not options.incremental:
        raise UsageError(
            f"the trainer's own files cannot follow {option}. Leave it out, or add "
            "incremental=True, which writes our own kind of folder"
        )


class StockFiles:
    """The files of one save. In the background, `finish` copies their tensors first."""

    def __init__(self, queue: SaveQueue, options: CheckpointOptions, in_background: bool) -> None:
        self._queue, self._options = queue, options
        self._snapshot = Snapshot(queue.spare_buffers()) if in_background else None
        self._adapter = TorchTensorAdapter()

    def _held(self, name: str, key: object, tensor: Array | Lazy) -> Array | Lazy:
        return self._snapshot.copy(f"{name}/{key}", tensor) if self._snapshot else tensor

    def torch_file(self, name: str, pickled: pickling.Pickled) -> Content:
        storages = [self._held(name, *each) for each in enumerate(pickled.storages)]
        members = members_of(pickled.data, storages)
        return lambda file: write_zip(file, members, Workers(self._options))

    def safetensors_file(
        self, name: str, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None
    ) -> Content:
        named = {key: self._held(name, key, self._adapter.value(t)) for key, t in tensors.items()}
        tags = {key: Tag.parse(self._adapter.type_tag(t)) for key, t in tensors.items()}
        export = Export(storage_for(name), name, named, self._options, metadata or {}, tags)
        safetensors.check(export)
        return functools.partial(
            safetensors.write_file,
            export=export,
            named=named,
            our_notes={"version": notes.VERSION},
            workers=export.workers(),
        )

    @guarded
    def finish(self, write: Callable[[], None], path: str) -> None:
        """Call `write`, which writes the contents and commits `path`, now or in the background."""
        if self._snapshot is None:
            return write()
        self._snapshot.finish(Workers(attrs.evolve(self._options, progress=None)))
        self._queue.add_save(write, path, self._snapshot.buffers, None).start()


def pickled(value: Any, path: str) -> pickling.Pickled:
    try:
        return pickling.pickled(value)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise UnsavableError(f"{path}: pickling it, as torch would, raised {error!r}") from error
