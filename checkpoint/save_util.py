"""The save pipeline, for use on its own: view a graph and gather what a save would write."""

from checkpoint.graph.live.hooks import SaveableCompatibilityConverter
from checkpoint.graph.live.view import ObjectGraphView
from checkpoint.graph.serialization import SerializedGraph, TrackableData, serialize_graph_view

__all__ = [
    "ObjectGraphView",
    "SaveableCompatibilityConverter",
    "SerializedGraph",
    "TrackableData",
    "serialize_graph_view",
]
