"""`average`: the mean of several checkpoints, computed one tensor at a time."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence, Set

from checkpoint.analysis import Analyser, TensorFact, ops
from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.computed_source import Computed, Stored
from checkpoint.errors import MismatchError, UsageError
from checkpoint.graph import keys
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.opening.opener import opened
from checkpoint.opening.rank_view import for_any_rank
from checkpoint.options import CheckpointOptions
from checkpoint.saving.export import Written, export, writer_for
from checkpoint.storage import PathArg, path_text
from checkpoint.support.phrases import some_of
from checkpoint.tensor.dtypes import DType
from checkpoint.tools.pairing import paths_by_node
from checkpoint.tools.training_state import TrainingState
from checkpoint.tools.weights import keep_only_weights, maybe_scaled, without_common_root


def average(
    sources: Iterable[PathArg],
    destination: PathArg,
    weights: Sequence[float] | None = None,
    format: str | None = None,
    options: CheckpointOptions | None = None,
) -> Written:
    """Write the mean of checkpoints of one structure. What is not a float comes from the newest.

    That is the one with the highest save counter or global step, or else the last one given.
    """
    # The order decides which weight each one gets, and a set has none.
    is_one_or_unordered = isinstance(sources, str | bytes | os.PathLike | Set | Mapping)
    if is_one_or_unordered or not isinstance(sources, Iterable) or not (sources := list(sources)):
        raise UsageError(f"expected a list of checkpoints, found {sources!r}")
    mean = ops.Mean(weights)
    if mean.weights is not None and len(mean.weights) != len(sources):
        raise UsageError(f"expected {len(sources)} weights, found {len(mean.weights)}")
    with contextlib.ExitStack() as stack:
        stored_saves = [stack.enter_context(opened(path, options)) for path in sources]
        catalogs = [Catalog(for_any_rank(each)) for each in stored_saves]
        paths = [each.by_path() for each in catalogs]
        position = max(reversed(range(len(paths))), key=lambda i: _progress(catalogs[i], paths[i]))
        newest = catalogs[position]
        training = TrainingState(newest)
        for each in catalogs:
            _refuse_scaled_floats(each)
        # Data that is saved only once it has changed may be in some of the saves only.
        optional = {c.graph.path(n) for c in catalogs for n in _changed_nodes(c.graph)}
        optional.update(filter(training.is_record, itertools.chain(*paths)))
        own = [set(each) for each in paths]
        paths = [_tied_paths(c) | each for c, each in zip(catalogs, paths, strict=True)]
        for other, its_own, its_paths in zip(catalogs, own, paths, strict=True):
            lone = (its_own - paths[position].keys()) | (own[position] - its_paths.keys())
            if different := sorted(lone - optional):
                raise MismatchError(
                    f"only one of {other.source.path} and {newest.source.path} "
                    f"has {some_of(different)}"
                )
            if other.graph.frozen_by_path() != newest.graph.frozen_by_path():
                raise MismatchError(
                    f"{other.source.path} and {newest.source.path} were saved with "
                    "trainable_only on different base models"
                )
        analyser, graph = Analyser(), newest.graph.copy()
        inputs: dict[str, Stored] = {}
        counters = training.counters()
        for value in newest.values():
            path, info = newest.path(value), newest.source.info(value.key)
            is_float = info.dtype.is_floating or info.dtype.is_complex
            if value.node is None or value.suffix != keys.VARIABLE_VALUE or not is_float:
                continue
            is_record = path in optional and not all(path in each for each in paths)
            if not (value.node in counters or is_record):
                stored = {
                    f"\0{i} {path}": Stored(c.source, paths[i][path])
                    for i, c in enumerate(catalogs)
                }
                for edge, (source, key) in stored.items():
                    analyser.hint(edge, TensorFact(source.info(key).dtype, source.info(key).shape))
                inputs |= stored
                _add_mean(analyser, mean, list(stored), info.dtype, path)
                graph.attributes[value.node] = {keys.VARIABLE_VALUE: f"\0 {path}"}
        analyser.analyse()
        result = Catalog(Computed(newest.source, analyser, inputs), graph)
        target = path_text(destination)
        writer = writer_for(target, format, newest.graph.dialect.has_objects)
        if writer.arrange:
            keep_only_weights(result, training.edges)
            without_common_root(newest.graph, graph)
        return export(newest, result, target, writer, options)


def _changed_nodes(graph: SavedGraph) -> Iterable[int]:
    return graph.descendants(graph.changed_data)


def _refuse_scaled_floats(catalog: Catalog) -> None:
    if scaled := maybe_scaled(catalog):
        raise MismatchError(
            f"{catalog.source.path}: expected floats of 16 bits or more, found narrower ones in "
            f"{some_of(list(map(catalog.graph.path, scaled)))}. They may be scaled, and the mean "
            "of such numbers is not that of the weights; average before you quantize"
        )


def _add_mean(
    analyser: Analyser, mean: ops.Mean, edges: list[str], dtype: DType, path: str
) -> None:
    result = f"\0 {path}"
    if not dtype.is_floating or min(mean.weights or [0]) >= 0:
        analyser.add(mean, edges, [result], path)
        return
    # With a negative weight the result may be out of the type's range, which a cast notices.
    *inputs, output = (f"\0wide{edge}" for edge in (*edges, result))
    for edge, widened in zip(edges, inputs, strict=True):
        analyser.add(ops.Cast("float64"), [edge], [widened], path)
    analyser.add(mean, inputs, [output], path)
    analyser.add(ops.Cast(dtype), [output], [result], path)


def _tied_paths(catalog: Catalog) -> dict[str, str]:
    """Which tensors are stored as one may differ from save to save."""
    attributes = catalog.graph.attributes
    return {
        path: attributes[node][keys.VARIABLE_VALUE]
        for node, paths in paths_by_node(catalog.graph).items()
        if keys.VARIABLE_VALUE in attributes.get(node, ())
        for path in paths
    }


def _progress(catalog: Catalog, paths: dict[str, str]) -> list[int]:
    counters = [paths[name] for name in (keys.SAVE_COUNTER, "global_step") if name in paths]
    infos = {key: catalog.source.info(key) for key in counters}
    return [
        int(catalog.source.read(k)) for k, i in infos.items() if i.dtype.is_integer and not i.shape
    ]
