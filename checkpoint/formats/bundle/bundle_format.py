"""The bundle's entry in the format registry."""

from __future__ import annotations

from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.formats.format import Candidate, Export, Format, Graph, Writer


def _has_index(candidate: Candidate) -> bool:
    return candidate.may_be_prefix and candidate.storage.is_file(candidate.path + INDEX_SUFFIX)


def _check(export: Export) -> None:
    """Accept any export, because a bundle can hold every tensor that another format can."""


def _write(export: Export) -> None:
    from checkpoint.formats.bundle.writer import write_bundle  # Readers start faster without it.

    write_bundle(export.storage, export.path, export.tensors, export.options)


FORMAT = Format(
    _has_index,
    lambda candidate: Bundle(candidate.storage, candidate.path),
    writers=(
        Writer("objects", _check, _write, graph=Graph.ALWAYS, is_prefix=True),
        Writer("names", _check, _write, is_prefix=True),
    ),
)
