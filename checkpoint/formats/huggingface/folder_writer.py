"""Writing a model's folder over whatever model it had, so that no reader gets a mix of the two."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from checkpoint.errors import CheckpointError, UsageError, storage_errors
from checkpoint.formats.bundle.commit import committing_checkpoint_file, committing_file
from checkpoint.formats.common import notes
from checkpoint.formats.common.weight_map import INDEX_SUFFIX, check_index_size
from checkpoint.formats.format import Export
from checkpoint.formats.huggingface import configuration
from checkpoint.formats.huggingface.configuration import WEIGHTS_FIELD, Files
from checkpoint.formats.huggingface.note import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from checkpoint.formats.safetensors import writer as safetensors
from checkpoint.formats.safetensors.writer import Named
from checkpoint.storage import pathnames
from checkpoint.support.workers import Workers
from checkpoint.tensor.tensors import Array, Lazy, size_of

DEFAULT_SHARD_SIZE = 50 * 10**9  # That of `save_pretrained`.
MODEL, ADAPTER, DIFFUSION = "model", "adapter_model", "diffusion_pytorch_model"
_NUMBERS = r"(-new|-staged[0-9]+)?-[0-9]{5,6}-of-[0-9]{5,6}"
_WEIGHTS = re.compile(
    rf"({MODEL}|{ADAPTER}|{DIFFUSION})(({_NUMBERS})?\.safetensors"
    r"|(-staged[0-9]+)?\.safetensors\.index\.json)"
    rf"|(pytorch_model|{ADAPTER}|{DIFFUSION})(({_NUMBERS})?\.bin|\.bin\.index\.json)"
)


class Folder(NamedTuple):
    name: str  # That of a subfolder, or "".
    stem: str  # What the names of its weights' files begin with.
    weights: Export  # Its path is the folder's.
    groups: list[list[str]]  # The names of the tensors that stay together in one file.
    files: Files
    parameters: int  # 0 if the number is not known.


def check(export: Export) -> None:
    for folder in export.plan:
        storage, path = export.storage, folder.weights.path
        safetensors.check_tensors(folder.weights)
        config = configuration.fields_of(folder.files.get(ADAPTER_CONFIG))
        base = config.get("base_model_name_or_path")
        with storage_errors(f"write {path}"):
            if storage.is_file(path):
                raise UsageError(f"{path}: expected a folder for the model, found a file")
            if isinstance(base, str) and base and storage.same_place(base, path):
                raise UsageError(
                    f"{path} is the adapter's base model, which the adapter would replace; "
                    "choose another folder"
                )


def write(export: Export) -> None:
    workers = export.workers()
    workers.expect(sum(map(size_of, export.tensors.values())))
    for folder in export.plan:
        path = folder.weights.path
        with storage_errors(f"write {path}"):
            export.storage.make_folder(path)
            with export.storage.lock(path):
                _Replacement(folder, workers).run()


def _shards_of(folder: Folder, limit: int) -> list[Named]:
    """As in `save_pretrained`, what exceeds the limit gets a file and leaves the open one open."""
    shards: list[Named] = []
    current: dict[str, Array | Lazy] = {}
    used = 0
    for names in folder.groups:
        group = {name: folder.weights.tensors[name] for name in names}
        if (size := sum(map(size_of, group.values()))) > limit:
            shards.append(group)
            continue
        if used + size > limit:
            shards.append(current)
            current, used = {}, 0
        current |= group
        used += size
    return [*shards, current] if current else shards


class _Replacement:
    def __init__(self, folder: Folder, workers: Workers) -> None:
        self._folder, self._workers = folder, workers
        self._storage, self._path = folder.weights.storage, folder.weights.path
        named, limit = folder.weights.tensors, folder.weights.options.max_shard_size
        is_adapter = folder.stem == ADAPTER  # PEFT reads no shards.
        self._shards = [named] if is_adapter else _shards_of(folder, limit or DEFAULT_SHARD_SIZE)
        self._single = folder.stem + ".safetensors"
        self._index = self._single + INDEX_SUFFIX
        self._names = self._numbered(folder.stem) if self._shards[1:] else [self._single]
        self._present = set(self._storage.names_in(self._path))
        self._old = set(filter(_WEIGHTS.fullmatch, self._present))
        self._config = ADAPTER_CONFIG if is_adapter else CONFIG
        # The configuration of the other kind would have a reader join an adapter and a model.
        self._rival = CONFIG if is_adapter else ADAPTER_CONFIG

    def run(self) -> None:
        files, config = dict(self._folder.files), self._config
        old_config = self._read(config)
        if config == CONFIG and old_config:  # It stays, unless the new model has its own.
            files.setdefault(CONFIG, configuration.finished(old_config))
        if self._rival == CONFIG and not configuration.is_of_a_model(CONFIG, self._read(CONFIG)):
            self._present.discard(CONFIG)
        changes_config = files.get(config, old_config) != old_config or self._rival in self._present
        if self._old and (changes_config or self._shards[1:]):
            self._switch(files.get(config), changes_config)
        else:  # One file decides: the first index, or the single file, which readers prefer.
            self._write_shards(self._names)
            if self._shards[1:]:
                self._put(self._index, self._index_of(self._names))
            self._remove({self._rival} & self._present)
        for name in sorted(files, key=lambda name: name != config):
            if (old_config if name == config else None) != files[name] or changes_config:
                self._put(name, files[name])
        if config in self._folder.files and GENERATION_CONFIG not in files:
            self._remove({GENERATION_CONFIG} & self._present)
        live = {*self._names, *([self._index] if self._shards[1:] else [])}
        self._remove_weights(self._old - live)

    def _switch(self, config: bytes | None, changes_config: bool) -> None:
        """Make the new weights live under spare names, and then give them the usual ones."""
        stems = (f"{self._folder.stem}-staged{number}" for number in itertools.count(1))
        stem = next(s for s in stems if not any(name.startswith(s) for name in self._old))
        staged, staged_index = self._numbered(stem), stem + ".safetensors" + INDEX_SUFFIX
        self._write_shards(staged)
        index, fields = self._index_of(staged), configuration.fields_of(config)
        if changes_config and self._folder.stem == MODEL and fields:
            # With this field, one file switches both the configuration and the weights.
            self._put(staged_index, index)
            if self._rival in self._present:
                self._remove([CONFIG, self._rival])
            self._put(CONFIG, configuration.text_of(fields | {WEIGHTS_FIELD: staged_index}))
        elif changes_config:  # Nothing can switch both, so readers must find none for a moment.
            self._remove(({self._rival} | ({self._config} if config else set())) & self._present)
        self._put(self._index, index)
        self._remove_weights(self._old - {self._index})
        for spare, name in zip(staged, self._names, strict=True):
            self._storage.copy(self._at(spare), self._at(name))
        self._storage.sync_folder(self._path)
        if self._shards[1:]:
            self._put(self._index, self._index_of(self._names))
        self._old = {*staged, staged_index, self._index}

    def _write_shards(self, names: Sequence[str]) -> None:
        export, written = self._folder.weights, []
        try:
            for name, shard in zip(names, self._shards, strict=True):
                with committing_checkpoint_file(self._storage, self._at(name)) as file:
                    our_notes = {"version": notes.VERSION}
                    safetensors.write_file(file, export, shard, our_notes, self._workers)
                written.append(name)
        except BaseException:
            with contextlib.suppress(CheckpointError, OSError):
                self._remove(set(written) - {self._single})  # That one is live at once.
            raise

    def _numbered(self, stem: str) -> list[str]:
        count = len(self._shards)
        return [f"{stem}-{i + 1:05d}-of-{count:05d}.safetensors" for i in range(count)]

    def _index_of(self, names: Sequence[str]) -> bytes:
        pairs = zip(names, self._shards, strict=True)
        weight_map: Mapping[str, str] = {key: name for name, shard in pairs for key in shard}
        metadata = {"total_size": sum(map(size_of, self._folder.weights.tensors.values()))}
        if self._folder.parameters:
            metadata["total_parameters"] = self._folder.parameters
        text = configuration.text_of({"metadata": metadata, "weight_map": weight_map})
        check_index_size(text, self._at(self._index))
        return text

    def _at(self, name: str) -> str:
        return pathnames.join(self._path, name)

    def _read(self, name: str) -> bytes | None:
        if name not in self._present:
            return None
        return self._storage.read_bytes(self._at(name), configuration.MAX_SIZE)

    def _put(self, name: str, data: bytes) -> None:
        with committing_file(self._storage, self._at(name)) as file:
            file.reserve(0, len(data))
            file.write(0, data)

    def _remove(self, names: Iterable[str]) -> None:
        for name in (names := list(names)):
            self._storage.remove(self._at(name))
        if names:
            self._storage.sync_folder(self._path)

    def _remove_weights(self, names: Iterable[str]) -> None:
        """An index goes before its shards, and torch's files before those that hide them."""
        self._remove(sorted(names, key=lambda n: (".bin" not in n, "-of-" in n, n)))
