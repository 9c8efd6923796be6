"""`convert`: a checkpoint written again, changed or in another format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from checkpoint.analysis import Recipe, TensorFact
from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.computed_source import with_recipe
from checkpoint.errors import MismatchError, UsageError, warn
from checkpoint.formats.format import Graph
from checkpoint.graph.saved import edits
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.graph.saved.selection import Patterns, Selection
from checkpoint.opening.opener import opened
from checkpoint.opening.rank_view import for_any_rank
from checkpoint.options import CheckpointOptions
from checkpoint.saving.export import Written, export, keeps_graph, writer_for
from checkpoint.storage import PathArg, path_text
from checkpoint.support.collector import collector_paused
from checkpoint.support.phrases import some_of
from checkpoint.tools.training_state import TrainingState
from checkpoint.tools.weights import in_scaled_layers, keep_only_weights, without_common_root


def convert(
    source: PathArg,
    destination: PathArg,
    format: str | None = None,
    *,
    weights_only: bool = False,
    rename: Mapping[str, str] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    recipe: Recipe | PathArg | None = None,
    dtype: Any = None,
    dry_run: bool = False,
    options: CheckpointOptions | None = None,
) -> Written:
    """Write a checkpoint again, changed or in another format. Returns each key's dtype and shape.

    The recipe comes first, then `rename`, the selection, and the cast of float arrays to `dtype`.
    That cast leaves out each layer that has floats of 8 bits or fewer, which may be scaled.
    """
    target, selection = path_text(destination), Selection(include, exclude)
    float_type = TensorFact(dtype).dtype
    if float_type and not float_type.is_floating:
        raise UsageError(
            f"dtype: expected a float type, found {float_type}; a recipe casts to others"
        )
    with opened(source, options) as stored:
        original = Catalog(stored)
        has_objects = original.graph.dialect.has_objects and not weights_only
        writer = writer_for(target, format, has_objects)
        weights_only = weights_only or writer.arrange is not None
        if recipe is not None or float_type or weights_only or writer.graph is not Graph.ALWAYS:
            # Only a copy of the objects can keep what each rank had its own of.
            original = Catalog(for_any_rank(stored), original.graph)
        with collector_paused():
            result = original.edited(recipe, rename, options)
            graph = result.graph
            _check_nothing_is_buried(original.graph, graph)
            # A selection may take away the parts by which the rest is known.
            training = TrainingState(result).edges if weights_only else []
            uncast = in_scaled_layers(result) if float_type else []
            _select(graph, selection)
            if weights_only:
                keep_only_weights(result, training)
                if writer.graph is not Graph.ALWAYS:
                    without_common_root(original.graph, graph)
            if float_type:
                as_saved = {n: graph.attributes[n] for n in uncast if n in graph.attributes}
                result = Catalog(with_recipe(result.source, graph, Recipe(), float_type), graph)
                graph.attributes |= as_saved
        knows_frozen = keeps_graph(writer, target, has_objects) or writer.arrange
        if not knows_frozen and (frozen := list(original.graph.frozen_by_path())):
            warn(
                f"{stored.path} was saved with trainable_only, so {target} lacks {some_of(frozen)}"
            )
        whole = not (weights_only or selection)
        return export(
            original,
            result,
            target,
            writer,
            options,
            whole=whole,
            dry_run=dry_run,
            is_state_dict=weights_only,
        )


def _check_nothing_is_buried(original: SavedGraph, graph: SavedGraph) -> None:
    was_reachable = original.origins.keys() | range(len(original.children), len(graph.children))
    slots = {slot for references in graph.slots.values() for _, _, slot in references}
    if buried := sorted((graph.attributes.keys() & was_reachable) - graph.reachable() - slots):
        paths = some_of([original.path(node) for node in buried if node in original.origins])
        raise MismatchError(
            f"something would be moved onto {paths or 'a new tensor'}, which would be lost; "
            "if that is meant, drop it first in a recipe"
        )


def _select(graph: SavedGraph, selection: Selection) -> None:
    if selection:
        excluded = selection.excluded_edges(graph)
        selection.prune(graph)
        edits.drop(graph, excluded)
