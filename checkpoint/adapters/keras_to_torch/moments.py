"""Finding the moments that a saved Adam has for each saved weight."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from checkpoint.adapters.keras_to_torch.saved_layers import SavedLayer, is_in_order, settings_of
from checkpoint.formats.keras.layer_notes import LayerNote
from checkpoint.formats.keras.slot_lists import listed, owners_of
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.graph.saved.saved_node import SavedNode
from checkpoint.tensor.regions import Shape

# Some of these keep two tensors for each weight as well.
_OTHER_OPTIMIZERS = re.compile(
    "(nadam|adamax|lamb|rms_?prop|adadelta|adagrad|ftrl|sgd|lion|adafactor|muon|loss_?scale)",
    re.IGNORECASE,
)


class SavedAdam(NamedTuple):
    step: int  # The node of the count of batches.
    # By a weight's node, those of its first and second moment. None: the file leaves it in doubt.
    moments: Mapping[int, tuple[int, int] | None]
    # How many batches make one update. None: several do, and the file does not say how many.
    accumulation: int | None = 1


def saved_adam(
    graph: SavedGraph,
    node: int,
    layers: Sequence[SavedLayer],
    shape_of: Callable[[int], Shape],
) -> SavedAdam | None:
    """Return None if the optimizer at `node` is of another kind."""
    edges, note = graph.children[node], graph.annotations.get(node, LayerNote())
    optimizer = SavedNode(graph, node)

    def items(name: str) -> list[int]:
        return [each.number for each in listed(optimizer, name)]

    step = note.weights[0][1] if note.weights else edges.get("_iterations", edges.get("iter", -1))
    labels = [str(note.config.get("class_name")), note.name, *(n for n, _ in note.weights[:2])]
    labels += (graph.variable_names.get(each, "") for each in [step, *items("_momentums")[:1]])
    if step not in graph.attributes or any(map(_OTHER_OPTIMIZERS.match, labels)):
        return None
    if node in graph.slots:  # Up to TensorFlow 2.10.
        slots = {(variable, name): slot for variable, name, slot in graph.slots[node]}
        both = [v for v, name in slots if name == "m" and (v, "v") in slots]
        return SavedAdam(step, {v: (slots[v, "m"], slots[v, "v"]) for v in both}) if both else None
    settings = settings_of(note.config)
    accumulation = settings.get("gradient_accumulation_steps") or 1
    if type(accumulation) is not int or accumulation < 1 or items("_accumulated_gradients"):
        accumulation = None
    first, second = items("_momentums"), items("_velocities")
    if note.weights:
        first, second = (
            [n for name, n in note.weights if name.endswith(end)] for end in ("/m", "/v")
        )
    if note.weights and not first:  # The two alternate, after the count and the learning rate.
        rest = list(itertools.dropwhile(lambda n: not shape_of(n), (n for _, n in note.weights)))
        rest = _only_moments(rest, settings)
        first, second = rest[::2], rest[1::2]
    if not all(each in graph.attributes for each in first + second):
        return None
    shapes = list(map(shape_of, first))
    if not shapes or shapes != list(map(shape_of, second)):
        return None
    pairs = list(zip(first, second, strict=True))
    if not note.weights and (owners := owners_of(optimizer, list(map(optimizer.at, first)))):
        by_owner = {v.number: pair for v, pair in zip(owners, pairs, strict=True)}
        return SavedAdam(step, by_owner, accumulation)
    trained = [x for x in layers if x.settings.get("trainable", True) and x.trained]
    starts = (_starts_in_order if is_in_order(graph, layers) else _starts_by_shape)(trained, shapes)
    return SavedAdam(
        step,
        {
            weight.node: None if start is None else pairs[start + i]
            for layer, start in starts.items()
            for i, weight in enumerate(layer.trained)
        },
        accumulation,
    )


def _only_moments(slots: list[int], settings: Mapping[str, Any]) -> list[int]:
    """Averaged weights and summed gradients come before the moments, and AMSGrad's maxima after."""
    before = bool(settings.get("use_ema")) + bool(settings.get("gradient_accumulation_steps"))
    count, left = divmod(len(slots), before + 2 + bool(settings.get("amsgrad")))
    return [] if left else slots[before * count : (before + 2) * count]


def _shapes(layer: SavedLayer) -> list[Shape]:
    return [weight.shape for weight in layer.trained]


def _starts_in_order(
    layers: Sequence[SavedLayer], shapes: list[Shape]
) -> dict[SavedLayer, int | None]:
    """Return where each layer's moments begin. Frozen layers have none, and may not say so."""
    wanted = list(map(_shapes, layers))

    def fitting(i: int, starts: Iterable[int]) -> set[int]:
        return {at for at in starts if at >= 0 and shapes[at : at + len(wanted[i])] == wanted[i]}

    # `completing[i]` has the places from which the layers from i on can take all that is left.
    completing = [{len(shapes)}]
    for i in reversed(range(len(layers))):
        completing.append(completing[-1] | fitting(i, (n - len(wanted[i]) for n in completing[-1])))
    completing.reverse()
    if 0 not in completing[0]:  # Some trained weight belongs to no layer.
        return _starts_by_shape(layers, shapes)
    found: dict[SavedLayer, int | None] = {}
    places = {0}
    for i, layer in enumerate(layers):
        size, skipping = len(wanted[i]), places & completing[i + 1]
        taking = {at for at in fitting(i, places) if at + size in completing[i + 1]}
        if taking:
            found[layer] = min(taking) if len(taking) == 1 and not skipping else None
        places = skipping | {at + size for at in taking}
    return found


def _starts_by_shape(
    layers: Sequence[SavedLayer], shapes: list[Shape]
) -> dict[SavedLayer, int | None]:
    """The same for layers in an unknown order. Those with the most telling shapes go first."""
    alike: dict[tuple[Shape, ...], list[SavedLayer]] = {}
    for layer in layers:
        alike.setdefault(tuple(_shapes(layer)), []).append(layer)
    free: list[Shape | None] = list(shapes)
    found: dict[SavedLayer, int | None] = {}
    for wanted in sorted(alike, key=lambda each: (len(each[0]) < 2, -len(each))):
        starts = []
        for at in range(len(free)):
            if tuple(free[at : at + len(wanted)]) == wanted:
                starts.append(at)
                free[at : at + len(wanted)] = [None] * len(wanted)
        group = alike[wanted]
        is_one_kind = group[0].kind and len({layer.kind for layer in group}) == 1
        if len(starts) == len(group) and (len(group) == 1 or is_one_kind):
            found |= zip(group, starts, strict=True)
        elif starts:
            found |= dict.fromkeys(group)
    return found
