"""How the tensors of each kind of torch module are made from a Keras layer's weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from checkpoint.adapters.keras_to_torch.saved_layers import SavedLayer, Weight
from checkpoint.errors import MismatchError
from checkpoint.support.phrases import some_of
from checkpoint.tensor.regions import Shape
from checkpoint.tensor.tensors import Array


class Made(NamedTuple):
    """One tensor of a module. Adam's moments go through `arrange` like the weights themselves."""

    name: str
    inputs: Sequence[Weight]
    arrange: Callable[..., Array]
    fill: int | None = None  # If given, the tensor has only this value.

    @property
    def shape(self) -> Shape:
        # An array of empty records has a shape and takes no memory.
        blanks = (np.empty(each.shape, np.dtype([])) for each in self.inputs)
        return tuple(self.arrange(*blanks).shape)


def kind_of(module: Any) -> str:
    """Return the name of the torch class whose rule applies, or "" if there is none."""
    names = (c.__name__ for c in type(module).__mro__ if c.__module__.startswith("torch.nn."))
    return next((name for name in names if name in _RULES), "")


def convert(layer: SavedLayer, module: Any, depth: int = 0, channels: int = 1) -> list[Made]:
    """Raise `MismatchError` unless the layer's weights fill the module, and all find a place.

    `depth` is the layer's place in a stacked RNN, and `channels` is from `flattened`.
    """
    rule = _Rule(layer, module, depth, channels)
    try:
        getattr(rule, _RULES[kind_of(module)])()
        shapes = [each.shape for each in rule.made]
    except (ValueError, IndexError) as error:
        if isinstance(error, MismatchError):
            raise
        raise MismatchError(f"its weights do not fit: it has {_described(layer)}") from None
    for each, shape in zip(rule.made, shapes, strict=True):
        live = _tensor(module, each.name)
        if live is None:
            raise MismatchError(f"the module has no {each.name}, but the layer has")
        if not type(live).__name__.startswith("Uninitialized") and tuple(live.shape) != shape:
            raise MismatchError(
                f"expected {each.name} of shape {list(live.shape)}, found {list(shape)} after "
                f"converting {_described(layer)}"
            )
    used = {weight.node for each in rule.made for weight in each.inputs}
    if left := [name for name, weight in layer.weights.items() if weight.node not in used]:
        raise MismatchError(f"the module has no place for its {some_of(left)}")
    return rule.made


def _described(layer: SavedLayer) -> str:
    return some_of([f"{name} {list(each.shape)}" for name, each in layer.weights.items()], 4)


def _tensor(module: Any, name: str) -> Any:
    return functools.reduce(lambda obj, step: getattr(obj, step, None), name.split("/"), module)


def _as_is(array: Array) -> Array:
    return array


