"""The zips of Stable-Baselines3: a torch file for each state dict, and the settings as JSON."""

from __future__ import annotations

import json
from typing import Any

from checkpoint.formats.common.streams import blaming
from checkpoint.formats.format import Candidate, Format
from checkpoint.formats.source import Source

_SETTINGS, _SUFFIX = "data", ".pth"
_MAX_SETTINGS = 100_000_000


class StableBaselinesZip(Source):
    description = "Stable-Baselines3"
    package = "torch"
    has_checksums = True

    def __init__(self, candidate: Candidate) -> None:
        from checkpoint.formats.pytorch.layouts import TorchReader
        from checkpoint.formats.tree import hold_tree
        from checkpoint.formats.wrappers.wrapper import Wrapper

        super().__init__(candidate.storage, candidate.path)
        tree: dict[str, Any] = {}
        with Wrapper(self.open_file(self.path), self.storage) as wrapper:
            reader, archive = TorchReader(wrapper), wrapper.archive
            for name in (name for name in wrapper.names if name.endswith(_SUFFIX)):
                self._open_files.append(member := wrapper.member(name))
                archive.block(name).check(name)  # torch's older files have no checksums inside.
                tree[name.removesuffix(_SUFFIX)] = reader.tree(member)
            with blaming(self.path, "its settings"):
                if _SETTINGS in wrapper.names:
                    reader.budget.earn(archive.members[_SETTINGS].compress_size)
                    tree[_SETTINGS] = json.loads(archive.read(_SETTINGS, _MAX_SETTINGS))
                hold_tree(self, tree, reader.budget, has_text_keys=False, traits=reader.traits)
        self.pickled_names = reader.traits.names


def _recognizes(candidate: Candidate) -> bool:
    names = set(candidate.members)
    return "policy.pth" in names and bool(names & {_SETTINGS, "_stable_baselines3_version"})


FORMAT = Format(_recognizes, StableBaselinesZip)
