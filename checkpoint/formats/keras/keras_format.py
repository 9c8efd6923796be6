"""The row of Keras's files in the registry."""

from __future__ import annotations

import json

from checkpoint.formats.common.archive import Archive
from checkpoint.formats.common.streams import blaming, stream_of
from checkpoint.formats.format import Candidate, Format, library
from checkpoint.formats.keras import weight_names
from checkpoint.formats.keras.hdf5 import read_groups
from checkpoint.formats.keras.heap_check import HeapChecker
from checkpoint.formats.leaves import Block
from checkpoint.formats.source import Source
from checkpoint.formats.tree import Budget, hold_tree

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WEIGHTS, _CONFIG = "model.weights.h5", "config.json"
_METADATA, _ASSETS = "metadata.json", "assets/"
_MAX_CONFIG, _MAX_ASSETS = 100_000_000, 1 << 30


class KerasFile(Source):
    description = "Keras"

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate.storage, candidate.path)
        h5py = library("h5py", "keras", self.path)
        file, config = self.open_file(self.path), None
        assets: dict[str, bytes] = {}
        version = ""
        with blaming(self.path, "its weights"):
            if candidate.members:
                archive = Archive(file, self.storage)
                if _CONFIG in archive.members:
                    config = json.loads(archive.read(_CONFIG, _MAX_CONFIG))
                assets, version = _assets(archive), _version(archive)
                archive.block(_WEIGHTS).check(_WEIGHTS)  # The HDF5 library copes badly with damage.
                file, self.has_checksums = archive.open(_WEIGHTS), True
            whole = Block(file, 0, file.size)
            stream = HeapChecker(stream_of(file, self.storage), whole)
            self._hdf5 = h5py.File(stream, "r")
            try:
                budget = Budget(file.size + sum(map(len, assets.values())))
                top = read_groups(h5py, self._hdf5, whole, budget)
                stream.is_checking = False
                layout = weight_names.Layout(top, config, assets, version)
                nodes = hold_tree(self, layout.tree, budget, itemize=True)
                assert self.tree_graph is not None
                layout.annotate(self.tree_graph, nodes)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._hdf5.close()
        super().close()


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
    lambda candidate: candidate.head.startswith(_SIGNATURE) or _WEIGHTS in candidate.members,
    KerasFile,
    usual_names=("tf_model.h5", _WEIGHTS),
    usual_suffixes=(".keras", ".h5", ".hdf5"),
)
