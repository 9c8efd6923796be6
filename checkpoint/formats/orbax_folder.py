"""Orbax's folders. `_METADATA` or an aggregate file has the tree. tensorstore reads the arrays."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from checkpoint.errors import CorruptCheckpointError, over_limit, storage_errors
from checkpoint.formats.common.streams import blaming, stream_of
from checkpoint.formats.common.weight_map import plain_file_name
from checkpoint.formats.flax_msgpack import tree_in
from checkpoint.formats.format import Candidate, Format, library
from checkpoint.formats.leaves import (
    Leaf,
    checked_shape,
    damaged_leaf,
    in_memory,
    unreadable_leaf,
)
from checkpoint.formats.orbax_aggregate import AGGREGATE, filled, has_aggregate, value_at
from checkpoint.formats.source import Source
from checkpoint.formats.tree import Budget, NoLeaves, hold_tree, nested
from checkpoint.storage import Storage, absolute, pathnames
from checkpoint.storage.interface import DanglingLink
from checkpoint.tensor import dtypes, regions
from checkpoint.tensor.expansion import ALWAYS_AFFORDABLE
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array

_TREE, _STEP = "_METADATA", "_CHECKPOINT_METADATA"
_COMMIT = "commit_success.txt"
_OF_V1 = "orbax.checkpoint"  # An empty file in a folder that the API `v1` wrote.
_JSON_FILES = ("metadata", "metrics", "data.json")
_STATE = "state"  # The item that `v1.save` writes and `v1.load` reads.
_MAX_JSON = 100_000_000
_MAX_ZSTD_RATIO = 1 << 15
_POSITION = 1  # The `key_type` of a place in a sequence.
_EMPTY: dict[str, Any] = {"None": NoLeaves, "Dict": dict, "List": list, "Tuple": tuple}


class OrbaxFolder(Source):
    """One tree, or a step's folder with a subfolder for each item that was saved."""

    description = "Orbax"

    def __init__(self, storage: Storage, path: str) -> None:
        super().__init__(storage, path)
        # The folder of one item is committed with the step that it lies in, if we may look there.
        step = (
            path
            if self._has(path, _STEP)
            else pathnames.dirname(absolute(path).rstrip("/" + os.sep))
        )
        with contextlib.suppress(PermissionError), storage_errors(f"read {step}"):
            if not self._has(path, _COMMIT) and _is_unfinished(storage, step, None):
                raise CorruptCheckpointError(
                    f"{path}: its save did not finish: expected {_COMMIT} or the time of a commit "
                    f"in {pathnames.join(step, _STEP)}, found neither"
                )
        self._tensorstore = library("tensorstore", "orbax", path)
        self._context = self._tensorstore.Context()
        self._arrays: list[Any] = []
        self._metrics: Leaf | None = None
        self._item_names: Collection[str] = ()
        self._is_state = False  # Whether the tree is the one item of `v1`.
        self._budget = Budget()
        self._copies = contextlib.ExitStack()
        with blaming(path, "its tree"):
            hold_tree(
                self,
                self._tree(path) if _is_tree(storage, path) else self._step(),
                self._budget,
                itemize=True,
            )

        if self._metrics:
            self.leaves.setdefault("metrics.json", self._metrics)

    def close(self) -> None:
        self._arrays.clear()  # tensorstore keeps files open for as long as these live.
        self._context = None
        self._copies.close()
        super().close()

    def renames_for(self, names: Iterable[str]) -> Mapping[str, str]:
        """Orbax loads the item `state` both by its name and as the whole checkpoint."""
        assert self.tree_graph is not None
        saved = self.tree_graph.children[self.tree_graph.root].keys()
        if self._is_state and _STATE not in saved and _STATE in names:
            return {"": _STATE}
        if _STATE in self._item_names and saved.isdisjoint(names):
            return {_STATE: ""}
        return {}

    def _has(self, folder: str, name: str) -> bool:
        with storage_errors(f"read {folder}"):
            return self.storage.is_file(pathnames.join(folder, name))

    def _json(self, folder: str, name: str) -> Any:
        with storage_errors(f"read {pathnames.join(folder, name)}"):
            data = self.storage.read_bytes(pathnames.join(folder, name), _MAX_JSON)
        self._budget.earn(len(data))
        return json.loads(data)

    def _step(self) -> Any:
        items = self._items(self.path, 2)
        if not items:
            raise ValueError(f"it has no {_TREE} and no items, so its save did not finish")
        # A manager gives its one item such a name, and its metrics a folder beside it.
        its_own = {"metrics"} if self._has(pathnames.join(self.path, "metrics"), "metrics") else ()
        [only, *others] = [name for name in items if name not in its_own] or ["metrics"]
        self._is_state = only == _STATE and not others and self._is_of_v1()
        if others or not (only in ("default", "pytree") or self._is_state):
            self._item_names = items.keys()
            return items
        if its_own:  # They are no part of the tree, but they can be read.
            self._metrics = in_memory(np.array(json.dumps(items["metrics"]).encode(), object))
        return items[only]

    def _is_of_v1(self) -> bool:
        """Its manager writes no `_OF_V1`, but each step names the classes that wrote the items."""
        if self._has(self.path, _OF_V1):
            return True
        stated = self._json(self.path, _STEP) if self._has(self.path, _STEP) else {}
        return ".v1." in str(stated.get("item_handlers"))

    def _items(self, holder: str, levels: int) -> dict[str, Any]:
        items = {}
        with storage_errors(f"read {holder}"):
            names = sorted(self.storage.names_in(holder))
            folders = [n for n in names if self.storage.is_folder(pathnames.join(holder, n))]
        for name in folders:
            folder = pathnames.join(holder, name)
            if _is_tree(self.storage, folder):
                items[name] = self._tree(folder)
            elif file := next((n for n in _JSON_FILES if self._has(folder, n)), None):
                items[name] = self._json(folder, file)
            else:
                inner = self._items(folder, levels - 1) if levels > 1 else None
                items[name] = inner or unreadable_leaf("item", "only trees and JSON are supported")
        return items

    def _tree(self, folder: str) -> Any:
        metadata = self._json(folder, _TREE) if self._has(folder, _TREE) else None
        strings = self._json(folder, "_strings.json") if self._has(folder, "_strings.json") else {}
        with storage_errors(f"read {folder}"):
            local = self._on_this_machine(folder)
            sizes = (
                os.path.getsize(os.path.join(at, n))
                for at, _, names in os.walk(local)
                for n in names
            )
            limit = ALWAYS_AFFORDABLE + _MAX_ZSTD_RATIO * sum(sizes)

        @functools.cache  # Otherwise a small file could have one array opened any number of times.
        def stored(name: str) -> Any:
            return strings[name] if name in strings else self._array(local, name, {}, limit)

        aggregate = self._aggregate(folder) if has_aggregate(self.storage, folder) else None
        if metadata is None:
            return filled(aggregate, stored)
        values = []
        for entry in metadata["tree_metadata"].values():
            steps, kind = entry["key_metadata"], entry["value_metadata"]["value_type"]
            name = ".".join(str(step["key"]) for step in steps)
            path = [int(s["key"]) if s["key_type"] == _POSITION else str(s["key"]) for s in steps]
            is_skipped = entry["value_metadata"].get("skip_deserialize")
            if is_skipped and (value := value_at(aggregate, path)) is not None:
                value = filled(value, stored)
            elif kind == "string" and not is_skipped:
                value = strings[name]
            elif kind in _EMPTY or kind == "NamedTuple":
                value = _EMPTY.get(kind, tuple)()
            elif is_skipped:
                value = damaged_leaf(kind, f"expected it in the file `{AGGREGATE}`, found none")
            else:
                value = self._array(local, name, metadata, limit)
                if kind == "scalar" and not (value.problem or value.shape):
                    value = value.load(()).item()
            values.append((path, value))
        return nested(values, self._budget)

    def _aggregate(self, folder: str) -> Any:
        file = self.open_file(pathnames.join(folder, AGGREGATE))
        self._budget.earn(file.size)
        return tree_in(file, self.storage, "orbax")

    def _on_this_machine(self, folder: str) -> str:
        """tensorstore has clients of its own for stores, which would not have our settings."""
        if not pathnames.is_url(folder):
            return os.path.abspath(folder)
        copy = self._copies.enter_context(tempfile.TemporaryDirectory())
        queue = [(folder, copy)]
        for source, target in queue:
            for name in filter(None, self.storage.names_in(source)):
                path, local = (
                    pathnames.join(source, name),
                    os.path.join(target, plain_file_name(name)),
                )
                if self.storage.is_folder(path):
                    os.mkdir(local)
                    queue.append((path, local))
                elif self.storage.is_file(path):
                    with (
                        contextlib.closing(self.storage.open(path)) as file,
                        open(local, "wb") as new,
                    ):
                        shutil.copyfileobj(stream_of(file, self.storage), new, 1 << 23)
        return copy

    def _array(self, folder: str, name: str, metadata: dict[str, Any], limit: int) -> Leaf:
        is_rooted = "\\" in name or os.path.splitdrive(name)[0]
        if "\0" in name or is_rooted or {"", ".", ".."} & set(name.split("/")):
            return damaged_leaf("array", "its name would lead out of the folder")
        store: dict[str, Any] = {"driver": "file", "path": os.path.join(folder, name, "")}
        if os.path.exists(os.path.join(folder, "manifest.ocdbt")):
            base = {"driver": "file", "path": os.path.join(folder, "")}
            store = {"driver": "ocdbt", "base": base, "path": name + "/"}
        spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "kvstore": store,
            # If every chunk was written, a missing one is damage and does not stand for zeros.
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
        }
        try:
            array = self._tensorstore.open(spec, read=True, context=self._context).result()
        except ValueError as error:
            return damaged_leaf("array", str(error))
        dtype, shape = dtypes.from_numpy(array.dtype.numpy_dtype), checked_shape(array.shape)
        if dtype is None or not dtype.size:
            return unreadable_leaf(array.dtype.name, f"its dtype {array.dtype.name} is unknown")
        chunk = tuple(array.chunk_layout.write_chunk.shape or ())
        if (size := max(dtype.nbytes(shape), dtype.nbytes(chunk))) > limit:
            return unreadable_leaf("array", over_limit(f"the shape {shape}", size, limit, "bytes"))
        arrays, number = self._arrays, len(self._arrays)
        arrays.append(array)

        def load(box: Box) -> Array:
            return np.asarray(arrays[number][regions.index_of(box)].read().result())

        return Leaf(dtype, shape, load)


