"""`ckpt show`: one tensor's values and statistics."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from checkpoint.catalog.catalog import Contents
from checkpoint.cli.output import columns, styled
from checkpoint.errors import TensorNotFoundError, UsageError
from checkpoint.formats import iterator_state
from checkpoint.formats.source import Source
from checkpoint.graph.keys import VARIABLE_SUFFIX
from checkpoint.graph.saved.patterns import Pattern
from checkpoint.support.phrases import did_you_mean, printable, some_of
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.tensors import Array, describe
from checkpoint.tools.comparison import widened

_BINS = 10
_BAR = 40
_MAX_JSON_VALUES = 10_000


def find_key(source: Source, name: str) -> str:
    """Accept a key, or any path of edges to a value."""
    for key in name, name + VARIABLE_SUFFIX, name.removesuffix(":0"):
        if source.find(key):
            return key
    contents = Contents(source)
    paths = contents.by_path()
    nodes = [found.node for found in Pattern(name).find(contents.graph)]
    beneath = [v for node in contents.graph.descendants(nodes) for v in contents.of_node(node)]
    if name in paths or len(beneath) == 1:
        return paths.get(name) or beneath[0].key
    if beneath:
        choices = some_of(list(map(contents.path, beneath)))
        raise UsageError(f"{name!r} holds several tensors; pick one of {choices}")
    raise TensorNotFoundError(f"{source.path} has no tensor {name!r}.{did_you_mean(name, paths)}")


def parse_index(text: str) -> tuple[Any, ...]:
    items: list[Any] = []
    for item in re.sub(r"\s", "", text).strip("[]").split(","):
        if not re.fullmatch(r"\.\.\.|-?[0-9]{1,18}|(-?[0-9]{1,18})?(:(-?[0-9]{1,18})?){1,2}", item):
            raise UsageError(f"--slice: expected an index such as '0:4,2', found {text!r}")
        numbers = [int(number) if number else None for number in item.strip(".").split(":")]
        items.append(... if item == "..." else slice(*numbers) if ":" in item else numbers[0])
    return tuple(items)


def report(source: Source, key: str, index: str | None) -> dict[str, Any]:
    info = source.info(key)
    box, rest = regions.split_index(parse_index(index), info.shape) if index else (None, ...)
    array = np.asarray(source.read(key, box)[rest])
    document: dict[str, Any] = {
        "key": key,
        "dtype": info.dtype.name,
        "shape": info.shape,
        "slice": index,
    }
    if info.dtype is dtypes.VARIANT:
        records = array.reshape(-1)
        if all(record.type_name == iterator_state.TYPE_NAME for record in records):
            return document | {
                "iterator": iterator_state.decode(records, f"{source.path}: {key!r}")
            }
        array = np.array([repr(record) for record in records], object).reshape(array.shape)
    elif info.dtype.size and array.size > 1:
        document["statistics"] = _statistics(array)
    return document | {"values": array}


def _statistics(array: Array) -> dict[str, Any]:
    def chunks() -> Iterator[Array]:
        wide = map(widened, tensors.chunks_of(array))
        return map(np.abs, wide) if array.dtype.kind == "c" else wide

    def total(measure: Callable[[Array], Any]) -> Any:
        return sum(measure(chunk[np.isfinite(chunk)]) for chunk in chunks())

    count, nans = total(len), sum(int(np.isnan(chunk).sum()) for chunk in chunks())
    found: dict[str, Any] = {"nan": nans, "inf": array.size - count - nans}
    if not count:
        return found
    low = min(float(c.min(initial=math.inf, where=np.isfinite(c))) for c in chunks())
    high = max(float(c.max(initial=-math.inf, where=np.isfinite(c))) for c in chunks())
    with np.errstate(over="ignore", invalid="ignore"):
        mean = float(total(lambda chunk: (chunk / count).sum()))
        deviation = math.sqrt(total(lambda chunk: np.square(chunk - mean).sum()) / count)
    found |= {"zeros": total(lambda chunk: int((chunk == 0).sum())), "min": low, "max": high}
    found |= {"mean": mean, "std": deviation}
    if low < high:
        edges = np.maximum.accumulate(
            [low * (1 - i / _BINS) + high * (i / _BINS) for i in range(_BINS + 1)]
        )
        edges[-1] = max(edges[-1], high)
        counts = total(lambda chunk: np.histogram(chunk, edges)[0])
        found["histogram"] = {"edges": edges.tolist(), "counts": counts.tolist()}
    return found


def as_json(document: dict[str, Any]) -> dict[str, Any]:
    def listed(array: Array) -> Any:
        return array.tolist() if array.size <= _MAX_JSON_VALUES else None

    if "iterator" in document:
        groups = document["iterator"].items()
        return document | {"iterator": {n: {k: listed(v) for k, v in g.items()} for n, g in groups}}
    return document | {"values": listed(document["values"])}


def _text(array: Array, threshold: int) -> str:
    def string(item: object) -> str:
        text = repr(item.decode(errors="replace") if isinstance(item, bytes) else item)
        return text if len(text) < 600 else f"{text[:600]}… ({len(text):,} characters)"

    options: dict[str, Any] = {"threshold": threshold, "precision": 4, "max_line_width": 80}
    return np.array2string(array, formatter={"object": string}, **options)


def lines(document: dict[str, Any]) -> Iterator[str]:
    yield styled(document["key"], bold=True)
    part = f", showing [{document['slice']}]" if document["slice"] else ""
    yield printable(describe(document["dtype"], document["shape"]) + part)
    for name, values in document.get("iterator", {}).items():
        yield styled(name, bold=True)
        rows = [
            ["", key.rpartition(":")[2] if "|" in key else key, " ".join(_text(v, 6).split())]
            for key, v in values.items()
        ]
        yield from columns(rows)
    if "values" in document:
        yield from map(printable, _text(document["values"], 100).splitlines())
    statistics = dict(document.get("statistics", {}))
    histogram = statistics.pop("histogram", None)
    if statistics:
        yield ""
        if "min" in statistics:
            yield "  ".join(
                f"{name} {statistics[name]:.6g}" for name in ("min", "max", "mean", "std")
            )
        counts = "  ".join(f"{statistics.get(n.lower(), 0):,} {n}" for n in ("NaN", "inf", "zeros"))
        yield styled(counts, fg="red") if statistics["nan"] or statistics["inf"] else counts
    if histogram:
        scale = _BAR / max(histogram["counts"])
        bins = zip(histogram["edges"], histogram["counts"], strict=False)
        yield from columns(
            [[f"≥ {edge:.4g}", f"{n:,}", "█" * math.ceil(n * scale)] for edge, n in bins],
            right=[0, 1],
        )
