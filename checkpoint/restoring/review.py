"""Judging a plan before it runs: what makes a restore fail, and what it warns of."""

from __future__ import annotations

from collections.abc import Callable

from checkpoint.errors import MismatchError
from checkpoint.formats.bundle.index import Entry
from checkpoint.graph import keys
from checkpoint.graph.live import plain_numbers
from checkpoint.graph.live.negotiation import Negotiator
from checkpoint.graph.live.node_values import value_nodes
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matching.pairs import Match, Pair
from checkpoint.graph.saved.saved_graph import NOWHERE
from checkpoint.restoring.hints import grouped, suggest_rename
from checkpoint.restoring.ledger import Outcome
from checkpoint.restoring.plan import RestorePlan
from checkpoint.restoring.report import Settled
from checkpoint.restoring.unused import leftovers
from checkpoint.support.phrases import bullets, some_of

_WHERE_ALL_ARE = ', which check(path, on_mismatch="skip").skipped lists'
_MAX_PROPOSAL = 600  # Characters. Half of a rename is of no use, so a longer one is not shown.


class Review:
    """Raises what the caller asked to be an error, and words the rest as warnings."""

    def __init__(
        self, outcome: Outcome, match: Match, plan: RestorePlan, walk: Callable[[], Walk]
    ) -> None:
        self._outcome, self._match, self._plan, self._walk = outcome, match, plan, walk
        self._said: list[str] = []

    def before_changes(self) -> list[str]:
        outcome, match, plan = self._outcome, self._match, self._plan
        _check_fit(outcome, plan)
        # If every live value is restored, and more than the save counter, no walk is needed.
        if match.pairs[0].is_root and (plan.incomplete or len(plan.restored) <= 1):
            _check_something_matched(outcome, match, plan, self._walk())
        self._said = tie_warnings(outcome, match) + _unrestorable_warnings(outcome, match)
        if outcome.request.dry_run or not plan.has_loaders:
            self._said += self._gaps()
        return self._said

    def after_hooks(self) -> list[str]:
        """Objects that load themselves have now said what they lack and what they left."""
        plan = self._plan
        if not (plan.has_loaders or any(each.missing or each.unused for each in plan.reports)):
            return []
        return [warning for warning in self._gaps() if warning not in self._said]

    def _gaps(self) -> list[str]:
        outcome, match, plan = self._outcome, self._match, self._plan
        may_lack = plan.incomplete or any(report.missing for report in plan.reports)
        warnings = _missing_warnings(outcome, match, plan, self._walk()) if may_lack else []
        return warnings + _unused_warnings(outcome, match, plan)


def _check_fit(outcome: Outcome, plan: RestorePlan) -> None:
    conflicts = {} if outcome.request.on_mismatch == "skip" else dict(plan.conflicts)
    if outcome.graph.values_have_one_taker:
        takers: dict[int, Pair] = {}
        for pair in plan.restored:
            first = outcome.takers.get(pair.node, takers.setdefault(pair.node, pair))
            if first is not pair and pair.node not in outcome.graph.tied:
                conflicts[pair] = (
                    f"it has the same name as {first.path}, and this checkpoint is matched by name"
                )
    in_order = sorted(conflicts, key=lambda pair: pair.number)
    if lines := [f"{keys.shown(p.path)}: {conflicts[p]}" for p in in_order if conflicts[p]]:
        heading = f"{outcome.path} does not fit, so nothing was restored:"
        raise MismatchError(bullets(heading, lines, _WHERE_ALL_ARE))


def _check_something_matched(outcome: Outcome, match: Match, plan: RestorePlan, walk: Walk) -> None:
    graph = outcome.graph
    counter = graph.children[graph.root].get(keys.SAVE_COUNTER)
    if any(pair.node != counter for pair in [*plan.restored, *plan.conflicts]):
        return
    saved = [graph.path(node) for node in graph.value_nodes() if node != counter]
    paths = {node: walk.path(node) for node in value_nodes(walk)}
    values = [node for node in paths if paths[node] != keys.SAVE_COUNTER]
    if not saved or _is_not_built_yet(match, walk, values):
        return
    children = [name for name, _ in walk.edges[0] if name != keys.SAVE_COUNTER]
    live = grouped([paths[node] for node in values], ()) or children
    raise MismatchError(
        f"nothing in {outcome.path} matches the live objects: the checkpoint has "
        f"{some_of(grouped(saved, ()))}, but the live objects have {some_of(live)}."
        + _hint(outcome, walk, Settled([], []))
    )


