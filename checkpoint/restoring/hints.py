"""Explaining a restore: paths grouped by subtree, and the `rename` that would match more."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from checkpoint.graph import keys
from checkpoint.graph.live.walk import Walk
from checkpoint.protocol.adapter import Adapter, Kind, TensorAdapter
from checkpoint.restoring.ledger import Ledger
from checkpoint.tensor import dtypes
from trackable.base import Trackable

_MAX_SUFFIX = 12  # Steps compared at the end of a path.

_OLD_WEIGHT_NORM = re.compile(r"\b(weight\w*)_([gv])$")

Steps = tuple[str, ...]
Layouts = dict[Steps, object]  # The dtype and shape at each path.


def _steps(path: str) -> Steps:
    return tuple(path.split("/")) if path else ()


def _finest_steps(path: str) -> Steps:
    """A state dict's dots separate steps too, and the two ways to store a weight norm are one."""
    return _steps(_OLD_WEIGHT_NORM.sub(_as_parametrization, path.replace(".", "/")))


def _as_parametrization(match: re.Match[str]) -> str:
    return f"parametrizations/{match[1]}/original{'gv'.index(match[2])}"


def _owner(path: str) -> str:
    """A slot counts as part of its optimizer."""
    return path.rpartition(keys.OPTIMIZER_SLOT)[2].partition(keys.ATTRIBUTES)[0]


