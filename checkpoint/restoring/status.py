"""`RestoreStatus`: what a restore did, kept current as waiting values find their objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from checkpoint.errors import UnmatchedError, printable, some_of
from checkpoint.graph import keys
from checkpoint.graph.view import ObjectGraphView
from checkpoint.restoring.restoration import Restoration, value_nodes
from checkpoint.workers import collector_paused


class RestoreStatus:
    """Returned by `read`, `restore` and `check`. Its lists hold paths like model/dense/kernel."""

    def __init__(self, restoration: Restoration | None, view: Callable[[], ObjectGraphView]):
        self._restoration = restoration  # None after `restore(None)`.
        self._view = view

    @property
    def restored(self) -> list[str]:
        """The live values that were given a saved one."""
        done = self._restoration
        return list(map(done.matcher.path, done.restored)) if done else []

    @property
    def skipped(self) -> list[str]:
        """The live values that have a saved one but were left alone on request."""
        done = self._restoration
        return list(map(done.matcher.path, done.skipped)) if done else []

    @property
    def missing(self) -> list[str]:
        """The live values that the checkpoint has nothing for."""
        with collector_paused():
            done = self._restoration
            walk = self._view()._walk(done.matcher.itemized if done else ())
            if done:
                return done.missing(walk, done.restored + done.skipped)
            paths = walk.paths()
            return [paths[node] for node in value_nodes(walk)]

    @property
    def unused(self) -> list[str]:
        """The saved values that no live object has taken so far."""
        return self._restoration.unused() if self._restoration else []

    def assert_nontrivial_match(self) -> Self:
        """Fail if nothing but the root matched."""
        done = self._done()
        root = done.graph.root
        if not done.restored and all(pair.node in (root, -1) for pair in done.matcher.pairs):
            raise UnmatchedError(f"nothing but the root has matched {done.path} so far")
        return self

    def assert_existing_objects_matched(self) -> Self:
        """Fail if a live value was not restored."""
        done = self._done()
        missing = self.missing + self.skipped
        if done.graph.by_name is not None:
            missing = [path for path in missing if path != keys.SAVE_COUNTER]
        if missing:
            raise UnmatchedError(f"not restored from {done.path}: {some_of(missing, 10)}")
        return self

    def assert_consumed(self) -> Self:
        """Fail if a live value was not restored, or a saved one was not used.

        As in TensorFlow, a name-based checkpoint may have tensors to spare.
        """
        done = self._done()
        self.assert_existing_objects_matched()
        if done.graph.by_name is None and (unused := self.unused):
            raise UnmatchedError(f"nothing has taken these from {done.path}: {some_of(unused, 10)}")
        return self

    def expect_partial(self) -> Self:
        """Accepted for code written against TensorFlow. Unused values never warn here."""
        return self

    def _done(self) -> Restoration:
        if self._restoration is None:
            raise UnmatchedError("no checkpoint was given, so nothing was restored")
        return self._restoration

    def __repr__(self) -> str:
        if self._restoration is None:
            return "No checkpoint was given; nothing was restored."
        lines = [f"{self._restoration.path}: {len(self._restoration.restored)} restored"]
        for label in ("missing", "skipped", "unused"):
            if paths := getattr(self, label):
                lines.append(f"  {len(paths)} {label}: {some_of(paths)}")
        return "\n".join(map(printable, lines))
