"""`Checkpoint`: the objects to save, and the calls that save and restore them."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np

from checkpoint._proto.graph_pb2 import TrackableObjectGraph
from checkpoint.distributed.teams import Meeting, running_team, team_of
from checkpoint.errors import UnsavableError, UsageError
from checkpoint.formats.bundle.commit import Bookkeeping
from checkpoint.formats.opener import open_source
from checkpoint.formats.state_file import write_state
from checkpoint.graph.keys import SAVE_COUNTER
from checkpoint.graph.live.adapter import TensorAdapter, register_adapter
from checkpoint.graph.live.builtin import Refusal, TrackableAdapter
from checkpoint.graph.live.children import Handed, Lister
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.restoring.request import Keywords, Request
from checkpoint.restoring.restore import Restoration
from checkpoint.restoring.status import RestoreStatus
from checkpoint.save_util import ObjectGraphView, serialize_graph_view
from checkpoint.saving.background import Saver
from checkpoint.storage import PathArg, absolute, path_text, storage_for
from checkpoint.support.collector import collector_paused
from trackable import Trackable, Variable, untracked


class _Private(NamedTuple):
    names: frozenset[str]  # Those given to the constructor.
    has_root: bool


class Checkpoint(Trackable):
    """Groups the objects to save under names, which become attributes.

    With `root`, that object is the root of the saved graph and the others are attached to it.
    """

    _private = _Private(frozenset(), False)  # For a subclass that does not call __init__.

    def __init__(self, root: Any = None, **children: Any) -> None:
        if isinstance(root, weakref.ref):
            root = root()
        if root is not None:
            children["root"] = root
        self._private = untracked(_Private(frozenset(children), root is not None))
        lister = Lister()
        for name, child in sorted(children.items()):
            if hasattr(Checkpoint, name):
                raise UsageError(f"{name!r} is taken by Checkpoint itself; choose another name")
            adapter = lister.classify(Handed(child), "keep")[1]
            if isinstance(adapter, Refusal):
                raise UnsavableError(f"{name}: {adapter.reason}")
            setattr(self, name, child)
        if root is not None:
            own = ObjectGraphView(root).children(root)
            for name in own.keys() & children.keys():
                if own[name] is not children[name]:
                    raise UsageError(f"the root already has another child named {name!r}")
            if SAVE_COUNTER in own:
                self._track_trackable(own[SAVE_COUNTER], SAVE_COUNTER)

    def __getattr__(self, name: str) -> Any:  # Tells type checkers that children are attributes.
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def save_counter(self) -> Variable:
        """How many times `save` was called. It is created, and saved, once it is first used."""
        counter: Variable | None = Trackable._trackable_children(self).get(SAVE_COUNTER)
        if counter is None:
            counter = Variable(0, np.int64, SAVE_COUNTER, trainable=False)
            self._track_trackable(counter, SAVE_COUNTER)
        return counter

    def object_graph(self) -> TrackableObjectGraph:
        """Return the graph that `write` would store."""
        return serialize_graph_view(self._view()).object_graph_proto

    def write(self, file_prefix: PathArg, options: CheckpointOptions | None = None) -> str:
        """Write `file_prefix.index` and its data, and return the prefix."""
        return self._write(path_text(file_prefix), options or DEFAULTS, contextlib.nullcontext)

    def save(self, file_prefix: PathArg, options: CheckpointOptions | None = None) -> str:
        """Write `file_prefix-<save_counter>` and name it in the folder's state file."""
        base, chosen = path_text(file_prefix), options or DEFAULTS

        def write(number: int) -> str:
            prefix = f"{base}-{number}"
            folder, name = os.path.split(absolute(prefix))

            @contextlib.contextmanager
            def recording() -> Iterator[None]:
                yield
                write_state(storage_for(folder, chosen), folder, [name])

            return self._write(prefix, chosen, recording)

        return self._counting(write)

    def read(
        self,
        save_path: PathArg | None,
        options: CheckpointOptions | None = None,
        **how: Unpack[Keywords],
    ) -> RestoreStatus:
        """Restore what `write` wrote: every matched value, or none. None restores nothing.

        The keywords are `rename`, `include`, `exclude`, `recipe`, `on_mismatch` and `on_missing`.
        """
        return self._read(save_path, Request(options or DEFAULTS, False, False, **how))

    def restore(
        self,
        save_path: PathArg | None,
        options: CheckpointOptions | None = None,
        **how: Unpack[Keywords],
    ) -> RestoreStatus:
        """Like `read`, and restore `save_counter` too."""
        with self._with_counter():
            return self.read(save_path, options, **how)

    def check(
        self,
        save_path: PathArg | None,
        options: CheckpointOptions | None = None,
        **how: Unpack[Keywords],
    ) -> RestoreStatus:
        """Return or raise what `read` would, but change nothing and read no tensor data."""
        return self._read(save_path, Request(options or DEFAULTS, True, False, **how))

    def sync(self) -> None:
        """Wait for a background save, and raise its failure."""
        self._saver().sync()

    def _restore_whole(self, prefix: str, options: CheckpointOptions) -> None:
        """Restore only if the values that are not needed yet are undamaged too."""
        with self._with_counter():
            self._read(prefix, Request(options, verify_all=True))

    @contextlib.contextmanager
    def _with_counter(self) -> Iterator[None]:
        """Create the counter in time to be restored with all the rest, and drop it on failure."""
        before = set(self.__dict__)
        self.save_counter  # noqa: B018
        added = self.__dict__.keys() - before
        try:
            yield
        except BaseException:
            for name in added:
                del self.__dict__[name]
            raise

    def _saver(self) -> Saver:
        if "_saves" not in self.__dict__:
            self._saves = untracked(Saver())
        return self._saves

    def _counting(self, write: Callable[[int], str], step: int = 1) -> str:
        counter = self.save_counter
        counter.assign_add(step)
        try:
            return write(int(counter))
        except BaseException:
            counter.assign_sub(step)
            raise

    def _write(self, prefix: str, options: CheckpointOptions, around: Bookkeeping) -> str:
        self.sync()
        with self._meeting(options) as meeting:
            self._saver().save(self._view(), prefix, options, around, meeting)
        return prefix

    def _read(self, save_path: PathArg | None, request: Request) -> RestoreStatus:
        self.sync()
        if save_path is None:
            return RestoreStatus(None, self._view)
        together = contextlib.nullcontext() if request.dry_run else self._meeting(request.options)
        with together as meeting, collector_paused(), contextlib.ExitStack() as opened:
            source = opened.enter_context(open_source(save_path, request.options))
            restoration = Restoration(source, self, self._view(), request, meeting)
            if restoration.is_waiting:
                opened.pop_all()
        return RestoreStatus(restoration.outcome, self._view)

    @contextlib.contextmanager
    def _meeting(self, options: CheckpointOptions) -> Iterator[Meeting | None]:
        """Meet the other ranks only if asked to, or if they hold parts of our tensors.

        A script in which only rank 0 saves must not wait for the others.
        """
        team = team_of(options.process_group) if options.process_group else running_team()
        if team and not options.process_group:
            with collector_paused():
                walk = self._view()._walk(check=False)  # What it refuses, all must hear of.
            pairs = zip(walk.objects, walk.adapters, strict=True)
            if not any(isinstance(a, TensorAdapter) and a._is_spread(obj) for obj, a in pairs):
                team = None
        meeting = Meeting(team) if team else None
        with meeting.reporting() if meeting else contextlib.nullcontext():
            yield meeting

    def _view(self) -> ObjectGraphView:
        if not self._private.has_root:
            return ObjectGraphView(self)
        return ObjectGraphView(self.root, self._trackable_children())


class _CheckpointAdapter(TrackableAdapter):
    def children(self, obj: Trackable) -> Mapping[Any, Any]:
        children = obj._trackable_children().items()
        return {name: Handed(c) if self.hands_over(obj, name) else c for name, c in children}

    def hands_over(self, obj: Any, name: str) -> bool:
        # A subclass is often a model, whose other attributes are configuration.
        return type(obj) is Checkpoint or name in obj._private.names


register_adapter(Checkpoint, _CheckpointAdapter())
