"""Steps for objects that take all that is saved beneath their node at once."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

from checkpoint.catalog.catalog import Catalog
from checkpoint.graph.live import builtin
from checkpoint.graph.live.adapter import StateAdapter
from checkpoint.graph.live.config_types import record_of
from checkpoint.graph.pairs import Pair
from checkpoint.restoring import steps
from checkpoint.restoring.report import Report
from checkpoint.restoring.steps import Step
from checkpoint.restoring.subtree import Subtree
from checkpoint.tensor.tensors import Array

_ALIKE_DICTS = (dict, collections.OrderedDict)


def takes_data(pair: Pair) -> bool:
    """Tell whether the object could be given containers. A number or a string could not."""
    if pair.adapter is builtin.PLAIN_VALUE:
        return pair.obj is None or isinstance(pair.obj, tuple | frozenset)
    return isinstance(pair.adapter, StateAdapter)


def data_step(catalog: Catalog, pair: Pair, live_tensors: Mapping[int, Any]) -> Step:
    """Give saved containers to an empty one, to None, or to an object with `load_state_dict`."""
    obj, adapter = pair.obj, pair.adapter
    assert isinstance(adapter, StateAdapter)
    subtree = Subtree(catalog.source, catalog.graph, pair.node)

    def apply(arrays: list[Array]) -> Any:
        data = subtree.as_data(arrays, live_tensors)
        if adapter is builtin.PLAIN_CONTAINER and type(data) in _ALIKE_DICTS:
            # The caller may hold on to this one, so it is filled although its class is another.
            if isinstance(obj, dict) and type(obj) is not collections.Counter and not obj:
                obj.update(data)
                getattr(obj, "__dict__", {}).update(getattr(data, "__dict__", {}))
                return obj
            if record := record_of(type(obj)):
                data = record.with_fields(obj, data)
        return adapter.with_state(obj, data)

    report = Report(pair, subtree.values, is_known=True)
    return steps.state_giving_step(pair, adapter, subtree.reads, apply, report)
