"""The last step of `save`: a planned save's tensors go into the container that was chosen."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import attrs

from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.held_source import HeldSource
from checkpoint.errors import storage_errors
from checkpoint.formats.bundle.commit import remove_bundle
from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.formats.bundle.table import is_table
from checkpoint.formats.common.weight_map import is_index
from checkpoint.formats.format import Graph, Writer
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
    if _is_prefix(storage, path):  # A reader would find that before the file.
        remove_bundle(storage, path)


def _is_prefix(storage: Storage, path: str) -> bool:
    """Other programs have files that end in .index too."""
    with storage_errors(f"read {path}{INDEX_SUFFIX}"):
        if not storage.is_file(path + INDEX_SUFFIX):
            return False
        with contextlib.closing(storage.open(path + INDEX_SUFFIX, fetch_whole=0)) as file:
            return is_table(file)
