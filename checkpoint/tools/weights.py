"""Telling a model's weights from the rest of a checkpoint."""

from __future__ import annotations

import re

from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.saved import edits
from checkpoint.graph.saved.patterns import Found
from checkpoint.graph.saved.saved_graph import SavedGraph

NOT_THE_MODEL = re.compile(r"_?(opt|optim|optimizer)s?(_state)?|keras_api|_?metrics|save_counter")
# TensorFlow 1 names a slot after its variable and its optimizer's class.
_TF1_TRAINING = re.compile(
    r"(.*/)?((Adam|AdamW|Adamax|Adagrad|Adadelta|Momentum|RMSProp|Ftrl|SGD)(_[0-9]+)?(/.*)?"
    r"|adam_[mv]|beta[12]_power(_[0-9]+)?|global_step)"
)
_PROGRESS = re.compile("epoch|step|loss|best|metric|accuracy|lr$|learning_rate")
_COUNTER = re.compile(
    r"(.*[/.])?(step|count|beta[12]_power(_[0-9]+)?|global_step|lr|_?learning_rate)"
)


def keep_only_weights(source: Source, graph: SavedGraph) -> None:
    """Drop optimizers with their slots, counters, and all that is not a numeric variable."""
    edges = [
        Found(Found(None, "", parent), name, child)
        for parent in graph.origins
        for name, child in graph.children[parent].items()
        if child in graph.slots or _is_aside(graph, parent, name)
    ]
    edits.drop(graph, [edge for edge in edges if edge.node != graph.root])
    top = graph.children[graph.root].values()
    beside_a_model = set(top) if any(graph.children[node] for node in top) else set()
    unwanted = set(graph.slot_origins) | graph.savers.keys()
    for node, attributes in graph.attributes.items():
        info = source.find(attributes.get(keys.VARIABLE_VALUE, ""))
        if info is None or not info.dtype.size:
            unwanted.add(node)
        elif not graph.has_objects:
            unwanted.update([node] if _TF1_TRAINING.fullmatch(graph.path(node)) else [])
        elif node in beside_a_model and not info.shape:
            is_progress = not info.dtype.is_floating or _PROGRESS.search(graph.path(node))
            unwanted.update([node] if is_progress else [])
    graph.leave_out(unwanted)


def _is_aside(graph: SavedGraph, parent: int, name: str) -> bool:
    # A model may have a part called "opt" too, so that name counts only beside the model.
    is_clear = name not in ("opt", "opts") or (parent == graph.root and graph.has_objects)
    return is_clear and NOT_THE_MODEL.fullmatch(name) is not None


def without_common_root(graph: SavedGraph) -> None:
    """Turn model/dense/kernel into dense/kernel, if all values lie in `model`."""
    holders = [node for node in graph.children[graph.root].values() if graph.has_values[node]]
    if graph.has_objects and len(holders) == 1 and holders[0] not in graph.attributes:
        graph.root = holders[0]
        graph.changed()


def is_counter(path: str, shape: tuple[int, ...]) -> bool:
    """Tell whether a float is one that says how far training has come."""
    return not shape and _COUNTER.fullmatch(path) is not None
