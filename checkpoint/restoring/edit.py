"""Step 2 of a restore: the changes to the saved graph. The later steps only read it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from checkpoint.catalog.catalog import Catalog
from checkpoint.formats.source import Source
from checkpoint.graph import positions
from checkpoint.graph.dotted_names import align_root
from checkpoint.graph.live.children import Child, Lister
from checkpoint.graph.live.node_values import value_nodes
from checkpoint.graph.live.view import LiveGraph
from checkpoint.graph.live.walk import Walk
from checkpoint.graph.matching.pairs import Pair
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.graph.saved.selection import Selection
from checkpoint.opening.rank_view import for_this_rank, undecided_in
from checkpoint.restoring.ledger import Fate, Ledger
from checkpoint.restoring.request import Request

IsExcluded = Callable[[Pair], bool]


class Edited(NamedTuple):
    catalog: Catalog
    ledger: Ledger  # So far it has only what was excluded.
    is_excluded: IsExcluded | None


def edit(
    source: Source, owner: Any, root_name: str | None, live: LiveGraph, request: Request
) -> Edited:
    """Pick this rank's values, apply the recipe, the renames and the selection, and align names."""
    children = positions.top_children(owner, root_name, live.lister)
    rename = request.rename
    if request.recipe is None and not rename:
        rename = source.renames_for(_names_at_the_root(children, live.lister))
    source = for_this_rank(source, request.options)
    catalog = unedited = Catalog(source, source.graph(with_ties=True))
    if request.recipe is not None or rename:
        catalog = unedited.edited(
            request.recipe, rename, request.options, lambda: _by_path(live.walk())
        )
    positions.name_leaves(catalog.graph, children, live.lister, source.path)
    positions.name_arguments(catalog.graph, children, live.lister)
    ledger = Ledger(source.path, request, catalog.graph, unedited.graph, source.tensors)
    ledger.undecided = undecided_in(source)
    selection, is_excluded = Selection(request.include, request.exclude), None
    if selection or request.options.experimental_skip_slot_variables:
        is_excluded = _select(selection, ledger, live.walk())
    align_root(catalog.graph, owner, root_name, live.lister)
    return Edited(catalog, ledger, is_excluded)


def _names_at_the_root(children: list[Child], lister: Lister) -> Iterator[str]:
    for child in children:
        yield from [child[0]] if child[0] else (c[0] for c in positions.inside(child, lister))


def _by_path(walk: Walk) -> dict[str, Any]:
    return dict(zip(walk.paths()[: walk.first_slot], walk.objects, strict=False))


def _select(selection: Selection, ledger: Ledger, walk: Walk) -> IsExcluded:
    """Apply the selection to both sides. The saved graph forgets the values that are left out."""
    graph, live = ledger.graph, _as_graph(walk)
    saved_out, live_out = selection.left_out(graph, live) if selection else (set(), set())
    if ledger.request.options.experimental_skip_slot_variables:
        saved_out |= graph.slot_origins.keys()
        live_out |= set(range(walk.first_slot, len(walk.objects)))
    # Where tensors may be spare they all stay, because a selected variable may have the name of any
    # of them. The live side of the selection then decides what is restored.
    if not graph.dialect.may_have_spare_values:
        ledger.stored = dict(ledger.stored)
        graph.leave_out(saved_out)
        ledger.enter_saved(Fate.EXCLUDED, saved_out)
    values = sorted(live_out & live.attributes.keys())
    paths = dict.fromkeys(map(walk.path, values))
    ledger.enter_live(Fate.EXCLUDED, paths)
    objects = {id(walk.objects[node]) for node in values if walk.adapters[node].has_identity}

    def is_excluded(pair: Pair) -> bool:
        # Including only an optimizer restores its slots, although their variables are left out.
        if pair.variable and not selection.include and is_excluded(pair.variable):
            return True
        return id(pair.obj) in objects if pair.adapter.has_identity else pair.path in paths

    return is_excluded


def _as_graph(walk: Walk) -> SavedGraph:
    """Return the live objects as a graph that patterns can search."""
    graph = SavedGraph()
    graph.children = [dict(edges) for edges in walk.edges]
    graph.attributes = {node: {} for node in value_nodes(walk)}
    for node, obj in enumerate(walk.objects) if walk.lister.changed else ():
        changed = walk.lister.changed.get(id(obj), ())  # Even an empty container is a value then.
        graph.attributes |= {child: {} for name, child in walk.edges[node] if name in changed}
    graph.slots = walk.slots
    return graph
