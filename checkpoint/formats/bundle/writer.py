"""Writing a V2 bundle from tensors, from other bundles, or from both."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from checkpoint.errors import MismatchError
from checkpoint.formats.bundle.commit import BundleCommit, committing_bundle
from checkpoint.formats.bundle.finite_check import FiniteCheck, Review
from checkpoint.formats.bundle.index import Entry, Index, encode_index, encode_records
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.formats.bundle.series import Member, of_function
from checkpoint.formats.bundle.shard_writer import known_size
from checkpoint.formats.bundle.sharding_callbacks import shards_of
from checkpoint.formats.bundle.shards import flatten
from checkpoint.formats.bundle.sharing import plan_shards, store_shard
from checkpoint.formats.common.wire import key_bytes, slice_key
from checkpoint.storage import Storage
from checkpoint.support.cleanup import guarded
from checkpoint.support.collector import collector_paused
from checkpoint.support.workers import Workers
from checkpoint.tensor import regions
from checkpoint.tensor.tensors import Tensor, describe

if TYPE_CHECKING:
    from checkpoint.options import CheckpointOptions


@guarded
def write_bundle(
    storage: Storage,
    prefix: str,
    tensors: Mapping[str, Tensor],
    options: CheckpointOptions,
    merged: Sequence[Bundle] = (),
    owners: Mapping[str, Any] | None = None,
    review: Review | None = None,
    member: Member | None = None,
) -> None:
    """Commit the data files of the `merged` bundles, unchanged, followed by `tensors`."""
    items = flatten(tensors)
    shards = shards_of(items, options, owners or {}) if items or not merged else []
    workers = Workers(options, storage.tuning.threads)
    if options.progress:
        workers.expect(known_size(items))
    adopted: list[str] = []
    indexes = [(bundle.path, _renumbered(bundle, adopted)) for bundle in merged]
    if not adopted and not shards:
        shards = [[]]
    own, check = Index(0, False, {}, {}), FiniteCheck() if review else None
    member = (member or of_function(prefix)) if options.incremental else None
    with contextlib.ExitStack() as held:
        planned = plan_shards(storage, member, shards, options, held)
        commit = held.enter_context(committing_bundle(storage, prefix, len(adopted) + len(planned)))
        for number, path in enumerate(adopted):
            commit.adopt(number, path)
        for number, shard in enumerate(planned, len(adopted)):
            store_shard(storage, commit.data_paths[number], number, shard, own, workers, check)
        if review and check:
            review(check.nonfinite)
        if items:
            indexes.append((prefix, own))
        publish(commit, join_indexes(indexes) if merged else own)
    if member:
        member.join(storage, prefix)


def publish(commit: BundleCommit, index: Index) -> None:
    with collector_paused():
        records = encode_records(index.tensors, index.pieces)
    commit.publish(functools.partial(encode_index, records, big_endian=index.big_endian))


def _renumbered(bundle: Bundle, paths: list[str]) -> Index:
    """Number the shards that `bundle` uses as TensorFlow does, by first use in key order."""
    index = bundle.index
    for name, entry in index.tensors.items():
        boxes = [regions.box_of(extents, entry.shape) for extents in entry.slices]
        for box in boxes or [regions.whole(entry.shape)]:
            bundle.check_readable(name, box)
    stored = {key_bytes(name): e for name, e in index.tensors.items() if not e.slices}
    stored |= {slice_key(key_bytes(name), x): e for (name, x), e in index.pieces.items()}
    used = dict.fromkeys(stored[key].shard for key in sorted(stored))
    numbers = {shard: len(paths) + i for i, shard in enumerate(used)}
    paths += map(bundle.data_path, used)
    # As in TensorFlow, the entry that only lists slices is renumbered too.
    return index._replace(
        tensors={
            name: entry._replace(shard=numbers.get(entry.shard, 0))
            for name, entry in index.tensors.items()
        },
        pieces={key: e._replace(shard=numbers[e.shard]) for key, e in index.pieces.items()},
    )


def join_indexes(indexes: Sequence[tuple[str, Index]]) -> Index:
    """Merge labelled indexes whose shard numbers are already distinct."""
    joined = Index(0, any(index.big_endian for _, index in indexes), {}, {})
    origins: dict[str, str] = {}
    slices: dict[str, list[regions.Extents]] = {}
    for label, index in indexes:
        if index.big_endian != joined.big_endian:
            raise MismatchError(f"cannot merge {label}: it is little-endian and another is not")
        for name, entry in index.tensors.items():
            first: Entry = joined.tensors.setdefault(name, entry)
            if name in origins and not (first.slices and entry.slices and first[:2] == entry[:2]):
                raise MismatchError(
                    f"cannot merge: tensor {name!r} is {describe(*first[:2])} in {origins[name]} "
                    f"and {describe(*entry[:2])} in {label}; only slices can be joined"
                )
            origins.setdefault(name, label)
            if entry.slices:
                slices.setdefault(name, []).extend(entry.slices)
        joined.pieces.update(index.pieces)
    for name, extents in slices.items():
        entry = joined.tensors[name] = joined.tensors[name]._replace(slices=tuple(extents))
        boxes = [regions.box_of(each, entry.shape) for each in extents]
        if overlap := regions.find_overlap(boxes, entry.shape):
            one, other = map(regions.describe_box, overlap)
            raise MismatchError(f"cannot merge: slices {one} and {other} of {name!r} overlap")
    return joined