def _is_not_built_yet(match: Match, walk: Walk, values: list[int]) -> bool:
    """Tell whether saved values wait for an object that has no values of its own so far."""
    built = set()
    for node in values:
        while node >= 0 and node not in built:
            built.add(node)
            node = walk.parents[node]
    root_is_empty = all(name == keys.SAVE_COUNTER for name, _ in walk.edges[0])
    for pair, awaited in match.waiting.items():
        if awaited.takes_any_name:
            return not values
        is_empty = walk.ids.get(id(pair.obj), 0) not in built and (pair.parent or root_is_empty)
        if is_empty and awaited.edges.keys() - {keys.SAVE_COUNTER}:
            return True
    return False


def _missing_warnings(outcome: Outcome, match: Match, plan: RestorePlan, walk: Walk) -> list[str]:
    """Describe the values in `walk` that get nothing, or raise if the caller asked for that."""
    if outcome.request.on_missing == "ignore":
        return []
    settled, top = [*plan.restored, *plan.conflicts], match.pairs[0]
    missing = outcome.missing(walk, plan.settled(), top.path)
    missing.pop(keys.SAVE_COUNTER, None)
    if not missing:
        return []
    groups = grouped(list(missing), (pair.path for pair in settled) if top.is_root else missing)
    problem = f"{outcome.path} has no value for {some_of(groups)}"
    hint = _hint(outcome, walk, plan.settled()) if top.is_root else ""
    if other := [pair.path for pair in plan.of_another_base]:
        hint += (
            f" It was saved with trainable_only on another base model: {some_of(other, 3)} had "
            "other values then. Load the base model first"
        )
    if outcome.request.on_missing == "raise":
        raise MismatchError(f"{problem}, so nothing was restored.{hint}")
    return [f"{problem}; the live values stay as they are.{hint}"]


def _unused_warnings(outcome: Outcome, match: Match, plan: RestorePlan) -> list[str]:
    if outcome.request.on_unused == "ignore" or not (paths := leftovers(outcome, match, plan)):
        return []
    graph = outcome.graph
    groups = grouped(paths, (graph.path(p.node) for p in match.pairs if p.node != NOWHERE))
    problem = f"{outcome.path} has {some_of(groups)}, for which the live objects have no place"
    if outcome.request.on_unused == "raise":
        raise MismatchError(f"{problem}, so nothing was restored")
    cause = ""
    if graph.has_objects and not graph.has_forms and any(map(_is_empty_container, match.pairs)):
        cause = ". The file does not record types, so it cannot fill an empty list or dict"
    return [f"{problem}{cause}. If that is meant, exclude it or pass on_unused='ignore'"]


def _is_empty_container(pair: Pair) -> bool:
    return isinstance(pair.obj, list | dict) and not pair.obj


def _unrestorable_warnings(outcome: Outcome, match: Match) -> list[str]:
    """Name the live state that is in no checkpoint."""
    if outcome.request.on_missing == "ignore":
        return []
    warnings, forms = [], outcome.graph.forms
    pairs = match.pairs if outcome.graph.has_forms or match.negotiated else ()
    if empty := [
        keys.join_path(pair.path, path)
        for pair in pairs
        if isinstance(pair.adapter, Negotiator)
        for path in pair.adapter.left_without_data(pair.obj)
    ]:
        warnings.append(
            f"{some_of(empty)}: still on the meta device, because buffers that are not persistent "
            "are not saved. Compute them again"
        )
    if changed := [
        f"{keys.join_path(pair.path, name)} (then {saved}, now {live})"
        for pair in pairs
        if (form := forms.get(pair.node)) and form.numbers
        for name, saved, live in plain_numbers.differences(pair.obj, form.numbers)
    ]:
        warnings.append(
            f"{outcome.path} does not restore {some_of(changed)}. {plain_numbers.ADVICE}"
        )
    return warnings


def _are_copies(outcome: Outcome, *nodes: int) -> bool:
    """Tell whether the index gives the nodes' tensors one checksum."""
    saved = (outcome.graph.attributes.get(node, {}).get(keys.VARIABLE_VALUE, "") for node in nodes)
    infos = list(map(outcome.infos.get, saved))
    marks = {(i.dtype, i.shape, i.crc) if isinstance(i, Entry) and i.crc else None for i in infos}
    return len(marks) == 1 and None not in marks


def tie_warnings(outcome: Outcome, match: Match) -> list[str]:
    graph = outcome.graph
    tied = [
        f"{pair.path} and {graph.path(node)}"
        for pair, node in match.tied
        if node in graph.attributes or graph.is_data(node)
        if not _are_copies(outcome, pair.node, node)
    ]
    if not tied:
        return []
    return [
        f"{outcome.path} has separate values for one live object, which got the first: "
        f"{some_of(tied, 3)}"
    ]


def _hint(outcome: Outcome, walk: Walk, settled: Settled) -> str:
    proposal = suggest_rename(outcome, walk, settled)
    if len(repr(proposal)) > _MAX_PROPOSAL:
        return " If the names have changed, see status.suggested_rename" if settled.pairs else ""
    return f" If the names have changed, try rename={proposal}" if proposal else ""
