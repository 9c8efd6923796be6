"""`Checkpoint`: the objects to save, and the calls that save and restore them."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from checkpoint._proto.graph_pb2 import TrackableObjectGraph
from checkpoint.errors import UnsavableError, UsageError
from checkpoint.formats.locate import open_source
from checkpoint.formats.state_file import write_state
from checkpoint.graph.adapter import register_adapter
from checkpoint.graph.builtin import Refusal, TrackableAdapter
from checkpoint.graph.children import Handed, Lister
from checkpoint.graph.keys import SAVE_COUNTER
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.restoring.restoration import Restoration
from checkpoint.restoring.saved_graph import read_graph
from checkpoint.restoring.status import RestoreStatus
from checkpoint.save_util import ObjectGraphView, serialize_graph_view
from checkpoint.saving.save import PreparedSave
from checkpoint.storage import PathArg, path_text, storage_for
from checkpoint.workers import collector_paused
from trackable import Trackable, Variable, untracked


class _Private:
    """What a `Checkpoint` keeps for itself. A copy starts without a cache."""

    def __init__(self, names: frozenset[str], has_root: bool) -> None:
        self.names = names
        self.has_root = has_root
        self.cache: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Private, (self.names, self.has_root)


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
        return self._write(path_text(file_prefix), options or DEFAULTS, lambda: None)

    def save(self, file_prefix: PathArg, options: CheckpointOptions | None = None) -> str:
        """Write `file_prefix-<save_counter>` and name it in the folder's state file."""
        base, chosen = path_text(file_prefix), options or DEFAULTS

        def write(number: int) -> str:
            prefix = f"{base}-{number}"
            folder, name = os.path.split(prefix)
            storage = storage_for(prefix, chosen)
            return self._write(prefix, chosen, lambda: write_state(storage, folder, [name]))

        return self._counting(write)

    def read(
        self, save_path: PathArg | None, options: CheckpointOptions | None = None
    ) -> RestoreStatus:
        """Restore what `write` wrote: every matched value, or none. None restores nothing."""
        return self._read(save_path, options, dry_run=False)

    def restore(
        self, save_path: PathArg | None, options: CheckpointOptions | None = None
    ) -> RestoreStatus:
        """Like `read`, and restore `save_counter` too."""
        before = dict(self.__dict__)
        self.save_counter  # noqa: B018  It is created now, to be restored with all the rest.
        added = self.__dict__.keys() - before.keys()
        try:
            return self._read(save_path, options, dry_run=False)
        except BaseException:
            for name in added:
                del self.__dict__[name]
            raise

    def sync(self) -> None:
        """Wait for a background save."""

    def _counting(self, write: Callable[[int], str]) -> str:
        counter = self.save_counter
        counter.assign_add(1)
        try:
            return write(int(counter))
        except BaseException:
            counter.assign_sub(1)
            raise

    def _write(
        self, prefix: str, options: CheckpointOptions, afterwards: Callable[[], None]
    ) -> str:
        with collector_paused():
            graph = serialize_graph_view(self._view(), cache=self._private.cache)
            PreparedSave(graph, prefix, options).write()
        afterwards()
        return prefix

    def _read(
        self, save_path: PathArg | None, options: CheckpointOptions | None, dry_run: bool
    ) -> RestoreStatus:
        if save_path is None:
            return RestoreStatus(None, self._view)
        with collector_paused(), contextlib.ExitStack() as opened:
            source = opened.enter_context(open_source(save_path, options))
            restoration = Restoration(source.path, read_graph(source), options or DEFAULTS)
            restoration.start(source, self, self._view(), dry_run)
            if restoration.is_waiting:
                opened.pop_all()
        return RestoreStatus(restoration, self._view)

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
