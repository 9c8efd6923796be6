"""`Checkpoint`: the objects to save, and the calls that save and restore them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from checkpoint._proto.graph_pb2 import TrackableObjectGraph
from checkpoint.api.session import (
    OWN_ATTRIBUTES,
    WEAK_ROOT,
    Destination,
    Given,
    given_to,
    session_of,
    set_given,
    view_of,
)
from checkpoint.errors import UnsavableError, UsageError
from checkpoint.formats.bundle.series import OwnSeries
from checkpoint.graph.keys import SAVE_COUNTER
from checkpoint.graph.live.builtin import Refusal, TrackableAdapter
from checkpoint.graph.live.children import Handed, Lister
from checkpoint.opening.opener import remove_our_file, warn_of_hidden_folder
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.protocol.registry import register_builtin
from checkpoint.restoring.request import Keywords, Request, request_for
from checkpoint.restoring.status import RestoreStatus
from checkpoint.runs.state_file import write_state
from checkpoint.save_util import serialize_graph_view
from checkpoint.storage import PathArg, PathOrFile, absolute, path_text, pathnames, storage_for
from checkpoint.support.cleanup import guarded, guarded_context
from trackable import Trackable, Variable

# A child may have these names, as in TensorFlow. It then hides the method.
_FREE_IN_TENSORFLOW = ("check", "object_graph")


class Checkpoint(Trackable):
    """Groups the objects to save under names, which become attributes.

    With `root`, that object is the root of the saved graph and the others are attached to it.
    """

    def __init__(self, root: Any = None, **children: Any) -> None:
        given = root
        if isinstance(root, weakref.ref):
            root = root()
        if root is not None:
            children["root"] = root
        set_given(self, Given(frozenset(children), root is not None))
        lister = Lister()
        for name, child in sorted(children.items()):
            if name not in _FREE_IN_TENSORFLOW and (
                hasattr(Checkpoint, name) or name in OWN_ATTRIBUTES
            ):
                raise UsageError(f"{name!r} is taken by Checkpoint itself; choose another name")
            adapter = lister.classify(Handed(child), "keep")[1]
            if isinstance(adapter, Refusal):
                raise UnsavableError(f"{name}: {adapter.reason}")
            if name == "root" and given is not root:
                vars(self)[WEAK_ROOT] = given
            else:
                setattr(self, name, child)
        if root is not None:
            own = lister.lasting_children(root)
            for name in own.keys() & children.keys():
                if own[name] is not children[name]:
                    raise UsageError(f"the root already has another child named {name!r}")
            if SAVE_COUNTER in own:
                self._track_trackable(own[SAVE_COUNTER], SAVE_COUNTER)

    def __getattr__(self, name: str) -> Any:  # Tells type checkers that children are attributes.
        if name == "root" and WEAK_ROOT in vars(self):
            return vars(self)[WEAK_ROOT]()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    if TYPE_CHECKING:  # And that they may be assigned to.

        def __setattr__(self, name: str, value: Any) -> None: ...

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        if isinstance(children.get("root"), weakref.ref):
            children["root"] = children["root"]()
        return children

    def _hands_over(self, name: str) -> bool:
        # A subclass is often a model, whose other attributes are configuration.
        return type(self) is Checkpoint or name in given_to(self).names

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
        return serialize_graph_view(view_of(self)).object_graph_proto

    def write(self, file_prefix: PathArg, options: CheckpointOptions | None = None) -> str:
        """Write `file_prefix.index` and its data, and return the prefix."""
        prefix, chosen = path_text(file_prefix), options or DEFAULTS
        return _save(self, chosen, lambda: prefix_destination(prefix, chosen))

    def save(self, file_prefix: PathArg, options: CheckpointOptions | None = None) -> str:
        """Write `file_prefix-<save_counter>` and name it in the folder's state file."""
        base, chosen = path_text(file_prefix), options or DEFAULTS

        def choose() -> Destination:
            prefix = f"{base}-{int(self.save_counter) + 1}"
            folder, name = pathnames.split(absolute(prefix))

            @guarded_context
            def recording() -> Iterator[None]:
                yield
                write_state(storage_for(folder, chosen), folder, [name])

            return Destination(prefix, recording, increment=1, series=OwnSeries.numbered)

        return _save(self, chosen, choose, counts=True)

    def read(
        self,
        save_path: PathOrFile | None,
        options: CheckpointOptions | None = None,
        **how: Unpack[Keywords],
    ) -> RestoreStatus:
        """Restore what `write` wrote: every matched value, or none. None restores nothing.

        The keywords are `rename`, `include`, `exclude`, `recipe`, `on_mismatch`, `on_missing` and
        `on_unused`.
        """
        return _restore(self, save_path, request_for(options or DEFAULTS, how))

    @guarded
    def restore(
        self,
        save_path: PathOrFile | None,
        options: CheckpointOptions | None = None,
        **how: Unpack[Keywords],
    ) -> RestoreStatus:
        """Like `read`, and restore `save_counter` too."""
        with session_of(self).with_counter():
            return self.read(save_path, options, **how)

    def check(
        self,
        save_path: PathOrFile | None,
        options: CheckpointOptions | None = None,
        **how: Unpack[Keywords],
    ) -> RestoreStatus:
        """Return the status that `read` would, or raise what it would, and leave all as it is.

        With `verify_first=False` it reads no tensor data, and tries no object's own loading.
        """
        return _restore(self, save_path, request_for(options or DEFAULTS, how, dry_run=True))

    def sync(self) -> None:
        """Wait for a background save, and raise its failure."""
        session_of(self).sync()


def prefix_destination(prefix: str, options: CheckpointOptions) -> Destination:
    storage, place = storage_for(prefix, options), absolute(prefix)
    warn_of_hidden_folder(storage, prefix)

    @guarded_context
    def replacing() -> Iterator[None]:
        yield
        remove_our_file(storage, place)

    return Destination(prefix, replacing)


def _save(
    checkpoint: Checkpoint,
    options: CheckpointOptions,
    choose: Callable[[], Destination],
    counts: bool = False,
) -> str:
    session = session_of(checkpoint)

    def save() -> str:
        if counts:
            checkpoint.save_counter  # noqa: B018 (It must exist before the graph is walked.)
        return session.save(options, choose).prefix

    return session.in_turn(save)


def _restore(checkpoint: Checkpoint, path: PathOrFile | None, request: Request) -> RestoreStatus:
    session = session_of(checkpoint)
    return session.in_turn(lambda: session.restore(path, request))


class _CheckpointAdapter(TrackableAdapter):
    def children(self, obj: Trackable) -> Mapping[Any, Any]:
        children = obj._trackable_children().items()
        return {name: Handed(c) if obj._hands_over(name) else c for name, c in children}


register_builtin(Checkpoint, _CheckpointAdapter())
