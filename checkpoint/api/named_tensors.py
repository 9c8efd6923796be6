"""Checkpoints of plain named tensors, with no object graph."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from checkpoint.errors import (
    CheckpointNotFoundError,
    MismatchError,
    TensorNotFoundError,
    UsageError,
    storage_errors,
)
from checkpoint.formats.bundle.commit import remove_bundle
from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.formats.bundle.writer import write_bundle
from checkpoint.formats.source import Source
from checkpoint.formats.v1.v1_format import write_v1
from checkpoint.opening.opener import opened, warn_of_hidden_folder
from checkpoint.options import DEFAULTS, CheckpointOptions, refuse_async, run_write_callbacks
from checkpoint.storage import PathArg, path_text, pathnames, storage_for
from checkpoint.support.cleanup import guarded
from checkpoint.support.collector import collector_paused
from checkpoint.support.phrases import bullets, did_you_mean, is_text
from checkpoint.tensor import regions, tensors
from checkpoint.tensor.dtypes import find_dtype
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, Read, Tensor, describe

Format = Literal["v2", "v1"]


def save_tensors(
    prefix: PathArg,
    tensors: Mapping[str, Any],
    format: Format = "v2",
    *,
    slices: Mapping[str, Any] | None = None,
    options: CheckpointOptions | None = None,
) -> str:
    """Write arrays under their names, in the order given, and return the prefix.

    `slices` says of which larger tensor an array is a part: "4 6 0,2:-", or the same as
    ((4, 6), np.s_[0:2, :]). For several parts of one tensor, give a dict from such strings to
    arrays, or a list of `SaveSpec`s, in the place of the array.
    """
    path = path_text(prefix)
    with collector_paused():
        named = _as_tensors(tensors, slices or {})
    options = options or DEFAULTS
    refuse_async(options)
    if format not in ("v2", "v1"):
        raise UsageError(f'expected format "v2" or "v1", found {format!r}')
    write = write_bundle if format == "v2" else write_v1
    storage = storage_for(path, options)
    warn_of_hidden_folder(storage, path)
    write(storage, path, named, options)
    run_write_callbacks(options, path)
    return path


def _as_tensors(given: Mapping[str, Any], slices: Mapping[str, Any]) -> dict[str, Tensor]:
    if not isinstance(given, Mapping):
        raise UsageError(f"expected a dict from names to arrays, found {type(given).__name__}")
    for name in given:
        if not isinstance(name, str) or not name or not _is_key(name):
            raise UsageError(f"expected a tensor's name to be text and not empty, found {name!r}")
    if stray := [name for name in slices if name not in given]:
        raise UsageError(f"slices names {stray[0]!r}, which is not among the tensors")
    return {
        name: tensors.from_slices([(slices[name], value)], name)
        if name in slices
        else tensors.as_tensor(value, name)
        for name, value in given.items()
    }


def _is_key(name: str) -> bool:
    # TensorFlow cannot list a key that is not UTF-8, and a leading 0 is for the keys of slices.
    return name[0] != "\0" and is_text(name)


def restore_tensors(
    prefix: PathArg,
    names: Iterable[str] | None = None,
    *,
    slices: Mapping[str, Any] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    preferred_shard: int | None = None,
    options: CheckpointOptions | None = None,
) -> dict[str, Any]:
    """Return the tensors `names`, by default all of them.

    `slices` picks a part of some: "4 6 0,2:-", ((4, 6), np.s_[0:2, :]), or just np.s_[0:2, :].
    A list of those gives a list of parts.
    `dtypes` states what some must be. Every mismatch is reported together, before any data is read.
    """
    slices, dtypes = slices or {}, dtypes or {}
    with opened(prefix, options, preferred_shard) as source:
        wanted = (
            [names] if isinstance(names, str) else list(source.tensors if names is None else names)
        )
        if stray := sorted({*slices, *dtypes} - set(wanted) if names is not None else ()):
            raise UsageError(f"slices or dtypes name {stray[0]!r}, which is not among the names")
        several = {name for name, spec in slices.items() if isinstance(spec, list)}
        requests = [
            Wanted(name, dtypes.get(name), spec)
            for name in dict.fromkeys([*wanted, *slices, *dtypes])
            for spec in (slices[name] if name in several else [slices.get(name)])
        ]
        check_requests(source, requests)
        arrays = source.read_many([(r.name, r.box) for r in requests], source.workers(options))
    found: dict[str, Any] = {}
    for request, array in zip(requests, arrays, strict=True):
        if request.name in several:
            found.setdefault(request.name, []).append(array[request.rest])
        else:
            found[request.name] = array[request.rest]
    return found


class Wanted:
    """A tensor to read and what is expected of it. `check_requests` sets `box`."""

    def __init__(self, name: str, dtype: Any, spec: Any, shape: Shape | None = None) -> None:
        self.name = name
        self.dtype = find_dtype(dtype)
        if dtype is not None and self.dtype is None:
            raise UsageError(f"{name}: TensorFlow's format has no dtype {dtype!r}")
        self.shape = shape
        self.box: Box | None = None
        self.rest: Any = ...
        self._index = None
        states_shape = isinstance(spec, tuple) and spec and isinstance(spec[0], tuple | list)
        if (isinstance(spec, str) and spec) or states_shape:
            self.shape, extents = tensors.slice_extents(spec, name)
            self.box = regions.box_of(extents, self.shape)
        elif spec is not None and not isinstance(spec, str):
            self._index = spec

    def problem(self, source: Source) -> str | None:
        info = source.find(self.name)
        if info is None:
            return "there is no such tensor."
        if (self.dtype or info.dtype) is not info.dtype or self.shape not in (None, info.shape):
            expected = describe(self.dtype or "shape", self.shape)
            return f"expected {expected}, found {describe(info.dtype, info.shape)}"
        if self._index is not None:
            try:
                regions.check_bounds(self._index, info.shape)
                self.box, self.rest = regions.split_index(self._index, info.shape)
            except UsageError as error:
                return str(error)
        return None


def check_requests(source: Source, requests: Iterable[Wanted]) -> None:
    lines, absent = [], 0
    for request in requests:
        if problem := request.problem(source):
            if source.find(request.name) is None:
                absent += 1
                problem += did_you_mean(str(request.name), source.tensors) if absent <= 5 else ""
            lines.append(f"{request.name}: {problem}")
    if lines:
        kind = TensorNotFoundError if absent else MismatchError
        raise kind(bullets(f"{source.path} does not fit, so nothing was read:", lines))


def verify_by_name(
    source: Source, targets: Sequence[tuple[str, Array]], options: CheckpointOptions | None
) -> Callable[[], None]:
    """Check that the named tensors fit the arrays. Returns the function that fills them."""
    for name, array in targets:
        if not array.flags.writeable or array.dtype.kind in "SUT":
            raise UsageError(f"{name}: cannot restore into a read-only or fixed-width array")
    check_requests(source, [Wanted(n, tensors.dtype_of(a), None, a.shape) for n, a in targets])
    reads, workers = [Read(name, array) for name, array in targets], source.workers(options)
    if (options or DEFAULTS).verify_first:
        return source.verify(reads, workers)
    return functools.partial(source.fill, reads, workers)


@guarded
def merge_checkpoints(
    checkpoint_prefixes: Iterable[PathArg],
    destination_prefix: PathArg,
    delete_old_dirs: bool = True,
    allow_missing_files: bool = False,
    options: CheckpointOptions | None = None,
) -> str:
    """Join V2 checkpoints into one, without rewriting their data, and return its prefix.

    The inputs are deleted once the result is committed, and so are their folders if that empties
    them and `delete_old_dirs` is set. Only slices of one tensor may share a name.
    """
    if isinstance(checkpoint_prefixes, str | os.PathLike):
        raise UsageError(f"expected a list of prefixes to merge, found {checkpoint_prefixes!r}")
    destination = path_text(destination_prefix)
    storage = storage_for(destination, options)
    bundles: list[Bundle] = []
    with contextlib.ExitStack() as files:
        for prefix in checkpoint_prefixes:
            try:
                source = files.enter_context(opened(prefix, options))
            except CheckpointNotFoundError:
                if allow_missing_files:
                    continue
                raise
            if not isinstance(source, Bundle) or not storage.holds_the_same_files(source.storage):
                raise UsageError(f"{source.path}: only V2 checkpoints on one storage can be merged")
            bundles.append(source)
        if not bundles:
            raise CheckpointNotFoundError(f"there is no checkpoint to merge into {destination}")
        warn_of_hidden_folder(storage, destination)
        write_bundle(storage, destination, {}, options or DEFAULTS, bundles)
    with storage_errors(f"delete the parts of {destination}"):
        for bundle in bundles:
            if not storage.same_place(bundle.path + INDEX_SUFFIX, destination + INDEX_SUFFIX):
                remove_bundle(storage, bundle.path)
                if delete_old_dirs:
                    storage.remove_folder_if_empty(pathnames.dirname(bundle.path))
    return destination
