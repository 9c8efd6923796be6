"""Writing an object graph as a bundle."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from checkpoint.distributed.teams import Meeting, running_team
from checkpoint.errors import CheckpointError, UnsavableError, storage_errors, warn
from checkpoint.formats.bundle.commit import Bookkeeping, scratch_folder
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.formats.bundle.writer import write_bundle
from checkpoint.graph.keys import ATTRIBUTES, GRAPH_KEY, PER_RANK_MARK
from checkpoint.graph.live.registered_savers import SAVERS
from checkpoint.graph.serialization import SerializedGraph
from checkpoint.options import CheckpointOptions
from checkpoint.saving.joint_save import write_together
from checkpoint.storage import LocalStorage, Storage, path_text, storage_for
from checkpoint.support.phrases import some_of
from checkpoint.tensor.tensors import Tensor


class PreparedSave:
    """A save that no longer needs the live objects, other than the arrays it was given."""

    def __init__(
        self,
        graph: SerializedGraph,
        prefix: str,
        options: CheckpointOptions,
        meeting: Meeting | None,
    ) -> None:
        if meeting and graph.registered_savers:
            raise UnsavableError("registered savers cannot take part in a save by several ranks")
        if not meeting:
            _warn_of_other_ranks(graph, prefix)
        self._meeting = meeting
        self._prefix = prefix
        self._options = options
        self._storage = storage_for(prefix, options)
        self._tensors = with_graph(graph.tensors, graph.object_graph_proto)
        with contextlib.ExitStack() as stack:
            self._bundles = stack.enter_context(
                _saver_bundles(self._storage, prefix, graph.registered_savers)
            )
            self._cleanup = stack.pop_all()

    def write(self, around: Bookkeeping) -> None:
        if self._meeting:
            arguments = self._storage, self._prefix, self._tensors, self._options
            return write_together(self._meeting, *arguments, around)
        with self._cleanup, around():
            write_bundle(self._storage, self._prefix, self._tensors, self._options, self._bundles)


def _warn_of_other_ranks(graph: SerializedGraph, prefix: str) -> None:
    team = running_team()
    if team is None or team.size == 1:
        return
    if own := [key.partition(ATTRIBUTES)[0] for key in graph.tensors if PER_RANK_MARK in key]:
        warn(
            f"{prefix} will hold only rank {team.rank}'s {some_of(own)}; pass process_group "
            "to save the PerRank state of all ranks together"
        )


def with_graph(tensors: dict[str, Tensor], proto: Any) -> dict[str, Tensor]:
    return {**tensors, GRAPH_KEY: np.array(proto.SerializeToString(), object)}


@contextlib.contextmanager
def _saver_bundles(
    storage: Storage, prefix: str, savers: dict[str, dict[str, Any]]
) -> Iterator[list[Bundle]]:
    """Have each registered saver write into a scratch folder, and yield what they wrote."""
    if not savers:
        yield []
        return
    with scratch_folder(storage, prefix) as scratch, contextlib.ExitStack() as opened:
        bundles = []
        for name, objects in savers.items():
            try:
                written = SAVERS[name].save_fn(
                    trackables=objects, file_prefix=os.path.join(scratch, name)
                )
            except CheckpointError:
                raise
            except Exception as error:
                raise UnsavableError(
                    f"{next(iter(objects))}: saver {name} raised {error!r}"
                ) from error
            for path in [written] if isinstance(written, str | os.PathLike) else written or ():
                with storage_errors(f"read what saver {name} wrote"):
                    bundles.append(opened.enter_context(Bundle(LocalStorage(), path_text(path))))
        yield bundles
