"""The folders of DeepSpeed, by their files' names. `zero_weights.py` reads what is in them.

A run's folder has a folder for each save, which is called its tag, and the file `latest`, which
names one. A save has the model's state, in ZeRO-3 for each rank, and each rank's optimizer state.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import NoReturn

from checkpoint.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError
from checkpoint.formats.common.weight_map import plain_file_name
from checkpoint.formats.format import Candidate, Format
from checkpoint.formats.source import Source
from checkpoint.storage import Storage, pathnames

_LATEST, _MAX_TAG = "latest", 4096
_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_OF_A_RANK = re.compile(
    r"(bf16_)?zero_pp_rank_([0-9]{1,9})_mp_rank_[0-9]+_(model|optim)_states\.pt"
)
_OF_A_SAVE = re.compile(rf"{_OF_A_RANK.pattern}|mp_rank_[0-9]+_model_states\.pt")
_UNREAD = {
    "a mixture of experts": re.compile(r"((layer_[0-9]+_)?expert|expp_rank)_[0-9]+_mp_rank_.*\.pt"),
    "pipeline parallelism": re.compile(r"layer_[0-9]+-.*model_states\.pt"),
    "tensor parallelism": re.compile(r".*mp_rank_0*[1-9][0-9]*_(model|optim)_states\.pt"),
    "offloading to NVMe": re.compile("offloaded_tensors"),
}


class SaveFiles:
    """The files of one save."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.folder, self._names = folder, set(storage.names_in(folder))
        for feature, pattern in _UNREAD.items():
            if found := min(filter(pattern.fullmatch, self._names), default=None):
                self.refuse(feature, found)
        ranks = list(filter(None, map(_OF_A_RANK.fullmatch, sorted(self._names))))
        self._optimizers = [each for each in ranks if each[3] == "optim"]
        self._prefix = "bf16_" if any(each[1] for each in self._optimizers) else ""
        self.is_partitioned = any(each[3] == "model" for each in ranks)
        if self.is_partitioned and _WHOLE_MODEL in self._names:
            self.refuse_mixture(_WHOLE_MODEL)

    def refuse(self, feature: str, sign: str) -> NoReturn:
        raise UsageError(
            f"{self.folder} was saved by DeepSpeed with {feature}, as {sign} shows, and such "
            "weights cannot be put together here. Load it with DeepSpeed and save the whole model"
        )

    def refuse_mixture(self, name: str) -> NoReturn:
        raise CorruptCheckpointError(
            f"{self.folder} has the files of two DeepSpeed saves: {name} does not belong with the "
            "others. Move the stale ones away"
        )

    def model(self, rank: int = 0) -> str:
        own = f"zero_pp_rank_{rank}_{_WHOLE_MODEL}"
        if not (self.is_partitioned or _WHOLE_MODEL in self._names):
            return self._path(f"{_WHOLE_MODEL} (in ZeRO-3, {own})")
        return self._path(own if self.is_partitioned else _WHOLE_MODEL)

    def has_model_of_a_rank(self, name: str) -> bool:
        return name in self._names and _OF_A_RANK.fullmatch(name) is not None

    def optimizer(self, rank: int) -> str:
        return self._path(f"{self._prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")

    def expect_ranks(self, count: int) -> None:
        for each in self._optimizers:
            if int(each[2]) >= count or (each[1] or "") != self._prefix:
                self.refuse_mixture(each[0])

    def _path(self, name: str) -> str:
        if name not in self._names:
            raise CheckpointNotFoundError(
                f"{self.folder} lacks {name}, and the weights of a DeepSpeed ZeRO save need every "
                "rank's part. Copy it there, from that rank's machine if it has a disk of its own"
            )
        return pathnames.join(self.folder, name)


def _checkpoint_in(storage: Storage, folder: str, names: Collection[str]) -> str | None:
    # The model's file alone is whole, so it is read as any torch file is.
    if any(_OF_A_SAVE.fullmatch(name) for name in names if name != _WHOLE_MODEL):
        return folder
    if not (tag := _LATEST in names and _tag(storage, pathnames.join(folder, _LATEST))):
        return None
    path = pathnames.join(folder, tag)
    if storage.is_folder(path):
        return path if _is_save(storage, path) else None
    if "zero_to_fp32.py" in names or tag.startswith("global_step"):
        raise CheckpointNotFoundError(
            f"{pathnames.join(folder, _LATEST)} names the DeepSpeed save {tag!r}, which is not in "
            "the folder. Name the folder of the save to read"
        )
    return None


def _tag(storage: Storage, path: str) -> str | None:
    """Other programs have a file of this name too. Nor may it lead out of its folder."""
    try:
        text = storage.read_bytes(path, _MAX_TAG) if storage.is_file(path) else b""
        return "/".join(map(plain_file_name, os.fsdecode(text).strip().split("/")))
    except ValueError:
        return None


def _is_save(storage: Storage, folder: str) -> bool:
    return any(map(_OF_A_SAVE.fullmatch, storage.names_in(folder)))


def _open(candidate: Candidate) -> Source:
    from checkpoint.formats.pytorch.zero_weights import open_save

    return open_save(candidate.storage, SaveFiles(candidate.storage, candidate.path))


FORMAT = Format(
    lambda candidate: any(map(_OF_A_SAVE.fullmatch, candidate.names)),
    _open,
    checkpoint_in=_checkpoint_in,
)
