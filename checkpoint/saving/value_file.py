"""The last step of `save`: a planned save's tensors go into the container that was chosen."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.held_source import HeldSource
from checkpoint.formats.common.weight_map import is_index
from checkpoint.formats.format import Graph, Writer
from checkpoint.opening.opener import remove_prefix
from checkpoint.options import CheckpointOptions
from checkpoint.saving.export import export
from checkpoint.saving.single_file import export_of_objects, whole_tensors
from checkpoint.storage import Storage
from checkpoint.tensor.tensors import Tensor


def write_value(
    storage: Storage,
    path: str,
    tensors: Mapping[str, Tensor],
    options: CheckpointOptions,
    writer: Writer,
) -> None:
    named = whole_tensors(tensors)
    if writer.graph is Graph.NEVER or is_index(path):  # It is a conversion of the value, then.
        catalog = Catalog(HeldSource(storage, path, named))
        plain = attrs.evolve(options, enable_async=False, experimental_write_callbacks=None)
        export(catalog, catalog, path, writer, plain, is_state_dict=True)
        return
    job = export_of_objects(storage, path, named, writer, options, {}, is_live=True)
    writer.check(job)
    writer.write(job)
    remove_prefix(storage, path)
