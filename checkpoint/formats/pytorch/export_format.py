"""The row of `torch.export`'s archives in the registry."""

from __future__ import annotations

import re

from checkpoint.formats.format import Candidate, Format
from checkpoint.formats.source import Source

# Each program has this member. Before torch 2.8 an archive had one program, and no folders.
PROGRAM = re.compile(r"([^/]*/)models/(.+)\.json")
OLD_WEIGHTS = ("serialized_state_dict.pt", "serialized_state_dict.json")


def _recognizes(candidate: Candidate) -> bool:
    names = set(candidate.members)
    folders = {found[1] for name in names if (found := PROGRAM.fullmatch(name))}
    return not names.isdisjoint([*OLD_WEIGHTS, *(each + "archive_format" for each in folders)])


def _open(candidate: Candidate) -> Source:
    from checkpoint.formats.pytorch.export_source import ExportSource

    return ExportSource(candidate.storage, candidate.path)


FORMAT = Format(_recognizes, _open)