class _Rule:
    def __init__(self, layer: SavedLayer, module: Any, depth: int, channels: int) -> None:
        self.made: list[Made] = []
        self._layer, self._module, self._depth, self._channels = layer, module, depth, channels

    def _add(self, name: str, roles: str, arrange: Callable[..., Array] = _as_is) -> None:
        """`roles` names the inputs with spaces between them, and other names for one with bars."""
        weights, inputs = self._layer.weights, []
        for role in roles.split():
            found = [weights[each] for each in role.split("|") if each in weights]
            if not found:
                raise MismatchError(
                    f"expected a weight named {role.partition('|')[0]}, "
                    f"found {_described(self._layer)}"
                )
            inputs.append(found[0])
        self.made.append(Made(name, inputs, arrange))

    def _optional(
        self, name: str, roles: str, arrange: Callable[..., Array] = _as_is, neutral: int = 0
    ) -> None:
        """A tensor that the layer does without gets the value at which it has no effect."""
        if roles.split()[0] in self._layer.weights:
            self._add(name, roles, arrange)
        else:
            self._fill(name, neutral)

    def _fill(self, name: str, value: int) -> None:
        if (live := _tensor(self._module, name)) is not None:
            shape = tuple(live.shape)
            self.made.append(Made(name, [], lambda: np.empty(shape, np.dtype([])), value))

    def _reordered(self, array: Array) -> Array:
        """Keras flattens with the channels last, and torch with the channels first."""
        if self._channels == 1:
            return array
        by_channel = array.reshape(-1, self._channels, *array.shape[1:])
        return by_channel.swapaxes(0, 1).reshape(array.shape)

    def linear(self) -> None:
        self._add("weight", "kernel", lambda kernel: self._reordered(kernel).T)
        self._optional("bias", "bias")

    def convolution(self) -> None:
        """Keras has (*size, in, out) and torch (out, in, *size). Transposed, both swap the two."""
        module = self._module
        is_depthwise = not module.transposed and 1 < module.groups == module.in_channels

        def arrange(kernel: Array) -> Array:
            if is_depthwise:  # Keras has (*size, channels, outputs for each channel).
                kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
            return np.moveaxis(kernel, (-1, -2), (0, 1))

        self._add("weight", "kernel|depthwise_kernel", arrange)
        self._optional("bias", "bias")

    def embedding(self) -> None:
        self._add("weight", "embeddings|kernel")

    def norm(self) -> None:
        self._optional("weight", "gamma", self._reordered, neutral=1)
        self._optional("bias", "beta", self._reordered)

    def batch_norm(self) -> None:
        self.norm()
        self._add("running_mean", "moving_mean", self._reordered)
        self._add("running_var", "moving_variance", self._reordered)
        self._fill("num_batches_tracked", 0)

    def recurrent(self) -> None:
        is_gru = kind_of(self._module) == "GRU"

        def gates(array: Array) -> Array:
            """Keras orders a GRU's gates update, reset, new, and torch reset, update, new."""
            if not is_gru:
                return array.T
            update, reset, new = np.split(array, 3, axis=-1)
            return np.concatenate([reset, update, new], axis=-1).T

        for part, ending in [("", ""), ("backward/", "_reverse")][: 1 + self._module.bidirectional]:
            suffix = f"l{self._depth}{ending}"
            self._add(f"weight_ih_{suffix}", f"{part}kernel", gates)
            self._add(f"weight_hh_{suffix}", f"{part}recurrent_kernel", gates)
            bias = self._layer.weights.get(f"{part}bias")
            if bias and len(bias.shape) == 2:
                self._add(f"bias_ih_{suffix}", f"{part}bias", lambda both: gates(both[0]))
                self._add(f"bias_hh_{suffix}", f"{part}bias", lambda both: gates(both[1]))
                continue
            self._optional(f"bias_ih_{suffix}", f"{part}bias", gates)
            # torch adds two biases. Both get the same gradient, and so the same moments.
            if bias:
                self.made.append(Made(f"bias_hh_{suffix}", [bias], gates, fill=0))
            else:
                self._fill(f"bias_hh_{suffix}", 0)

    def attention(self) -> None:
        """Keras has (features, heads, size) for each input, and (heads, size, features) after."""
        module, query = self._module, self._layer.weights.get("query/kernel")
        if query and query.shape[1] != module.num_heads:
            raise MismatchError(f"expected {module.num_heads} heads, found {query.shape[1]}")

        def joined(*kernels: Array) -> Array:
            return np.concatenate([each.reshape(len(each), -1).T for each in kernels])

        if module.in_proj_weight is not None:
            self._add("in_proj_weight", "query/kernel key/kernel value/kernel", joined)
        else:
            for part in "query", "key", "value":
                self._add(f"{part[0]}_proj_weight", f"{part}/kernel", joined)
        self._optional(
            "in_proj_bias",
            "query/bias key/bias value/bias",
            lambda *biases: np.concatenate([each.reshape(-1) for each in biases]),
        )
        self._add("out_proj/weight", "output/kernel", lambda k: k.reshape(-1, k.shape[-1]).T)
        self._optional("out_proj/bias", "output/bias")


_RULES = {
    "Linear": "linear",
    "_ConvNd": "convolution",
    "Embedding": "embedding",
    "_BatchNorm": "batch_norm",
    "LayerNorm": "norm",
    "GroupNorm": "norm",
    "LSTM": "recurrent",
    "GRU": "recurrent",
    "RNN": "recurrent",
    "MultiheadAttention": "attention",
}
