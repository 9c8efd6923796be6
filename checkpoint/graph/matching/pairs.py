"""What the matcher finds: live objects paired with saved nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from checkpoint.graph import keys
from checkpoint.graph.live.children import Lister
from checkpoint.graph.matching.awaited import Awaited
from checkpoint.protocol.adapter import Adapter


class Pair:
    """A live object and its saved node. Pairs are numbered in the order they are found."""

    __slots__ = ("adapter", "name", "node", "number", "obj", "parent", "variable")
    is_root = False

    def __init__(
        self,
        number: int,
        obj: Any,
        adapter: Adapter,
        node: int,
        parent: Pair | None,
        name: str,
        variable: Pair | None = None,
    ) -> None:
        self.number = number
        self.obj = obj  # None once the matcher has released it.
        self.adapter = adapter
        self.node = node
        self.parent = parent  # With `name`, the edge it was reached by. For a slot, the optimizer.
        self.name = name
        self.variable = variable  # Only a slot has one.

    @property
    def path(self) -> str:
        if self.variable and self.parent:
            return keys.slot_path(self.variable.path, self.parent.path, self.name)
        names, pair = [], self
        while pair.parent and not pair.is_root:
            names.append(pair.name)
            pair = pair.parent
        return "/".join(reversed(names))


class RootPair(Pair):
    """The `Checkpoint`, or the object that was given to it as `root`. Both have the empty path."""

    __slots__ = ()
    is_root = True


GONE = object()  # The object of a weak pair, once nothing else has kept it alive.
_OBJECT: Any = vars(Pair)["obj"]


class WeakPair(Pair):
    """What a pair becomes while values wait. A property on every pair would slow all restores."""

    __slots__ = ()

    @property
    def obj(self) -> Any:
        reference = _OBJECT.__get__(self)
        if reference is None:
            return None
        obj = reference()
        return GONE if obj is None else obj

    @obj.setter
    def obj(self, _: None) -> None:
        _OBJECT.__set__(self, None)


class _WeakRootPair(WeakPair):
    __slots__ = ()
    is_root = True


def weaken(pair: Pair, reference: Callable[[], Any]) -> None:
    pair.obj = reference
    pair.__class__ = _WeakRootPair if pair.is_root else WeakPair


class Match:
    """What one call of the matcher found: for the whole graph, or for a child attached later."""

    def __init__(self, first_number: int, lister: Lister) -> None:
        self.first_number = first_number
        self.lister = lister
        self.pairs: list[Pair] = []  # Parents come before their children.
        self.incomplete = False  # Some live object or slot has no saved counterpart.
        self.has_own_rules = False  # Whether any pair's adapter has `has_own_rules`.
        self.optional: list[str] = []  # The paths of live values that such a file need not have.
        self.ignored: set[int] = set()  # The saved values that an adapter says nothing needs.
        self.waiting: dict[Pair, Awaited] = {}
        self.first_values: dict[Pair, Any] = {}  # Of the data that has changed since the save.
        self.other_parents: dict[Pair, list[tuple[Pair, str]]] = {}
        self.new_slots: set[Pair] = set()  # Those that their optimizer does not have yet.
        # Several saved nodes can lead to one live object. If it is a container, each further pair
        # gets a copy when it must change. If it has a value, only one node counts.
        self.copies: set[Pair] = set()
        self.last_names: dict[Pair, Pair] = {}  # Where a pair has taken the node of a later name.
        self.tied: list[tuple[Pair, int]] = []  # The pair that won, and the node that lost.

    def includes(self, pair: Pair) -> bool:
        """Tell whether `pair` is of this match, and not of an earlier one."""
        return pair.number >= self.first_number
