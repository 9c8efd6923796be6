"""`convert` and `average`. Both only plan: tensors are read one at a time as they are written."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checkpoint.analysis import Analyser, Recipe, TensorFact, ops
from checkpoint.api.named_tensors import check_options, write_named
from checkpoint.catalog.catalog import Contents, format_of_name, open_any
from checkpoint.catalog.computed_source import Computed, Stored, load_recipe, with_recipe
from checkpoint.errors import MismatchError, UnsavableError, UsageError
from checkpoint.formats import npz, safetensors, v1
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.live.walk import SlotReference, node_paths
from checkpoint.graph.saved import edits
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.graph.serialization import Description, fill_object_graph_proto
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.restoring.saved_graph import read_proto
from checkpoint.storage import PathArg, path_text, storage_for
from checkpoint.support.collector import collector_paused
from checkpoint.support.phrases import bullets, some_of
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Lazy
from checkpoint.tools.weights import is_counter, keep_only_weights, without_common_root

FORMATS = ("objects", "names", "v1", "safetensors", "npz")
Written = dict[str, TensorFact]


def convert(
    source: PathArg,
    destination: PathArg,
    format: str | None = None,
    *,
    weights_only: bool = False,
    rename: Mapping[str, str] | None = None,
    include: edits.Patterns = None,
    exclude: edits.Patterns = None,
    recipe: Recipe | PathArg | None = None,
    dtype: Any = None,
    dry_run: bool = False,
    options: CheckpointOptions | None = None,
) -> Written:
    """Write a checkpoint again, changed or in another format. Returns each key's dtype and shape.

    The recipe comes first, then `rename`, the selection, and the cast of float arrays to `dtype`.
    """
    target = path_text(destination)
    float_type = TensorFact(dtype).dtype
    if float_type and not float_type.is_floating:
        raise UsageError(
            f"dtype: expected a float type, found {float_type}; a recipe casts to others"
        )
    with collector_paused(), open_any(source, options) as opened:
        original = Contents(opened)
        format = format_for(target, format, original.has_objects and not weights_only)
        edited: Source = opened
        graph = original.graph.copy()
        if recipe is not None:
            edited = with_recipe(edited, graph, load_recipe(recipe, options))
        if rename:
            edits.rename(graph, rename)
        _check_nothing_is_buried(original.graph, graph)
        _select(graph, include, exclude)
        if weights_only:
            keep_only_weights(edited, graph)
            if format != "objects" and not rename and recipe is None:
                without_common_root(graph)
        if float_type:
            edited = with_recipe(edited, graph, Recipe(), float_type)
        whole = not (weights_only or include or exclude)
        return write_contents(
            original, Contents(edited, graph), whole, target, format, dry_run, options
        )


def _check_nothing_is_buried(original: SavedGraph, graph: SavedGraph) -> None:
    was_reachable = original.origins.keys() | range(len(original.children), len(graph.children))
    slots = {slot for references in graph.slots.values() for _, _, slot in references}
    if buried := sorted((graph.attributes.keys() & was_reachable) - graph.reachable() - slots):
        paths = some_of([original.path(node) for node in buried if node in original.origins])
        raise MismatchError(
            f"something would be moved onto {paths or 'a new tensor'}, which would be lost; "
            "if that is meant, drop it first in a recipe"
        )


def _select(graph: SavedGraph, include: edits.Patterns, exclude: edits.Patterns) -> None:
    included, excluded = edits.selection(include, exclude)
    if included or excluded:
        matched: set[str] = set()
        gone = edits.left_out(graph, included, excluded, matched)
        edits.check_matched(included, excluded, matched, graph)
        edits.drop(graph, [found for pattern in excluded for found in pattern.find(graph)])
        graph.leave_out(gone)


def average(
    sources: Sequence[PathArg],
    destination: PathArg,
    weights: Sequence[float] | None = None,
    format: str | None = None,
    options: CheckpointOptions | None = None,
) -> Written:
    """Write the mean of checkpoints of one structure. What is not a float comes from the newest.

    That is the one with the highest save counter or global step, or else the last one given.
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise UsageError(f"expected a list of checkpoints, found {sources!r}")
    mean = ops.Mean(weights)
    if mean.weights is not None and len(mean.weights) != len(sources):
        raise UsageError(f"expected {len(sources)} weights, found {len(mean.weights)}")
    with contextlib.ExitStack() as stack:
        opened = [Contents(stack.enter_context(open_any(path, options))) for path in sources]
        paths = [each.by_path() for each in opened]
        position = max(reversed(range(len(opened))), key=lambda i: _progress(opened[i], paths[i]))
        newest = opened[position]
        for other, its_paths in zip(opened, paths, strict=True):
            if different := sorted(its_paths.keys() ^ paths[position].keys()):
                raise MismatchError(
                    f"only one of {other.source.path} and {newest.source.path} "
                    f"has {some_of(different)}"
                )
        analyser, graph = Analyser(), newest.graph.copy()
        inputs: dict[str, Stored] = {}
        for value in newest.values():
            path, info = newest.path(value), newest.source.info(value.key)
            is_float = info.dtype.is_floating or info.dtype.is_complex
            if value.node is None or value.suffix != keys.VARIABLE_VALUE or not is_float:
                continue
            if not is_counter(path, info.shape):
                stored = {
                    f"\0{i} {path}": Stored(c.source, paths[i][path]) for i, c in enumerate(opened)
                }
                for edge, (source, key) in stored.items():
                    analyser.hint(edge, TensorFact(source.info(key).dtype, source.info(key).shape))
                inputs |= stored
                analyser.add(mean, list(stored), [f"\0 {path}"], path)
                graph.attributes[value.node] = {keys.VARIABLE_VALUE: f"\0 {path}"}
        analyser.analyse()
        result = Contents(Computed(newest.source, analyser, inputs), graph)
        target = path_text(destination)
        format = format_for(target, format, newest.has_objects)
        return write_contents(newest, result, True, target, format, False, options)


