"""Deleting a run's saves by a manager's rules, from outside that manager.

It writes no record. A manager passes over saves that are gone, and in a bucket, which has no locks,
a record written from here could undo one that a live run has just written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from checkpoint.errors import UsageError, storage_errors
from checkpoint.formats.bundle.commit import remove_bundle
from checkpoint.options import CheckpointOptions
from checkpoint.runs import retention
from checkpoint.runs.finiteness import checked
from checkpoint.runs.history import SaveRecord, history_in, history_of
from checkpoint.runs.records import Records
from checkpoint.runs.saves import Kept
from checkpoint.storage import storage_for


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
    storage = storage_for(folder, options)
    with storage_errors(f"prune {folder}"):
        # This may read tensors, for which a live run should not have to wait.
        before = [save for save, _ in reversed(history_in(folder, options))]
        examined = checked(before, options)
        with contextlib.nullcontext() if dry_run else storage.lock(folder):
            records = Records(storage, folder)
            if damage := records.notes_damage or records.state_damage:
                raise damage
            records.rules = records.rules._replace(**rules)
            if records.rules.max_to_keep is None:
                raise UsageError(f"{folder} does not say how many saves to keep; give --keep")
            records.amend([new for new, old in zip(examined, before, strict=True) if new != old])
            records.take_out([save for save in records.saves if save.kept is Kept.DAMAGED])
            due = (save for save in records.saves if retention.is_milestone(save.name, keep_every))
            records.amend([save._replace(kept=Kept.MILESTONE) for save in due])
            history = history_of(records, folder)
            for save, record in () if dry_run else history:
                if not record.kept:
                    remove_bundle(storage, records.path(save.name))
    return [record for _, record in history]
