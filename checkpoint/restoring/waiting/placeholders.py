"""Telling a value that only holds a place for a saved one from a value that means something."""

from __future__ import annotations

from typing import Any

import numpy as np

from checkpoint.graph.live.children import CONTAINERS, Lister
from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.tensor import tensors
from checkpoint.tensor.tag import Tag
from checkpoint.values.config_types import record_of


def is_placeholder(value: Any, lister: Lister) -> bool:
    """None, zeros and empty things are. So are parameters and records, which are objects."""
    return not lister.holds(value, _means_something)


def _means_something(lister: Lister, value: Any) -> bool:
    adapter = lister.adapter_of(type(value))
    if not isinstance(adapter, TensorAdapter):
        return not (isinstance(value, CONTAINERS) or record_of(type(value))) and bool(value)
    try:
        if Tag.parse(adapter.type_tag(value)).is_parameter:
            return False
        array = tensors.load(tensors.as_tensor(adapter.value(value), ""), "")  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It has only a shape, or is spread over processes.
        return False
    return bool(np.count_nonzero(np.asarray(array)))