def _progress(contents: Contents, paths: dict[str, str]) -> list[int]:
    counters = [paths[name] for name in (keys.SAVE_COUNTER, "global_step") if name in paths]
    infos = {key: contents.source.info(key) for key in counters}
    return [
        int(contents.source.read(k)) for k, i in infos.items() if i.dtype.is_integer and not i.shape
    ]


def format_for(target: str, format: str | None, has_objects: bool) -> str:
    if format is not None and format not in FORMATS:
        raise UsageError(f"format: expected one of {', '.join(FORMATS)}, found {format!r}")
    by_name = format_of_name(target)
    if format is not None and (format if format in FORMATS[3:] else None) != by_name:
        raise UsageError(f"{target}: that name does not fit the format {format}")
    if format is None and target.lower().endswith(
        (".h5", ".keras", ".pt", ".pth", ".bin", ".onnx", ".index")
    ):
        raise UsageError(f"{target}: expected a checkpoint prefix, .safetensors or .npz")
    return format or by_name or ("objects" if has_objects else "names")


def write_contents(
    original: Contents,
    result: Contents,
    whole: bool,
    target: str,
    format: str,
    dry_run: bool,
    options: CheckpointOptions | None,
) -> Written:
    """`whole`: nothing was left out, so tensors outside the graph come along too."""
    options = options or DEFAULTS
    if format == "objects":
        named = _as_objects(original, result)
    else:
        named = _as_names(original, result, "." if format == "safetensors" else "/")
    if whole or (result.graph.savers and format == "objects"):
        named = {value.key: result.source.lazy(value.key) for value in original.unnamed()} | named
    if not named.keys() - {keys.GRAPH_KEY} and not whole:
        raise MismatchError(f"nothing of {original.source.path} is left to write")
    storage = storage_for(target, options)
    check_options(options, "v2" if format in ("objects", "names") else format)
    if format == "v1":
        v1.check_storable(named)
    elif format == "safetensors":
        safetensors.check_storable(named)
        if options.max_shard_size and not target.lower().endswith(safetensors.INDEX_SUFFIX):
            raise UsageError(f"{target}: for shards, name their index, {target}.index.json")
    elif format == "npz":
        npz.check_storable(named)
    if dry_run:
        pass
    elif format == "safetensors":
        safetensors.write_safetensors(
            storage, target, named, options.max_shard_size, Workers(options)
        )
    elif format == "npz":
        npz.write_npz(storage, target, named, Workers(options))
    else:
        write_named(target, named, "v1" if format == "v1" else "v2", options)
    return {key: TensorFact(tensor.dtype, tensor.shape) for key, tensor in named.items()}


def _lazy(contents: Contents, key: str) -> Lazy:
    contents.source.check_readable(key, None)
    return contents.source.lazy(key)


def _as_names(original: Contents, result: Contents, separator: str) -> dict[str, Lazy]:
    """Name each tensor by its path. A name-based key that did not move keeps its spelling."""
    old_keys = {} if original.has_objects else original.by_path()
    named: dict[str, Lazy] = {}
    clashes = []
    for value in result.values():
        path = result.path(value)
        name = old_keys.get(path) or path.replace(keys.OPTIMIZER_SLOT, "/").replace("/", separator)
        clashes += [name] if name in named else []
        named[name or "value"] = _lazy(result, value.key)
    if clashes:
        raise UnsavableError(
            bullets("several tensors would get each of these names:", clashes[:10])
        )
    return named


def _as_objects(original: Contents, result: Contents) -> dict[str, Lazy]:
    """Number and name the nodes as a save of such objects would."""
    graph, proto = result.graph, read_proto(original.source)
    nodes = [*graph.origins, *graph.slot_origins]
    number = {node: i for i, node in enumerate(nodes)}
    slots = {
        number[optimizer]: [
            SlotReference(number[v], name, number[s])
            for v, name, s in each
            if v in number and s in number
        ]
        for optimizer, each in graph.slots.items()
        if optimizer in number
    }
    parents, names = zip(
        *((number.get(p, -1), name) for p, name in graph.origins.values()), strict=True
    )
    paths = node_paths(parents, names, len(graph.origins), slots.items(), escaped=True)
    children = [
        tuple((name, number[c]) for name, c in graph.children[n].items() if c in number)
        for n in nodes
    ]
    savers = {number[node]: saver for node, saver in graph.savers.items() if node in number}
    description = Description(
        children, {}, {node: each for node, each in slots.items() if each}, savers
    )
    named = {}
    for node in (node for node in nodes if node in graph.attributes):
        base = paths[number[node]] + keys.ATTRIBUTES
        for value in result.of_node(node):
            named[base + value.suffix] = _lazy(result, value.key)
        known = proto.nodes[node].attributes if proto and node < len(proto.nodes) else ()
        full_name = next((each.full_name for each in known), graph.path(node))
        description.attributes[number[node]] = tuple(
            (
                name,
                full_name,
                base + (name if name == keys.VARIABLE_VALUE else key.partition(keys.ATTRIBUTES)[2]),
            )
            for name, key in graph.attributes[node].items()
        )
    serialized = np.array(fill_object_graph_proto(description).SerializeToString(), object)
    return named | {keys.GRAPH_KEY: Lazy(lambda: serialized, dtypes.STRING, ())}
