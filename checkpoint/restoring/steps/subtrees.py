"""Steps for objects that take all that is saved beneath their node at once."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.subtree import Builder, Subtree
from checkpoint.graph import keys
from checkpoint.graph.live import builtin
from checkpoint.graph.live.negotiation import Given, Loader
from checkpoint.graph.matching.pairs import Pair
from checkpoint.protocol.adapter import Kind, StateAdapter
from checkpoint.restoring.report import Report
from checkpoint.restoring.steps import step as steps
from checkpoint.restoring.steps.step import Stage, Step
from checkpoint.tensor.tensors import Array
from checkpoint.values.config_types import record_of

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
        data = Builder(subtree, arrays, live_tensors).build(pair.node)
        if adapter is builtin.PLAIN_CONTAINER and type(data) in _ALIKE_DICTS:
            # The caller may hold on to this one, so it is filled although its class is another.
            if isinstance(obj, dict) and type(obj) is not collections.Counter and not obj:
                obj.update(data)
                getattr(obj, "__dict__", {}).update(getattr(data, "__dict__", {}))
                return obj
            if record := record_of(type(obj)):
                data = record.with_fields(obj, data)
        if adapter is builtin.PLAIN_CONTAINER and isinstance(obj, list) and type(data) is list:
            obj[:] = data  # It may be of a subclass.
            return obj
        return adapter.with_state(obj, data)

    report = Report(pair, subtree.values, is_known=True)
    return steps.state_giving_step(pair, adapter, subtree.reads, apply, report)


def loaded_by_others(pairs: Sequence[Pair]) -> dict[Pair, list[Pair]]:
    """Return the outermost pairs that load themselves, each with the pairs that it does so for."""
    loaders: dict[Pair, list[Pair]] = {}
    loader_of: dict[Pair | None, Pair] = {}
    for pair in pairs:
        loader = None if pair.variable else loader_of.get(pair.parent)
        if loader:
            loaders[loader].append(pair)
            if not restores_itself(pair):
                loader_of[pair] = loader
        elif isinstance(pair.adapter, Loader):
            loaders[pair], loader_of[pair] = [], pair
    return loaders


def restores_itself(pair: Pair) -> bool:
    """A `Trackable` on a module is nothing that the module's framework knows of."""
    return isinstance(pair.adapter, builtin.TrackableAdapter)


def loader_step(
    catalog: Catalog, pair: Pair, beneath: Sequence[Pair], kept: Sequence[Pair]
) -> Step | None:
    """Return None if there is nothing to load. The pairs in `kept` are excluded or skipped."""
    obj, adapter, graph = pair.obj, pair.adapter, catalog.graph
    assert isinstance(adapter, Loader)
    skip = {each.node for each in [*filter(restores_itself, beneath), *kept]}
    skip |= {node for node in graph.reach([pair.node], skip) if graph.kind_of(node) == "trackable"}
    if pair.is_root and not graph.has_forms:  # Such a file does not say what was attached.
        beside = graph.children[pair.node].items()
        skip |= {n for name, n in beside if n in graph.slots or name in ("root", keys.SAVE_COUNTER)}
    subtree = Subtree(catalog.source, graph, pair.node, skip)
    if not subtree.values:
        return None
    whole = {each.node for each in beneath if each.adapter.value_kind is Kind.STATE}
    nodes, forms = subtree.flattened(whole)
    start = len(pair.path) + bool(pair.path)
    kept_paths = [each.path[start:].replace("/", ".") for each in kept]
    report = Report(pair, subtree.values)

    def apply(arrays: list[Array]) -> Any:
        build = Builder(subtree, arrays, {}).build
        values = {path: functools.partial(build, node) for path, node in nodes.items()}
        if (gaps := adapter.load(obj, Given(values, forms, kept_paths))) is not None:
            report.missing, report.unused = ([p.replace(".", "/") for p in each] for each in gaps)
            report.is_known = True
        return obj

    remember = functools.partial(adapter.snapshot, obj)
    return Step(pair, Stage.HOOK, subtree.reads, apply, remember, report)
