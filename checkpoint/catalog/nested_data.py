"""A checkpoint, or a part of it, as Python data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from checkpoint.catalog.subtree import Builder, Subtree
from checkpoint.errors import (
    CheckpointError,
    CorruptCheckpointError,
    Misfit,
    MismatchError,
    OverLimit,
)
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.options import CheckpointOptions
from checkpoint.support.workers import Workers
from checkpoint.tensor.regions import Box
from checkpoint.values.decoder import Types
from checkpoint.values.traits import Unloadable

# Takes the place of `Source.read_many`.
Reader = Callable[[Sequence[tuple[str, Box | None]], Workers], list[Any]]


def nested_data(
    source: Source,
    graph: SavedGraph,
    node: int,
    types: Types,
    options: CheckpointOptions | None = None,
    read: Reader | None = None,
) -> Any:
    """`node` is a plain value's, or any of a graph from `data_graph`."""
    try:
        subtree = Subtree(source, graph, node)
        arrays = (read or source.read_many)(subtree.reads, source.workers(options))
        data = Builder(subtree, arrays, {}, types).build(node)
        del arrays  # A view that moves into shared memory then frees its own.
        types.finish()
        return data
    except OverLimit as error:
        raise error.in_file(source.path) from None
    except CheckpointError:
        raise
    except Unloadable as error:
        path = keys.shown(graph.path(node if error.node is None else error.node))
        raise MismatchError(f"{source.path}: cannot load {path}: {error}") from None
    except (Misfit, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise CorruptCheckpointError(
            f"{source.path}: cannot load {keys.shown(graph.path(node))}: {error!s:.200}"
        ) from None
