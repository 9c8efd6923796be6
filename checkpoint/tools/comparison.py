"""`diff`: how two checkpoints differ, tensor by tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from checkpoint.catalog.catalog import Catalog
from checkpoint.graph.saved.selection import Patterns, Selection
from checkpoint.opening.opener import opened
from checkpoint.storage import PathArg
from checkpoint.support.phrases import natural
from checkpoint.tensor.tensors import Array, describe
from checkpoint.tools.pairing import Item, align_roots, items_in, paired

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions


class Difference(NamedTuple):
    path: str
    kind: str  # "only in first", "only in second", "shape", "dtype", "values" or "base".
    first: str | None  # Dtype and shape.
    second: str | None
    changed: int | None = None  # Elements. A NaN equals a NaN.
    largest: float | None = None  # Among the elements where neither is NaN.
    nans: tuple[int, int] | None = None


def diff(
    first: PathArg,
    second: PathArg,
    options: CheckpointOptions | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> list[Difference]:
    """Compare the values at equal paths, in any two formats. An empty list means no difference.

    `rename` applies to the first, and then `include` and `exclude` to both.
    """
    selection = Selection(include, exclude)
    with opened(first, options) as one, opened(second, options) as other:
        ours, theirs = Catalog(one).edited(None, rename, options), Catalog(other)
        unnamed = [[] if selection else each.unnamed() for each in (ours, theirs)]
        if not rename:
            align_roots(ours.graph, theirs.graph)
        selection.prune(ours.graph, theirs.graph)
        pairs = paired(items_in(ours, unnamed[0], theirs), items_in(theirs, unnamed[1], ours))
        pairs.sort(key=lambda pair: natural(pair[0]))
        sizes = [a.info.dtype.nbytes(a.info.shape) if a and b else 0 for _, a, b in pairs]
        workers, found = one.workers(options), []
        workers.expect(sum(sizes))
        for pair, size in zip(pairs, sizes, strict=True):
            found.append(_compare(*pair))
            workers.advance(size)
        bases = ours.graph.frozen_by_path(), theirs.graph.frozen_by_path()
        for path in sorted(bases[0].keys() & bases[1].keys(), key=natural):
            if bases[0][path] != bases[1][path]:
                found.append(Difference(path, "base", bases[0][path], bases[1][path]))
    return [difference for difference in found if difference]


def _compare(path: str, one: Item | None, other: Item | None) -> Difference | None:
    a, b = one.info if one else None, other.info if other else None
    forms = describe(a.dtype, a.shape) if a else None, describe(b.dtype, b.shape) if b else None
    if not (a and b and one and other):
        return Difference(path, "only in first" if a else "only in second", *forms)
    if a.shape != b.shape:
        return Difference(path, "shape", *forms)
    kind = "values" if a.dtype is b.dtype else "dtype"
    if bool(a.dtype.size) != bool(b.dtype.size):
        return Difference(path, kind, *forms)
    changed, largest, nans = 0, 0.0, [0, 0]
    for x, y in zip(one.chunks(), other.chunks(), strict=True):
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
