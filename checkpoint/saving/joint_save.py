"""One save by several processes. Each writes its data files; the leader joins and commits them."""

from __future__ import annotations

import contextlib
import hashlib
import heapq
import itertools
import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.errors import MismatchError, UnsavableError, UsageError, storage_errors
from checkpoint.formats.bundle.commit import Bookkeeping, BundleCommit, committing_bundle
from checkpoint.formats.bundle.finite_check import FiniteCheck, Review
from checkpoint.formats.bundle.index import Entry, Index, encode_index, encode_records, read_index
from checkpoint.formats.bundle.series import Member
from checkpoint.formats.bundle.shard_writer import known_size
from checkpoint.formats.bundle.shards import flatten
from checkpoint.formats.bundle.sharing import Shard, plan_shards, store_shard
from checkpoint.formats.bundle.writer import join_indexes, publish
from checkpoint.graph.keys import (
    ATTRIBUTES,
    GRAPH_KEY,
    OPTIMIZER_SLOT,
    PER_RANK_MARK,
    VARIABLE_SUFFIX,
)
from checkpoint.graph.saved.graph_proto import split_forms
from checkpoint.options import CheckpointOptions, sharding_option
from checkpoint.saving.replicas import Replicas
from checkpoint.storage import Storage, absolute, pathnames
from checkpoint.storage.interface import BytesFile
from checkpoint.support.phrases import some_of
from checkpoint.support.workers import Workers
from checkpoint.tensor import regions
from checkpoint.tensor.regions import Extents
from checkpoint.tensor.tensors import Sliced, Tensor
from checkpoint.values import document

_MARK_SIZE = hashlib.sha256().digest_size
_OTHER_SAVES, _OTHER_VALUES = b"saves", b"values"
_WORTH_SPREADING = 64  # Bytes.
_STEP_WORD = re.compile("step|iteration")
_STEP = re.compile(rf"(.*/)?(global_)?({_STEP_WORD.pattern})s?")


def write_together(
    rendezvous: Rendezvous,
    storage: Storage,
    prefix: str,
    tensors: Mapping[str, Tensor],
    options: CheckpointOptions,
    bookkeeping: Bookkeeping,
    review: Review | None,
    step: int | None,
    member: Member | None,
) -> None:
    rank, size = rendezvous.group.rank, rendezvous.group.size
    commits: list[BundleCommit] = []
    shards: list[Shard] = []
    common, own = _compare(rendezvous, storage, prefix, tensors, options, step)

    def offer() -> bytes:
        """How many data files this rank has. Only sharing makes it several."""
        items = flatten(own | share_of(common, rank, size))
        shards.extend(plan_shards(storage, member, [items], options, earlier))
        return b"%d" % len(shards)

    def begin(offers: list[bytes]) -> bytes:
        starts = [0, *itertools.accumulate(map(int, offers))]
        held.enter_context(bookkeeping())
        commits.append(held.enter_context(committing_bundle(storage, absolute(prefix), starts[-1])))
        return json.dumps([starts, commits[0].data_paths]).encode()

    def write(first: int, paths: list[str]) -> bytes:
        index, workers = Index(0, False, {}, {}), Workers(options, storage.tuning.threads)
        check = FiniteCheck() if review else None
        workers.expect(sum(known_size(shard.items) for shard in shards))
        with storage_errors(f"write {prefix}"):
            if not storage.can_reach(pathnames.dirname(paths[first])):
                raise OSError("this rank does not see rank 0's folder; the ranks must share it")
            for number, shard in enumerate(shards, first):
                store_shard(storage, paths[number], number, shard, index, workers, check)
        nonfinite = json.dumps(sorted(check.nonfinite) if check else []).encode()
        records = encode_records(index.tensors, index.pieces)
        return nonfinite + b"\n" + encode_index(records, len(paths))

    def commit(results: list[bytes]) -> bytes:
        with held.pop_all():
            nonfinite, indexes = zip(*(each.split(b"\n", 1) for each in results), strict=True)
            index = join_ranks(indexes, common)
            if review:
                review(set().union(*map(json.loads, nonfinite)))
            publish(commits[0], index)
        return b""

    with contextlib.ExitStack() as earlier, contextlib.ExitStack() as held:
        starts, paths = json.loads(rendezvous.round(offer, begin))
        rendezvous.round(lambda: write(starts[rank], paths), commit)
    if member:
        member.join(storage, prefix)


