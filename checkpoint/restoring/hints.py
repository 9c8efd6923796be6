"""Explaining a restore: paths grouped by subtree, and the `rename` that would match more."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from checkpoint.graph import keys
from checkpoint.graph.live.adapter import Adapter, Kind, OptimizerAdapter, TensorAdapter
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.pairs import Pair
from checkpoint.restoring.outcome import Outcome
from checkpoint.support.phrases import natural
from checkpoint.tensor import dtypes

_MAX_SUFFIX = 12  # Steps compared at the end of a path.

Steps = tuple[str, ...]


def _steps(path: str) -> Steps:
    return tuple(path.split("/")) if path else ()


def _owner(path: str) -> str:
    """A slot counts as part of its optimizer."""
    return path.rpartition(keys.OPTIMIZER_SLOT)[2].partition(keys.ATTRIBUTES)[0]


def _prefixes(paths: Iterable[str]) -> set[Steps]:
    found: set[Steps] = set()
    for steps in map(_steps, paths):
        while steps and steps not in found:
            found.add(steps)
            steps = steps[:-1]
    return found


def grouped(paths: Sequence[str], others: Iterable[str]) -> list[str]:
    """Describe `paths` by the largest subtrees that hold none of the `others`."""
    taken = _prefixes(map(_owner, others))
    groups = collections.defaultdict(list)
    for path in paths:
        steps = _steps(_owner(path))
        size = next((n for n in range(1, len(steps)) if steps[:n] not in taken), len(steps))
        groups[steps[:size]].append(path)
    return [
        keys.shown(members[0])
        if len(members) == 1
        else f"{'/'.join(steps)} ({len(members):,} values)"
        for steps, members in groups.items()
    ]


def suggest_rename(outcome: Outcome, walk: Walk, settled: list[Pair]) -> dict[str, str]:
    """Return a `rename` that would probably match more, the one that was given included."""
    if outcome.request.recipe is not None:
        return {}
    graph, taken = outcome.unedited, outcome.taken_nodes(settled)
    counter = graph.children[graph.root].get(keys.SAVE_COUNTER)
    values = [node for node in graph.value_nodes() if node != counter]
    unused = {graph.path(node): _saved_form(outcome, node) for node in values if node not in taken}
    missing = {
        path: _live_form(walk.objects[node], walk.adapters[node])
        for path, node in outcome.missing(walk, settled).items()
        if path != keys.SAVE_COUNTER
    }
    rules = _rules_for_values(unused, missing, (graph.path(n) for n in values if n in taken))
    rules |= _rules_for_empty_objects(outcome, walk, rules)
    return {**(outcome.request.rename or {}), **rules} if rules else {}


def _saved_form(outcome: Outcome, node: int) -> object:
    info = outcome.infos.get(outcome.unedited.attributes.get(node, {}).get(keys.VARIABLE_VALUE, ""))
    return info and (info.dtype.name, info.shape)


def _live_form(obj: Any, adapter: Adapter) -> object:
    if not isinstance(adapter, TensorAdapter):
        return None
    dtype, shape = adapter.layout(obj)
    return str(dtypes.find_dtype(dtype)), shape


def _rules_for_empty_objects(outcome: Outcome, walk: Walk, rules: dict[str, str]) -> dict[str, str]:
    """Pair children of the root that have no values yet: an optimizer, or an unbuilt model."""
    graph = outcome.unedited
    saved, live = graph.children[graph.root], dict(walk.edges[0])
    moved = {path.partition("/")[0] for path in [*rules, *(outcome.request.rename or ())]}
    moved |= {*live, "root", keys.SAVE_COUNTER}
    filled = {path.partition("/")[0] for path in rules.values()}
    filled |= {*outcome.graph.children[outcome.graph.root], "root"}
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
            and isinstance(walk.adapters[node], OptimizerAdapter) == optimizers
            and (optimizers or not walk.edges[node])
        ]
        if len(old) == len(new) == 1 and (optimizers or not rules):
            found[old[0]] = new[0]
    if "" in rules:  # When the root moves, what both roots have by one name must stay where it is.
        staying = saved.keys() & live.keys() - {keys.SAVE_COUNTER, rules[""]}
        found |= {name: name for name in staying}
    return found


def _rules_for_values(
    unused: Mapping[str, object], missing: Mapping[str, object], used: Iterable[str]
) -> dict[str, str]:
    """Guess renames from the saved `unused` to the live `missing` paths, each with its form.

    Values of one form whose paths end alike are paired, longest ending first. What is left of two
    such paths is a rule, as short as it can be without moving a saved path in `used`.
    """
    saved = {
        _steps(p): unused[p] for p in sorted(unused, key=natural) if keys.OPTIMIZER_SLOT not in p
    }
    live = {
        _steps(p): missing[p] for p in sorted(missing, key=natural) if keys.OPTIMIZER_SLOT not in p
    }
    fixed = _prefixes(used)
    fixed |= {()} if fixed else set()
    votes: collections.Counter[tuple[Steps, Steps]] = collections.Counter()
    for size in range(min(max(map(len, live), default=0), _MAX_SUFFIX), -1, -1):
        theirs, ours = _by_ending(saved, size), _by_ending(live, size)
        for ending, targets in ours.items():
            sources = theirs.get(ending, [])
            if len(sources) != len(targets):
                continue
            for source, target in zip(sources, targets, strict=True):
                del saved[source], live[target]
                pairs = zip(reversed(source), reversed(target), strict=False)
                common = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
                while common and source[: len(source) - common] in fixed:
                    common -= 1
                votes[source[: len(source) - common], target[: len(target) - common]] += 1
    rules: dict[Steps, Steps] = {}
    targets_taken = set()
    for (source, target), _ in votes.most_common():
        if source not in rules and target not in targets_taken and source != target:
            rules[source] = target
            targets_taken.add(target)
    return {"/".join(source): "/".join(target) for source, target in sorted(rules.items())}


def _by_ending(forms: Mapping[Steps, object], size: int) -> dict[object, list[Steps]]:
    groups: dict[object, list[Steps]] = collections.defaultdict(list)
    for steps, form in forms.items():
        if len(steps) >= size:
            groups[steps[len(steps) - size :], form].append(steps)
    return groups
