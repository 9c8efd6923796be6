"""Reading the ledger for what makes a restore fail, and for what it warns of."""

from __future__ import annotations

from collections.abc import Callable

from checkpoint.errors import MismatchError, warn
from checkpoint.graph import keys
from checkpoint.graph.live.node_values import value_nodes
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matching.pairs import Pair
from checkpoint.graph.saved.saved_graph import NOWHERE
from checkpoint.opening.rank_view import HOW_TO_PICK
from checkpoint.restoring.hints import grouped, suggest_rename
from checkpoint.restoring.ledger import Fate, Ledger, Remark
from checkpoint.support.phrases import bullets, some_of

_WHERE_ALL_ARE = ', which check(path, on_mismatch="skip").skipped lists'
_MAX_PROPOSAL = 600  # Characters. Half of a rename is of no use, so a longer one is not shown.


class Review:
    """Raises what the caller asked to be an error, and words the rest as warnings."""

    def __init__(self, ledger: Ledger, walk: Callable[[], Walk]) -> None:
        """`walk` gives the live objects that were matched. It is called only when needed."""
        self._ledger, self._walk = ledger, walk
        self._is_first = True
        self._reports_judged: int | None = None
        self._gaps: list[str] = []
        self._said: set[str] = set()

    def judge(self, has_loaded: bool = False) -> None:
        """Raise unless the restore may go on. Call this after each step that writes to the ledger.

        Objects that load themselves say what they lack only when they have loaded.
        """
        ledger = self._ledger
        if self._is_first:
            self._is_first = False
            _check_fit(ledger)
            _check_something_matched(ledger, self._walk)
        is_complete = has_loaded or not ledger.awaits_reports
        if is_complete and self._reports_judged != ledger.reports:
            self._reports_judged = ledger.reports
            self._gaps = _missing_warnings(ledger, self._walk) + _unused_warnings(ledger)

    def warn(self) -> None:
        """Give the warnings that have not been given yet."""
        for warning in _remark_warnings(self._ledger) + self._gaps:
            if warning not in self._said:
                self._said.add(warning)
                warn(warning)


def _check_fit(ledger: Ledger) -> None:
    misfits = {} if ledger.request.on_mismatch == "skip" else dict(ledger.reasons)
    if not ledger.graph.dialect.has_objects:
        misfits |= _name_clashes(ledger)
    in_order = sorted(misfits, key=lambda pair: pair.number)
    if lines := [f"{keys.shown(p.path)}: {misfits[p]}" for p in in_order if misfits[p]]:
        heading = f"{ledger.path} does not fit, so nothing was restored:"
        raise MismatchError(bullets(heading, lines, _WHERE_ALL_ARE))


def _name_clashes(ledger: Ledger) -> dict[Pair, str]:
    """Among named tensors, two variables that take the same one must be a mistake."""
    clashes, earlier = {}, ledger.earlier
    takers: dict[int, Pair] = {}
    for pair in ledger.pairs_with(Fate.RESTORED):
        if pair.node in ledger.graph.tied:
            continue
        first = takers.setdefault(pair.node, pair)
        if earlier and earlier.fate_of(pair.node) is Fate.RESTORED:
            first = next(
                (p for p in earlier.pairs_with(Fate.RESTORED) if p.node == pair.node), first
            )
        if first is not pair:
            clashes[pair] = (
                f"it has the same name as {first.path}, and this checkpoint is matched by name"
            )
    return clashes


def _check_something_matched(ledger: Ledger, get_walk: Callable[[], Walk]) -> None:
    graph = ledger.graph
    counter = graph.save_counter()
    met = ledger.pairs_with(Fate.RESTORED, Fate.SKIPPED)
    if ledger.earlier or any(pair.node != counter for pair in met):
        return
    walk = get_walk()
    saved = [graph.path(node) for node in graph.value_nodes() if node != counter]
    paths = {node: walk.path(node) for node in value_nodes(walk)}
    values = [node for node in paths if paths[node] != keys.SAVE_COUNTER]
    if not saved or _is_not_built_yet(ledger, walk, values):
        return
    children = [name for name, _ in walk.edges[0] if name != keys.SAVE_COUNTER]
    live = grouped([paths[node] for node in values], ()) or children
    raise MismatchError(
        f"nothing in {ledger.path} matches the live objects: the checkpoint has "
        f"{some_of(grouped(saved, ()))}, but the live objects have {some_of(live)}."
        + _of_other_ranks(ledger)
        + _hint(ledger, walk, has_status=False)
    )


