"""A gzipped file is the checkpoint that it would be once unpacked."""

from __future__ import annotations

from checkpoint.formats.common.diagnosis import GZIP
from checkpoint.formats.format import Candidate, Format
from checkpoint.formats.source import Source


def _open(candidate: Candidate) -> Source:
    from checkpoint.formats.wrappers.wrapper import Wrapper

    with Wrapper(candidate.storage.open(candidate.path), candidate.storage) as wrapper:
        source = wrapper.source_of("")
    source.has_checksums = True  # gzip's own covers every byte, and has been checked.
    return source


FORMAT = Format(lambda candidate: candidate.head.startswith(GZIP), _open)
