"""The folders that torch.distributed.checkpoint writes for Hugging Face, before consolidation.

Each rank has safetensors files of its own slices, and their metadata says where each slice begins.
No file has a tensor's whole shape, so that is the furthest that any slice reaches.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Callable, Sequence

from checkpoint.formats.common.model_shards import RANK_SHARD
from checkpoint.formats.common.streams import blaming
from checkpoint.formats.format import Format
from checkpoint.formats.leaves import Chunked, Leaf, checked_shape
from checkpoint.formats.safetensors.reader import read_header
from checkpoint.formats.source import Source
from checkpoint.storage import Storage, pathnames
from checkpoint.tensor import regions
from checkpoint.tensor.regions import Box

_OFFSETS = "DCP_SHARDING_INFO"


class RankShards(Source):
    description = "torch.distributed.checkpoint, as safetensors"

    def __init__(self, storage: Storage, path: str, names: Sequence[str]) -> None:
        super().__init__(storage, path)
        slices: dict[str, list[tuple[Box, Leaf]]] = collections.defaultdict(list)
        for name in sorted(filter(RANK_SHARD.fullmatch, names)):
            header = read_header(file := self.open_file(pathnames.join(path, name)))
            with blaming(file.path, "the offsets of its slices"):
                places = json.loads(header.metadata[_OFFSETS])
                for key, leaf in header.leaves.items():
                    starts = checked_shape(places[key]["saved_offsets"])
                    pairs = () if leaf.problem else zip(starts, leaf.shape, strict=True)
                    slices[key].append((tuple((at, at + size) for at, size in pairs), leaf))
        for key, each in slices.items():
            with blaming(path, f"the slices of {key!r}"):
                self.leaves[key] = _joined(each)


def _joined(slices: Sequence[tuple[Box, Leaf]]) -> Leaf:
    if unreadable := next((leaf for _, leaf in slices if leaf.problem), None):
        return unreadable
    axes = zip(*(box for box, _ in slices), strict=True)
    shape = checked_shape([max(stop for _, stop in axis) for axis in axes])
    chunks = [(box, _constant(leaf)) for box, leaf in slices if regions.volume(box)]
    joined = Chunked(slices[0][1].dtype, shape, chunks)
    joined.tag = slices[0][1].tag
    return joined


def _constant(leaf: Leaf) -> Callable[[], Leaf]:
    return lambda: leaf


FORMAT = Format(
    lambda candidate: any(map(RANK_SHARD.fullmatch, candidate.names)),
    lambda candidate: RankShards(candidate.storage, candidate.path, candidate.names),
    checkpoint_in=lambda _, folder, names: (
        folder if any(map(RANK_SHARD.fullmatch, names)) else None
    ),
)