class _Prefixes:
    """The beginnings of some paths. They are kept as a tree, since a deep path has many."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._tree: dict[str, Any] = {}
        for path in paths:
            at = self._tree
            for step in _steps(path):
                at = at.setdefault(step, {})

    def __bool__(self) -> bool:
        return bool(self._tree)

    def shared_with(self, steps: Steps) -> int:
        """Return the length of the longest one that `steps` begins with."""
        at = self._tree
        for count, step in enumerate(steps):
            if step not in at:
                return count
            at = at[step]
        return len(steps)


def grouped(paths: Sequence[str], others: Iterable[str]) -> list[str]:
    """Describe `paths` by the largest subtrees that hold none of the `others`."""
    taken = _Prefixes(map(_owner, others if paths else ()))
    groups = collections.defaultdict(list)
    for path in paths:
        steps = _steps(_owner(path))
        groups[steps[: taken.shared_with(steps) + 1]].append(path)
    return [
        keys.shown(members[0])
        if len(members) == 1
        else f"{'/'.join(steps)} ({len(members):,} values)"
        for steps, members in groups.items()
    ]


def suggest_rename(ledger: Ledger, walk: Walk) -> dict[str, str]:
    """Return a `rename` that would match more, the one that was given included, or none."""
    if ledger.request.recipe is not None:
        return {}
    graph = ledger.unedited
    counter = graph.save_counter()
    values = [node for node in graph.value_nodes() if node != counter]
    taken = set(filter(ledger.is_taken, values))
    unused = {graph.path(node): _saved_layout(ledger, node) for node in values if node not in taken}
    missing = {
        path: _live_layout(walk.objects[node], walk.adapters[node])
        for path, node in ledger.missing(walk).items()
        if path != keys.SAVE_COUNTER and node is not None
    }
    rules = _rules_for_values(unused, missing, (graph.path(n) for n in values if n in taken))
    rules |= _rules_for_empty_objects(ledger, walk, rules)
    return {**(ledger.request.rename or {}), **rules} if rules else {}


def _saved_layout(ledger: Ledger, node: int) -> object:
    info = ledger.infos.get(ledger.unedited.tensor_key(node) or "")
    return info and (info.dtype.name, info.shape)


def _live_layout(obj: Any, adapter: Adapter) -> object:
    if not isinstance(adapter, TensorAdapter):
        return None
    dtype, shape = adapter.layout(obj)
    return str(dtypes.find_dtype(dtype)), shape


def _rules_for_empty_objects(ledger: Ledger, walk: Walk, rules: dict[str, str]) -> dict[str, str]:
    """Pair children of the root that have no values yet: an optimizer, or an unbuilt model."""
    graph = ledger.unedited
    saved, live = graph.children[graph.root], dict(walk.edges[0])
    moved = {path.partition("/")[0] for path in [*rules, *(ledger.request.rename or ())]}
    moved |= {*live, "root", keys.SAVE_COUNTER}
    filled = {path.partition("/")[0] for path in rules.values()}
    filled |= {*ledger.graph.children[ledger.graph.root], "root"}
    found = {}
    for optimizers in True, False:
        old = [
            name
            for name, node in saved.items()
            if name not in moved and graph.has_values[node] and (node in graph.slots) == optimizers
        ]
        new = [
            name
            for name, node in live.items()
            if name not in filled
            and walk.adapters[node].value_kind is Kind.NONE
            and walk.adapters[node].is_optimizer == optimizers
            and (optimizers or _is_unbuilt(walk, node))
        ]
        # An object without values gives no evidence, so no other may be a candidate.
        rivals = [
            name
            for name, node in saved.items()
            if graph.has_values[node]
            and (node in graph.slots) == optimizers
            and (optimizers or graph.children[node])
        ]
        if len(new) == 1 and len(old) == 1 and old == rivals and (optimizers or not rules):
            found[old[0]] = new[0]
    if "" in rules:  # When the root moves, what both roots have by one name must stay where it is.
        staying = saved.keys() & live.keys() - {keys.SAVE_COUNTER, rules[""]}
        found |= {name: name for name in staying}
    return found


def _is_unbuilt(walk: Walk, node: int) -> bool:
    return isinstance(walk.objects[node], Trackable) and not walk.edges[node]


def _rules_for_values(
    unused: Mapping[str, object], missing: Mapping[str, object], used: Iterable[str]
) -> dict[str, str]:
    """Find renames from the saved `unused` to the live `missing` paths, each with its layout.

    Two values are paired if no others have their layout and the ending of their paths. What is left
    of the two paths is a rule, as short as it can be without moving a saved path in `used`. A rule
    stands if it matches most of the values on both of its sides.
    """
    saved_paths, live_paths = (
        {_finest_steps(path): path for path in paths if keys.OPTIMIZER_SLOT not in path}
        for paths in (unused, missing)
    )
    saved = {steps: unused[path] for steps, path in saved_paths.items()}
    live = {steps: missing[path] for steps, path in live_paths.items()}
    fixed = _Prefixes(path.replace(".", "/") for path in used)
    respelled = {}
    candidates: dict[tuple[Steps, Steps], None] = {}
    for source, target in _unique_pairs(dict(saved), dict(live)):
        old, new = saved_paths[source], live_paths[target]
        if bool(_OLD_WEIGHT_NORM.search(old)) != bool(_OLD_WEIGHT_NORM.search(new)):
            respelled[old.replace(".", "/")] = new
        pairs = zip(reversed(source), reversed(target), strict=False)
        common = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if fixed:
            common = max(min(common, len(source) - fixed.shared_with(source) - 1), 0)
        candidates[source[: len(source) - common], target[: len(target) - common]] = None
    theirs = _beneath(saved, {source for source, _ in candidates})
    ours = _beneath(live, {target for _, target in candidates})
    rules = [
        (source, target)
        for source, target in candidates
        if source != target and _mostly_alike(theirs[source], ours[target])
    ]
    sources = collections.Counter(source for source, _ in rules)
    targets = collections.Counter(target for _, target in rules)
    moves = {"/".join(s): "/".join(t) for s, t in sorted(rules) if sources[s] == targets[t] == 1}
    return moves | respelled


def _unique_pairs(saved: Layouts, live: Layouts) -> Iterator[tuple[Steps, Steps]]:
    """Pair paths by their longest endings first, and remove them from the two dicts."""
    for size in range(min(max(map(len, live), default=0), _MAX_SUFFIX), 0, -1):
        theirs = _by_ending(saved, size)
        for ending, targets in _by_ending(live, size).items():
            sources = theirs.get(ending, [])
            if len(sources) == len(targets) == 1:
                del saved[sources[0]], live[targets[0]]
                yield sources[0], targets[0]


def _by_ending(layouts: Layouts, size: int) -> dict[object, list[Steps]]:
    groups: dict[object, list[Steps]] = collections.defaultdict(list)
    for steps, layout in layouts.items():
        # A position in a list says nothing of what a value is.
        if len(steps) >= size and not all(step.isdigit() for step in steps[-size:]):
            groups[steps[-size:], layout].append(steps)
    return groups


def _beneath(layouts: Layouts, prefixes: set[Steps]) -> dict[Steps, Layouts]:
    """Return the layouts under each prefix, by their paths from there."""
    found: dict[Steps, Layouts] = {prefix: {} for prefix in prefixes}
    sizes = set(map(len, prefixes))
    for steps, layout in layouts.items():
        for size in sizes:
            if size <= len(steps) and steps[:size] in found:
                found[steps[:size]][steps[size:]] = layout
    return found


def _mostly_alike(saved: Layouts, live: Layouts) -> bool:
    if 2 * min(len(saved), len(live)) <= max(len(saved), len(live)):
        return False
    alike = sum(steps in saved and saved[steps] == layout for steps, layout in live.items())
    return 2 * alike > max(len(saved), len(live))
