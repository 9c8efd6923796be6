"""`diff`: how two checkpoints differ, tensor by tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from checkpoint.catalog.catalog import Catalog
from checkpoint.formats.opener import opened
from checkpoint.formats.source import Source
from checkpoint.graph.keys import OPTIMIZER_SLOT
from checkpoint.storage import PathArg
from checkpoint.support.phrases import natural
from checkpoint.tensor.tensors import Array, describe

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions


class Difference(NamedTuple):
    path: str
    kind: str  # "only in first", "only in second", "shape", "dtype" or "values".
    first: str | None  # Dtype and shape.
    second: str | None
    changed: int | None = None  # Elements. A NaN equals a NaN.
    largest: float | None = None  # Among the elements where neither is NaN.
    nans: tuple[int, int] | None = None


def diff(
    first: PathArg, second: PathArg, options: CheckpointOptions | None = None
) -> list[Difference]:
    """Compare the tensors at equal paths, in any two formats. An empty list means no difference."""
    with opened(first, options) as one, opened(second, options) as other:
        ours, theirs = Catalog(one).by_path(), Catalog(other).by_path()
        # The same tensor is a/b in one format and a.b in another.
        spelled = {_plain(path): path for path in ours if path not in theirs}
        theirs = {p if p in ours else spelled.pop(_plain(p), p): k for p, k in theirs.items()}
        workers = one.workers(options)
        sizes = {
            p: one.info(ours[p]).dtype.nbytes(one.info(ours[p]).shape) for p in ours if p in theirs
        }
        workers.expect(sum(sizes.values()))
        found = []
        for path in sorted(ours.keys() | theirs.keys(), key=natural):
            found.append(_compare(path, one, ours.get(path), other, theirs.get(path)))
            workers.advance(sizes.get(path, 0))
    return [difference for difference in found if difference]


def _plain(path: str) -> str:
    return path.replace(OPTIMIZER_SLOT, "/").replace(".", "/")


def _compare(
    path: str, one: Source, key: str | None, other: Source, its_key: str | None
) -> Difference | None:
    a, b = one.info(key) if key else None, other.info(its_key) if its_key else None
    forms = describe(a.dtype, a.shape) if a else None, describe(b.dtype, b.shape) if b else None
    if not (a and b and key and its_key):
        return Difference(path, "only in first" if a else "only in second", *forms)
    if a.shape != b.shape:
        return Difference(path, "shape", *forms)
    kind = "values" if a.dtype is b.dtype else "dtype"
    if bool(a.dtype.size) != bool(b.dtype.size):
        return Difference(path, kind, *forms)
    changed, largest, nans = 0, 0.0, [0, 0]
    for x, y in zip(one.chunks(key), other.chunks(its_key), strict=True):
        if not a.dtype.size:
            changed += int(np.count_nonzero(x != y))
            continue
        exact = a.dtype is b.dtype and a.dtype.is_integer  # float64 cannot tell large ones apart.
        wide_x, wide_y = widened(x), widened(y)
        x_nan, y_nan = np.isnan(wide_x), np.isnan(wide_y)
        unequal = x != y if exact else (wide_x != wide_y) & ~(x_nan & y_nan)
        numbers = unequal & ~x_nan & ~y_nan
        changed += int(np.count_nonzero(unequal))
        with np.errstate(over="ignore", invalid="ignore"):
            largest = max(largest, float(np.abs(wide_x[numbers] - wide_y[numbers]).max(initial=0)))
        nans = [nans[0] + int(x_nan.sum()), nans[1] + int(y_nan.sum())]
    if not changed and kind == "values":
        return None
    if not a.dtype.size:
        return Difference(path, kind, *forms, changed)
    return Difference(path, kind, *forms, changed, largest, (nans[0], nans[1]))


def widened(array: Array) -> Array:
    with np.errstate(invalid="ignore"):  # A signalling NaN is just a NaN here.
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
