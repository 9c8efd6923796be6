"""Finding all the damage in a checkpoint, and saving what is whole."""

from __future__ import annotations

from typing import NamedTuple

from checkpoint.catalog.catalog import Catalog
from checkpoint.errors import CheckpointNotFoundError, CorruptCheckpointError
from checkpoint.formats.source import Source
from checkpoint.graph.keys import GRAPH_KEY
from checkpoint.options import CheckpointOptions
from checkpoint.saving.export import export, write_tensors, writer_for
from checkpoint.tensor.tensors import Read

_DAMAGE = (CorruptCheckpointError, CheckpointNotFoundError)


class Damage(NamedTuple):
    key: str
    cause: str


def unreadable_in(source: Source) -> list[Damage]:
    """Return the tensors that cannot be read although nothing says that they are damaged."""
    found = ((key, leaf.problem) for key, leaf in source.leaves.items() if not leaf.is_damaged)
    return [Damage(key, problem) for key, problem in found if problem and isinstance(problem, str)]


def find_damage(source: Source, options: CheckpointOptions) -> list[Damage]:
    """Check every checksum, and that the index has each tensor that the object graph names."""
    damage: dict[str, str] = {}
    workers = source.workers(options)
    unreadable = {each.key for each in unreadable_in(source)}
    keys = [key for key in source.tensors if key not in unreadable]
    try:
        source.fill([Read(key, None) for key in keys], workers)
    except _DAMAGE:
        # A read of all tensors stops at the first damaged one, so read them one by one.
        for key in keys:
            try:
                source.fill([Read(key, None)], workers)
            except _DAMAGE as error:
                damage[key] = str(error)
    try:
        catalog = Catalog(source)
    except _DAMAGE as error:
        damage.setdefault(GRAPH_KEY, str(error))
    else:
        for node, attributes in catalog.graph.attributes.items():
            stored = [value.key for value in catalog.of_node(node) if source.find(value.key)]
            for key in attributes.values():
                if not (source.find(key) or any(each.startswith(key) for each in stored)):
                    damage[key] = "the object graph names it, but the index does not have it"
    return [Damage(*item) for item in damage.items()]


def salvage(source: Source, damage: list[Damage], target: str, options: CheckpointOptions) -> int:
    """Write all but the damaged values, and return how many tensors that is."""
    lost = {each.key for each in [*damage, *unreadable_in(source)]}
    if GRAPH_KEY in lost or not (source.find(GRAPH_KEY) or source.noted_graph):
        whole = {key: source.lazy(key) for key in source.tensors if key not in lost}
        writer = writer_for(target, "names", has_objects=False)
        if whole:
            write_tensors(whole, source, target, writer, options)
        return len(whole)
    original = Catalog(source)
    graph = original.graph.copy()
    nodes = {
        n
        for n in graph.attributes
        if lost & {*graph.attributes[n].values(), *(v.key for v in original.of_node(n))}
    }
    if lost & {value.key for value in original.unnamed()}:
        nodes |= graph.savers.keys()
    graph.remove(nodes)
    writer = writer_for(target, None, has_objects=True)
    return len(export(original, Catalog(source, graph), target, writer, options, whole=False))
