"""The tensors that a recipe makes of a checkpoint's. Each is computed when it is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from checkpoint.analysis import Analyser, Recipe, TensorFact, ops
from checkpoint.analysis.application import Application
from checkpoint.errors import UsageError, storage_errors
from checkpoint.formats.common.slices import place
from checkpoint.formats.source import Info, Source, TensorInfo, verify_by_reading_twice
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.storage import PathArg, path_text, storage_for
from checkpoint.support.workers import Workers
from checkpoint.tensor import regions
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, Read

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions

_MAX_RECIPE_SIZE = 1 << 24


def load_recipe(recipe: Recipe | PathArg, options: CheckpointOptions | None = None) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    path = path_text(recipe)
    with storage_errors(f"read the recipe {path}"):
        data = storage_for(path, options).read_bytes(path, _MAX_RECIPE_SIZE)
    try:
        return Recipe.from_toml(data.decode("utf-8-sig"), path)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not in UTF-8, which TOML requires; save it as that") from None


def with_recipe(
    source: Source,
    graph: SavedGraph,
    recipe: Recipe,
    dtype: Any = None,
    live: Callable[[], Mapping[str, Any]] | None = None,
) -> Computed:
    """Change `graph` by `recipe`, cast its floats to `dtype`, and return its new source."""

    def fact_of(key: str) -> TensorFact:
        info = source.info(key)
        return TensorFact(info.dtype, info.shape)

    application = Application(graph, fact_of, live)
    application.apply(recipe)
    if dtype is not None:
        application.cast_floats(dtype)
    analyser = application.analyser
    return Computed(source, analyser, {key: Stored(source, key) for key in analyser.inputs})


class Stored(NamedTuple):
    source: Source
    key: str

    @property
    def shape(self) -> Shape:
        return self.source.info(self.key).shape

    def read(self, box: Box | None = None) -> Array:
        return self.source.read(self.key, box)

    def chunks(self) -> Iterator[Array]:
        return self.source.chunks(self.key)


class Computed(Source):
    """The tensors of `base` and the edges of an analyser, which are computed when they are read."""

    def __init__(self, base: Source, analyser: Analyser, inputs: Mapping[str, Stored]) -> None:
        super().__init__(base.storage, base.path)
        self.threads, self.metadata = base.threads, base.metadata
        self._base = base
        self._analyser = analyser
        self._inputs = inputs

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._base.tensors

    @property
    def description(self) -> str:
        return self._base.description

    def _is_computed(self, key: str) -> bool:
        return key in self._analyser.facts and key not in self._inputs

    def find(self, key: str) -> TensorInfo | None:
        if not self._is_computed(key):
            return self._base.find(key)
        self._analyser.check_resolved(key)
        fact = self._analyser.facts[key]
        assert fact.dtype is not None and fact.known_shape is not None
        return Info(fact.dtype, fact.known_shape)

    def expect(self, key: str, dtype: DType | None, shape: Shape | None) -> None:
        """Settle the recipe's open sizes by what a live tensor needs, or raise `FactConflict`."""
        if self._is_computed(key):
            self._analyser.analyse({key: TensorFact(dtype, shape)})

    def is_float(self, key: str) -> bool:
        """Tell whether the recipe gives this tensor a float type, whatever the live one has."""
        fact = self._analyser.facts.get(key)
        return bool(fact and fact.dtype and fact.dtype.is_floating)

    def is_cast(self, key: str) -> bool:
        nodes = self._analyser.plan([key]) if self._is_computed(key) else ()
        return any(isinstance(node.op, ops.Cast) for node in nodes)

    def are_alike(self, first: str | None, second: str | None) -> bool:
        """Tell whether the same operations make two tensors from the same stored ones."""

        def history(key: str) -> list[object]:
            nodes = self._analyser.plan([key])
            stored = [edge for node in nodes for edge in node.inputs if edge in self._inputs]
            return [*stored, *(node.op for node in nodes)]

        if not (first and second and self._is_computed(first) and self._is_computed(second)):
            return False
        # The parts of a split have one history, and are not alike.
        has_parts = any(len(node.outputs) > 1 for node in self._analyser.plan([first]))
        return not has_parts and repr(history(first)) == repr(history(second))

    def _needed(self, key: str) -> list[Stored]:
        nodes = self._analyser.plan([key])
        for node in nodes:
            self._analyser.check_resolved(node.outputs[0])
        return [
            self._inputs[edge] for node in nodes for edge in node.inputs if edge in self._inputs
        ]

    def check_readable(self, key: str, box: Box | None) -> None:
        if not self._is_computed(key):
            return self._base.check_readable(key, box)
        for source, stored in self._needed(key):
            source.check_readable(stored, None)

    def read(self, key: str, box: Box | None = None) -> Array:
        if not self._is_computed(key):
            return self._base.read(key, box)
        return self._analyser.pull(key, self._inputs.__getitem__).read(box)

    def fill(self, reads: Sequence[Read], workers: Workers) -> None:
        self._base.fill([read for read in reads if not self._is_computed(read.key)], workers)
        for key, into, box in (read for read in reads if self._is_computed(read.key)):
            values = self.read(key, box)  # Also when only checking: computing may fail too.
            if into is not None:
                place(values, regions.whole(values.shape), into, regions.whole(values.shape))

    def verify(self, reads: Sequence[Read], workers: Workers) -> Callable[[], None]:
        return verify_by_reading_twice(self, reads, workers)

    def close(self) -> None:
        self._base.close()
