"""Writing a catalog in any format. Tensors are read one at a time as they are written."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from checkpoint.analysis import TensorFact
from checkpoint.catalog.catalog import Catalog
from checkpoint.errors import MismatchError, UnsavableError, UsageError, storage_errors, warn
from checkpoint.formats import registry
from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.formats.format import Export, Writer
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.nodes import SlotReference, node_paths
from checkpoint.graph.saved.graph_proto import Description, fill_object_graph_proto
from checkpoint.graph.saved.patterns import Found
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.opening.opener import warn_of_hidden_folder
from checkpoint.options import DEFAULTS, CheckpointOptions, refuse_async, run_write_callbacks
from checkpoint.storage import storage_for
from checkpoint.support.cleanup import guarded
from checkpoint.support.phrases import bullets, some_of
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Lazy

if TYPE_CHECKING:
    from checkpoint.values.decoder import Types

Written = dict[str, TensorFact]
# A destination with one of these endings was hardly meant as the prefix of a TensorFlow checkpoint.
_MISLEADING_SUFFIXES = (".h5", ".keras", ".pt", ".pth", ".bin", ".onnx", ".index")


def writer_for(target: str, format: str | None, has_objects: bool) -> Writer:
    """Return the writer that `format` names or, by default, that the name `target` asks for."""
    writers, named_format = registry.writers(), registry.format_of_name(target)
    if format is None:
        if named_format and named_format.writers:
            return named_format.writers[0]
        if named_format or target.lower().endswith(_MISLEADING_SUFFIXES):
            raise UsageError(
                f"{target}: expected a checkpoint prefix, .safetensors or .npz; for a file of "
                'torch.save, give the format "torch"'
            )
        format = "objects" if has_objects else "names"
    if format not in writers:
        raise UsageError(f"format: expected one of {', '.join(writers)}, found {format!r}")
    owner, writer = writers[format]
    if named_format is not (owner if owner.suffixes else None):
        raise UsageError(f"{target}: that name does not fit the format {format}")
    return writer


def export(
    original: Catalog,
    result: Catalog,
    target: str,
    writer: Writer,
    options: CheckpointOptions | None,
    *,
    whole: bool = True,
    dry_run: bool = False,
    is_state_dict: bool = False,
) -> Written:
    """Write `result`. If it is the `whole` of `original`, tensors outside the graph come too."""
    bit_types: dict[str, str] = {}
    if writer.holds_objects:
        named = _as_objects(original, result)
    else:
        named = _as_names(original, result, writer.separator, bit_types)
    unnamed = [key for key, kind in bit_types.items() if kind not in writer.bit_types]
    if unnamed and not writer.takes_nested_data:
        raise UnsavableError(
            f"{target} cannot hold {bit_types[unnamed[0]]}, and would have only the bits of "
            f'{some_of(unnamed)}; exclude that, or write the format "objects"'
        )
    if whole or (result.graph.savers and writer.holds_objects):
        named = {value.key: result.source.lazy(value.key) for value in original.unnamed()} | named
    if not named.keys() - {keys.GRAPH_KEY} and not whole:
        raise MismatchError(f"nothing of {original.source.path} is left to write")

    def as_data(types: Types) -> Any:
        # The other formats start faster without these.
        from checkpoint.catalog.data_graph import data_graph, is_module
        from checkpoint.catalog.nested_data import nested_data

        unnamed = original.unnamed() if whole else []
        if unnamed and is_module(result.graph, result.graph.root):
            names = some_of([value.key for value in unnamed])
            warn(f"{target} is the module's state dict, so it lacks {names}")
            unnamed = []
        graph = data_graph(result, unnamed, "everything" if is_state_dict else "modules")
        return nested_data(result.source, graph, graph.root, types, options)

    origin = original.source
    return write_tensors(named, origin, target, writer, options, dry_run, bit_types, as_data)


@guarded
def write_tensors(
    named: Mapping[str, Lazy],
    origin: Source,
    target: str,
    writer: Writer,
    options: CheckpointOptions | None,
    dry_run: bool = False,
    bit_types: Mapping[str, str] | None = None,
    as_data: Callable[[Types], Any] | None = None,
) -> Written:
    job = Export(
        storage_for(target, options),
        target,
        named,
        options or DEFAULTS,
        origin.metadata,
        bit_types or {},
        as_data,
    )
    refuse_async(job.options)
    writer.check(job)
    # Every safetensors file names its framework under "format", which is no loss elsewhere.
    if not writer.holds_metadata and (lost := sorted(origin.metadata.keys() - {"format"})):
        warn(f"{target} cannot hold the metadata of {origin.path}, so it lacks {some_of(lost)}")
    warn_of_hidden_folder(job.storage, target)
    with storage_errors(f"read {target}{INDEX_SUFFIX}"):
        is_file = writer.takes_nested_data or registry.format_of_name(target)
        is_hidden = is_file and job.storage.is_file(target + INDEX_SUFFIX)
    if is_hidden:
        raise UsageError(
            f"{target} is the prefix of the save {target}{INDEX_SUFFIX}, which would hide a file "
            "of that name; choose another"
        )
    if not dry_run:
        writer.write(job)
        run_write_callbacks(job.options, target)
    return {key: TensorFact(tensor.dtype, tensor.shape) for key, tensor in named.items()}


def _lazy(catalog: Catalog, key: str) -> Lazy:
    catalog.source.check_readable(key, None)
    return catalog.source.lazy(key)


def _as_names(
    original: Catalog, result: Catalog, separator: str, bit_types: dict[str, str]
) -> dict[str, Lazy]:
    """Name each tensor by its path. A name-based key that did not move keeps its spelling.

    Those that hold the bits of another type, such as float8_e8m0fnu, are noted in `bit_types`.
    """
    old_keys = {} if original.graph.dialect.has_objects else original.by_path()
    named: dict[str, Lazy] = {}
    clashes, tied = [], first_names_of_ties(result.graph)
    for value in result.values():
        path = (value.node in tied and tied[value.node]) or result.path(value)
        name = old_keys.get(path) or path.replace(keys.OPTIMIZER_SLOT, "/").replace("/", separator)
        clashes += [name] if name in named else []
        named[name or "value"] = tensor = _lazy(result, value.key)
        form = None if value.node is None else result.graph.forms.get(value.node)
        bit_type = form and form.tag and form.tag.bit_type
        if bit_type and str(tensor.dtype).startswith("uint"):
            bit_types[name or "value"] = bit_type
    if clashes:
        raise UnsavableError(bullets("several tensors would get each of these names:", clashes))
    return named


def _as_objects(original: Catalog, result: Catalog) -> dict[str, Lazy]:
    """Number and name the nodes as a save of such objects would."""
    graph, proto = result.graph, original.source.graph_proto()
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
    forms = {number[node]: form.text() for node, form in graph.forms.items() if node in number}
    slots = {node: each for node, each in slots.items() if each}
    description = Description(
        children, {}, slots, savers, forms if forms or graph.dialect.has_forms else None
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


def first_names_of_ties(graph: SavedGraph) -> dict[int, str]:
    """Return the path of each tied weight that comes first in a `state_dict`.

    transformers keeps that name, and a model that it loads from another is left without the weight.
    """
    names = collections.defaultdict(list)
    for parent in graph.origins:
        for name, child in graph.children[parent].items():
            if child in graph.attributes:
                names[child].append(name)
    tied = {n for n, each in names.items() if len(each) > 1 and {*each} <= {"weight", "bias"}}
    paths: dict[int, Found] = {}
    stack = [Found(None, "", graph.root)] if tied else []
    while stack:
        at = stack.pop()
        if paths.setdefault(at.node, at) is at:
            stack += (Found(at, *edge) for edge in reversed(graph.children[at.node].items()))
    return {node: paths[node].path for node in tied}
