"""`Session`: the one object behind a `Checkpoint` and its managers.

It orders their saves and restores, owns the background save and meets the other ranks.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import attrs

from checkpoint.distributed.meeting import Meeting
from checkpoint.distributed.teams import running_team, team_of
from checkpoint.formats.bundle.commit import Bookkeeping
from checkpoint.formats.opener import open_source
from checkpoint.graph.live.adapter import TensorAdapter
from checkpoint.graph.live.children import RememberingLister
from checkpoint.graph.live.view import LiveGraph, ObjectGraphView
from checkpoint.graph.serialization import serialize_live_graph
from checkpoint.options import CheckpointOptions
from checkpoint.restoring.claims import Claims
from checkpoint.restoring.request import Request
from checkpoint.restoring.restore import restore
from checkpoint.restoring.status import RestoreStatus
from checkpoint.saving.background import BackgroundSave, can_run_in_background
from checkpoint.saving.save_plan import plan_save, run_save
from checkpoint.saving.snapshot import Buffers, Snapshot
from checkpoint.storage import PathArg, absolute
from checkpoint.support.workers import Workers
from trackable import untracked

OWN_ATTRIBUTES = _GIVEN, _SESSION = "_private", "_saves"  # Where a `Checkpoint` keeps the two.


class Given(NamedTuple):
    """What a `Checkpoint` was constructed with."""

    names: frozenset[str] = frozenset()
    has_root: bool = False


class Destination(NamedTuple):
    prefix: str
    bookkeeping: Bookkeeping = contextlib.nullcontext
    increment: int = 0  # Added to the save counter first, and taken off if the call fails.
    # Called if the save fails. For a background save that is when `sync` raises, so that it
    # happens at the same point on every rank.
    undo: Callable[[], None] | None = None


def set_given(checkpoint: Any, given: Given) -> None:
    setattr(checkpoint, _GIVEN, untracked(given))


def given_to(checkpoint: Any) -> Given:
    given: Given = vars(checkpoint).get(_GIVEN, Given())  # A subclass need not call __init__.
    return given


def view_of(checkpoint: Any) -> ObjectGraphView:
    if given_to(checkpoint).has_root:
        return ObjectGraphView(checkpoint.root, checkpoint._trackable_children())
    return ObjectGraphView(checkpoint)


def session_of(checkpoint: Any) -> Session:
    session: Session | None = vars(checkpoint).get(_SESSION)
    if session is None or session.checkpoint is not checkpoint:  # A copy gets one of its own.
        session = Session(checkpoint)
        setattr(checkpoint, _SESSION, untracked(session))
    return session


class Session:
    def __init__(self, checkpoint: Any) -> None:
        # A cycle would keep a dropped checkpoint's files open until the collector runs.
        self._checkpoint = weakref.ref(checkpoint)
        self._proto_cache: dict[Any, Any] = {}
        self._buffers: Buffers = {}
        self._background: BackgroundSave | None = None
        self._undo_background: Callable[[], None] | None = None
        # The last restore that left values in its file. A manager must not delete that file.
        self.partly_restored: Claims | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A deep copy or a pickle of a checkpoint has no session yet.

    @property
    def checkpoint(self) -> Any:
        return self._checkpoint()

    def sync(self) -> None:
        """Wait for the background save, and raise its failure, once."""
        if self._background is None:
            return
        failure, undo = self._background.wait(), self._undo_background
        self._background = self._undo_background = None
        if failure is not None:
            if undo:
                undo()
            raise failure

    def save(self, options: CheckpointOptions, choose: Callable[[], Destination]) -> Destination:
        """`choose` is called once the last save has ended. If it raises, all ranks hear of it."""
        self.checkpoint.sync()  # A subclass may wait for more than we do.
        live = LiveGraph(view_of(self.checkpoint))
        with self.meeting(options, live) as meeting, contextlib.ExitStack() as on_failure:
            destination = choose()
            if destination.undo:
                on_failure.callback(destination.undo)
            if destination.increment:
                self.checkpoint.save_counter.assign_add(destination.increment)
                on_failure.callback(self.checkpoint.save_counter.assign_sub, destination.increment)
            if options.enable_async and can_run_in_background():
                self._start_background(live, destination, options, meeting)
            else:
                graph = serialize_live_graph(live, None, self._proto_cache)
                plan = plan_save(graph, destination.prefix, options, meeting)
                run_save(plan, destination.bookkeeping)
            on_failure.pop_all()
        return destination

    def _start_background(
        self,
        live: LiveGraph,
        destination: Destination,
        options: CheckpointOptions,
        meeting: Meeting | None,
    ) -> None:
        snapshot = Snapshot(self._buffers)
        graph = serialize_live_graph(live, snapshot.stand_in, self._proto_cache)
        snapshot.finish(Workers(attrs.evolve(options, progress=None)))
        self._buffers = snapshot.buffers
        plan = plan_save(graph, absolute(destination.prefix), options, meeting)
        write = functools.partial(run_save, plan, destination.bookkeeping)
        self._background = BackgroundSave(write, destination.prefix)
        self._undo_background = destination.undo
        self._background.start()

    def live_graph(self) -> LiveGraph:
        """Return the objects as they are now, for a restore and a meeting before it to share."""
        return LiveGraph(view_of(self.checkpoint), RememberingLister())

    def restore(
        self, path: PathArg | None, request: Request, live: LiveGraph | None = None
    ) -> RestoreStatus:
        checkpoint = self.checkpoint
        checkpoint.sync()
        view = functools.partial(view_of, checkpoint)
        if path is None:
            return RestoreStatus(None, view)
        live = live or self.live_graph()
        with contextlib.ExitStack() as call:
            alone = request.dry_run
            meeting = None if alone else call.enter_context(self.meeting(request.options, live))
            files = call.enter_context(contextlib.ExitStack())
            source = files.enter_context(open_source(path, request.options))
            outcome, needs_source = restore(source, checkpoint, live, request, meeting)
            if needs_source:
                files.pop_all()
        if not request.dry_run and outcome.claims.is_partial():
            self.partly_restored = outcome.claims
        elif not request.dry_run and self.partly_restored:
            is_same_file = self.partly_restored.path == outcome.claims.path
            self.partly_restored = None if is_same_file else self.partly_restored
        return RestoreStatus(outcome, view)

    @contextlib.contextmanager
    def with_counter(self) -> Iterator[None]:
        """Create the save counter in time for a restore, and drop it again if that fails."""
        held = vars(self.checkpoint)
        before = set(held)
        self.checkpoint.save_counter  # noqa: B018
        added = held.keys() - before
        try:
            yield
        except BaseException:
            for name in added:
                del held[name]
            raise

    @contextlib.contextmanager
    def meeting(
        self, options: CheckpointOptions, live: LiveGraph | None = None
    ) -> Iterator[Meeting | None]:
        """Meet the other ranks only if asked to, or if they hold parts of our tensors.

        A script in which only rank 0 saves must not wait for the others.
        """
        team = team_of(options.process_group) if options.process_group else running_team()
        if team and not options.process_group:
            # Skip the checks here: a refusal must be raised inside the meeting, so that the other
            # ranks see it.
            walk = (live or LiveGraph(view_of(self.checkpoint))).unchecked_walk()
            pairs = zip(walk.objects, walk.adapters, strict=True)
            if not any(isinstance(a, TensorAdapter) and a.is_spread(obj) for obj, a in pairs):
                team = None
        meeting = Meeting(team) if team else None
        with meeting.reporting() if meeting else contextlib.nullcontext():
            yield meeting
