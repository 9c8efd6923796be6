"""Which parts of a checkpoint are known to be the state of training, and not of the model.

A part is known by the file's structure, or by names that its writer defines. A name that a user
may have chosen tells nothing, so whatever no rule here knows belongs to the model.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Protocol, runtime_checkable

from checkpoint.catalog.catalog import Catalog
from checkpoint.formats.source import TensorInfo
from checkpoint.graph import keys
from checkpoint.graph.saved.patterns import Found
from checkpoint.graph.saved.selection import not_excluded
from checkpoint.values import document

_LIGHTNING = "pytorch-lightning_version"
# By the text that marks a trainer's checkpoint: what that trainer puts beside the model.
_OF_TRAINERS = {
    _LIGHTNING: (
        *("callbacks", "loops", "optimizer_states", "lr_schedulers", "hyper_parameters"),
        *("datamodule_hyper_parameters", "MixedPrecision", "MixedPrecisionPlugin"),
    ),
    "trainer_state": ("optimizer", "scheduler", "scaler", "rng_state"),
}
# TensorFlow 1 gives a slot its variable's name, followed by that of the optimizer's class.
_TF1_CLASS = (
    "Adam|AdamW|Adamax|Nadam|Adagrad|Adadelta|Momentum|RMSProp|RMSprop|Ftrl|SGD|LAMB|LAMBOptimizer"
    "|AdamWeightDecay|AdamWeightDecayOptimizer"
)
_TF1_SLOT = re.compile(rf"(.+)/(({_TF1_CLASS})(_[0-9]+)?|(adam|lamb)_[mv])")
_TF1_POWER = re.compile(r"(.*/)?beta[12]_power(_[0-9]+)?")
# A Keras optimizer there has a scope of its class's name, for its settings and for its slots.
_TF1_SCOPE = re.compile(rf"(?:.*/)?({_TF1_CLASS})(?:_[0-9]+)?/(.+)")
_TF1_SETTINGS = ("iter", "iterations", "lr", "learning_rate")
# The scalars that torch's optimizers keep for each parameter, whatever its shape.
_TORCH_COUNTERS = ("step", "mu_product", "eta", "mu")


@runtime_checkable
class _Layer(Protocol):
    """The annotation of a node in a file that says which children are layers and weights."""

    layers: dict[str, int]
    weights: list[tuple[str, int]]
    is_old_layout: bool


class TrainingState:
    def __init__(self, catalog: Catalog) -> None:
        self._source, self._graph = catalog.source, catalog.graph
        self._top = self._graph.children[self._graph.root]

    @functools.cached_property
    def edges(self) -> list[Found]:
        """The edges that lead to optimizers, counters and a trainer's records."""
        graph = self._graph
        if graph.dialect.has_objects:
            named = [(graph.root, name) for name in self._beside_the_model()]
            named += ((node, name) for node in graph.origins for name in self._training_in(node))
        else:
            named = [graph.origins[node] for node in self._of_tensorflow_1()]
        return [
            Found(Found(None, "", parent), name, child)
            for parent, name in dict.fromkeys(named)
            if (child := graph.children[parent].get(name, graph.root)) != graph.root
        ]

    def counters(self) -> set[int]:
        """Return the scalars that say how far training has come, or how it is set up."""
        graph = self._graph
        nodes = graph.reachable() - not_excluded(graph, self.edges)
        return {n for n in nodes if self._scalar(n) and not self._is_moment_of_a_scalar(n)}

    def is_record(self, path: str) -> bool:
        """Tell whether two saves of a run may differ in having this: Lightning lists its best."""
        return _LIGHTNING in self._top and path.startswith("callbacks/")

    @functools.cached_property
    def _held_by_name(self) -> set[int]:
        edges = (edge for each in self._graph.children for edge in each.items())
        return {child for name, child in edges if not name.isdigit()}

    def _info(self, node: int | None) -> TensorInfo | None:
        key = None if node is None else self._graph.tensor_key(node)
        return None if key is None else self._source.find(key)

    def _scalar(self, node: int | None) -> TensorInfo | None:
        info = self._info(node)
        return None if info is None or info.shape else info

    def _is_count(self, node: int | None) -> bool:
        return (info := self._scalar(node)) is not None and info.dtype.is_integer

    def _is_python_value(self, node: int) -> bool:
        """Where a file has forms, every scalar tensor has one. A recipe's results have none."""
        graph = self._graph
        is_bare = graph.dialect.has_forms and node not in graph.forms
        return (
            is_bare and graph.tensor_key(node) in self._source.tensors and bool(self._scalar(node))
        )

    def _values_in(self, node: int) -> Iterator[int]:
        graph = self._graph
        return (n for n in graph.reach([node], {graph.root}) if graph.tensor_key(n) is not None)

    def _has_only_scalars(self, node: int) -> bool:
        return all(map(self._scalar, self._values_in(node)))

    def _is_moment_of_a_scalar(self, node: int) -> bool:
        graph = self._graph
        if node in graph.slot_origins:
            variable, _, name = graph.slot_origins[node]
            return name not in _TORCH_COUNTERS and bool(self._scalar(variable))
        # The state dict of a torch optimizer has its moments at state/<parameter>/<name>.
        entry, name = graph.origins[node]
        state = graph.origins.get(entry, (-1, ""))[0]
        is_listed = graph.origins.get(state, (-1, ""))[1] == "state"
        return is_listed and name not in _TORCH_COUNTERS and self._has_only_scalars(entry)

    def _beside_the_model(self) -> Iterator[str]:
        graph, top = self._graph, self._top
        for mark, names in _OF_TRAINERS.items():
            if (info := self._scalar(top.get(mark))) and not info.dtype.size:
                yield from names
        if graph.dialect.is_untyped and "signatures" in top:
            yield "keras_api"  # A SavedModel lists its metrics there.
        handed = self._handed()
        if graph.dialect.may_have_save_counter and self._is_count(graph.save_counter()):
            yield keys.SAVE_COUNTER
        for name in top if graph.kind_of(graph.root) == "container" else handed:
            is_data = graph.kind_of(top[name]) == "container" or top[name] in graph.attributes
            if is_data and all(map(self._is_python_value, self._values_in(top[name]))):
                yield name
        # An integer cannot be trained, so one that a `Checkpoint` holds beside objects counts.
        if any(graph.children[node] for node in top.values()):
            yield from (name for name in handed if self._is_count(top[name]))

    def _handed(self) -> Iterable[str]:
        """Return the root's children that are known to be a `Checkpoint`'s, and not a model's."""
        graph, top = self._graph, self._top
        form = graph.forms.get(graph.root)
        if top.get("root") == graph.root:  # This edge is how `Checkpoint(root)` shows.
            return [name for name in form.attached if name in top] if form else ()
        if graph.dialect.has_forms:
            return top if graph.kind_of(graph.root) in ("trackable", None) else ()
        if keys.SAVE_COUNTER in top:
            return top
        if "signatures" in top:
            return ()
        # The root may be a `Checkpoint` or a Keras model. Only the former holds Python integers.
        unnamed = (name for name, n in top.items() if graph.variable_names.get(n) == "Variable")
        return [
            name for name in unnamed if (i := self._info(top[name])) and i.dtype.name == "int64"
        ]

    def _training_in(self, node: int) -> Iterator[str]:
        graph, children = self._graph, self._graph.children[node]
        is_trackable = graph.kind_of(node) == "trackable"
        for name, child in children.items():
            is_optimizer = child in graph.slots or (
                graph.children[child] and self._is_optimizer(child)
            )
            if is_optimizer or (is_trackable and self._is_python_value(child)):
                yield name
        # These are the fields of Flax's `TrainState`, and of its `nnx.Optimizer`.
        if "opt_state" in children and "step" in children:
            step = children["step"]
            if self._is_count(graph.children[step].get("value", step)):
                yield from ("opt_state", "step")
        if (note := graph.annotations.get(node)) and isinstance(note, _Layer):
            yield from self._of_compiled_model(node, note)

    def _is_optimizer(self, node: int) -> bool:
        """Know one that has no slots in the graph by the parts that its library gives it."""
        graph, parts = self._graph, self._graph.children[node]
        kind = graph.kind_of(node)
        if kind == "container" and (groups := parts.get("param_groups")) is not None:
            is_list = groups in graph.forms and graph.forms[groups].type == "list"
            return is_list or (not self._info(groups) and self._has_only_scalars(groups))
        if kind == "container" and {"last_epoch", "_step_count"} <= parts.keys():
            return self._is_python_value(parts["last_epoch"])  # It is torch's scheduler.
        if kind == "object" and "hyperparameters" in parts:  # Our adapter gives it to torch's.
            return document.ATTRIBUTE in graph.attributes.get(parts["hyperparameters"], ())
        if parts.keys() == {"count", "mu", "nu"}:  # Optax's Adam has two trees of moments.
            has_trees = all(graph.children[parts[name]] for name in ("mu", "nu"))
            return has_trees and self._is_count(parts["count"])
        return kind in ("object", None) and self._is_keras_optimizer(node)

    def _is_keras_optimizer(self, node: int) -> bool:
        graph, parts = self._graph, self._graph.children[node]
        if self._is_count(parts.get("_iterations")) and "_variables" in parts:
            return parts["_iterations"] in graph.children[parts["_variables"]].values()
        if "_trainable_variables" in parts:  # A layer has such a list too, but of its own weights.
            listed = set(graph.children[parts["_trainable_variables"]].values())
            own = graph.reach([node], {graph.root}, {(node, "_trainable_variables")})
            if listed and listed <= self._held_by_name and listed.isdisjoint(own):
                return True
        counter = "iter" if graph.dialect.is_untyped else "iterations"
        if not (self._is_count(parts.get(counter)) and "learning_rate" in parts):
            return False
        forms = filter(None, map(graph.forms.get, parts.values()))
        return self._has_only_scalars(node) and not any(f.tag and f.tag.is_parameter for f in forms)

    def _of_compiled_model(self, node: int, note: _Layer) -> Iterator[str]:
        """In Keras's own files these names are Keras's, unless the model lists such a layer."""
        graph = self._graph
        own = {*note.layers.values(), *(weight for _, weight in note.weights)}
        for key, child in graph.children[node].items():
            name = key.partition("~")[0]  # A name that a layer has taken is numbered.
            if child in own or (note.is_old_layout and node != graph.root):
                continue
            inner = graph.annotations.get(child)
            weights = inner.weights if isinstance(inner, _Layer) else []
            begins_with_count = bool(weights) and self._is_count(weights[0][1])
            is_optimizer = name == "optimizer" and (note.is_old_layout or begins_with_count)
            if is_optimizer or (name == "metrics" and not note.is_old_layout):
                yield key

    def _of_tensorflow_1(self) -> Iterator[int]:
        graph = self._graph
        nodes = {graph.path(node): node for node in graph.attributes if node in graph.origins}
        has_adam = False
        for path, node in nodes.items():
            if slot := _TF1_SLOT.fullmatch(path):
                steps = slot[1].split("/")  # The optimizer's own scope may come first.
                if any("/".join(steps[start:]) in nodes for start in range(len(steps))):
                    has_adam |= "adam" in slot[2].lower() or "lamb" in slot[2].lower()
                    yield node
        scoped = {node: m for path, node in nodes.items() if (m := _TF1_SCOPE.fullmatch(path))}
        classes = {m[1] for n, m in scoped.items() if m[2] in _TF1_SETTINGS and self._scalar(n)}
        yield from (node for node, match in scoped.items() if match[1] in classes)
        for path, node in nodes.items():
            if has_adam and _TF1_POWER.fullmatch(path) and self._scalar(node):
                yield node
        # TensorFlow reserves this name, but only in its own files.
        if self._source.is_native and self._scalar(nodes.get("global_step")):
            yield nodes["global_step"]
