"""Putting the tensors of torch modules, and Adam's slots, in the place of saved Keras layers."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from checkpoint.adapters.keras_to_torch import layer_rules
from checkpoint.adapters.keras_to_torch.differences import differences, flattened_convolution
from checkpoint.adapters.keras_to_torch.layer_rules import Made, kind_of
from checkpoint.adapters.keras_to_torch.moments import SavedAdam, saved_adam
from checkpoint.adapters.keras_to_torch.saved_layers import (
    SavedLayer,
    configs_by_name,
    find_layers,
    is_in_order,
    is_optimizer,
)
from checkpoint.analysis import ops
from checkpoint.analysis.facts import TensorFact
from checkpoint.analysis.workbench import Workbench
from checkpoint.errors import MismatchError, UsageError
from checkpoint.graph import keys
from checkpoint.graph.form import Form
from checkpoint.graph.saved import edits
from checkpoint.graph.saved.patterns import Pattern, steps_of
from checkpoint.support.phrases import bullets, did_you_mean, some_of
from checkpoint.tensor import dtypes
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array

_AFRESH = "To start the optimizer afresh, leave it out of the Checkpoint that reads this file"


@attrs.frozen(eq=False)
class _Arrange(ops.Op):
    input_count: ClassVar[int | None] = None
    function: Callable[..., Array]
    shape: Shape

    def infer(self, inputs: ops.Facts, outputs: ops.Facts) -> ops.Inferred:
        return inputs, [TensorFact(inputs[0].dtype, self.shape)]

    def compute(self, inputs: Sequence[ops.Input], outputs: ops.Facts, which: int) -> Array:
        return self.function(*(each.read() for each in inputs))

    def __str__(self) -> str:
        return "from_keras"


@attrs.frozen
class _Updates(ops.Op):
    """Turns Keras's count of batches into torch's count of updates."""

    batches: int

    def infer(self, inputs: ops.Facts, outputs: ops.Facts) -> ops.Inferred:
        return inputs, [TensorFact(dtypes.find_dtype("float32"), ())]

    def compute(self, inputs: Sequence[ops.Input], outputs: ops.Facts, which: int) -> Array:
        return np.asarray(inputs[0].read() // self.batches, np.float32)

    def __str__(self) -> str:
        return "from_keras"


class KerasConversion:
    def __init__(self, bench: Workbench, live: Mapping[str, Any]) -> None:
        self._bench, self._graph = bench, bench.graph
        self._live = live
        self._layers = find_layers(self._graph, bench.shape_of)

    def apply(
        self,
        mapping: Mapping[str, str] | None,
        flattened: Mapping[str, int],
        ignore_settings: Collection[str],
    ) -> None:
        if mapping is None:
            raise self._proposal()
        layers = {name: self._saved_layer(name) for name in mapping}
        configs = configs_by_name(self._graph)
        made: dict[str, Made] = {}  # By live path.
        depths: collections.Counter[str] = collections.Counter()
        unlike: dict[str, str] = {}  # By layer name.
        for name, layer in layers.items():
            path, module = self._module(mapping[name])
            if depths[path] == getattr(module, "num_layers", 1):
                raise UsageError(f"from_keras: too many layers go to {mapping[name]!r}")
            try:
                tensors = layer_rules.convert(layer, module, depths[path], flattened.get(name, 1))
            except MismatchError as error:
                raise MismatchError(
                    f"the Keras layer {name!r} does not fit the {type(module).__name__} at "
                    f"{mapping[name]!r}: {error}"
                ) from None
            depths[path] += 1
            made |= {keys.join_path(path, each.name): each for each in tensors}
            if (found := list(differences(layer, module))) and name not in ignore_settings:
                unlike[name] = f"{mapping[name]}, for {name!r}: {'; '.join(found)}"
            if kind_of(module) == "Linear" and name not in flattened:
                _check_flatten(name, flattened_convolution(layer, self._layers, configs))
        _check_flattened_norms(layers, flattened)
        _check_settings(unlike)
        self._replace(made, list(layers.values()))

    def _saved_layer(self, name: str) -> SavedLayer:
        found = [x for x in self._layers if x.path == name]
        found = found or [x for x in self._layers if x.name == name]
        if not found:  # An object has several paths.
            nodes = set(self._graph.descendants(x.node for x in Pattern(name).find(self._graph)))
            found = [x for x in self._layers if all(w.node in nodes for w in x.weights.values())]
        if len(found) == 1:
            return found[0]
        if found:
            paths = some_of([layer.path for layer in found])
            raise MismatchError(f"{name!r} stands for several layers; give one of {paths}")
        known = list(map(self._label, self._layers))
        raise MismatchError(
            f"the checkpoint has no layer {name!r} with weights; it has {some_of(known, 10)}."
            + did_you_mean(name, known)
        )

    def _label(self, layer: SavedLayer) -> str:
        is_unique = sum(layer.name in (each.name, each.path) for each in self._layers) == 1
        return layer.name if layer.name and is_unique else layer.path

    def _module(self, given: str) -> tuple[str, Any]:
        path = given if given in self._live else "/".join(steps_of(given.replace(".", "/")))
        if path not in self._live:
            known = [each for each, obj in self._live.items() if kind_of(obj)]
            raise MismatchError(
                f"there is no live module at {given!r}; expected one of {some_of(known, 10)}"
            )
        if not kind_of(self._live[path]):
            raise MismatchError(
                f"{given!r} is a {type(self._live[path]).__name__}, which from_keras has no rule "
                "for. Convert its weights with other steps"
            )
        return path, self._live[path]

    def _proposal(self) -> MismatchError:
        """Give each layer, in order, the first free module that its weights fit."""
        places = {path: place for place, path in enumerate(self._live)}

        def as_defined(path: str) -> list[int]:
            return [places.get(p, 0) for p in itertools.accumulate(path.split("/"), keys.join_path)]

        modules = {path: obj for path, obj in self._live.items() if kind_of(obj)}
        free = [
            (path, depth)
            for path in sorted(modules, key=as_defined)
            if not (path and path.rpartition("/")[0] in modules)  # Such as attention's `out_proj`.
            for depth in range(getattr(modules[path], "num_layers", 1))
        ]
        proposal, without = {}, []
        for layer in self._layers:
            for path, depth in free:
                with contextlib.suppress(MismatchError):
                    layer_rules.convert(layer, self._live[path], depth)
                    proposal[self._label(layer)] = path
                    free.remove((path, depth))
                    break
            else:
                without += [self._label(layer)] if any(w.shape for w in layer.trained) else []
        text = "from_keras needs to know which layer goes where. By order and shape it would be "
        text += f"Recipe.from_keras({proposal!r})"
        if not is_in_order(self._graph, self._layers):
            text += ". This file does not keep the order of its layers"
        return MismatchError(text + (f". No module fits {some_of(without)}" if without else ""))

    def _replace(self, made: Mapping[str, Made], layers: Sequence[SavedLayer]) -> None:
        graph = self._graph
        optimizers = [
            node
            for node, (_, name) in graph.origins.items()
            if is_optimizer(graph, node) or (name == "optimizer" and node in graph.annotations)
        ]
        nodes = {path: self._tensor(path, each) for path, each in made.items()}
        slots = self._slots(made, optimizers) if optimizers else {}
        graph.remove(self._spent(optimizers) | {w.node for x in layers for w in x.weights.values()})
        for path, node in nodes.items():
            edits.put(graph, path.split("/"), node, {})
        for optimizer_path, by_variable in slots.items():
            optimizer = graph.add_node()
            edits.put(graph, optimizer_path.split("/"), optimizer, {})
            graph.forms[optimizer], graph.optional[optimizer] = Form("object"), {"hyperparameters"}
            for path, named in by_variable.items():
                for name, slot in named.items():
                    self._bench.add_slot(optimizer, nodes[path], name, slot, name != "step")
        graph.changed()

    def _spent(self, optimizers: Sequence[int]) -> set[int]:
        """Return what only Keras has a use for: its optimizers, metrics, seeds and vocabularies."""
        graph = self._graph
        starts = [n for n, (_, name) in graph.origins.items() if name in ("metrics", "keras_api")]
        starts += (n for n, name in graph.variable_names.items() if "seed_generator" in name)
        starts += (n for note in graph.annotations.values() for n in note.adapted.values())
        weights = {weight.node for layer in self._layers for weight in layer.weights.values()}
        return graph.reach([*optimizers, *starts], weights | {graph.root})

    def _tensor(self, path: str, made: Made) -> int:
        if made.fill is not None:
            return self._bench.compute(ops.Constant(made.fill, None, made.shape), [], path)
        inputs = [weight.node for weight in made.inputs]
        return self._bench.compute(_Arrange(made.arrange, made.shape), inputs, path)

    def _slots(
        self, made: Mapping[str, Made], saved: Sequence[int]
    ) -> dict[str, dict[str, dict[str, int]]]:
        """Return the nodes of the slots by live optimizer, by live variable and by name."""
        live = {path: obj for path, obj in self._live.items() if _is_of_torch(obj, "Optimizer")}
        adams = [
            saved_adam(self._graph, node, self._layers, self._bench.shape_of)
            for node in (saved if live else ())
        ]
        slots: dict[str, dict[str, dict[str, int]]] = {}
        for optimizer_path, optimizer in live.items():
            slots[optimizer_path], doubtful = {}, []
            is_plain_adam = not optimizer.defaults.get("amsgrad")
            if not (any(adams) and is_plain_adam and _is_of_torch(optimizer, "Adam", "AdamW")):
                if self._has_slots(saved):
                    raise MismatchError(
                        f"{optimizer_path} cannot take the saved optimizer's state, which moves "
                        "only from Adam to an Adam without amsgrad. A .weights.h5 does not show an "
                        f"Adam that has amsgrad, use_ema or gradient accumulation. {_AFRESH}"
                    )
                continue
            held = {id(each) for group in optimizer.param_groups for each in group["params"]}
            for path, each in made.items():
                if id(self._live.get(path)) not in held or not each.inputs:
                    continue
                adam = next((a for a in adams if a and each.inputs[0].node in a.moments), None)
                if adam and (found := self._moments(path, each, adam)):
                    slots[optimizer_path][path] = found
                elif adam:
                    doubtful.append(path)
            if doubtful:
                raise MismatchError(
                    f"{optimizer_path} cannot take the moments of {some_of(doubtful)}: the file "
                    f"does not show which of several with the same shape are theirs. {_AFRESH}"
                )
        return slots

    def _has_slots(self, optimizers: Sequence[int]) -> bool:
        """One that has not trained yet, or that is plain SGD, has no state to lose."""
        graph = self._graph
        weights = {weight.node for layer in self._layers for weight in layer.weights.values()}
        beneath = graph.reach(optimizers, weights | {graph.root})
        tensors = (node for node in beneath if graph.tensor_key(node))
        return any(map(graph.slots.get, optimizers)) or any(map(self._bench.shape_of, tensors))

    def _moments(self, path: str, made: Made, adam: SavedAdam) -> dict[str, int]:
        pairs = [pair for weight in made.inputs if (pair := adam.moments.get(weight.node))]
        if len(pairs) != len(made.inputs):
            return {}
        if (batches := adam.accumulation) is None:
            raise MismatchError(
                f"expected the number of Adam's updates at {self._graph.path(adam.step)}, found "
                "the number of batches: it accumulates gradients, and this file does not say over "
                f"how many. A .keras file of the model does. {_AFRESH}"
            )
        compute, arrange = self._bench.compute, _Arrange(made.arrange, made.shape)
        return {
            "step": compute(_Updates(batches), [adam.step], f"step of {path}"),
            "exp_avg": compute(arrange, [pair[0] for pair in pairs], f"exp_avg of {path}"),
            "exp_avg_sq": compute(arrange, [pair[1] for pair in pairs], f"exp_avg_sq of {path}"),
        }


def _is_of_torch(obj: Any, *names: str) -> bool:
    return any(c.__name__ in names and c.__module__.startswith("torch.") for c in type(obj).__mro__)


def _check_flattened_norms(layers: Mapping[str, SavedLayer], flattened: Mapping[str, int]) -> None:
    """A norm between a Flatten and its Dense has as many values as that has rows."""
    rows = {
        layers[name].trained[0].shape[:1]: n
        for name, n in flattened.items()
        if n > 1 and layers[name].trained
    }
    for name, layer in layers.items():
        shape, *others = {weight.shape for weight in layer.weights.values()}
        if not others and shape in rows and name not in flattened:
            raise MismatchError(
                f"{name!r} seems to lie between a Flatten and its Dense. Add {name!r}: "
                f"{rows[shape]} to flattened to reorder its values, or {name!r}: 1 to keep them"
            )


def _check_settings(unlike: Mapping[str, str]) -> None:
    if unlike:
        heading = (
            "these modules would not give the outputs of their Keras layers. Change them or, if "
            f"that is meant, pass ignore_settings={list(unlike)!r:.600} to from_keras:"
        )
        raise MismatchError(bullets(heading, list(unlike.values())))


def _check_flatten(name: str, found: tuple[SavedLayer, int] | None) -> None:
    if found:
        convolution, channels = found
        raise MismatchError(
            f"{name!r} seems to take the {channels} channels of "
            f"{convolution.name or convolution.path!r} flattened, which Keras and torch do in "
            f"different orders. Pass flattened={{{name!r}: {channels}}} to reorder its rows, or "
            f"flattened={{{name!r}: 1}} to keep them"
        )
