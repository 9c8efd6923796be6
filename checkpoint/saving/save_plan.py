"""`SavePlan`: what one save writes, and where. Every kind of save makes one and then runs it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from checkpoint.distributed.process_groups import running_group
from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.errors import CheckpointError, UnsavableError, storage_errors
from checkpoint.formats.bundle.commit import Bookkeeping, scratch_folder
from checkpoint.formats.bundle.finite_check import Review
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.formats.bundle.series import Member
from checkpoint.formats.bundle.writer import write_bundle
from checkpoint.formats.format import Writer
from checkpoint.graph.keys import ATTRIBUTES, GRAPH_KEY, PER_RANK_MARK
from checkpoint.graph.live.registered_savers import SAVERS
from checkpoint.graph.live.view import LiveGraph
from checkpoint.graph.serialization import GraphToSave
from checkpoint.options import CheckpointOptions
from checkpoint.saving.joint_save import write_together
from checkpoint.storage import LocalStorage, Storage, path_text, storage_for
from checkpoint.support.phrases import some_of
from checkpoint.tensor.tensors import Tensor


@attrs.frozen
class SavePlan:
    """It no longer needs the live objects, only the arrays in `tensors`."""

    storage: Storage
    prefix: str
    options: CheckpointOptions
    tensors: Mapping[str, Tensor]  # In the order they are written, the object graph last.
    saver_bundles: Sequence[Bundle]  # What registered savers wrote. They become the first shards.
    scratch: contextlib.ExitStack  # Closing it removes those.
    rendezvous: Rendezvous | None  # With one, each rank writes its share of `tensors` as one shard.
    step: int | None  # The manager's, which the ranks compare.
    owners: Mapping[str, Any]  # For a sharding callback: the live objects by their escaped paths.
    writer: Writer | None  # The container, unless that is a bundle.


def plan_save(
    graph: GraphToSave,
    prefix: str,
    options: CheckpointOptions,
    rendezvous: Rendezvous | None,
    step: int | None,
    owners: Mapping[str, Any],
    writer: Writer | None = None,
) -> SavePlan:
    """Registered savers write their files now, because they need the live objects."""
    if rendezvous and graph.registered_savers:
        raise UnsavableError("registered savers cannot take part in a save by several ranks")
    if writer and (rendezvous or graph.registered_savers):
        cause = "several ranks take part" if rendezvous else "a registered saver writes its own"
        raise UnsavableError(f'{prefix} cannot be one file, because {cause}; give format="objects"')
    if not rendezvous and options.process_group is None:
        _refuse_to_lose_ranks(graph, prefix)
    storage, tensors = storage_for(prefix, options), with_graph(graph)
    with contextlib.ExitStack() as scratch:
        bundles = []
        if graph.registered_savers:
            folder = scratch.enter_context(scratch_folder(storage, prefix))
            for name, objects in graph.registered_savers.items():
                for path in _run_saver(name, objects, folder):
                    with storage_errors(f"read what saver {name} wrote"):
                        bundles.append(scratch.enter_context(Bundle(LocalStorage(), path)))
        held = scratch.pop_all()
        return SavePlan(
            storage, prefix, options, tensors, bundles, held, rendezvous, step, owners, writer
        )


def run_save(
    plan: SavePlan, bookkeeping: Bookkeeping, review: Review | None, member: Member | None
) -> None:
    """`member` is the place of an incremental save in its series."""
    target = plan.storage, plan.prefix, plan.tensors, plan.options
    with plan.scratch:
        if plan.rendezvous:
            write_together(plan.rendezvous, *target, bookkeeping, review, plan.step, member)
        elif plan.writer:
            from checkpoint.saving.value_file import write_value  # Bundles start faster without it.

            write_value(*target, plan.writer)
        else:
            with bookkeeping():
                write_bundle(*target, plan.saver_bundles, plan.owners, review, member)


def owners_in(live: LiveGraph, options: CheckpointOptions) -> dict[str, Any]:
    if options.experimental_sharding_callback is None:
        return {}
    walk = live.walk()
    return dict(zip(walk.paths(escaped=True), walk.objects, strict=True))


def with_graph(graph: GraphToSave) -> dict[str, Tensor]:
    return {**graph.tensors, GRAPH_KEY: np.array(graph.proto, object)}


def _refuse_to_lose_ranks(graph: GraphToSave, prefix: str) -> None:
    group = running_group()
    if group is None or group.size == 1:
        return
    if own := [key.partition(ATTRIBUTES)[0] for key in graph.tensors if PER_RANK_MARK in key]:
        raise UnsavableError(
            f"{prefix} would hold only rank {group.rank}'s {some_of(own)}, and lose that of the "
            "other ranks. Save on every rank, with CheckpointOptions(process_group=True), or with "
            "process_group=False if each rank has a path of its own"
        )


def _run_saver(name: str, objects: dict[str, Any], folder: str) -> list[str]:
    """Have a registered saver write into `folder`, and return the prefixes that it wrote."""
    try:
        written = SAVERS[name].save_fn(trackables=objects, file_prefix=os.path.join(folder, name))
    except CheckpointError:
        raise
    except Exception as error:
        raise UnsavableError(f"{next(iter(objects))}: saver {name} raised {error!r}") from error
    return list(
        map(path_text, [written] if isinstance(written, str | os.PathLike) else written or ())
    )
