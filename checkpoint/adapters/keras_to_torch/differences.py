"""The settings by which a Keras layer and a torch module with the same weights still differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from checkpoint.adapters.keras_to_torch.layer_rules import kind_of
from checkpoint.adapters.keras_to_torch.saved_layers import SavedLayer, settings_of
from checkpoint.errors import MismatchError
from checkpoint.tensor.regions import Shape

_TORCH_NAMES = {
    "epsilon": "eps",
    "groups": "num_groups",
    "strides": "stride",
    "dilation_rate": "dilation",
}


def differences(layer: SavedLayer, module: Any) -> Iterator[str]:
    """Yield the settings that change what the module itself computes.

    What `forward` can add around it is not among them: the activation after a layer, padding,
    reversing a sequence, or merging two directions.
    """
    kind = kind_of(module)
    # A wrapper, such as `Bidirectional`, has the settings of its layer inside its own.
    saved = {**settings_of(layer.settings.get("layer")), **layer.settings}
    live: dict[str, Any] = {}  # What the module does, in the words of Keras.
    if kind in ("_BatchNorm", "LayerNorm", "GroupNorm"):
        live = {"epsilon": module.eps, "rms_scaling": False}
        live |= {"groups": module.num_groups} if kind == "GroupNorm" else {}
    elif kind == "_ConvNd":
        live = {"strides": list(module.stride), "dilation_rate": list(module.dilation)}
    elif kind in ("LSTM", "GRU", "RNN"):
        live = {"activation": getattr(module, "nonlinearity", "tanh")}
        live |= {"recurrent_activation": "sigmoid"}
        if kind == "GRU" and "bias" in layer.weights:  # This shows even without a configuration.
            saved["reset_after"] = len(layer.weights["bias"].shape) == 2
        if kind == "GRU" and not saved.get("reset_after", True):
            raise MismatchError(
                f"the GRU {layer.name or layer.path!r} has reset_after=False, and torch's computes "
                "something else from the same weights. Leave it out of the recipe"
            )
    for name, ours in live.items():
        theirs = saved.get(name, ours)
        are_floats = isinstance(ours, float) and isinstance(theirs, float)
        if math.isclose(ours, theirs, rel_tol=1e-6) if are_floats else ours == theirs:
            continue
        if name in _TORCH_NAMES:
            yield f"set {_TORCH_NAMES[name]}={theirs!r:.40}, not {ours!r}"
        elif kind == "RNN" and name == "activation" and theirs in ("tanh", "relu"):
            yield f"set nonlinearity={theirs!r}, not {ours!r}"
        else:
            yield f"the layer has {name}={theirs!r:.40}, and torch's module only {ours!r}"


def flattened_convolution(
    dense: SavedLayer, layers: Sequence[SavedLayer], configs: Mapping[str, Mapping[str, Any]]
) -> tuple[SavedLayer, int] | None:
    """Return the convolution whose output a Dense seems to take flattened, and its channels."""
    rows = dense.weights["kernel"].shape[0]
    if dense.name in configs:
        names = _before_flatten(dense.name, configs)
        earlier = [x for n in names for x in reversed(layers) if n in (x.name, *x.path.split("/"))]
    else:  # Only shapes are left to go by. A wrong guess costs an argument, and a miss the model.
        place = layers.index(dense)
        earlier = [*reversed(layers[:place]), *layers[place + 1 :]]
        kernels = (each.weights.get("kernel") for each in earlier[:place])
        if any(kernel and kernel.shape[1:] == (rows,) for kernel in kernels):
            return None
    for layer in earlier:
        kernel = layer.weights.get("kernel") or layer.weights.get("depthwise_kernel")
        if (
            kernel
            and len(kernel.shape) > 2
            and layer.settings.get("data_format") != "channels_first"
        ):
            channels = _channels(layer, kernel.shape)
            if 1 < channels < rows and rows % channels == 0:
                return layer, channels
    return None


def _channels(layer: SavedLayer, kernel: Shape) -> int:
    kind = str(layer.config.get("class_name"))
    if "bias" in layer.weights:
        return math.prod(layer.weights["bias"].shape)
    if "depthwise_kernel" in layer.weights or "Depthwise" in kind:
        return kernel[-2] * kernel[-1]
    return kernel[-2] if "Transpose" in kind else kernel[-1]


def _before_flatten(name: str, configs: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return the layers that feed a Flatten which feeds this one, the nearest first."""
    inputs: dict[str, list[str]] = {}
    for each, config in configs.items():
        named = [text for text in _texts(config.get("inbound_nodes")) if text in configs]
        inputs.setdefault(each, named)
        if config.get("class_name") == "Sequential":
            names = [str(settings_of(x).get("name")) for x in settings_of(config).get("layers", ())]
            inputs |= {later: [first] for first, later in itertools.pairwise(names)}
    for each, config in configs.items():  # A nested model's first layers take what the model does.
        inside = settings_of(config).get("layers")
        for layer in inside if isinstance(inside, list) else ():
            inner = str(settings_of(layer).get("name"))
            inputs[inner] = inputs.get(inner) or inputs[each]
    queue = [(each, False) for each in inputs.get(name, ())]
    for each, is_flattened in queue:
        config = configs.get(each, {})
        kind, layers = str(config.get("class_name")), settings_of(config).get("layers")
        if kind == "Dense" or (kind.startswith("Global") and not is_flattened):
            continue
        last = (
            [str(settings_of(layers[-1]).get("name"))]
            if isinstance(layers, list) and layers
            else []
        )
        steps = (
            (x, is_flattened or kind in ("Flatten", "Reshape")) for x in last + inputs.get(each, [])
        )
        queue += [step for step in steps if step not in queue]
    return [each for each, is_flattened in queue if is_flattened]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
