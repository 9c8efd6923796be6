"""Writing a catalog in any format. Tensors are read one at a time as they are written."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Collection
from typing import Any

from checkpoint.analysis import TensorFact
from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.data_graph import data_graph
from checkpoint.catalog.nested_data import nested_data
from checkpoint.errors import MismatchError, UnsavableError, UsageError, warn
from checkpoint.formats import registry
from checkpoint.formats.common.weight_map import is_index
from checkpoint.formats.format import Contents, Export, Graph, Writer
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.opening.opener import remove_our_file, remove_prefix, warn_of_hidden_folder
from checkpoint.options import DEFAULTS, CheckpointOptions, refuse_async, run_write_callbacks
from checkpoint.saving.naming import Named, as_names, as_objects
from checkpoint.saving.single_file import export_of_objects, unread_data
from checkpoint.storage import storage_for
from checkpoint.support.cleanup import guarded
from checkpoint.support.phrases import some_of
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import layout_of
from checkpoint.values.decoder import Types

Written = dict[str, TensorFact]
_FOR_ANY_VALUE = "safetensors"


def _named_writer(target: str, format: str | None) -> Writer | None:
    """Return the writer that `format` names or, without that, that the name `target` asks for."""
    writers = registry.writers()
    if format is None:
        by_name = (
            w for f, w in writers.values() if target.lower().endswith(w.suffixes or f.suffixes)
        )
        return next(by_name, None)
    if format not in writers:
        raise UsageError(f"format: expected one of {', '.join(writers)}, found {format!r}")
    owner, writer = writers[format]
    is_another_formats = registry.format_of_name(target) not in (None, owner)
    if is_another_formats and (writer.is_prefix or is_index(target)):
        raise UsageError(f"{target}: that name does not fit the format {format}")
    return writer


def writer_for(target: str, format: str | None, has_objects: bool) -> Writer:
    """Return the writer for a conversion, which by default gives a TensorFlow checkpoint."""
    if writer := _named_writer(target, format):
        return writer
    if registry.format_of_name(target) or target.lower().endswith(registry.UNWRITTEN_SUFFIXES):
        raise UsageError(f"{target}: expected a checkpoint prefix, .safetensors, .pt or .npz")
    return registry.writers()["objects" if has_objects else "names"][1]


def writer_for_value(target: str, format: str | None, packages: Collection[str]) -> Writer:
    """Return the writer for `save`. `packages` are those of the classes in the value."""
    writers = registry.writers()
    if (writer := _named_writer(target, format)) is None:
        own = (each for _, each in writers.values() if each.package in packages)
        return next(own, writers[_FOR_ANY_VALUE][1])
    if format is None and is_index(target):
        raise UsageError(f'{target}: save writes one file; for shards, give format="huggingface"')
    if format is None and writer.package and not importlib.util.find_spec(writer.package):
        raise UsageError(
            f"{target}: that name asks for {writer.package}'s format, and {writer.package} is not "
            f'installed. End it in .safetensors, or insist with format="{writer.name}"'
        )
    return writer


def keeps_graph(writer: Writer, target: str, has_objects: bool) -> bool:
    """Tell whether a conversion writes the object graph. Shards have no place for one."""
    is_wanted = writer.graph is Graph.IF_THERE_IS_ONE and has_objects and not is_index(target)
    return is_wanted or writer.graph is Graph.ALWAYS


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
    if writer.arrange:
        storage, origin = storage_for(target, options), original.source
        job = Export(storage, target, {}, options or DEFAULTS, origin.metadata, {})
        return _write(writer.arrange(job, _contents(original, result)), origin, writer, dry_run)
    has_objects = original.graph.dialect.has_objects and not is_state_dict
    if has_graph := keeps_graph(writer, target, has_objects):
        named, tags = as_objects(original, result), dict[str, Tag]()
    else:
        named, tags = as_names(original, result, writer.separator)
    if whole or (result.graph.savers and has_graph):
        named = {value.key: result.source.lazy(value.key) for value in original.unnamed()} | named
    if not named.keys() - {keys.GRAPH_KEY} and not whole:
        raise MismatchError(f"nothing of {original.source.path} is left to write")
    origin, chosen, storage = original.source, options or DEFAULTS, storage_for(target, options)
    if has_graph and not writer.is_prefix:
        job = export_of_objects(
            storage, target, named, writer, chosen, origin.metadata, is_live=False
        )
    else:
        as_data = functools.partial(
            unread_data,
            original if whole else None,
            result,
            "everything" if is_state_dict else "modules",
            options=options,
            target=target,
        )
        job = Export(storage, target, named, chosen, origin.metadata, tags, as_data)
        _check_bit_types(job, writer)
    return _write(job, origin, writer, dry_run)


def _contents(original: Catalog, result: Catalog) -> Contents:
    as_data = functools.cache(lambda: data_graph(original, []))

    def data_of(node: int, types: Types) -> Any:
        return nested_data(original.source, as_data(), node, types)

    return Contents(original.source, original.graph, result.source, result.graph, data_of)


def write_tensors(
    named: Named, origin: Source, target: str, writer: Writer, options: CheckpointOptions
) -> Written:
    job = Export(storage_for(target, options), target, named, options, origin.metadata, {})
    return _write(job, origin, writer, dry_run=False)


def _check_bit_types(job: Export, writer: Writer) -> None:
    lacking = {
        key: kind
        for key in job.tags
        if (kind := job.bit_type(key)) and kind not in writer.bit_types
    }
    if lacking and not writer.takes_nested_data:
        raise UnsavableError(
            f"{job.path} cannot hold {next(iter(lacking.values()))}, and would have only the bits "
            f'of {some_of(list(lacking))}; exclude that, or write the format "objects"'
        )


@guarded
def _write(job: Export, origin: Source, writer: Writer, dry_run: bool) -> Written:
    target = job.path
    refuse_async(job.options)
    writer.check(job)
    # Every safetensors file names its framework under "format", which is no loss elsewhere.
    if not writer.holds_metadata and (lost := sorted(origin.metadata.keys() - {"format"})):
        warn(f"{target} cannot hold the metadata of {origin.path}, so it lacks {some_of(lost)}")
    if writer.is_prefix:
        warn_of_hidden_folder(job.storage, target)
    if not dry_run:
        writer.write(job)
        (remove_our_file if writer.is_prefix else remove_prefix)(job.storage, target)
        run_write_callbacks(job.options, target)
    listed = (key for key in job.tensors if writer.is_prefix or key != keys.GRAPH_KEY)
    return {key: TensorFact(*layout_of(job.tensors[key])) for key in listed}