def _compare(
    rendezvous: Rendezvous,
    storage: Storage,
    prefix: str,
    tensors: Mapping[str, Tensor],
    options: CheckpointOptions,
    step: int | None,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Check that the ranks make the same save. Return what they share, and this rank's own."""
    place, replicas = storage.real_path(prefix), Replicas(tensors)
    steps = _steps_in(tensors) | ({} if step is None else {"the manager's step": step})
    fingerprint = digests = b""

    def summarize() -> bytes:
        nonlocal fingerprint, digests
        if option := sharding_option(options):
            raise UsageError(f"each rank writes one data file, so {option} cannot apply")
        graph, forms = split_forms(tensors[GRAPH_KEY].item())  # type: ignore[union-attr]
        facts = os.fsencode(place) + graph + ascii([steps, replicas.paths]).encode()
        fingerprint = hashlib.sha256(facts).digest()
        if rendezvous.group.size > 1:
            digests = replicas.digests(forms, Workers(threads=options.threads))
        return fingerprint + hashlib.sha256(digests).digest()

    def judge(summaries: list[bytes]) -> bytes:
        if len({each[:_MARK_SIZE] for each in summaries}) > 1:
            return _OTHER_SAVES
        return _OTHER_VALUES if len(set(summaries)) > 1 else b"[]"

    verdict = rendezvous.round(summarize, judge)
    if verdict == _OTHER_SAVES:  # Send every key, to be able to say how they differ.
        keys = [key for key in tensors if PER_RANK_MARK not in key]
        report = [place, fingerprint.hex(), keys, steps]
        rendezvous.round(json.dumps(report).encode, _tell_difference)
    if verdict == _OTHER_VALUES:
        verdict = rendezvous.round(lambda: digests, replicas.compare)
    return replicas.split(verdict, rendezvous.group.rank, rendezvous.group.size)


def _steps_in(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Return the integers that count training steps. An optimizer's may differ between ranks."""
    found: dict[str, Any] = {}
    for key, value in tensors.items():
        path, _, attribute = key.partition(ATTRIBUTES)
        if not isinstance(value, np.ndarray) or value.ndim or OPTIMIZER_SLOT in key:
            continue
        if key.endswith(VARIABLE_SUFFIX):
            found[path] = value
        elif attribute == document.ATTRIBUTE and _STEP_WORD.search(path + value.item().decode()):
            for name, item in document.outer_items(value):
                is_tensor = isinstance(item, dict) and "scalar" in item
                stored = tensors[f"{key}_{item['scalar']}"] if is_tensor else item
                found[f"{path}/{name}" if name else path] = stored
    return {
        path: int(value)
        for path, value in found.items()
        if _STEP.fullmatch(path)
        if type(value) is int or (isinstance(value, np.ndarray) and value.dtype.kind in "iu")
    }


def _tell_difference(reports: list[bytes]) -> NoReturn:
    prefix, fingerprint, keys, steps = json.loads(reports[0])
    others = enumerate(map(json.loads, reports))
    rank, (its_prefix, _, its_keys, its_steps) = next(x for x in others if x[1][1] != fingerprint)
    for name in steps.keys() & its_steps.keys():
        if steps[name] != its_steps[name]:
            raise MismatchError(
                f"the ranks are at different steps, so nothing was saved: {name} is {steps[name]} "
                f"on rank 0 and {its_steps[name]} on rank {rank}"
            )
    if its_prefix != prefix:
        raise MismatchError(f"rank 0 is saving to {prefix}, but rank {rank} to {its_prefix}")
    lone = sorted(key.partition(ATTRIBUTES)[0] for key in set(keys) ^ set(its_keys))
    cause = f"only one has {some_of(lone)}" if lone else "their names or their order differ"
    raise MismatchError(f"rank {rank} has other objects to save than rank 0: {cause}")


def share_of(tensors: Mapping[str, Tensor], rank: int, size: int) -> dict[str, Tensor]:
    """Return what `rank` writes. Each rank works this out alone."""
    share: dict[str, Tensor] = {}
    loads = [(0, each) for each in range(size)]
    for key, tensor in tensors.items():
        if isinstance(tensor, Sliced) and tensor.replicas is not None:
            turn = zlib.crc32(key.encode())
            pairs = zip(tensor.parts, tensor.replicas, strict=True)
            parts = [part for part, (replica, count) in pairs if turn % count == replica]
            share[key] = tensor._replace(parts=parts, replicas=None)
        elif PER_RANK_MARK in key or isinstance(tensor, Sliced):  # Each rank may have its own.
            share[key] = tensor
        else:
            # Small values and plain state are not worth spreading, so they go to rank 0.
            weight = known_size(flatten({key: tensor})) if key.endswith(VARIABLE_SUFFIX) else 0
            owner = loads[0][1] if weight > _WORTH_SPREADING else 0
            if weight > _WORTH_SPREADING:
                heapq.heapreplace(loads, (loads[0][0] + weight, owner))
            if owner == rank:
                share[key] = tensor
    return share


def join_ranks(indexes: Sequence[bytes], tensors: Mapping[str, Tensor]) -> Index:
    labelled = [(f"rank {r}", read_index(BytesFile(f"rank {r}", x))) for r, x in enumerate(indexes)]
    _drop_copies([index for _, index in labelled])
    joined = join_indexes(labelled)
    for key, tensor in tensors.items():
        entry = joined.tensors.get(key)
        boxes = [regions.box_of(extents, entry.shape) for extents in entry.slices] if entry else []
        is_spread = isinstance(tensor, Sliced) and tensor.replicas is not None
        has_hole = (
            entry and is_spread and boxes and not regions.tiles(boxes, regions.whole(entry.shape))
        )
        if has_hole or (entry is None and key.endswith(VARIABLE_SUFFIX)):
            raise UnsavableError(
                f"{key}: the ranks of this group do not hold all of it between them"
            )
    return joined


def _drop_copies(indexes: Sequence[Index]) -> None:
    """Keep one of the pieces that several ranks wrote, as those of separate meshes do."""
    seen: dict[tuple[str, Extents | None], tuple[int, Entry]] = {}

    def is_copy(key: str, extents: Extents | None, rank: int, entry: Entry) -> bool:
        first_rank, first = seen.setdefault((key, extents), (rank, entry))
        if first.crc != entry.crc:
            raise UnsavableError(
                f"{key}: ranks {first_rank} and {rank} hold different values for the same part; "
                "give each mesh its own checkpoint and process_group"
            )
        return first_rank != rank

    for rank, index in enumerate(indexes):
        for key, entry in list(index.tensors.items()):
            copies = {x for x in entry.slices if is_copy(key, x, rank, index.pieces[key, x])}
            for extents in copies:
                del index.pieces[key, extents]
            if rest := tuple(x for x in entry.slices if x not in copies):
                index.tensors[key] = entry._replace(slices=rest) if copies else entry
            elif copies or is_copy(key, None, rank, entry):
                del index.tensors[key]
