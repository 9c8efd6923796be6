"""Which of a save's tensors have turned: they hold NaN or infinity, and once did not.

The comparison is always with the last finite save. So it needs no memory of its own, a mask that
was never finite never counts, and a run that has recovered is seen to have.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from checkpoint.errors import CheckpointError, CorruptCheckpointError
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.graph.keys import VARIABLE_SUFFIX
from checkpoint.graph.rank_keys import without_rank
from checkpoint.options import CheckpointOptions
from checkpoint.runs.resume import DAMAGE
from checkpoint.runs.retention import not_turned
from checkpoint.runs.saves import Kept, Save
from checkpoint.storage import storage_for
from checkpoint.support.phrases import natural
from checkpoint.tensor.finite import finite_test
from checkpoint.tensor.tensors import stored_bytes

NAMES_KEPT = 3
_MOST_UNCHECKED = 100  # Saves to look back through, of those that an older release or TF made.


class Verdict(NamedTuple):
    save: Save  # With `nonfinite` and `turned`.
    last_finite: Save | None  # The save before, if this one has turned.
    also_turned: list[Save]  # Earlier saves that had not been checked.
    damaged: list[Save]  # Those that could not be compared with, and so must not be the pin.


class Finiteness:
    def __init__(self) -> None:
        # For the last save that was asked about: whether each key is finite, or None if absent.
        self._identity: object = None
        self._known: dict[str, bool | None] = {}

    def note(self, save: Save, nonfinite: Collection[str]) -> None:
        """Remember a finite save with a mask in it, so that the next need not read that back."""
        self._identity = save.identity
        self._known = dict.fromkeys(map(without_rank, nonfinite), False)

    def judge(
        self,
        save: Save,
        nonfinite: Collection[str],
        earlier: Sequence[Save],
        options: CheckpointOptions,
    ) -> Verdict:
        """`earlier` has the saves before it, newest first, with their paths."""
        suspects, turned = set(map(without_rank, nonfinite)), set[str]()
        unchecked: list[Save] = []
        also_turned: list[Save] = []
        damaged: list[Save] = []
        last_finite, is_compared = None, False
        for other in itertools.islice(not_turned(earlier), _MOST_UNCHECKED):
            try:
                there = self._finite_in(other, suspects, options)
            except DAMAGE as error:
                damaged += [other] if isinstance(error, CorruptCheckpointError) else []
                continue
            except CheckpointError:
                # The store may be down, so go by the count. A mask that was taken for turned would
                # leave no later save finite, and none of those would be pinned.
                there = dict.fromkeys(suspects, len(nonfinite) > (other.nonfinite or 0))
            is_compared = True
            if finite := {key for key in suspects if there[key]}:
                turned, last_finite = turned | finite, other
                also_turned += (each._replace(turned=_names(finite)) for each in unchecked)
                unchecked = []
            suspects = {key for key in suspects if there[key] is False}
            if other.nonfinite is not None or not suspects:
                break
            unchecked.append(other)
        if not is_compared:  # The last finite save is lost here, but the mirror may have it.
            count = damaged[0].nonfinite if damaged else None
            has_more = count is not None and len(nonfinite) > count
            turned = still_turned(earlier, nonfinite) or (suspects if has_more else set())
        judged = save._replace(nonfinite=len(nonfinite), turned=_names(turned))
        return Verdict(judged, last_finite, also_turned, damaged)

    def _finite_in(
        self, save: Save, keys: set[str], options: CheckpointOptions
    ) -> dict[str, bool | None]:
        known = self._known if save.identity == self._identity else {}
        if unknown := keys - known.keys():
            with Bundle(storage_for(save.path, options), save.path) as bundle:
                found = dict.fromkeys(unknown)
                for stored in bundle.tensors:
                    if (key := without_rank(stored)) in found and found[key] is not False:
                        found[key] = save.nonfinite == 0 or _is_finite(bundle, stored)
            known = known | found
        self._identity, self._known = save.identity, known
        return known


def still_turned(earlier: Iterable[Save], nonfinite: Collection[str]) -> set[str]:
    """Return the keys that the last save names as turned, unless one has recovered since."""
    names = next((save.turned for save in earlier), ())
    keys = {key for key in nonfinite if key.removesuffix(VARIABLE_SUFFIX) in names}
    return keys if len(keys) == len(names) else set()


def checked(saves: list[Save], options: CheckpointOptions) -> list[Save]:
    """Read the newest saves if they were never checked, until the last finite one is known."""
    if (newest := next(not_turned(saves), None)) is None or newest.nonfinite is not None:
        return saves
    try:
        with Bundle(storage_for(newest.path, options), newest.path) as bundle:
            nonfinite = [key for key in bundle.tensors if not _is_finite(bundle, key)]
    except DAMAGE:
        changed = [newest._replace(kept=Kept.DAMAGED)]
        return checked(_amended(saves, changed), options)
    earlier = saves[saves.index(newest) + 1 :] if nonfinite else []
    verdict = Finiteness().judge(newest, nonfinite, earlier, options)
    damaged = (save._replace(kept=Kept.DAMAGED) for save in verdict.damaged)
    return _amended(saves, [verdict.save, *verdict.also_turned, *damaged])


def _amended(saves: list[Save], changed: list[Save]) -> list[Save]:
    by_path = {save.path: save for save in changed}
    return [by_path.get(save.path, save) for save in saves]


def _is_finite(bundle: Bundle, key: str) -> bool:
    test = finite_test(bundle.tensors[key].dtype)
    return test is None or all(test(stored_bytes(chunk)) for chunk in bundle.chunks(key))


def _names(keys: set[str]) -> tuple[str, ...]:
    """Weights say more than the moments that follow them, and have the shorter keys."""
    first = sorted(keys, key=lambda key: (key.count("/."), natural(key)))[:NAMES_KEPT]
    return tuple(key.removesuffix(VARIABLE_SUFFIX) for key in first)