def _is_tree(storage: Storage, folder: str) -> bool:
    return storage.is_file(pathnames.join(folder, _TREE)) or has_aggregate(storage, folder)


def _is_unmarked_save(storage: Storage, folder: str) -> bool:
    """Tell whether it is a tree or a step from before Orbax wrote metadata for those."""
    if has_aggregate(storage, folder) or storage.is_file(pathnames.join(folder, _OF_V1)):
        return True
    if not (storage.lists_folders and storage.is_folder(folder)):
        return False
    names = [n for n in storage.names_in(folder) if n and n != _COMMIT and not n.startswith(".")]
    # A step has only its items. Numbered folders are a run, and one with `_STEP` is a whole save.
    items = [pathnames.join(folder, name) for name in sorted(names)]
    with contextlib.suppress(PermissionError, DanglingLink):  # As for a disk's `lost+found`.
        return (
            not any(name[-1].isdigit() for name in names)
            and all(map(storage.is_folder, items))
            and any(_is_tree(storage, item) for item in items)
            and not any(storage.is_file(pathnames.join(item, _STEP)) for item in items)
        )
    return False


def _recognizes(candidate: Candidate) -> bool:
    if candidate.holds(_TREE) or candidate.holds(_STEP):
        return True
    return not candidate.head and _is_unmarked_save(candidate.storage, candidate.path)


def _is_unfinished(storage: Storage, folder: str, previous: str | None) -> bool:
    """Where Orbax does not rename a step's folder, the commit is a file that it writes last.

    Older releases wrote no such file when they did rename. So its absence counts only if the step
    has no time of a commit either, or if the run's step before has the file.
    """
    metadata = pathnames.join(folder, _STEP)
    has_metadata = storage.is_file(metadata)
    if not (has_metadata or previous) or storage.is_file(pathnames.join(folder, _COMMIT)):
        return False
    with contextlib.suppress(DanglingLink):
        if previous and storage.is_file(pathnames.join(previous, _COMMIT)):
            return has_metadata or _is_unmarked_save(storage, folder)
    if not has_metadata:
        return False
    try:
        stated = json.loads(storage.read_bytes(metadata, _MAX_JSON))
        return stated["commit_timestamp_nsecs"] is None
    except json.JSONDecodeError:  # Its writer was killed in the middle of it.
        return True
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


FORMAT = Format(
    _recognizes,
    lambda candidate: OrbaxFolder(candidate.storage, candidate.path),
    markers=(_TREE, _STEP),
    is_unmarked_save=_is_unmarked_save,
    is_unfinished=_is_unfinished,
)
