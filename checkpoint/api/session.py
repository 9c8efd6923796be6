"""`Session`: the one object behind a `Checkpoint` and its managers.

It orders their saves and restores, owns the queue of background saves and meets the other ranks.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import attrs

from checkpoint.distributed.process_groups import group_of, running_group
from checkpoint.distributed.rendezvous import Rendezvous
from checkpoint.errors import UsageError
from checkpoint.formats.bundle.commit import Bookkeeping
from checkpoint.formats.bundle.finite_check import Review
from checkpoint.formats.bundle.series import Member, OwnSeries
from checkpoint.formats.format import Writer
from checkpoint.graph.live.children import Lister, RememberingLister
from checkpoint.graph.live.view import LiveGraph, ObjectGraphView
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.serialization import BASE_DIGESTS, serialize_live_graph
from checkpoint.options import CheckpointOptions, run_write_callbacks
from checkpoint.protocol.adapter import TensorAdapter
from checkpoint.restoring.ledger import Ledger, SavedSide
from checkpoint.restoring.request import Request
from checkpoint.restoring.restore import restore
from checkpoint.restoring.status import RestoreStatus
from checkpoint.saving.background import SaveQueue, Task, can_run_in_background
from checkpoint.saving.save_plan import owners_in, plan_save, run_save
from checkpoint.saving.snapshot import Snapshot
from checkpoint.storage import PathOrFile, absolute
from checkpoint.support.cleanup import guarded, guarded_context, outlasting
from checkpoint.support.turns import Turns
from checkpoint.support.workers import Workers
from trackable import untracked

# The attributes in which a `Checkpoint` keeps its `Given` and its sessions. `trackable` takes no
# name that begins with "_trackable:" for a child.
OWN_ATTRIBUTES = _GIVEN, _SESSIONS = "_private", "_trackable:sessions"

# A root that was given as a weak reference is stored as an edge that is no attribute.
WEAK_ROOT = "_trackable:edge:root"

T = TypeVar("T")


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
    step: int | None = None  # Ranks that save together must agree on it.
    writer: Writer | None = None  # The container, unless that is a bundle.
    review: Review | None = None
    # Gives an incremental save its place in a series, from the session's series and the prefix.
    series: Callable[[OwnSeries, str], Member] = OwnSeries.named


def set_given(checkpoint: Any, given: Given) -> None:
    setattr(checkpoint, _GIVEN, untracked(given))


def given_to(checkpoint: Any) -> Given:
    given: Given = vars(checkpoint).get(_GIVEN, Given())  # A subclass need not call __init__.
    return given


def view_of(checkpoint: Any) -> ObjectGraphView:
    if given_to(checkpoint).has_root:
        if (root := checkpoint.root) is None and WEAK_ROOT in vars(checkpoint):
            raise UsageError("the root was given as a weak reference, and no longer exists")
        view = ObjectGraphView(root, checkpoint._trackable_children())
        view.owner = checkpoint
        return view
    return ObjectGraphView(checkpoint)


def _walk_now(checkpoint: Any, itemized: dict[int, Any] | None) -> Walk:
    return LiveGraph(view_of(checkpoint), Lister(itemized)).walk()


def session_of(checkpoint: Any) -> Session:
    # With `setdefault`, two threads that come at once get the same one. A shallow copy of the
    # checkpoint shares this dict, but has another `id`.
    sessions: dict[int, Session] = vars(checkpoint).setdefault(_SESSIONS, _Sessions())
    for identity, session in list(sessions.items()):
        if session.checkpoint is None:  # It was that of a copy that is gone.
            sessions.pop(identity, None)
    return sessions.get(id(checkpoint)) or sessions.setdefault(id(checkpoint), Session(checkpoint))


class _Sessions(dict[int, "Session"]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Sessions, ()  # A deep copy or a pickle of a checkpoint has no session yet.


class Session:
    def __init__(self, checkpoint: Any) -> None:
        # A cycle would keep a dropped checkpoint's files open until the collector runs.
        self._checkpoint = weakref.ref(checkpoint)
        self._cache: dict[Any, Any] = {}
        self.queue = SaveQueue()
        self.own_series = OwnSeries()
        self._turns = Turns()
        # The last restore that left values in its file. A manager must not delete that file.
        self.partly_restored: SavedSide | None = None
        # By these a manager tells this run's saves from another's.
        self.restored_paths: set[str] = set()
        self.numbered_saves: set[str] = set()

    @property
    def checkpoint(self) -> Any:
        return self._checkpoint()

    @guarded
    def in_turn(self, action: Callable[[], T]) -> T:
        """Run a whole call of the `Checkpoint` or of a manager, once other threads' have ended."""
        self._refuse_nesting()
        # A subclass may wait for more than we do, even for a thread that needs a turn of its own.
        self.checkpoint.sync()
        with self._turns.taken():
            self.queue.wait()
            return action()

    def _refuse_nesting(self) -> None:
        if self._turns.is_joined() or self.queue.is_this_thread():
            raise UsageError(
                "this Checkpoint is in the middle of a save or restore, from inside which it was "
                "called again, as by a signal handler or a callback. The second call did nothing. "
                "To save on a signal, use SaveOnSignal"
            )

    @guarded
    def sync(self) -> None:
        """Wait for the background save, and raise its failure, once."""
        if self._turns.is_joined():
            return self.queue.wait()
        self._refuse_nesting()
        self.queue.join()  # Not yet in turn, so that a signal handler can save meanwhile.
        with self._turns.taken():
            self.queue.wait()

    def save(self, options: CheckpointOptions, choose: Callable[[], Destination]) -> Destination:
        """`choose` is called once the last save has ended. If it raises, all ranks hear of it.

        This and `restore` are called through `in_turn`.
        """
        options = copy.copy(options)  # The caller may change them during a background save.
        live = LiveGraph(view_of(self.checkpoint))
        with self.rendezvous(options, live) as rendezvous, contextlib.ExitStack() as on_failure:
            destination = choose()
            if destination.undo:
                on_failure.callback(destination.undo)
            if destination.increment:
                self.checkpoint.save_counter.assign_add(destination.increment)
                on_failure.callback(self.checkpoint.save_counter.assign_sub, destination.increment)
            if in_background := options.enable_async and can_run_in_background():
                self._start_background(live, destination, options, rendezvous)
            else:
                owners = owners_in(live, options)
                graph = serialize_live_graph(live, None, self._cache, options)
                prefix, step, writer = destination.prefix, destination.step, destination.writer
                plan = plan_save(graph, prefix, options, rendezvous, step, owners, writer)
                member = self._member(destination, options)
                run_save(plan, destination.bookkeeping, destination.review, member)
            on_failure.pop_all()
        if destination.increment:
            self.numbered_saves.add(absolute(destination.prefix))
        if not in_background:
            run_write_callbacks(options, destination.prefix)
        return destination

    def _member(self, destination: Destination, options: CheckpointOptions) -> Member | None:
        if not options.incremental:
            return None
        return destination.series(self.own_series, destination.prefix)

    def _start_background(
        self,
        live: LiveGraph,
        destination: Destination,
        options: CheckpointOptions,
        rendezvous: Rendezvous | None,
    ) -> None:
        snapshot, owners = Snapshot(self.queue.spare_buffers()), owners_in(live, options)
        graph = serialize_live_graph(live, None, self._cache, options)
        views = graph.tensors
        graph = graph._replace(tensors=snapshot.copy_all(views))
        snapshot.finish(Workers(attrs.evolve(options, progress=None)))
        prefix, started = absolute(destination.prefix), list[Task]()
        step, writer = destination.step, destination.writer
        member = self._member(destination, options)
        plan = outlasting(
            lambda: plan_save(graph, prefix, options, rendezvous, step, owners, writer),
            is_handed_over=lambda: any(task.thread.is_started for task in started),
        )
        if rendezvous:
            # If only one rank had failed so far, the others would hear of it one call later, and
            # the ranks' calls and counters would never be in step again.
            rendezvous.agree("calls", lambda: b"background save")

        def write() -> None:
            views.clear()  # Freeing thousands of them need not be part of the pause.
            run_save(plan, destination.bookkeeping, destination.review, member)
            run_write_callbacks(options, destination.prefix)

        started.append(
            self.queue.add_save(write, destination.prefix, snapshot.buffers, destination.undo)
        )
        started[0].start()

    def may_leave_out(self, path: str) -> bool:
        """Tell whether `trainable_only` may take a frozen tensor for a part of the base model."""
        return path in self._cache.get(BASE_DIGESTS, [path])

    def live_graph(self) -> LiveGraph:
        """Return the objects as they are now, for a restore and a rendezvous before it to share."""
        return LiveGraph(view_of(self.checkpoint), RememberingLister())

    def restore(
        self, path: PathOrFile | None, request: Request, live: LiveGraph | None = None
    ) -> RestoreStatus:
        checkpoint = self.checkpoint
        if path is None:
            return RestoreStatus(None, functools.partial(_walk_now, checkpoint, None))
        live = live or self.live_graph()
        with contextlib.ExitStack() as call:
            rendezvous = None
            if not request.dry_run:
                rendezvous = call.enter_context(self.rendezvous(request.options, live))
            ledger = restore(path, checkpoint, live, request, rendezvous)
        if not request.dry_run:
            self._note_restore(ledger)
        return RestoreStatus(ledger, functools.partial(_walk_now, checkpoint, live.lister.itemized))

    def _note_restore(self, ledger: Ledger) -> None:
        self.restored_paths.add(absolute(ledger.path))
        self.own_series.note_resume(ledger.path)
        if base := ledger.graph.frozen_by_path():
            self._cache[BASE_DIGESTS] = base
        if ledger.is_partial():
            self.partly_restored = ledger.saved_side()
        elif self.partly_restored and self.partly_restored.path == ledger.path:
            self.partly_restored = None

    @guarded_context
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

    @guarded_context
    def rendezvous(
        self, options: CheckpointOptions, live: LiveGraph | None = None
    ) -> Iterator[Rendezvous | None]:
        """Meet the other ranks only if asked to, or if they hold parts of our tensors.

        A script in which only rank 0 saves must not wait for the others.
        """
        group = group_of(options.process_group) if options.process_group else running_group()
        if group and not options.process_group:
            # Skip the checks here: a refusal must be raised inside the rendezvous, so the other
            # ranks see it.
            walk = (live or LiveGraph(view_of(self.checkpoint))).unchecked_walk()
            pairs = zip(walk.objects, walk.adapters, strict=True)
            if not any(isinstance(a, TensorAdapter) and a.is_spread(obj) for obj, a in pairs):
                group = None
        rendezvous = Rendezvous(group) if group else None
        with rendezvous.reporting() if rendezvous else contextlib.nullcontext():
            yield rendezvous
