"""`ObjectGraphView`: the objects that a save would hold, with their node ids and paths."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from checkpoint.errors import UnsavableError
from checkpoint.graph.live.builtin import Refusal
from checkpoint.graph.live.children import Child, Handed, Lister
from checkpoint.graph.live.walk import Walk
from checkpoint.protocol.adapter import Adapter
from checkpoint.support.collector import collector_paused


class TrackableReference(NamedTuple):
    name: str
    ref: Any


class ObjectGraphView:
    """Views the graph under `root` as it is at each call.

    `attached_dependencies` are (name, object) pairs that count as the root's last children.
    """

    owner: Any = None  # The `Checkpoint` whose children are the attached ones.

    def __init__(
        self,
        root: Any,
        attached_dependencies: Iterable[tuple[str, Any]] | Mapping[str, Any] | None = None,
    ) -> None:
        self._root = root
        if isinstance(attached_dependencies, Mapping):
            attached_dependencies = attached_dependencies.items()
        self._attached = [TrackableReference(*pair) for pair in attached_dependencies or ()]

    @property
    def root(self) -> Any:
        """The object that the view starts from."""
        return self._root() if isinstance(self._root, weakref.ref) else self._root

    @property
    def attached_dependencies(self) -> list[TrackableReference]:
        """The (name, object) pairs that count as the root's last children."""
        return self._attached

    def list_children(self, obj: Any) -> list[TrackableReference]:
        """Return the edges of `obj` in the order they are saved. A subclass may change them."""
        lister = Lister()
        obj, adapter = lister.classify(Handed(obj) if obj is self.root else obj, "ignore")
        listed = _with_attached(self, self.root, lister, obj, adapter, []) if adapter else []
        return [TrackableReference(name, child) for name, child, _ in listed]

    def children(self, obj: Any) -> dict[str, Any]:
        """Return what `list_children` does, as a dict by name."""
        return dict(self.list_children(obj))

    def breadth_first_traversal(self) -> tuple[list[Any], NodePaths]:
        """Return the objects in node id order, and the edges that lead from the root to each."""
        walk = LiveGraph(self).walk()
        return walk.objects[: walk.first_slot], NodePaths(walk)


class LiveGraph:
    """The objects of a view as one call sees them. They are walked when that is first needed."""

    def __init__(self, view: ObjectGraphView, lister: Lister | None = None) -> None:
        self.view = view
        self.lister = lister or Lister()
        self._walk: Walk | None = None
        self._itemized_then = 0

    def walk(self) -> Walk:
        """Return the walk, or raise if it met something that has no saved form."""
        walk = self.unchecked_walk()
        walk.check_savable()
        return walk

    def take_walk(self) -> Walk:
        """Like `walk`, for the last use of it."""
        walk, self._walk = self.walk(), None
        return walk

    def unchecked_walk(self) -> Walk:
        # A container that a restore has since itemized has nodes that the earlier walk lacks.
        if self._walk is None or self._itemized_then != len(self.lister.itemized):
            with collector_paused():
                self._walk, self._itemized_then = self._new_walk(), len(self.lister.itemized)
        return self._walk

    def _new_walk(self) -> Walk:
        view, lister = self.view, self.lister
        root, adapter = lister.classify(Handed(view.root), "keep")
        if adapter is None:
            raise UnsavableError("the root is untracked, so there is nothing to save")

        def overridden(obj: Any, _: Adapter) -> list[Child]:
            edges = [(n, *lister.classify(Handed(c), "keep")) for n, c in view.list_children(obj)]
            return [(name, child, found) for name, child, found in edges if found]

        if type(view).list_children is not ObjectGraphView.list_children:
            return Walk(root, adapter, overridden, lister, asks_leaves=True)
        if view.attached_dependencies:
            attached: list[str] = []
            children = functools.partial(_with_attached, view, root, lister, added=attached)
            walk = Walk(root, adapter, children, lister)
            walk.attached = attached
            return walk
        return Walk(root, adapter, lister.children, lister)


def _with_attached(
    view: ObjectGraphView, root: Any, lister: Lister, obj: Any, adapter: Adapter, added: list[str]
) -> list[Child]:
    """The names that the root does not have itself go into `added`."""
    listed = lister.children(obj, adapter)
    if obj is not root:
        return listed
    # A value that is handed over under the name of a changed attribute is saved in its place.
    changed = lister.changed.get(id(root), {})
    hidden = {name for name, _ in view.attached_dependencies if name in changed}
    own = {name: child for name, child, _ in listed if name not in hidden}
    listed = [child for child in listed if child[0] not in hidden]
    for name, value in view.attached_dependencies:
        child, found = lister.classify(Handed(value), "keep")
        if name in own and own[name] is not child:
            listed = [
                *listed,
                (name, child, Refusal("the root already has another child of this name")),
            ]
        elif name in own and found:  # It keeps its place, but its plain values are now saved too.
            listed = [(name, child, found) if each[0] == name else each for each in listed]
        elif found:
            listed = [*listed, (name, child, found)]
            added.append(name)
    return listed


class NodePaths(Mapping[Any, tuple[TrackableReference, ...]]):
    """Maps each object, by identity, to the edges by which the traversal first found it."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk

    def node_id(self, obj: Any) -> int:
        node = self._walk.ids.get(id(obj), len(self))
        if node >= len(self):
            raise KeyError(f"this {type(obj).__name__} is not in the graph")
        return node

    def __getitem__(self, obj: Any) -> tuple[TrackableReference, ...]:
        walk, node, path = self._walk, self.node_id(obj), []
        while node:
            path.append(TrackableReference(walk.names[node], walk.objects[node]))
            node = walk.parents[node]
        return tuple(reversed(path))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._walk.objects[: len(self)])

    def __len__(self) -> int:
        return self._walk.first_slot
