"""The L2 norm of each layer's weights, in one save and over a run."""

from __future__ import annotations

import collections
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from checkpoint.catalog.catalog import Catalog
from checkpoint.errors import CheckpointError, CheckpointNotFoundError, storage_errors
from checkpoint.opening.opener import opened
from checkpoint.opening.rank_view import copies_in, for_saved_rank
from checkpoint.options import CheckpointOptions
from checkpoint.runs.history import SaveRecord
from checkpoint.runs.saves import Save
from checkpoint.support.phrases import natural
from checkpoint.tensor.tensors import Array
from checkpoint.tools.comparison import widened
from checkpoint.tools.training_state import TrainingState
from checkpoint.tools.weights import keep_only_weights

_JUMP, _JUMP_WITHIN = 5, 3  # A norm has jumped if it grew by this factor over so many read saves.
_BLOCK = 1 << 16  # Elements to widen at a time, so that the copy stays in the cache.
_WEIGHT_NAME = re.compile(r"(?<=.)[./](?![0-9]+$)[^./]+$")


class Jump(NamedTuple):
    at: int
    factor: float
    since: int


class Layer(NamedTuple):
    name: str
    norms: dict[int, float]  # By the position of the save in the history, in order.
    turn: int | None  # The first save in which its norm is not finite.
    jump: Jump | None  # The first.


class RunNorms(NamedTuple):
    layers: list[Layer]
    read: list[int]  # The positions of the saves that gave norms.
    unreadable: dict[int, str]  # Those that did not, each with the reason.
    masks: list[str]  # Tensors that are infinite throughout, and would hide the rest of a layer.


def tensor_norms(
    path: str, options: CheckpointOptions, advance: Callable[[int], None] = lambda _: None
) -> dict[str, float]:
    """Return the norm of each float tensor of the model, by path. Training state is not read."""
    with opened(path, options) as stored, storage_errors(f"read {path}"):
        source = for_saved_rank(stored, 0) if copies_in(stored) else stored
        catalog = Catalog(source)
        unnamed = catalog.unnamed()
        keep_only_weights(catalog, TrainingState(catalog).edges)
        norms = {}
        for value in catalog.values() + unnamed:
            dtype = source.info(value.key).dtype
            if dtype.is_floating or dtype.is_complex:
                parts: list[float] = []
                for chunk in source.chunks(value.key):
                    flat = chunk.reshape(-1)
                    parts += (_norm(flat[i : i + _BLOCK]) for i in range(0, flat.size, _BLOCK))
                    advance(chunk.nbytes)
                norms[catalog.path(value)] = _joined(parts)
        return norms


def _norm(block: Array) -> float:
    wide = widened(block).view(np.float64)
    with np.errstate(all="ignore"):
        if 1e-200 < (squares := float(np.einsum("i,i", wide, wide))) < math.inf:
            return math.sqrt(squares)
        # The squares of float64 values can leave its range even though their norm does not.
        largest = float(np.abs(wide).max())
        if not 0 < largest < math.inf:
            return largest
        return largest * math.sqrt(np.square(wide / largest).sum())


def _joined(norms: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def norms_over(
    history: Sequence[tuple[Save, SaveRecord]], count: int, options: CheckpointOptions
) -> RunNorms:
    """Read `count` evenly spread saves, and those around the run's first and last turn."""
    reader = _Reader(history, options)
    if count:
        last = len(history) - 1
        steps = min(count - 1, last)
        spread = {last - round(i * last / (steps or 1)) for i in range(steps + 1)}
        turns = [i for i in range(last) if history[i + 1][0].turned and not history[i][0].turned]
        around = {i + step for i in turns[:1] + turns[-1:] for step in (-1, 0, 1)} - {-1}
        reader.read(sorted(spread | around))
        reader.find_turn()
    masks = reader.masks()
    return RunNorms(
        _layers(reader.norms, masks),
        sorted(reader.norms),
        reader.unreadable,
        sorted(masks, key=natural),
    )


class _Reader:
    def __init__(
        self, history: Sequence[tuple[Save, SaveRecord]], options: CheckpointOptions
    ) -> None:
        self._history, self._options = history, options
        self._done = self._total = 0  # In bytes.
        self.norms: dict[int, dict[str, float]] = {}
        self.unreadable: dict[int, str] = {}

    def read(self, positions: Sequence[int]) -> None:
        self._total += sum(self._history[position][1].size for position in positions)
        for position in positions:
            save, record = self._history[position]
            end = self._done + record.size
            try:
                self.norms[position] = tensor_norms(save.path, self._options, self._advance)
            except CheckpointNotFoundError:
                self.unreadable[position] = (
                    f"a file of {record.path} is missing, or was just deleted"
                )
            except CheckpointError as error:
                self.unreadable[position] = str(error)
            self._advance(end - self._done)

    def _advance(self, size: int) -> None:
        self._done += size
        if self._options.progress:
            self._options.progress(min(self._done, self._total), self._total)

    def masks(self) -> set[str]:
        pairs = (pair for norms in self.norms.values() for pair in norms.items())
        others = {path for path, norm in pairs if norm != math.inf}
        return set().union(*self.norms.values()) - others

    def find_turn(self) -> None:
        """Bisect for the first save that has turned, since other programs keep no record of it."""
        # The bound leaves room for saves that cannot be read.
        for _ in range(2 * len(self._history).bit_length()):
            masks, before = self.masks(), None
            for after, norms in sorted(self.norms.items()):
                if not all(math.isfinite(norms[path]) for path in norms.keys() - masks):
                    break
                before = after
            if before is None or before == after:
                return
            if not (between := [i for i in range(before + 1, after) if i not in self.unreadable]):
                return
            self.read([between[len(between) // 2]])


def _layers(by_save: dict[int, dict[str, float]], masks: set[str]) -> list[Layer]:
    """A layer is the tensors of one parent. One in a list or at the root is a layer by itself."""
    by_layer: dict[str, dict[int, float]] = collections.defaultdict(dict)
    typical = {}
    for position, tensors in sorted(by_save.items()):
        parts = collections.defaultdict(list)
        for path, norm in tensors.items():
            if path not in masks:
                parts[_WEIGHT_NAME.sub("", path)].append(norm)
        for name, norms in parts.items():
            by_layer[name][position] = _joined(norms)
        finite = filter(math.isfinite, (by_layer[name][position] for name in parts))
        typical[position] = statistics.median_high(list(finite) or [0.0])
    return [_layer(name, by_layer[name], typical) for name in sorted(by_layer, key=natural)]


def _layer(name: str, norms: dict[int, float], typical: dict[int, float]) -> Layer:
    turns = (position for position, norm in norms.items() if not math.isfinite(norm))
    return Layer(name, norms, next(turns, None), next(_jumps(norms, typical), None))


def _jumps(norms: dict[int, float], typical: dict[int, float]) -> Iterator[Jump]:
    recent = collections.deque[int](maxlen=_JUMP_WITHIN)
    for position, norm in norms.items():
        if recent:
            since = min(reversed(recent), key=norms.__getitem__)
            # A layer that starts near zero grows manyfold in a healthy run, but stays a small one.
            if _JUMP <= (factor := norm / norms[since]) < math.inf and norm > typical[since]:
                yield Jump(position, factor, since)
        if 0 < norm < math.inf:
            recent.append(position)
