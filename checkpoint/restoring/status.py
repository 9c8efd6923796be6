"""`RestoreStatus`: what a restore did, kept current as waiting values find their objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from checkpoint.errors import UnmatchedError
from checkpoint.graph import keys
from checkpoint.graph.live.children import Lister
from checkpoint.graph.live.node_values import value_nodes
from checkpoint.graph.live.view import LiveGraph, ObjectGraphView
from checkpoint.graph.live.walk import Walk
from checkpoint.restoring.hints import grouped, suggest_rename
from checkpoint.restoring.ledger import Outcome
from checkpoint.support.phrases import clipped, printable, some_of
from checkpoint.support.summary import Summary

_MAX_LINES = 8  # For each list in the summary,
_ROOM = 1400  # and the characters that all their lines share.


class RestoreStatus:
    """Returned by `read`, `restore` and `check`. Its lists hold paths like model/dense/kernel."""

    def __init__(self, outcome: Outcome | None, view: Callable[[], ObjectGraphView]):
        self._outcome = outcome  # None after `restore(None)`.
        self._view = view

    @property
    def restored(self) -> list[str]:
        """The live values that were given a saved one."""
        done = self._outcome
        return [pair.path for pair in done.restored] if done else []

    @property
    def skipped(self) -> list[str]:
        """The live values that were left alone because they were excluded or do not fit."""
        done = self._outcome
        return [*(pair.path for pair in done.mismatched), *done.excluded] if done else []

    @property
    def missing(self) -> list[str]:
        """The live values that the checkpoint has nothing for."""
        walk, done = self._walk(), self._outcome
        if done:
            return list(done.missing(walk, done.settled()))
        return list(map(walk.path, value_nodes(walk)))

    @property
    def unused(self) -> list[str]:
        """The saved values that no live object has taken so far."""
        return self._outcome.claims.unused() if self._outcome else []

    @property
    def suggested_rename(self) -> dict[str, str]:
        """The `rename` that would restore what is missing, if names and shapes leave no doubt."""
        done = self._outcome
        return suggest_rename(done, self._walk(), done.settled()) if done else {}

    def assert_nontrivial_match(self) -> Self:
        """Fail if nothing but the root matched."""
        done = self._done()
        if not (done.restored or done.matched_below_root):
            raise UnmatchedError(f"nothing but the root has matched {done.path} so far")
        return self

    def assert_existing_objects_matched(self) -> Self:
        """Fail if a live value was neither restored nor excluded."""
        done = self._done()
        missing = [*self.missing, *(pair.path for pair in done.mismatched)]
        if not done.graph.may_have_save_counter:
            missing = [path for path in missing if path != keys.SAVE_COUNTER]
        if missing:
            raise UnmatchedError(f"not restored from {done.path}: {some_of(missing, 10)}")
        return self

    def assert_consumed(self) -> Self:
        """Fail also if a saved value was neither used nor excluded.

        As in TensorFlow, one of its name-based checkpoints may have tensors to spare.
        """
        done = self._done()
        self.assert_existing_objects_matched()
        if not done.graph.may_have_spare_values and (unused := self.unused):
            raise UnmatchedError(f"nothing has taken these from {done.path}: {some_of(unused, 10)}")
        return self

    def expect_partial(self) -> Self:
        """Accepted for code written against TensorFlow. Unused values never warn here."""
        return self

    def run_restore_ops(self, session: None = None) -> None:
        """Accepted for code written against TensorFlow. The values are restored already."""
        if self._outcome is None:
            raise UnmatchedError("no checkpoint was given, so there is nothing to restore")

    def initialize_or_restore(self, session: None = None) -> None:
        """Accepted for code written against TensorFlow. Variables always have a value here."""

    def _walk(self) -> Walk:
        itemized = self._outcome.itemized if self._outcome else None
        return LiveGraph(self._view(), Lister(itemized)).walk()

    def _done(self) -> Outcome:
        if self._outcome is None:
            raise UnmatchedError("no checkpoint was given, so nothing was restored")
        return self._outcome

    def __repr__(self) -> str:
        return self._summary().as_text()

    def _repr_html_(self) -> str:
        return self._summary().as_html()

    def _summary(self) -> Summary:
        done = self._outcome
        if done is None:
            return Summary("No checkpoint was given; nothing was restored.", [])
        restored = self.restored
        lists = {"missing": self.missing, "skipped": self.skipped, "unused": self.unused}
        counts = [f"{len(paths):,} {label}" for label, paths in lists.items() if paths]
        reasons = [f"{p.path}: {why}" for p, why in done.mismatched.items() if why]
        rows = []
        for label, paths in lists.items():
            lines = (
                reasons + grouped(list(done.excluded), restored)
                if label == "skipped"
                else grouped(paths, restored)
            )
            shown = [clipped(printable(line)) for line in lines[:_MAX_LINES]]
            while sum(len(line) + 12 for line in shown) > _ROOM // max(len(counts), 1):
                shown.pop()
            more = [f"and {len(lines) - len(shown):,} more"] * (len(lines) > len(shown))
            rows += [(label, line) for line in shown + more]
        if lists["unused"] and (proposal := self.suggested_rename):
            fits = len(repr(proposal)) < 300
            rows.append(("try", f"rename={proposal if fits else 'status.suggested_rename'}"))
        heading = f"{done.path}: " + ", ".join([f"{len(restored):,} restored", *counts])
        return Summary(clipped(printable(heading), 200), rows)
