"""Telling a model's weights from the rest of a checkpoint."""

from __future__ import annotations

import collections
import re

from checkpoint.catalog.data_graph import is_module
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.saved import edits
from checkpoint.graph.saved.patterns import Found
from checkpoint.graph.saved.saved_graph import SavedGraph

NOT_THE_MODEL = re.compile(r"_?(opt|optim|optimizer)s?(_state)?|keras_api|_?metrics|save_counter")
# TensorFlow 1 names a slot after its variable and its optimizer's class.
_TF1_TRAINING = re.compile(
    r"(.*/)?((Adam|AdamW|Adamax|Adagrad|Adadelta|Momentum|RMSProp|Ftrl|SGD|LAMB|LAMBOptimizer"
    r"|AdamWeightDecay|AdamWeightDecayOptimizer)(_[0-9]+)?(/.*)?"
    r"|(adam|lamb)_[mv]|beta[12]_power(_[0-9]+)?|global_step)"
)
# What Lightning and the usual training scripts keep beside a model's state dict.
_BESIDE_THE_MODEL = re.compile(
    r"(.*_)?(opt|optim|optimizer|scheduler|scaler|rng)s?(_states?(_dict)?)?"
    r"|callbacks|loops|trainer_state|(datamodule_)?hyper_parameters|MixedPrecision(Plugin)?"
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
    has_model = any(graph.children[node] for node in top) and not _is_torch_module(
        graph, graph.root
    )
    beside_a_model = set(top) if has_model else set()
    unwanted = set(graph.slot_origins) | graph.savers.keys()
    for node, attributes in graph.attributes.items():
        info = source.find(attributes.get(keys.VARIABLE_VALUE, ""))
        if info is None or not info.dtype.size:
            unwanted.add(node)
        elif not graph.dialect.has_objects:
            unwanted.update([node] if _TF1_TRAINING.fullmatch(graph.path(node)) else [])
        elif (
            node in beside_a_model
            and graph.kind_of(graph.root) == "container"
            and not graph.kind_of(node)
        ):
            unwanted.update([] if info.shape else [node])  # It is a Python number.
        elif node in beside_a_model and not info.shape:
            is_progress = not info.dtype.is_floating or _PROGRESS.search(graph.path(node))
            unwanted.update([node] if is_progress else [])
    graph.leave_out(unwanted)


def _has_parameters(graph: SavedGraph, node: int) -> bool:
    forms = filter(None, map(graph.forms.get, graph.reach([node], {graph.root})))
    return any(form.tag and form.tag.is_parameter for form in forms)


def _is_torch_module(graph: SavedGraph, node: int) -> bool:
    return is_module(graph, node) and _has_parameters(graph, node)


def _is_aside(graph: SavedGraph, parent: int, name: str) -> bool:
    child = graph.children[parent][name]
    if graph.kind_of(child) == "container" and "param_groups" in graph.children[child]:
        return True
    is_data = graph.kind_of(parent) == "container" and graph.kind_of(child) != "tensor"
    if parent == graph.root and is_data and _BESIDE_THE_MODEL.fullmatch(name):
        return True
    # A model may have a part called "opt" too, so that name counts only beside the model.
    is_clear = name not in ("opt", "opts") or (parent == graph.root and graph.dialect.has_objects)
    if not (is_clear and NOT_THE_MODEL.fullmatch(name)):
        return False
    return not (is_module(graph, parent) and _has_parameters(graph, child))


def without_common_root(original: SavedGraph, graph: SavedGraph) -> None:
    """Turn model/dense/kernel into dense/kernel, if all the values come from `model`.

    `graph` is `original` after edits. What those moved out of `model` keeps the name they gave it.
    """
    top, old_top = graph.children[graph.root], original.children[original.root]
    holders = {name: node for name, node in top.items() if graph.has_values[node]}
    unmoved = [name for name, node in holders.items() if old_top.get(name) == node]
    if not graph.dialect.has_objects or len({holders[name] for name in unmoved}) != 1:
        return
    if _is_torch_module(graph, graph.root):
        return
    model = holders[unmoved[0]]
    moved = {name: node for name, node in holders.items() if node != model}
    values = graph.attributes.keys() & graph.origins.keys() & original.origins.keys()
    is_common = values <= set(original.descendants([model]))
    if is_common and model not in graph.attributes and not moved.keys() & graph.children[model]:
        for name, node in moved.items():
            graph.link(model, name, node)
        graph.root = model
        graph.changed()


def first_names_of_ties(graph: SavedGraph) -> dict[int, str]:
    """Return the path of each tied weight that comes first in a `state_dict`.

    transformers keeps that name, and a model that it loads from another is left without the weight.
    """
    names = collections.defaultdict(list)
    for parent in graph.origins:
        for name, child in graph.children[parent].items():
            if child in graph.attributes:
                names[child].append(name)
    tied = {n for n, each in names.items() if len(each) > 1 and {*each} <= {"weight", "bias"}}
    paths: dict[int, Found] = {}
    stack = [Found(None, "", graph.root)] if tied else []
    while stack:
        at = stack.pop()
        if paths.setdefault(at.node, at) is at:
            stack += (Found(at, *edge) for edge in reversed(graph.children[at.node].items()))
    return {node: paths[node].path for node in tied}


def is_counter(path: str, shape: tuple[int, ...]) -> bool:
    """Tell whether a float is one that says how far training has come."""
    return not shape and _COUNTER.fullmatch(path) is not None
