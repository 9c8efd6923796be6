"""Deleting a run's saves by a manager's rules, from outside that manager.

It writes no record. A manager passes over saves that are gone, and in a bucket, which has no locks,
a record written from here could undo one that a live run has just written.
"""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Mapping
from typing import Any

from checkpoint.errors import UsageError, storage_errors
from checkpoint.formats.bundle.commit import remove_bundle
from checkpoint.options import CheckpointOptions
from checkpoint.runs.finiteness import checked
from checkpoint.runs.history import SaveRecord, history_in, history_of
from checkpoint.runs.notes import NOTES_FILE
from checkpoint.runs.records import Records
from checkpoint.runs.saves import Kept, Save
from checkpoint.storage import pathnames, storage_for


def prune(
    folder: str,
    rules: Mapping[str, Any],
    keep_every: int | None,
    dry_run: bool,
    options: CheckpointOptions,
) -> list[SaveRecord]:
    """Return the history as it was before, by the new rules. What has no reason to be kept went.

    `rules` has fields of `Rules`. The others are as the folder remembers them.
    """
    storage, notes = storage_for(folder, options), pathnames.join(folder, NOTES_FILE)
    with storage_errors(f"prune {folder}"):
        # This may read tensors, for which a live run should not have to wait.
        before = [save for save, _ in reversed(history_in(folder, options))]
        examined = checked(before, options)
        learnt = [new for new, old in zip(examined, before, strict=True) if new != old]
        deleted: dict[tuple[str, float], tuple[Save, SaveRecord]] = {}
        with contextlib.nullcontext() if dry_run else storage.lock(folder):
            # In a bucket a run goes on meanwhile, so a plan holds only while the notes do.
            while True:
                version = storage.version_of(notes)
                history = _planned(Records(storage, folder), rules, keep_every, learnt)
                for save, record in () if dry_run else history:
                    if not record.kept:
                        if storage.version_of(notes) != version:
                            break
                        remove_bundle(storage, pathnames.join(folder, save.name))
                        deleted[save.identity] = save, record
                else:
                    break
    earlier = [deleted[key] for key in deleted.keys() - {save.identity for save, _ in history}]
    merged = heapq.merge(sorted(earlier, key=_time_of), history, key=_time_of)
    return [record for _, record in merged]


def _planned(
    records: Records, rules: Mapping[str, Any], keep_every: int | None, learnt: list[Save]
) -> list[tuple[Save, SaveRecord]]:
    if damage := records.notes_damage or records.state_damage:
        raise damage
    records.rules = records.rules._replace(**rules)
    if records.rules.max_to_keep is None:
        raise UsageError(f"{records.folder} does not say how many saves to keep; give --keep")
    records.amend(learnt)
    records.take_out([save for save in records.saves if save.kept is Kept.DAMAGED])
    records.mark_milestones(keep_every)
    return history_of(records, records.folder)


def _time_of(entry: tuple[Save, SaveRecord]) -> float:
    return entry[0].time
