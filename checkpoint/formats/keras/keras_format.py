"""The row of Keras's files in the registry."""

from __future__ import annotations

import json
from typing import Any

from checkpoint.formats.common.archive import Archive
from checkpoint.formats.common.streams import blaming, stream_of
from checkpoint.formats.common.weight_map import KERAS_INDEX_SUFFIX, beside, read_group_map
from checkpoint.formats.format import Candidate, Format, library
from checkpoint.formats.keras import hdf5, weight_names
from checkpoint.formats.keras.heap_check import HeapChecker
from checkpoint.formats.leaves import Block
from checkpoint.formats.source import Source
from checkpoint.formats.tree import Budget, hold_tree
from checkpoint.storage import ReadFile

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WEIGHTS, _CONFIG = "model.weights.h5", "config.json"
_METADATA, _ASSETS = "metadata.json", "assets/"
_MAX_CONFIG, _MAX_ASSETS = 100_000_000, 1 << 30


class KerasFile(Source):
    description = "Keras"

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate.storage, candidate.path)
        self._h5py = library("h5py", "keras", self.path)
        self._hdf5_files: list[Any] = []
        try:
            with blaming(self.path, "its weights"):
                layout, budget = self._shards() if _is_index(candidate) else self._one(candidate)
                nodes = hold_tree(self, layout.tree, budget, itemize=True)
                assert self.tree_graph is not None
                layout.annotate(self.tree_graph, nodes)
        except BaseException:
            self.close()
            raise

    def _one(self, candidate: Candidate) -> tuple[weight_names.Layout, Budget]:
        file, config, version = self.open_file(self.path), None, ""
        assets: dict[str, bytes] = {}
        if candidate.members:
            archive = Archive(file, self.storage)
            if _CONFIG in archive.members:
                config = json.loads(archive.read(_CONFIG, _MAX_CONFIG))
            assets, version = _assets(archive), _version(archive)
            archive.block(_WEIGHTS).check(_WEIGHTS)  # The HDF5 library copes badly with damage.
            file, self.has_checksums = archive.open(_WEIGHTS), True
        budget = Budget(file.size + sum(map(len, assets.values())))
        return weight_names.Layout(self._groups(file, budget), config, assets, version), budget

    def _shards(self) -> tuple[weight_names.Layout, Budget]:
        groups = read_group_map(self.storage, self.path)
        names = sorted(set().union(*groups.values()))
        files = {name: self.open_file(beside(self.path, name)) for name in names}
        budget, shards = Budget(sum(file.size for file in files.values())), {}
        for name, file in files.items():
            with blaming(file.path, "its weights"):
                shards[name] = self._groups(file, budget)
        for group, holders in groups.items():
            if absent := [name for name in holders if not hdf5.has_group(shards[name], group)]:
                raise ValueError(f"it lists {group!r} in {absent[0]}, which does not have that")
        top = hdf5.Group()
        for shard in shards.values():
            hdf5.merge(top, shard)
        return weight_names.Layout(top, None, {}, ""), budget

    def _groups(self, file: ReadFile, budget: Budget) -> hdf5.Group:
        whole = Block(file, 0, file.size)
        stream = HeapChecker(stream_of(file, self.storage), whole)
        self._hdf5_files.append(self._h5py.File(stream, "r"))
        top = hdf5.read_groups(self._h5py, self._hdf5_files[-1], whole, budget)
        stream.is_checking = False
        return top

    def close(self) -> None:
        for file in self._hdf5_files:
            file.close()
        super().close()


def _is_index(candidate: Candidate) -> bool:
    return candidate.path.lower().endswith(KERAS_INDEX_SUFFIX) and b"{" in candidate.head[:20]


def _recognizes(candidate: Candidate) -> bool:
    is_one_file = candidate.head.startswith(_SIGNATURE) or _WEIGHTS in candidate.members
    return is_one_file or _is_index(candidate)


def _assets(archive: Archive) -> dict[str, bytes]:
    names = [n for n in archive.members if n.startswith(_ASSETS) and not n.endswith("/")]
    archive.check_size(_ASSETS, sum(archive.block(name).size for name in names), _MAX_ASSETS)
    return {name.removeprefix(_ASSETS): archive.read(name, _MAX_ASSETS) for name in names}


def _version(archive: Archive) -> str:
    """Return the version of Keras that wrote the file, or "" if it does not say."""
    if _METADATA not in archive.members:
        return ""
    metadata = json.loads(archive.read(_METADATA, _MAX_CONFIG))
    return str(metadata.get("keras_version", "")) if isinstance(metadata, dict) else ""


FORMAT = Format(
    _recognizes,
    KerasFile,
    usual_names=("tf_model.h5", _WEIGHTS, "model" + KERAS_INDEX_SUFFIX),
    usual_suffixes=(".keras", ".h5", ".hdf5", KERAS_INDEX_SUFFIX),
)