def _is_not_built_yet(ledger: Ledger, walk: Walk, values: list[int]) -> bool:
    """Tell whether saved values wait for an object that has no values of its own so far."""
    built = set()
    for node in values:
        while node >= 0 and node not in built:
            built.add(node)
            node = walk.parents[node]
    root_is_empty = all(name == keys.SAVE_COUNTER for name, _ in walk.edges[0])
    for pair, awaited in ledger.waiting.items():
        if awaited.takes_any_name:
            return not values
        is_empty = walk.ids.get(id(pair.obj), 0) not in built and (pair.parent or root_is_empty)
        if is_empty and awaited.edges.keys() - {keys.SAVE_COUNTER}:
            return True
    return False


def _missing_warnings(ledger: Ledger, get_walk: Callable[[], Walk]) -> list[str]:
    """Describe the live values that get nothing, or raise if the caller asked for that."""
    if ledger.request.on_missing == "ignore" or not ledger.may_lack_values:
        return []
    walk, top = get_walk(), ledger.pairs[0]
    missing = ledger.missing(walk, top.path)
    missing.pop(keys.SAVE_COUNTER, None)
    if not missing:
        return []
    met = [pair.path for pair in ledger.pairs_with(Fate.RESTORED, Fate.SKIPPED)]
    met += ledger.saved_paths(Fate.RESTORED) if ledger.whole else ()  # These need have no pairs.
    groups = grouped(list(missing), met if top.is_root else missing)
    problem = f"{ledger.path} has no value for {some_of(groups)}"
    hint = _hint(ledger, walk, has_status=True) if top.is_root else ""
    hint = _of_other_ranks(ledger) + hint
    if ledger.request.on_missing == "raise":
        raise MismatchError(f"{problem}, so nothing was restored.{hint}")
    return [f"{problem}; the live values stay as they are.{hint}"]


def _unused_warnings(ledger: Ledger) -> list[str]:
    """Describe the saved values that can never be used, or raise if the caller asked for that."""
    if ledger.request.on_unused == "ignore":
        return []
    paths = ledger.saved_paths(Fate.UNUSED) + ledger.remarks.get(Remark.EMPTY_CONTAINER, [])
    if not paths:
        return []
    graph = ledger.graph
    groups = grouped(paths, (graph.path(p.node) for p in ledger.pairs if p.node != NOWHERE))
    problem = f"{ledger.path} has {some_of(groups)}, for which the live objects have no place"
    if ledger.request.on_unused == "raise":
        raise MismatchError(f"{problem}, so nothing was restored")
    cause = ""
    if graph.dialect.is_untyped and any(map(_is_empty_container, ledger.pairs)):
        cause = ". The file does not record types, so it cannot fill an empty list or dict"
    return [f"{problem}{cause}. If that is meant, exclude it or pass on_unused='ignore'"]


def _is_empty_container(pair: Pair) -> bool:
    return isinstance(pair.obj, list | dict) and not pair.obj


def _remark_warnings(ledger: Ledger) -> list[str]:
    warnings, remarks = [], ledger.remarks
    if tied := remarks.get(Remark.TIED):
        warnings.append(
            f"{ledger.path} has separate values for one live object, which got the first of: "
            f"{some_of(tied, 3)}"
        )
    if ledger.request.on_missing != "ignore":  # The others are about live state that no file has.
        warnings += (f"{some_of(each)}: {why}" for why, each in remarks.items() if type(why) is str)
    return warnings


def _of_other_ranks(ledger: Ledger) -> str:
    paths = sorted(ledger.of_other_ranks)
    return f" Only other ranks saved {some_of(paths)}, each its own. {HOW_TO_PICK}." * bool(paths)


def _hint(ledger: Ledger, walk: Walk, has_status: bool) -> str:
    proposal = suggest_rename(ledger, walk)
    if len(repr(proposal)) > _MAX_PROPOSAL:
        return " If the names have changed, see status.suggested_rename" if has_status else ""
    return f" If the names have changed, try rename={proposal}" if proposal else ""
