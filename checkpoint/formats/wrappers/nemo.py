"""NeMo's archives: a tar of the configuration, the weights and files such as a tokenizer's."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

from checkpoint.formats.common import diagnosis
from checkpoint.formats.format import Candidate, Format
from checkpoint.formats.source import Source
from checkpoint.support.phrases import some_of

# A torch file, or a folder of torch.distributed.checkpoint.
_FILE, _FOLDER = "model_weights.ckpt", "model_weights"


def _weights_among(names: Iterable[str]) -> list[str]:
    found = set()
    for name in names:
        if posixpath.basename(name) == _FILE:
            found.add(name)
        elif posixpath.basename(folder := posixpath.dirname(name)) in (_FILE, _FOLDER):
            found.add(folder)
    return sorted(found)


def _recognizes(candidate: Candidate) -> bool:
    if not diagnosis.is_tar(candidate.head):
        return False
    from checkpoint.formats.common.tar_directory import tar_names

    return bool(_weights_among(tar_names(candidate.storage, candidate.path)))


def _open(candidate: Candidate) -> Source:
    from checkpoint.formats.wrappers.wrapper import Wrapper

    with Wrapper(candidate.storage.open(candidate.path), candidate.storage) as wrapper:
        weights = _weights_among(wrapper.names)
        # Each rank of a model-parallel save has a folder, and nothing says how its parts join.
        if len(weights) != 1:
            what = f"a NeMo archive with several sets of weights ({some_of(weights)})"
            raise diagnosis.unread(candidate.path, what, "Unpack it, and name one of them")
        return wrapper.source_of(weights[0])


FORMAT = Format(_recognizes, _open)
