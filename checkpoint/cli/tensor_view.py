"""`ckpt show`: one tensor's values and statistics."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from checkpoint.cli.output import columns, styled
from checkpoint.errors import UsageError
from checkpoint.formats.common import iterator_state
from checkpoint.formats.source import Info, Source, TensorInfo
from checkpoint.support.phrases import printable
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, describe
from checkpoint.tools.comparison import widened

_BINS = 10
_BAR = 40
_MAX_JSON_VALUES = 10_000


class Histogram(NamedTuple):
    edges: list[float]
    counts: list[int]


class Statistics(NamedTuple):
    """All but the first two describe the finite values, and are None if there are none."""

    nan: int
    inf: int
    zeros: int | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    histogram: Histogram | None = None


class TensorView(NamedTuple):
    key: str
    dtype: str
    shape: Shape
    slice: str | None
    statistics: Statistics | None = None
    values: Array | None = None
    iterator: iterator_state.Groups | None = None  # In the place of `values`.


def parse_index(text: str) -> tuple[Any, ...]:
    items: list[Any] = []
    for item in re.sub(r"\s", "", text).strip("[]").split(","):
        if not re.fullmatch(r"\.\.\.|-?[0-9]{1,18}|(-?[0-9]{1,18})?(:(-?[0-9]{1,18})?){1,2}", item):
            raise UsageError(f"--slice: expected an index such as '0:4,2', found {text!r}")
        numbers = [int(number) if number else None for number in item.strip(".").split(":")]
        items.append(... if item == "..." else slice(*numbers) if ":" in item else numbers[0])
    return tuple(items)


class PlainView(NamedTuple):
    stored: TensorView  # The document that holds it.
    value: Any


def view_value(
    source: Source, name: str, index: str | None, as_json: bool
) -> TensorView | PlainView:
    # Most commands start faster without these.
    from checkpoint.catalog.lookup import locate
    from checkpoint.values.loaded_types import LoadedTypes, SimplestTypes

    types = SimplestTypes() if as_json else LoadedTypes("numpy", False, ())
    key, is_plain, value = locate(source, name, types)
    if not is_plain:
        return _view_tensor(
            source, key, source.info(key), functools.partial(source.read, key), index
        )
    if isinstance(value, np.ndarray) and (dtype := dtypes.from_numpy(value.dtype)):

        def read(box: Box | None) -> Array:
            return np.asarray(value if box is None else value[regions.index_of(box)])

        return _view_tensor(source, name, Info(dtype, value.shape), read, index)
    if index:
        raise UsageError(f"--slice: {name!r} is plain data; add an item's name to its path instead")
    return PlainView(TensorView(key, dtypes.STRING.name, (), None, values=source.read(key)), value)


def _view_tensor(
    source: Source,
    key: str,
    info: TensorInfo,
    read: Callable[[Box | None], Array],
    index: str | None,
) -> TensorView:
    box, rest = regions.split_index(parse_index(index), info.shape) if index else (None, ...)
    array = np.asarray(read(box)[rest])
    view = TensorView(key, info.dtype.name, info.shape, index)
    if info.dtype is dtypes.VARIANT:
        records = array.reshape(-1)
        if all(record.type_name == iterator_state.TYPE_NAME for record in records):
            return view._replace(iterator=iterator_state.decode(records, f"{source.path}: {key!r}"))
        array = np.array([repr(record) for record in records], object).reshape(array.shape)
    elif info.dtype.size and array.size > 1:
        view = view._replace(statistics=_statistics(array))
    return view._replace(values=array)


def _statistics(array: Array) -> Statistics:
    def chunks() -> Iterator[Array]:
        wide = map(widened, tensors.chunks_of(array))
        return map(np.abs, wide) if array.dtype.kind == "c" else wide

    def total(measure: Callable[[Array], Any]) -> Any:
        return sum(measure(chunk[np.isfinite(chunk)]) for chunk in chunks())

    count, nans = total(len), sum(int(np.isnan(chunk).sum()) for chunk in chunks())
    infinities = array.size - count - nans
    if not count:
        return Statistics(nans, infinities)
    low = min(float(c.min(initial=math.inf, where=np.isfinite(c))) for c in chunks())
    high = max(float(c.max(initial=-math.inf, where=np.isfinite(c))) for c in chunks())
    with np.errstate(over="ignore", invalid="ignore"):
        mean = float(total(lambda chunk: (chunk / count).sum()))
        deviation = math.sqrt(total(lambda chunk: np.square(chunk - mean).sum()) / count)
    zeros, histogram = total(lambda chunk: int((chunk == 0).sum())), None
    if low < high:
        edges = np.maximum.accumulate(
            [low * (1 - i / _BINS) + high * (i / _BINS) for i in range(_BINS + 1)]
        )
        edges[-1] = max(edges[-1], high)
        counts = total(lambda chunk: np.histogram(chunk, edges)[0])
        histogram = Histogram(edges.tolist(), counts.tolist())
    return Statistics(nans, infinities, zeros, low, high, mean, deviation, histogram)


def as_json(view: TensorView | PlainView) -> dict[str, Any]:
    def listed(array: Array) -> Any:
        return array.tolist() if array.size <= _MAX_JSON_VALUES else None

    if isinstance(view, PlainView):
        return as_json(view.stored) | {"value": view.value}
    document: dict[str, Any] = {
        "key": view.key,
        "dtype": view.dtype,
        "shape": view.shape,
        "slice": view.slice,
    }
    if view.iterator is not None:
        groups = view.iterator.items()
        document["iterator"] = {n: {k: listed(v) for k, v in g.items()} for n, g in groups}
    if view.statistics is not None:
        fields = view.statistics._asdict().items()
        document["statistics"] = {name: value for name, value in fields if value is not None}
    if view.values is not None:
        document["values"] = listed(view.values)
    return document


def _text(array: Array, threshold: int) -> str:
    def string(item: object) -> str:
        text = repr(item.decode(errors="replace") if isinstance(item, bytes) else item)
        return text if len(text) < 600 else f"{text[:600]}… ({len(text):,} characters)"

    options: dict[str, Any] = {"threshold": threshold, "precision": 4, "max_line_width": 80}
    return np.array2string(array, formatter={"object": string}, **options)


def lines(view: TensorView | PlainView) -> Iterator[str]:
    if isinstance(view, PlainView):
        from rich.pretty import pretty_repr

        yield styled(view.stored.key, bold=True)
        with np.printoptions(threshold=20, precision=4):
            text = pretty_repr(view.value, max_length=100, max_string=600)
        yield from map(printable, text.splitlines())
        return
    yield styled(view.key, bold=True)
    part = f", showing [{view.slice}]" if view.slice else ""
    yield printable(describe(view.dtype, view.shape) + part)
    for name, values in (view.iterator or {}).items():
        yield styled(name, bold=True)
        rows = [
            ["", key.rpartition(":")[2] if "|" in key else key, " ".join(_text(v, 6).split())]
            for key, v in values.items()
        ]
        yield from columns(rows)
    if view.values is not None:
        yield from map(printable, _text(view.values, 100).splitlines())
    if view.statistics is not None:
        yield from ["", *_statistics_lines(view.statistics)]


def _statistics_lines(found: Statistics) -> Iterator[str]:
    if found.min is not None:
        figures = {"min": found.min, "max": found.max, "mean": found.mean, "std": found.std}
        yield "  ".join(f"{name} {figure:.6g}" for name, figure in figures.items())
    counts = f"{found.nan:,} NaN  {found.inf:,} inf  {found.zeros or 0:,} zeros"
    yield styled(counts, fg="red") if found.nan or found.inf else counts
    if histogram := found.histogram:
        scale = _BAR / max(histogram.counts)
        bins = zip(histogram.edges, histogram.counts, strict=False)
        yield from columns(
            [[f"≥ {edge:.4g}", f"{n:,}", "█" * math.ceil(n * scale)] for edge, n in bins],
            right=[0, 1],
        )
