"""`Ledger`: the one record of what became of each value in a restore.

The steps of a restore write into it. Warnings, errors, the status and the manager only read it.
"""

from __future__ import annotations

import collections
import enum
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from checkpoint.formats.source import TensorInfo
from checkpoint.graph import keys
from checkpoint.graph.live.builtin import is_handed
from checkpoint.graph.live.node_values import value_nodes
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matching.awaited import Awaited
from checkpoint.graph.matching.pairs import Pair
from checkpoint.graph.rank_keys import Copies
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.protocol.adapter import Kind
from checkpoint.restoring.request import Request


class Fate(enum.Enum):
    RESTORED = enum.auto()
    CAST = enum.auto()  # Entered under the path of a restored value that had another float type.
    CLEARED = enum.auto()  # Of a live slot: its variable had none when it was saved.
    SKIPPED = enum.auto()  # The live and the saved value do not fit each other.
    EXCLUDED = enum.auto()  # The caller or an adapter left it out on purpose.
    MISSING = enum.auto()  # Of a live value: the file has nothing for it.
    # Of a saved value that nothing has taken. It waits if its holder is a `Checkpoint` or a
    # `Trackable`, which may get it later or, as in TensorFlow, never. Otherwise it is unused.
    WAITING = enum.auto()
    UNUSED = enum.auto()


class Remark(enum.Enum):
    """What a user should hear of although it is no value's fate."""

    TIED = enum.auto()  # The file has separate values for one live object.
    EMPTY_CONTAINER = enum.auto()  # It holds no value, and the file does not say what type it has.


_NOT_TAKEN = (Fate.WAITING, Fate.UNUSED)
_LEFT_IN_THE_FILE = (*_NOT_TAKEN, Fate.SKIPPED)


class SavedSide:
    """The half of a `Ledger` that is about saved values. It keeps no object and no data alive."""

    def __init__(self, path: str, graph: SavedGraph, saved: dict[int | str, Fate]) -> None:
        self.path, self.graph, self.saved = path, graph, saved

    def saved_paths(self, *fates: Fate) -> list[str]:
        """Return the paths of the saved values with these fates, in the order of the file."""
        entered = [key for key, fate in self.saved.items() if fate in fates]
        nodes = {key for key in entered if isinstance(key, int)}
        if Fate.WAITING in fates:
            nodes |= (self.graph.attributes.keys() | self.graph.savers.keys()) - self.saved.keys()
        return [*map(self.graph.path, sorted(nodes)), *(k for k in entered if isinstance(k, str))]

    def not_taken(self) -> list[str]:
        return self.saved_paths(*_NOT_TAKEN)

    def is_partial(self) -> bool:
        """Tell whether the file has values that are not in memory and were not excluded."""
        entered, graph = self.saved.keys(), self.graph
        has_all = entered >= graph.attributes.keys() and entered >= graph.savers.keys()
        fates = list(self.saved.values())
        if has_all and fates.count(Fate.RESTORED) == len(fates):  # It is much the quickest test.
            return False
        return not has_all or any(fate in fates for fate in _LEFT_IN_THE_FILE)

    def only_in_the_file(self) -> list[str]:
        paths = self.saved_paths(*_LEFT_IN_THE_FILE)
        return [path for path in paths if path != keys.SAVE_COUNTER]


