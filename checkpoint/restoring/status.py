"""`RestoreStatus`: what a restore did, kept current as waiting values find their objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from checkpoint.errors import UnmatchedError
from checkpoint.graph import keys
from checkpoint.graph.live.node_values import value_nodes
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.saved.saved_graph import NOWHERE
from checkpoint.restoring.hints import grouped, suggest_rename
from checkpoint.restoring.ledger import Fate, Ledger
from checkpoint.support.phrases import clipped, printable, some_of
from checkpoint.support.summary import Summary

_MAX_LINES = 8  # For each list in the summary,
_ROOM = 1400  # and the characters that all their lines share.


class RestoreStatus:
    """Returned by `read`, `restore` and `check`. Its lists hold paths like model/dense/kernel."""

    def __init__(self, ledger: Ledger | None, walk: Callable[[], Walk]) -> None:
        self._ledger = ledger  # None after `restore(None)`.
        self._walk = walk  # Gives the live objects as they are at the time.

    @property
    def restored(self) -> list[str]:
        """The live values that were given a saved one."""
        return self._ledger.live_paths(Fate.RESTORED) if self._ledger else []

    @property
    def cast(self) -> list[str]:
        """Those of the restored values that were saved in another float type."""
        return self._ledger.live_paths(Fate.CAST) if self._ledger else []

    @property
    def skipped(self) -> list[str]:
        """The live values that were left alone because they were excluded or do not fit."""
        ledger = self._ledger
        return ledger.live_paths(Fate.SKIPPED) + ledger.live_paths(Fate.EXCLUDED) if ledger else []

    @property
    def missing(self) -> list[str]:
        """The live values that the checkpoint has nothing for."""
        walk = self._walk()
        return list(
            self._ledger.missing(walk) if self._ledger else map(walk.path, value_nodes(walk))
        )

    @property
    def unused(self) -> list[str]:
        """The saved values that no live object has taken so far."""
        return self._ledger.not_taken() if self._ledger else []

    @property
    def suggested_rename(self) -> dict[str, str]:
        """The `rename` that would restore what is missing, if names and shapes leave no doubt."""
        return suggest_rename(self._ledger, self._walk()) if self._ledger else {}

    def assert_nontrivial_match(self) -> Self:
        """Fail if nothing but the root matched."""
        ledger = self._required_ledger()
        trivial = ledger.graph.root, NOWHERE
        if not (
            any(ledger.pairs_with(Fate.RESTORED))
            or any(p.node not in trivial for p in ledger.pairs)
        ):
            raise UnmatchedError(f"nothing but the root has matched {ledger.path} so far")
        return self

    def assert_existing_objects_matched(self) -> Self:
        """Fail if a live value was neither restored nor excluded."""
        ledger = self._required_ledger()
        missing = [*self.missing, *ledger.live_paths(Fate.SKIPPED)]
        if not ledger.graph.dialect.may_have_save_counter:
            missing = [path for path in missing if path != keys.SAVE_COUNTER]
        if missing:
            raise UnmatchedError(f"not restored from {ledger.path}: {some_of(missing, 10)}")
        return self

    def assert_consumed(self) -> Self:
        """Fail also if a saved value was neither used nor excluded.

        As in TensorFlow, one of its name-based checkpoints may have tensors to spare.
        """
        ledger = self._required_ledger()
        self.assert_existing_objects_matched()
        if not ledger.graph.dialect.may_have_spare_values and (unused := self.unused):
            raise UnmatchedError(
                f"nothing has taken these from {ledger.path}: {some_of(unused, 10)}"
            )
        return self

    def expect_partial(self) -> Self:
        """Accepted for code written against TensorFlow. Unused values never warn here."""
        return self

    def run_restore_ops(self, session: None = None) -> None:
        """Accepted for code written against TensorFlow. The values are restored already."""
        if self._ledger is None:
            raise UnmatchedError("no checkpoint was given, so there is nothing to restore")

    def initialize_or_restore(self, session: None = None) -> None:
        """Accepted for code written against TensorFlow. Variables always have a value here."""

    def _required_ledger(self) -> Ledger:
        if self._ledger is None:
            raise UnmatchedError("no checkpoint was given, so nothing was restored")
        return self._ledger

    def __repr__(self) -> str:
        return self._summary().as_text()

    def _repr_html_(self) -> str:
        return self._summary().as_html()

    def _summary(self) -> Summary:
        ledger = self._ledger
        if ledger is None:
            return Summary("No checkpoint was given; nothing was restored.", [])
        restored = self.restored
        lists = {"missing": self.missing, "skipped": self.skipped, "unused": self.unused}
        lists["cast"] = self.cast
        counts = [f"{len(paths):,} {label}" for label, paths in lists.items() if paths]
        reasons = [f"{p.path}: {why}" for p, why in ledger.reasons.items() if why]
        rows = []
        for label, paths in lists.items():
            lines = (
                reasons + grouped(ledger.live_paths(Fate.EXCLUDED), restored)
                if label == "skipped"
                else grouped(paths, set(restored).difference(paths))
            )
            shown = [clipped(printable(line)) for line in lines[:_MAX_LINES]]
            while sum(len(line) + 12 for line in shown) > _ROOM // max(len(counts), 1):
                shown.pop()
            more = [f"and {len(lines) - len(shown):,} more"] * (len(lines) > len(shown))
            rows += [(label, line) for line in shown + more]
        if lists["unused"] and (proposal := self.suggested_rename):
            fits = len(repr(proposal)) < 300
            rows.append(("try", f"rename={proposal if fits else 'status.suggested_rename'}"))
        heading = f"{ledger.path}: " + ", ".join([f"{len(restored):,} restored", *counts])
        return Summary(clipped(printable(heading), 200), rows)
