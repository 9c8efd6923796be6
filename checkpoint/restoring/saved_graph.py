"""Reading the object graph out of a checkpoint."""

from __future__ import annotations

from checkpoint._proto.graph_pb2 import TrackableObjectGraph
from checkpoint.errors import CorruptCheckpointError
from checkpoint.formats.source import Source
from checkpoint.graph.keys import GRAPH_KEY
from checkpoint.graph.saved.saved_graph import SavedGraph, parse_proto
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import describe


def read_proto(source: Source) -> TrackableObjectGraph | None:
    info = source.find(GRAPH_KEY)
    if info is None:
        return None
    if info.dtype is not dtypes.STRING or info.shape:
        raise CorruptCheckpointError(
            f"{source.path}: expected {GRAPH_KEY} to be one string, "
            f"found {describe(info.dtype, info.shape)}"
        )
    return parse_proto(source.read(GRAPH_KEY).item(), source.path)


def read_graph(source: Source) -> SavedGraph:
    """Return the object graph or, for a name-based checkpoint, the tree that its names make."""
    proto = read_proto(source)
    if proto is None:
        return SavedGraph.from_names(source.tensors, source.separator)
    return SavedGraph.from_proto(proto, source.path)
