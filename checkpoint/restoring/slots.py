"""The rules for an optimizer's slots: which fit their variable, and which a restore clears."""

from __future__ import annotations

import math
from collections.abc import Iterator

from checkpoint.errors import Misfit
from checkpoint.formats.source import Source, TensorInfo
from checkpoint.graph.matching.pairs import Match, Pair
from checkpoint.graph.saved.saved_graph import NOWHERE
from checkpoint.protocol.adapter import OptimizerAdapter, TensorAdapter
from checkpoint.restoring.edit import IsExcluded
from checkpoint.restoring.ledger import Fate, Ledger
from checkpoint.restoring.steps.casts import cast_of
from checkpoint.support.undo import Undo
from checkpoint.tensor import floats
from checkpoint.tensor.dtypes import DType


def plan_clearing(ledger: Ledger, match: Match, is_excluded: IsExcluded | None) -> Iterator[Undo]:
    """Yield what clears each live slot that its variable did not have when it was saved."""
    graph = ledger.graph
    # Names alone do not say that an optimizer was saved. One that is attached later keeps its own.
    if not match.incomplete or not graph.dialect.has_objects or ledger.earlier:
        return
    optimizers = [p for p in match.pairs if p.adapter.is_optimizer and p.node != NOWHERE]
    # Including only an optimizer restores its slots, although their variables are left out.
    fates = [Fate.RESTORED, *([Fate.EXCLUDED] if ledger.request.include else [])]
    variables = {id(pair.obj): pair for pair in ledger.pairs_with(*fates)} if optimizers else {}
    paired = {(id(p.variable.obj), p.name, p.parent) for p in match.pairs if p.variable}
    for optimizer in optimizers:
        adapter = optimizer.adapter
        assert isinstance(adapter, OptimizerAdapter)
        saved = {(node, name) for node, name, _ in ledger.unedited.slots.get(optimizer.node, ())}
        for obj, name, slot in adapter.slots(optimizer.obj):
            variable = variables.get(id(obj))
            if not variable or (id(obj), name, optimizer) in paired:
                continue
            pair = Pair(
                -1, slot, match.lister.slot_adapter(slot), NOWHERE, optimizer, name, variable
            )
            if (variable.node, name) in saved or (is_excluded and is_excluded(pair)):
                continue
            if clear := adapter.slot_clearer(optimizer.obj, obj, name):
                ledger.enter_live(Fate.CLEARED, [pair.path])
                yield clear


def check_shape(ledger: Ledger, variable: Pair, key: str, slot: TensorInfo) -> None:
    """Refuse a slot that was made for a variable of another shape, unless a recipe changed it."""
    then = ledger.infos.get(ledger.stored_key(variable.node) or "")
    if key in ledger.infos and then and isinstance(variable.adapter, TensorAdapter):
        now = variable.adapter.layout(variable.obj)[1]
        if now not in (None, then.shape) and math.prod(slot.shape) > 1:
            raise Misfit(
                f"expected a slot for a variable of {list(now or ())}, found one of "
                f"{list(slot.shape)} for a variable of {list(then.shape)}"
            )


def new_dtype(source: Source, ledger: Ledger, pair: Pair, saved: DType) -> DType:
    """Return the type of a slot that is made for a restore."""
    optimizer, variable = pair.parent, pair.variable
    assert optimizer and variable and isinstance(optimizer.adapter, OptimizerAdapter)
    key = ledger.graph.tensor_key(variable.node) or ledger.stored_key(variable.node)
    may_follow = saved.is_floating and not floats.is_quantized_float(saved)
    if key and may_follow and optimizer.adapter.follows_cast(optimizer.obj, pair.name):
        cast = isinstance(variable.adapter, TensorAdapter) and cast_of(source, variable, key)
        return cast[1] if cast else saved
    return saved
