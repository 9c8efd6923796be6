"""`Dataset`: a pipeline in which any element can be computed from its position alone."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checkpoint.data.iterator import DatasetIterator, Policy
from checkpoint.data.order import shuffled
from checkpoint.data.stages import Getter, Stage, Visit
from checkpoint.data.state import StorableDataset
from checkpoint.errors import UnsavableError, UsageError, positive
from checkpoint.formats.common.checksum import crc32c
from checkpoint.graph.live.builtin import strings_like
from checkpoint.tensor.tensors import Array

VERSION = 1
_SAMPLED_ROWS = 256


class Dataset(StorableDataset):
    """An input pipeline. Start with `range` or `from_arrays`; each stage returns a new dataset."""

    output_node = b"trackable_checkpoint.Dataset"

    def __init__(self, stages: tuple[Stage, ...], length: int | None, get: Getter) -> None:
        self.stages = stages
        self.length = length  # None if it never ends.
        self._get = get

    @classmethod
    def range(cls, *arguments: int) -> Dataset:
        """Yield the numbers of Python's `range(*arguments)`, as int64."""
        numbers = builtins.range(*arguments)
        stage = Stage({"stage": "range", "arguments": [numbers.start, numbers.stop, numbers.step]})
        return cls((stage,), len(numbers), lambda i, _: np.int64(numbers[i]))

    @classmethod
    def from_arrays(cls, arrays: Any) -> Dataset:
        """Yield the rows of an array, or of a tuple or dict of arrays of one length."""
        arrays = _mapped(np.asarray, arrays)
        lengths: list[tuple[int, ...]] = []
        _mapped(lambda array: lengths.append(array.shape[:1]), arrays)
        if len(set(lengths)) != 1 or not lengths[0]:
            raise UsageError(f"expected arrays of one length, found lengths {lengths}")
        stage = Stage({"stage": "from_arrays"}, arrays)
        return cls((stage,), lengths[0][0], lambda i, _: _mapped(operator.itemgetter(i), arrays))

    def shuffle(self, buffer_size: int | None = None, seed: int | None = None) -> Dataset:
        """Permute the elements anew each epoch; with `buffer_size`, within runs of that many."""
        span = self.length if buffer_size is None else positive("buffer_size", buffer_size)
        if span is None:
            raise UsageError("an endless dataset needs a buffer_size; or shuffle before repeat")
        number = sum(stage.definition["stage"] == "shuffle" for stage in self.stages)

        def get(i: int, visit: Visit) -> Any:
            start = i - i % span
            size = span if self.length is None else min(span, self.length - start)
            place = shuffled(i - start, size, visit.seeds[number], start, *visit.epochs)
            return self._get(start + place, visit)

        seed = None if seed is None else operator.index(seed)
        return self._then("shuffle", self.length, get, buffer_size=buffer_size and span, seed=seed)

    def map(
        self,
        function: Callable[[Any], Any],
        name: str | None = None,
        external_state: bool | None = None,
    ) -> Dataset:
        """Apply `function` to each element. The definition records `name`, or else the function's.

        `external_state` says whether the function depends on state that is not saved. By default
        that is assumed if it uses a random generator or an iterator that the checkpoint lacks.
        """
        name = name or getattr(function, "__name__", type(function).__name__)
        stage = Stage({"stage": "map", "name": name}, (function, external_state))
        return Dataset((*self.stages, stage), self.length, lambda i, v: function(self._get(i, v)))

    def batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """Stack each `batch_size` consecutive elements. `drop_remainder` drops a short last one."""
        size = positive("batch_size", batch_size)
        length, get = self._runs(size, size, drop_remainder)
        return self._then(
            "batch", length, get, batch_size=size, drop_remainder=bool(drop_remainder)
        )

    def window(self, size: int, shift: int | None = None, drop_remainder: bool = False) -> Dataset:
        """Yield datasets of `size` consecutive elements, each starting `shift` after the last."""
        size = positive("size", size)
        shift = size if shift is None else positive("shift", shift)
        length, get = self._runs(size, shift, drop_remainder)
        arguments = {"size": size, "shift": shift, "drop_remainder": bool(drop_remainder)}
        return self._then(
            "window", length, lambda i, v: Dataset.from_arrays(get(i, v)), **arguments
        )

    def repeat(self, count: int | None = None) -> Dataset:
        """Repeat `count` times, by default for ever."""
        count = None if count is None else positive("count", count)
        once = self.length
        if not once:  # Empty, or endless already.
            return self._then("repeat", once, self._get, count=count)

        def get(i: int, visit: Visit) -> Any:
            return self._get(i % once, Visit(visit.seeds, (*visit.epochs, i // once)))

        return self._then("repeat", count and count * once, get, count=count)

    def shard(self, num_shards: int, index: int) -> Dataset:
        """Keep every `num_shards`th element. A shuffle before this needs one seed on all shards."""
        step, index = positive("num_shards", num_shards), operator.index(index)
        if not 0 <= index < step:
            raise UsageError(f"index: expected 0 to {step - 1}, found {index}")
        if step > 1 and any(stage.definition.get("seed", 0) is None for stage in self.stages):
            raise UsageError("shards of an unseeded shuffle would overlap; seed it or shard first")
        length = self.length and len(builtins.range(index, self.length, step))
        arguments = {"num_shards": step, "index": index}
        return self._then("shard", length, lambda i, v: self._get(index + i * step, v), **arguments)

    def iterator(self, epoch: int = 0, external_state: Policy = "fail") -> DatasetIterator:
        """Return an iterator to hand to a `Checkpoint`. `epoch` changes every shuffle's order."""
        return DatasetIterator(self, epoch, external_state)

    def __iter__(self) -> DatasetIterator:
        return self.iterator()

    def definition(self) -> list[dict[str, Any]]:
        """Return the stages and their parameters as plain data. Arrays appear as fingerprints."""
        stages = [dict(stage.definition) for stage in self.stages]
        stages[0].update(self._fingerprints)
        return stages

    @functools.cached_property
    def _fingerprints(self) -> dict[str, Any]:
        arrays = self.stages[0].payload
        return {} if arrays is None else {"arrays": _outline(arrays, _fingerprint)}

    def element(self, position: int, seeds: Sequence[int], epoch: int) -> Any:
        """Compute the element at `position`, given a seed for each shuffle and the epoch."""
        return self._get(position, Visit(seeds, (epoch,)))

    def _then(self, stage: str, length: int | None, get: Getter, **arguments: Any) -> Dataset:
        return Dataset((*self.stages, Stage({"stage": stage, **arguments})), length, get)

    def _runs(self, size: int, shift: int, drop_remainder: bool) -> tuple[int | None, Getter]:
        total = self.length

        def get(i: int, visit: Visit) -> Any:
            stop = i * shift + size if total is None else min(i * shift + size, total)
            rows = [self._get(j, visit) for j in builtins.range(i * shift, stop)]
            return _mapped(_stacked, *rows)

        if total is None:
            return None, get
        return len(builtins.range(0, total - size + 1 if drop_remainder else total, shift)), get

    def stored_form(self, store: Callable[[Array], int]) -> Any:
        stages = [dict(stage.definition) for stage in self.stages]
        if maps := [stage["name"] for stage in stages if stage["stage"] == "map"]:
            raise UnsavableError(
                f"a dataset with map({maps[0]}) cannot be a saved value: code is never saved"
            )
        if (arrays := self.stages[0].payload) is not None:
            stages[0]["arrays"] = _outline(
                arrays, lambda a: f"{store(a)}" + "U" * (a.dtype.kind == "U")
            )
        return {"version": VERSION, "stages": stages}

    @staticmethod
    def from_stored_form(definition: Any, load: Callable[[int], Array]) -> Dataset:
        """Rebuild a dataset from its `stored_form`. `load` gives an array by its number."""
        return _rebuild(definition, load)


def _rebuild(description: Any, load: Callable[[int], Array]) -> Dataset:
    if description["version"] != VERSION:
        raise ValueError(f"expected version {VERSION}, found {description['version']!r:.20}")

    def arrays(outline: Any) -> Any:
        if isinstance(outline, str):
            array = load(int(outline.removesuffix("U")))
            return strings_like(np.empty(0, str), array) if outline.endswith("U") else array
        return (
            tuple(map(arrays, outline))
            if isinstance(outline, list)
            else {k: arrays(v) for k, v in outline.items()}
        )

    source, *stages = description["stages"]
    is_range = source["stage"] == "range"
    dataset = (
        Dataset.range(*source["arguments"])
        if is_range
        else Dataset.from_arrays(arrays(source["arrays"]))
    )
    methods = (Dataset.shuffle, Dataset.batch, Dataset.window, Dataset.repeat, Dataset.shard)
    by_name: dict[str, Callable[..., Dataset]] = {method.__name__: method for method in methods}
    for arguments in stages:
        dataset = by_name[arguments.pop("stage")](dataset, **arguments)
    return dataset


def _stacked(*values: Any) -> Array:
    # numpy's own string type would cut zeros off the end of a record.
    return np.array(values, object) if type(values[0]) is bytes else np.stack(values)


def _mapped(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to the matching leaves of nested tuples and dicts."""
    if isinstance(first, Mapping):
        return {
            key: _mapped(function, first[key], *(other[key] for other in others)) for key in first
        }
    if isinstance(first, tuple):
        items = [_mapped(function, *column) for column in zip(first, *others, strict=True)]
        return tuple.__new__(type(first), items)
    return function(first, *others)


def _outline(arrays: Any, leaf: Callable[[Array], str]) -> Any:
    """Return the nesting of `arrays` as JSON, with a string for each array."""
    if isinstance(arrays, Mapping):
        return {str(key): _outline(value, leaf) for key, value in arrays.items()}
    return [_outline(item, leaf) for item in arrays] if isinstance(arrays, tuple) else leaf(arrays)


def _fingerprint(array: Array) -> str:
    """Return the dtype, the shape and a checksum of sampled rows, as all may not fit in memory."""
    crc = 0
    for row in builtins.range(0, len(array), len(array) // _SAMPLED_ROWS + 1):
        values = array[row : row + 1]
        if array.dtype.hasobject:  # The bytes of other objects differ between processes.
            crc = crc32c(repr([v for v in values.flat if isinstance(v, str | bytes)]).encode(), crc)
        else:
            crc = crc32c(values.tobytes(), crc)
    return f"{array.dtype.name}{list(array.shape)} {crc:08x}"