class Ledger(SavedSide):
    """It outlives the open files, so it keeps only their index.

    A value is entered under its pair or its node if it has one, and otherwise under its path. A
    live value without an entry is missing, and a saved one without an entry waits.
    """

    def __init__(
        self,
        path: str,
        request: Request,
        graph: SavedGraph,
        unedited: SavedGraph,
        infos: Mapping[str, TensorInfo],
    ) -> None:
        super().__init__(path, graph, {})
        self.request, self.infos = request, infos
        self.unedited = unedited  # The graph before the recipe and the renames.
        self.stored = unedited.attributes  # The keys of each of its nodes, also if left out.
        # By key, the values that each rank had its own of, if none of them is this process's.
        self.undecided: Mapping[str, Copies] = {}
        self.of_other_ranks: set[str] = set()  # The live paths that are missing for that reason.
        self.earlier: Ledger | None = None  # Only a draft has one.
        self.live: dict[Pair | str, Fate] = {}
        # Why each pair does not fit. It is "" for a slot that is skipped along with its variable.
        self.reasons: dict[Pair, str] = {}
        self.pairs: list[Pair] = []  # All that were matched, with or without a value.
        self.waiting: Mapping[Pair, Awaited] = {}
        # The objects that took all beneath them at once, each with the saved values that it took.
        self.whole: dict[Pair, Collection[int]] = {}
        # The items of each remark. A text in its place is an adapter's reason.
        self.remarks: dict[Remark | str, list[str]] = collections.defaultdict(list)
        self.may_lack_values = False  # While it is false, no walk is needed to find the missing.
        self.awaits_reports = False  # Some object will say what it took only once it has loaded.
        self.reports = 0  # How many objects have said that they lacked or left values.

    def draft(self) -> Ledger:
        """Return an empty ledger for a child that is attached later. `commit` adds it to this."""
        draft = Ledger(self.path, self.request, self.graph, self.unedited, self.infos)
        draft.earlier, draft.stored, draft.undecided = self, self.stored, self.undecided
        return draft

    def commit(self) -> None:
        assert self.earlier is not None
        self.earlier.live |= self.live
        self.earlier.saved |= self.saved
        self.earlier.reasons |= self.reasons
        self.earlier.pairs += self.pairs
        self.earlier.whole |= self.whole

    def stored_key(self, node: int) -> str | None:
        """Return the key that a node's tensor has in the file, whatever the caller has asked."""
        return self.stored.get(node, {}).get(keys.VARIABLE_VALUE)

    def saved_side(self) -> SavedSide:
        """Return a view that stays current."""
        return SavedSide(self.path, self.graph, self.saved)

    def enter(self, fate: Fate, pairs: Collection[Pair]) -> None:
        """Give the live and the saved value of each pair one fate."""
        self.live.update(zip(pairs, itertools.repeat(fate)))
        self.saved.update(zip([pair.node for pair in pairs], itertools.repeat(fate)))

    def enter_live(self, fate: Fate, paths: Iterable[str]) -> None:
        self.live.update(dict.fromkeys(paths, fate))

    def enter_saved(self, fate: Fate, values: Iterable[int | str]) -> None:
        self.saved.update(dict.fromkeys(values, fate))

    def enter_whole(
        self,
        pair: Pair,
        nodes: Collection[int] = (),
        missing: Sequence[str] = (),
        unused: Sequence[str] = (),
    ) -> None:
        """Note that an object took `nodes` at once, and the paths in it that it lacked or left."""
        self.whole[pair] = nodes
        self.enter_saved(Fate.RESTORED, (n for n in nodes if self.saved.get(n) is not Fate.SKIPPED))
        if missing or unused:
            self.reports += 1
            self.may_lack_values |= bool(missing)
            start = self.graph.path(pair.node)
            for path in missing:  # One that was excluded stays so.
                self.live.setdefault(keys.join_path(pair.path, path), Fate.MISSING)
            self.enter_saved(Fate.UNUSED, (keys.join_path(start, path) for path in unused))

    def pairs_with(self, *fates: Fate) -> Iterator[Pair]:
        return (k for k, fate in self.live.items() if fate in fates and isinstance(k, Pair))

    def live_paths(self, fate: Fate) -> list[str]:
        entries = (key for key, each in self.live.items() if each is fate)
        paths = (key if isinstance(key, str) else key.path for key in entries)
        return list(dict.fromkeys(paths))

    def fate_of(self, node: int) -> Fate:
        fate = self.saved.get(node)
        return fate or (self.earlier.fate_of(node) if self.earlier else Fate.WAITING)

    def is_taken(self, node: int) -> bool:
        """Tell whether a saved value has met a live one, or was excluded."""
        return self.fate_of(node) not in _NOT_TAKEN

    def missing(self, walk: Walk, base: str = "") -> dict[str, int | None]:
        """Return the missing values among the objects in `walk`: path -> node, if it is one.

        This takes a walk because objects that were attached after the restore count too. `base` is
        the path of the walk's root.
        """
        return self._without_entry(walk, base) | dict.fromkeys(self.live_paths(Fate.MISSING))

    def _without_entry(self, walk: Walk, base: str) -> dict[str, int]:
        pairs = list(self.pairs_with(Fate.RESTORED, Fate.SKIPPED, Fate.EXCLUDED))
        objects = {id(pair.obj) for pair in pairs if pair.obj is not None}
        nodes = [n for n in value_nodes(walk) if _identity(walk, n) not in objects]
        if self.request.options.experimental_skip_slot_variables:
            nodes = [node for node in nodes if node < walk.first_slot]
        nodes = [node for node in nodes if not _is_array_of_a_python_state(walk, node)]
        nodes = [node for node in nodes if not _is_changed_plain_data(walk, node)]
        if not nodes:
            return {}
        # An object that is replaced rather than filled is known by its path.
        places = {
            pair.path
            for pair in pairs
            if pair.obj is None or pair.adapter.immutable or not pair.adapter.has_identity
        }
        # So is all that lies beneath an object that took its values at once.
        beneath = _beneath(walk, {pair.path for pair in self.whole}, base) if self.whole else set()
        found = {keys.join_path(base, walk.path(n)): n for n in nodes if n not in beneath}
        entered = collections.ChainMap(self.live, self.earlier.live if self.earlier else {})
        return {path: n for path, n in found.items() if path not in places and path not in entered}


def _identity(walk: Walk, node: int) -> int | None:
    adapter = walk.adapters[node]
    if adapter.has_identity:
        return id(walk.objects[node])
    return None if adapter.stands_for is None else id(adapter.stands_for)


def _is_array_of_a_python_state(walk: Walk, node: int) -> bool:
    """Such an array is never missing, because `deserialize` has the last word on it."""
    holder, adapter = walk.parents[node], walk.adapters[node]
    while holder > 0 and walk.adapters[holder].is_container:
        holder = walk.parents[holder]
    is_held = holder >= 0 and walk.adapters[holder].value_kind is Kind.PYTHON_STATE
    return is_held and adapter.value_kind is Kind.TENSOR and not adapter.is_trackable


def _is_changed_plain_data(walk: Walk, node: int) -> bool:
    """It is never missing either, because a save that lacks it is from before the change."""
    holder = walk.parents[node]
    if not walk.adapters[node].is_plain or holder < 0 or is_handed(walk.adapters[holder]):
        return False
    return walk.names[node] in walk.lister.changed.get(id(walk.objects[holder]), ())


def _beneath(walk: Walk, paths: set[str], base: str) -> set[int]:
    """Return the nodes at `paths` and under them, but no `Trackable`, which restores itself."""
    endings = {path.rpartition("/")[2] for path in paths}
    found: set[int] = set()
    for node, (parent, name) in enumerate(zip(walk.parents, walk.names, strict=True)):
        may_be_one = not node or name.rpartition("/")[2] in endings
        is_inside = parent in found or (
            may_be_one and keys.join_path(base, walk.path(node)) in paths
        )
        if is_inside and not walk.adapters[node].is_trackable:
            found.add(node)
    return found
