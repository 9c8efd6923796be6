"""The save pipeline, for use on its own: view a graph and gather what a save would write."""

import checkpoint.adapters  # noqa: F401  A walk must know them, whoever starts it.
from checkpoint.graph.legacy import SaveableCompatibilityConverter
from checkpoint.graph.save_util import SerializedGraph, TrackableData, serialize_graph_view
from checkpoint.graph.view import ObjectGraphView

__all__ = [
    "ObjectGraphView",
    "SaveableCompatibilityConverter",
    "SerializedGraph",
    "TrackableData",
    "serialize_graph_view",
]
