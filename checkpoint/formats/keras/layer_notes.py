"""What one of Keras's own files says of a layer besides its tensors."""

from __future__ import annotations

import collections
import re
from typing import Any

import attrs


@attrs.define
class LayerNote:
    """It describes a model or an optimizer too."""

    name: str = ""  # The one that the user gave, or that Keras made up.
    config: dict[str, Any] = attrs.field(factory=dict)  # With "class_name" and "config".
    # In the older layout a model lists its layers, and each of those lists all the weights in it.
    is_old_layout: bool = False
    # The names and nodes of its weights, in the file's order.
    weights: list[tuple[str, int]] = attrs.field(factory=list)
    # The nodes in its list of layers, by the key that the file has them under.
    layers: dict[str, int] = attrs.field(factory=dict)
    # In the newer layout, a node with those weights under the keys that `save_own_variables` chose.
    # No edge leads to it.
    store: int | None = None
    # The nodes of what a `.keras` file has beside the weights: "assets" and "bin_boundaries".
    adapted: dict[str, int] = attrs.field(factory=dict)
    is_of_keras_2: bool = False  # Only a `.keras` file says so.
    may_be_of_keras_2: bool = False  # Later files have a name with each object's weights.
    knows_order: bool = True  # Whether `layers` is in the model's order.


def class_keys(class_names: list[str]) -> list[str]:
    """In a list, Keras calls each layer after its class, and numbers those of one class."""
    keys = []
    counts: collections.Counter[str] = collections.Counter()
    for name in class_names:
        kind = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", name))
        kind = re.sub("([a-z])([A-Z])", r"\1_\2", kind).lower()
        keys.append(f"{kind}_{counts[kind]}" if counts[kind] else kind)
        counts[kind] += 1
    return keys
