"""Step 4 of a restore: what each matched object needs and whether it fits, from the index alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from checkpoint.catalog.catalog import Catalog
from checkpoint.catalog.stored_values import Attributes, describe_saved, expect, info_of, key_of
from checkpoint.errors import CheckpointError, Misfit, MismatchError
from checkpoint.graph import keys
from checkpoint.graph.live import builtin
from checkpoint.graph.live.registered_savers import SAVERS, registered_saver_of
from checkpoint.graph.matching.pairs import Match, Pair
from checkpoint.graph.saved.saved_graph import NOWHERE
from checkpoint.protocol.adapter import Adapter, Kind, OptimizerAdapter, StateAdapter, TensorAdapter
from checkpoint.restoring import slots
from checkpoint.restoring.edit import IsExcluded
from checkpoint.restoring.ledger import Fate, Ledger
from checkpoint.restoring.other_ranks import set_aside
from checkpoint.restoring.remarks import enter_remarks
from checkpoint.restoring.replacements import is_leaf_of_a_pytree
from checkpoint.restoring.steps import hooks, loaders, states
from checkpoint.restoring.steps.casts import Casts
from checkpoint.restoring.steps.python_states import StateRestorer, is_bare_tensor, state_holding
from checkpoint.restoring.steps.step import Step
from checkpoint.restoring.steps.tensors import NEW_ARRAY, tensor_step
from checkpoint.restoring.unused import enter_unused
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Read
from checkpoint.values import document
from trackable.variable import memory_of

if TYPE_CHECKING:
    from checkpoint.catalog.computed_source import Computed


@attrs.define
class RestorePlan:
    """The work that is to be done. What will become of each value is in the ledger."""

    direct: list[Read] = attrs.Factory(list)  # Reads straight into live memory.
    views: list[Read] = attrs.Factory(list)  # Those of them that are checked for overlap.
    filled: list[Pair] = attrs.Factory(list)  # The objects whose adapters hear of such a read.
    steps: list[Step] = attrs.Factory(list)
    slots: list[Pair] = attrs.Factory(list)  # They are handed to their optimizers at the end.
    checked: list[Read] = attrs.Factory(list)  # Tensors to verify although no step reads them.
    computed_casts: list[Read] = attrs.Factory(list)  # Checks of the tensors that a recipe casts.
    clearings: list[Callable[[], object]] = attrs.Factory(list)  # Each clears a slot at the end.


def plan_restore(
    catalog: Catalog, match: Match, ledger: Ledger, is_excluded: IsExcluded | None
) -> RestorePlan:
    """Enter each pair's fate in the ledger. This changes no live object and reads no tensor."""
    ledger.pairs, ledger.waiting = list(match.pairs), match.waiting
    ledger.may_lack_values = match.incomplete or is_excluded is not None
    excluded = dict.fromkeys(filter(is_excluded, match.pairs)) if is_excluded else {}
    excluded |= dict.fromkeys(
        _unchanged_base(ledger, (p for p in match.pairs if p not in excluded))
    )
    ledger.enter(Fate.EXCLUDED, excluded)
    ledger.enter_live(Fate.EXCLUDED, [*(pair.path for pair in excluded), *match.optional])
    ledger.enter_saved(Fate.EXCLUDED, match.ignored)

    chosen = [pair for pair in match.pairs if pair not in excluded] if excluded else match.pairs
    pairs = set_aside(ledger, chosen)
    planner = _Planner(catalog, match, ledger)
    if catalog.recipe:
        planner.settle_recipe(pairs, catalog.recipe)
    for loader, beneath in loaders.loaders_among(
        match.pairs if match.has_own_rules else ()
    ).items():
        planner.add_loader(loader, beneath)
    planner.add_first_values(pair for pair in match.first_values if pair not in excluded)
    planner.add_all(pairs)
    plan = planner.finish()
    plan.clearings += slots.plan_clearing(ledger, match, is_excluded)

    enter_unused(ledger)
    enter_remarks(ledger, match)
    return plan


def _unchanged_base(ledger: Ledger, pairs: Iterable[Pair]) -> list[Pair]:
    """Of those that `trainable_only` left out, return which have the values that they had then."""
    saved = {node: form.frozen for node, form in ledger.graph.forms.items() if form.frozen}
    if not saved:
        return []
    from checkpoint.graph.live.frozen import frozen_digests

    pairs = [pair for pair in pairs if pair.node in saved]
    live = frozen_digests(((pair.path, pair.obj, pair.adapter) for pair in pairs), Workers())
    unchanged = []
    for pair, digest in zip(pairs, live, strict=True):
        if digest == saved[pair.node]:
            unchanged.append(pair)
        else:
            ledger.reasons[pair] = (
                "trainable_only left it out, and it had other values. Load the base model first"
            )
    return unchanged


