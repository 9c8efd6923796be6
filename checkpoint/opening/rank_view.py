"""`RankView`: a save whose ranks had different values, as one process sees it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from checkpoint.distributed.process_groups import group_of, place_in_job, running_group
from checkpoint.errors import MismatchError, UsageError
from checkpoint.formats.source import Source, TensorInfo
from checkpoint.graph import keys
from checkpoint.graph.rank_keys import Copies, Role, copies_among
from checkpoint.support.workers import Workers
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array, Read

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions

_PER_RANK_KEY = re.compile(rf"(.*{re.escape(keys.PER_RANK_MARK)})([0-9]+)-of-[0-9]+", re.DOTALL)
HOW_TO_PICK = "To take one rank's, pass CheckpointOptions(saved_rank=N), or --rank N to ckpt"


def for_this_rank(source: Source, options: CheckpointOptions | None) -> Source:
    """Give this process its own values, if its group has as many ranks as the save had."""
    if not (copies := copies_in(source)):
        return source
    chosen = options.process_group if options else None
    group = group_of(chosen) if chosen else running_group()
    if group and all(each.size == group.size for each in copies.values()):
        return RankView(source, copies, group.rank)
    return RankView(source, copies, None)


def for_any_rank(source: Source) -> Source:
    """Give only the values that can stand for those of all ranks."""
    return RankView(source, copies, None) if (copies := copies_in(source)) else source


def for_saved_rank(source: Source, rank: int) -> Source:
    """Give the values of the rank that the caller has picked, those in a `PerRank` too."""
    copies = copies_in(source)
    ranks = {key: set(range(each.size)) for key, each in copies.items()}
    per_rank: dict[str, Copies] = {}
    for match in filter(None, map(_PER_RANK_KEY.fullmatch, source.tensors)):
        key = match[1] + place_in_job()
        per_rank.setdefault(key, Copies(Role.STATE, 0, {})).keys[int(match[2])] = match[0]
        ranks.setdefault(key, set()).add(int(match[2]))
    for key, each in ranks.items():
        if rank not in each:
            raise UsageError(
                f"{source.path}: expected a saved_rank from {min(each, default=0)} to "
                f"{max(each, default=0)} for {key.partition(keys.ATTRIBUTES)[0]}, found {rank}"
            )
    return RankView(source, copies | per_rank, rank) if ranks else source


def copies_in(source: Source) -> dict[str, Copies]:
    return copies_among(source.tensors) if source.is_native else {}


def undecided_in(source: Source) -> Mapping[str, Copies]:
    """Return the keys that cannot be read, because no rank's value is this process's."""
    return source.undecided if isinstance(source, RankView) else {}


def why_undecided(copies: Copies) -> str:
    return f"each of the {copies.size} ranks that saved it had its own. {HOW_TO_PICK}"


class RankView(Source):
    """Has each value under the key that the graph names, and lists no rank's own key.

    Without a `rank`, the keys in `undecided` have a dtype and a shape, but reading them is refused.
    """

    has_checksums = is_native = True

    def __init__(self, base: Source, copies: Mapping[str, Copies], rank: int | None) -> None:
        super().__init__(base.storage, base.path)
        self.threads, self.metadata, self._base = base.threads, base.metadata, base
        self.undecided = {
            key: each
            for key, each in copies.items()
            if rank is None and each.role is not Role.BUFFER
        }
        self._stored = {
            key: each.keys[place]
            for key, each in copies.items()
            if (place := min(each.keys) if rank is None else rank) in each.keys
            if each.keys[place] in base.tensors
        }
        hidden = {key for each in copies.values() for key in each.keys.values()}
        self._tensors = {key: info for key, info in base.tensors.items() if key not in hidden}
        self._tensors |= {key: base.tensors[stored] for key, stored in self._stored.items()}
        self._others = hidden - copies.keys()

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._tensors

    @property
    def description(self) -> str:
        return self._base.description

    def find(self, key: str) -> TensorInfo | None:
        return self._base.find(key) if key in self._others else self._tensors.get(key)

    def _key(self, key: str) -> str:
        if key in self.undecided:
            path = keys.shown(key.partition(keys.ATTRIBUTES)[0])
            raise MismatchError(f"{self.path}: {path}: {why_undecided(self.undecided[key])}")
        return self._stored.get(key, key)

    def _reads(self, reads: Sequence[Read]) -> list[Read]:
        return [
            Read(self._stored.get(key, key) if into is None else self._key(key), into, box)
            for key, into, box in reads
        ]

    def check_readable(self, key: str, box: Box | None) -> None:
        self._base.check_readable(self._key(key), box)

    def fill(self, reads: Sequence[Read], workers: Workers) -> None:
        self._base.fill(self._reads(reads), workers)

    def verify(self, reads: Sequence[Read], workers: Workers) -> Callable[[], None]:
        return self._base.verify(self._reads(reads), workers)

    def chunks(self, key: str) -> Iterator[Array]:
        return self._base.chunks(self._key(key))

    def stored_size(self, key: str) -> int:
        return self._base.stored_size(self._stored.get(key, key))

    def identity(self) -> bytes:
        return self._base.identity()

    def close(self) -> None:
        self._base.close()
