"""TensorFlow's two views of an object graph: the live one and the saved one."""

from __future__ import annotations

from typing import Any

from checkpoint.errors import TensorNotFoundError, UsageError
from checkpoint.graph.dotted_names import align_root
from checkpoint.graph.live.children import RememberingLister
from checkpoint.graph.live.view import ObjectGraphView
from checkpoint.graph.matching.matcher import Matcher
from checkpoint.graph.saved.saved_graph import NOWHERE
from checkpoint.opening.opener import opened
from checkpoint.options import CheckpointOptions
from checkpoint.storage import PathArg


class TrackableView:
    """The objects under `root`, which may be a weak reference."""

    def __init__(self, root: Any) -> None:
        self._view = ObjectGraphView(root)

    @property
    def root(self) -> Any:
        """The object that the view starts from."""
        return self._view.root

    @classmethod
    def children(cls, obj: Any, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """Return the children of `obj` that a save would hold, by name."""
        return ObjectGraphView(obj).children(obj)

    def descendants(self) -> list[Any]:
        """Return the root and all that it leads to, breadth-first."""
        return self._view.breadth_first_traversal()[0]


class CheckpointView:
    """The object graph of a checkpoint. Its nodes are numbers, and the root is 0."""

    def __init__(self, save_path: PathArg, options: CheckpointOptions | None = None) -> None:
        with opened(save_path, options) as source:
            self._graph = source.graph()
            if not self._graph.dialect.has_objects:
                raise TensorNotFoundError(
                    f"{source.path} has no object graph: it is a name-based checkpoint, "
                    "which list_variables describes"
                )

    def children(self, node_id: int) -> dict[str, int]:
        """Return the node of each child, by name."""
        if not 0 <= node_id < (count := len(self._graph.children)):
            raise UsageError(f"expected a node id below {count}, found {node_id}")
        return dict(self._graph.children[node_id])

    def descendants(self) -> list[int]:
        """Return the root and all that it leads to, breadth-first."""
        return list(self._graph.origins)

    def match(self, obj: Any) -> dict[int, Any]:
        """Return the live object that the edges from `obj` give for each saved node."""
        matched: dict[int, Any] = {}
        graph, lister = self._graph.copy(), RememberingLister()
        align_root(graph, obj, None, lister)
        for pair in Matcher(graph).match_root(obj, None, lister).pairs:
            if pair.node != NOWHERE and not pair.variable:
                matched.setdefault(pair.node, pair.obj)
        return matched

    def diff(self, obj: Any) -> tuple[dict[int, Any], list[int], list[Any]]:
        """Return what `match` does, the nodes that are only saved, and the objects only live."""
        matched = self.match(obj)
        paired = set(map(id, matched.values()))
        return (
            matched,
            [node for node in self.descendants() if node not in matched],
            [each for each in TrackableView(obj).descendants() if id(each) not in paired],
        )