class _Planner:
    def __init__(self, catalog: Catalog, match: Match, ledger: Ledger) -> None:
        self._catalog, self._match, self._ledger = catalog, match, ledger
        self._source, self._graph = catalog.source, catalog.graph
        self._plan = RestorePlan()
        self._restored: list[Pair] = []  # They are entered together, which is faster.
        self._savers: dict[str, dict[str, Pair]] = {}  # Saver -> saved object name -> pair.
        self._states: dict[Pair, StateRestorer] = {}
        self._loaded: set[Pair] = set()  # Those that get their values from a loader's step.
        self._casts = Casts(catalog.source, ledger)

    def finish(self) -> RestorePlan:
        plan, source, ledger = self._plan, self._source, self._ledger
        ledger.enter(Fate.RESTORED, self._restored)
        ledger.enter(Fate.SKIPPED, ledger.reasons)
        if refused := self._casts.finish():
            plan.steps = [step for step in plan.steps if step.pair not in refused]
        plan.steps += self._casts.range_checks()
        if self._catalog.recipe:
            self._finish_recipe(self._catalog.recipe)
        checked = []
        if ledger.request.verify_all and not ledger.earlier:
            read = {each.key for each in plan.direct} | {k for s in plan.steps for k, _ in s.reads}
            checked = [key for key in source.tensors if key not in read and key != keys.GRAPH_KEY]
        elif (
            self._savers
        ):  # We cannot know which keys a saver reads, so check all that no node has.
            named = {key for each in self._graph.attributes.values() for key in each.values()}
            checked = [key for key in source.tensors if key not in named]
        plan.checked = [Read(key, None) for key in checked]
        # What a saver does cannot be undone, so savers go after the steps that can be.
        plan.steps += (hooks.saver_step(source, *item) for item in self._savers.items())
        return plan

    def _finish_recipe(self, recipe: Computed) -> None:
        plan, graph, match = self._plan, self._graph, self._match
        read = [each.key for each in plan.direct] + [k for s in plan.steps for k, _ in s.reads]
        plan.computed_casts = [Read(key, None) for key in read if recipe.is_cast(key)]
        # Steps that did the same to each name of a tied weight have left it one weight.
        for pair, node in list(match.tied):
            if recipe.are_alike(graph.tensor_key(pair.node), graph.tensor_key(node)):
                match.tied.remove((pair, node))
                its_slots = [s for each in graph.slots.values() for v, _, s in each if v == node]
                self._ledger.enter_saved(self._ledger.fate_of(pair.node), [node, *its_slots])

    def settle_recipe(self, pairs: Sequence[Pair], recipe: Computed) -> None:
        """Give a recipe all the live shapes first, since it may need them all to settle any one."""
        for pair in pairs:
            key = self._graph.tensor_key(pair.node)
            try:
                if key and isinstance(pair.adapter, TensorAdapter):
                    dtype, shape = pair.adapter.layout(pair.obj)
                    casts_floats = pair.parent and pair.parent.adapter.casts_floats
                    found = dtypes.find_dtype(dtype)
                    is_free = casts_floats and found and found.is_floating and recipe.is_float(key)
                    recipe.expect(key, None if is_free else found, shape)
                elif key and pair.adapter is builtin.PLAIN_VALUE and pair.obj is not None:
                    recipe.expect(key, None, ())
            except (MismatchError, TypeError) as error:
                self._ledger.reasons[pair] = str(error)

    def add_loader(self, loader: Pair, beneath: Sequence[Pair]) -> None:
        """The loader judges what fits, since it may resize a tensor or convert an old layout."""
        ledger = self._ledger
        own = [pair for pair in beneath if not pair.adapter.is_trackable]
        values = [pair for pair in own if pair.adapter.value_kind is not Kind.NONE]
        for pair in values if ledger.request.on_mismatch == "skip" else ():
            key = self._graph.tensor_key(pair.node)
            try:
                if key and isinstance(pair.adapter, TensorAdapter) and pair not in ledger.live:
                    expect(self._source, key, None, pair.adapter.layout(pair.obj)[1])
            except Misfit as misfit:
                ledger.reasons[pair] = str(misfit)
        kept = dict.fromkeys(p for p in values if p in ledger.live or p in ledger.reasons)
        self._loaded.update(own)
        ledger.may_lack_values = ledger.awaits_reports = True
        try:
            taken = [pair for pair in values if pair not in kept and loader.adapter.casts_floats]
            widened = self._casts.add_loaded(taken)
            if step := loaders.loader_step(
                self._catalog, ledger, loader, beneath, list(kept), widened
            ):
                self._plan.steps.append(step)
                given = [p for p in values if p not in kept and self._graph.has_values[p.node]]
                self._restored += [pair for pair in given if pair.node != NOWHERE] or [loader]
        except (Misfit, MismatchError) as misfit:
            ledger.reasons[loader] = str(misfit)

    def add_first_values(self, pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            self._loaded.add(pair)
            self._ledger.enter_whole(pair)
            self._plan.steps.append(states.first_value_step(pair, self._match.first_values[pair]))

    def add_all(self, pairs: Sequence[Pair]) -> None:
        attributes, find = self._graph.attributes, self._source.tensors.get
        has_savers, new = self._graph.savers or SAVERS, tuple.__new__
        direct, restored, reasons = self._plan.direct, self._restored, self._ledger.reasons
        done, variable = self._loaded.union(reasons), builtin.VARIABLE
        dtype = stored_dtype = None
        for pair in [p for p in pairs if p not in done] if done else pairs:
            saved = attributes.get(pair.node)
            if pair.adapter is variable and saved and len(saved) == 1 and not pair.variable:
                # Most pairs are variables that fit. This does what `_add` would, in less time.
                key, array = saved.get(keys.VARIABLE_VALUE, ""), memory_of(pair.obj)
                if array.dtype is not dtype:
                    stored_dtype = dtypes.stored_as_is(dtype := array.dtype)
                info = find(key)
                if info and info.shape == array.shape and info.dtype is stored_dtype:
                    direct.append(new(Read, (key, array, None)))
                    restored.append(pair)
                    continue
            if saved is None and not has_savers and pair.adapter.value_kind is Kind.NONE:
                continue
            if self._states and is_bare_tensor(pair.adapter):
                holder = state_holding(pair.parent)
                if holder and holder in self._states:
                    self._states[holder].add_array(pair)
                    continue
            try:
                if self._add(pair, saved or {}):
                    restored.append(pair)
                    self._plan.slots += [pair] if pair.variable else ()
                else:
                    self._add_without_value(pair)
            except (Misfit, MismatchError) as misfit:
                reasons[pair] = str(misfit)
            except (CheckpointError, MemoryError):
                raise
            except Exception as error:
                reasons[pair] = f"asking what it holds raised {error!r}"

    def _add_without_value(self, pair: Pair) -> None:
        self._ledger.may_lack_values = True
        graph, node = self._graph, pair.node
        is_leaf = pair.adapter.value_kind is Kind.TENSOR or pair.adapter is builtin.PLAIN_VALUE
        # Among names, a group such as a/b may have nothing to do with a variable called a.
        is_object = graph.dialect.has_objects and node != NOWHERE and node not in graph.attributes
        if is_leaf and is_object and graph.has_values[node]:
            raise Misfit("expected a value, found an object with children")

    def _add(self, pair: Pair, saved: Attributes) -> bool:
        """Plan one pair, and return whether its object gets a value."""
        if pair.variable in self._ledger.reasons:
            raise Misfit("")  # A slot is skipped along with its variable.
        if pair.node in self._graph.savers:
            return self._add_registered(pair)
        if not saved:
            return self._add_containers(pair)
        key = saved.get(keys.VARIABLE_VALUE)
        # A variable that is restored as it was saved has been checked, and a loader may resize one.
        may_differ = self._catalog.recipe or pair.variable in self._ledger.live
        if key and pair.variable and may_differ and pair.variable not in self._loaded:
            slots.check_shape(self._ledger, pair.variable, key, info_of(self._source, key))
        if pair in self._match.new_slots:
            self._make_slot(pair, key_of(saved, keys.VARIABLE_VALUE))
        return self._BY_KIND[pair.adapter.value_kind](self, pair, pair.adapter, saved)

    def _add_tensor(self, pair: Pair, adapter: TensorAdapter, saved: Attributes) -> bool:
        key, form = key_of(saved, keys.VARIABLE_VALUE), self._graph.forms.get(pair.node)
        if adapter is builtin.ARRAY and is_leaf_of_a_pytree(pair):
            adapter = pair.adapter = NEW_ARRAY
        try:
            step = tensor_step(self._source, pair, adapter, key, form)
        except Misfit:
            if not self._casts.add(pair, key):
                raise
            step = tensor_step(self._source, pair, adapter, key, form, casts=True)
        if isinstance(step, Read):
            self._plan.direct.append(step)
            self._plan.views.append(step)
            self._plan.filled.append(pair)
        else:
            self._plan.steps.append(step)
        return True

    def _add_state(self, pair: Pair, adapter: StateAdapter, saved: Attributes) -> bool:
        is_new = pair.obj is None and adapter is builtin.PLAIN_VALUE
        if is_new and pair.node in self._graph.changed_data and keys.VARIABLE_VALUE in saved:
            self._plan.steps.append(
                states.containers_step(self._catalog, self._ledger, pair, self._live_tensors)
            )
            return True
        self._plan.steps.append(
            states.state_step(self._catalog, self._ledger, pair, adapter, saved)
        )
        return True

    def _add_hooks(self, pair: Pair, adapter: Adapter, saved: Attributes) -> bool:
        step = hooks.hook_step(self._source, pair, saved)
        if step is None:
            if keys.PER_RANK in saved:
                self._ledger.of_other_ranks.add(pair.path)
            return False
        self._plan.steps.append(step)
        if names := hooks.attributes_not_read(self._source, step, saved):
            start = self._graph.path(pair.node) + keys.ATTRIBUTES
            self._ledger.enter_saved(Fate.WAITING, (start + name for name in names))
        return True

    def _add_python_state(self, pair: Pair, adapter: Adapter, saved: Attributes) -> bool:
        key = key_of(saved, keys.PYTHON_STATE)
        self._states[pair] = StateRestorer(self._source, self._ledger, pair, key)
        self._plan.steps.append(self._states[pair].step())
        return True

    def _add_valueless(self, pair: Pair, adapter: Adapter, saved: Attributes) -> bool:
        """The node has a value, but the live object only holds other objects."""
        if adapter.keeps_plain_values and document.ATTRIBUTE in saved:
            raise Misfit(
                "expected tensors or objects, found plain Python data; None would take that"
            )
        if SAVERS and (name := registered_saver_of(pair.obj)):
            raise Misfit(f"expected a value from saver {name}, found {describe_saved(saved)}")
        return False

    _BY_KIND: ClassVar[dict[Kind, Callable[[_Planner, Pair, Any, Attributes], bool]]] = {
        Kind.TENSOR: _add_tensor,
        Kind.STATE: _add_state,
        Kind.HOOKS: _add_hooks,
        Kind.PYTHON_STATE: _add_python_state,
        Kind.NONE: _add_valueless,
    }

    def _add_containers(self, pair: Pair) -> bool:
        if not (states.takes_containers(pair) and self._graph.is_data(pair.node)):
            return False
        step = states.containers_step(self._catalog, self._ledger, pair, self._live_tensors)
        self._plan.steps.append(step)
        return True

    @functools.cached_property
    def _live_tensors(self) -> dict[int, Any]:
        """By node, the tensors that are restored in place. Data that shared one does so again."""
        return {
            pair.node: pair.obj
            for pair in self._match.pairs
            if pair.adapter.value_kind is Kind.TENSOR and not pair.adapter.immutable
        }

    def _make_slot(self, pair: Pair, key: str) -> None:
        """Give the pair a new slot to fill. Its optimizer gets it only once all has gone well."""
        optimizer, variable = pair.parent, pair.variable
        assert optimizer and variable and isinstance(optimizer.adapter, OptimizerAdapter)
        info = info_of(self._source, key)
        self._source.check_readable(key, None)
        dtype = slots.new_dtype(self._source, self._ledger, pair, info.dtype)
        pair.obj = optimizer.adapter.new_slot(
            optimizer.obj, variable.obj, pair.name, dtype.dtype, info.shape
        )
        pair.adapter = self._match.lister.slot_adapter(pair.obj)

    def _add_registered(self, pair: Pair) -> bool:
        name, object_name = self._graph.savers[pair.node]
        saver = SAVERS.get(name)
        if saver is None:
            raise Misfit(f"it was saved by the saver {name!r}, which is not registered")
        if saver.predicate(pair.obj):
            self._savers.setdefault(name, {})[object_name] = pair
            return True
        if saver.strict_predicate_restore:
            raise Misfit(f"it was saved by the saver {name!r}, which does not accept it")
        has_hooks = pair.adapter.value_kind is Kind.HOOKS
        saved = {"": object_name + keys.ATTRIBUTES}
        return has_hooks and self._add_hooks(pair, pair.adapter, saved)
