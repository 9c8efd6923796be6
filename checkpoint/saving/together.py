"""One save by several processes. Each writes a data file; the leader joins and commits them."""

from __future__ import annotations

import contextlib
import hashlib
import heapq
import os
import zlib
from collections.abc import Callable, Mapping, Sequence

from checkpoint import regions
from checkpoint.errors import UnsavableError, UsageError, storage_errors
from checkpoint.formats.bundle_writer import join_indexes, publish
from checkpoint.formats.commit import BundleCommit, committing_bundle
from checkpoint.formats.index import Index, encode_index, encode_records, read_index
from checkpoint.formats.shard_writer import known_size, write_shard
from checkpoint.formats.sharding import flatten
from checkpoint.graph.keys import GRAPH_KEY, PER_RANK_MARK
from checkpoint.options import CheckpointOptions
from checkpoint.storage import Storage, absolute
from checkpoint.storage.base import BytesFile
from checkpoint.team import Meeting
from checkpoint.tensors import Sliced, Tensor
from checkpoint.workers import Workers


def write_together(
    meeting: Meeting,
    storage: Storage,
    prefix: str,
    tensors: Mapping[str, Tensor],
    options: CheckpointOptions,
    around: Callable[[], contextlib.AbstractContextManager[object]],
) -> None:
    rank, size = meeting.team.rank, meeting.team.size
    commits: list[BundleCommit] = []

    def fingerprint() -> bytes:
        if options.max_shard_size:
            raise UsageError("each rank writes one data file, so max_shard_size cannot apply")
        graph = tensors[GRAPH_KEY].item()  # type: ignore[union-attr]
        return hashlib.sha256(os.fsencode(os.path.basename(prefix)) + graph).digest()

    def begin() -> bytes:
        held.enter_context(around())
        commits.append(held.enter_context(committing_bundle(storage, absolute(prefix), size)))
        return os.fsencode("\0".join(commits[0].data_paths))

    def write() -> bytes:
        index, items = Index(0, False, {}, {}), flatten(share_of(tensors, rank, size))
        workers = Workers(options, storage.threads)
        workers.expect(known_size(items))
        with storage_errors(f"write {prefix}"):
            write_shard(storage, paths[rank], rank, items, index, workers)
        return encode_index(encode_records(index.tensors, index.pieces), size)

    def commit(indexes: list[bytes]) -> bytes:
        with held.pop_all():
            publish(commits[0], join_ranks(indexes, tensors))
        return b""

    with contextlib.ExitStack() as held:
        paths = os.fsdecode(meeting.agree("objects or path", fingerprint, begin)).split("\0")
        meeting.round(write, commit)


def share_of(tensors: Mapping[str, Tensor], rank: int, size: int) -> dict[str, Tensor]:
    """Return what `rank` writes. Each rank works this out alone, and no two choose the same."""
    share: dict[str, Tensor] = {}
    loads = [(0, each) for each in range(size)]
    for key, tensor in tensors.items():
        if isinstance(tensor, Sliced) and tensor.replicas is not None:
            turn = zlib.crc32(key.encode())
            pairs = zip(tensor.parts, tensor.replicas, strict=True)
            parts = [part for part, (replica, count) in pairs if turn % count == replica]
            share[key] = tensor._replace(parts=parts, replicas=None)
        elif PER_RANK_MARK in key:
            share[key] = tensor
        else:
            # Small values and plain state may differ in size between ranks, so they go to rank 0.
            weight = (
                0
                if "/.ATTRIBUTES/VARIABLE_VALUE" not in key
                else known_size(flatten({key: tensor}))
            )
            owner = loads[0][1] if weight > 64 else 0
            if weight > 64:
                heapq.heapreplace(loads, (loads[0][0] + weight, owner))
            if owner == rank:
                share[key] = tensor
    return share


def join_ranks(indexes: Sequence[bytes], tensors: Mapping[str, Tensor]) -> Index:
    labelled = [(f"rank {r}", read_index(BytesFile(f"rank {r}", x))) for r, x in enumerate(indexes)]
    joined = join_indexes(labelled)
    for key, tensor in tensors.items():
        entry = joined.tensors.get(key)
        boxes = [regions.box_of(extents, entry.shape) for extents in entry.slices] if entry else []
        is_spread = isinstance(tensor, Sliced) and tensor.replicas is not None
        has_hole = (
            entry and is_spread and boxes and not regions.tiles(boxes, regions.whole(entry.shape))
        )
        if has_hole or (entry is None and key.endswith("/VARIABLE_VALUE")):
            raise UnsavableError(
                f"{key}: the ranks of this group do not hold all of it between them"
            )
    return joined
