"""`RestorePlan`: what each matched object needs and whether it fits, from the index alone."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import attrs

from checkpoint.catalog.catalog import Catalog, Expect
from checkpoint.errors import CheckpointError, MismatchError
from checkpoint.graph import keys
from checkpoint.graph.live import builtin
from checkpoint.graph.live.registered_savers import SAVERS, registered_saver_of
from checkpoint.graph.matching.pairs import Match, Pair
from checkpoint.graph.saved.saved_graph import NOWHERE
from checkpoint.protocol.adapter import Kind, OptimizerAdapter, StateAdapter, TensorAdapter
from checkpoint.restoring.edit import Exclusion
from checkpoint.restoring.report import Report, Settled
from checkpoint.restoring.steps import hooks, subtrees
from checkpoint.restoring.steps import step as steps
from checkpoint.restoring.steps.python_states import StateRestorer, is_bare_tensor, state_holding
from checkpoint.restoring.steps.step import Attributes, Conflict, Step
from checkpoint.support.workers import Workers
from checkpoint.tensor import dtypes
from checkpoint.tensor.tensors import Read
from checkpoint.values import document
from trackable.variable import memory_of


@attrs.frozen
class RestorePlan:
    direct: Sequence[Read]  # Reads straight into live memory,
    filled: Sequence[Pair]  # and the objects whose adapters want to hear of them.
    views: Sequence[Read]  # Those of the direct reads whose memory another object may have too.
    steps: Sequence[Step]
    checked: Sequence[Read]  # Tensors to verify although no step reads them.
    restored: Sequence[Pair]
    excluded: Sequence[Pair]
    conflicts: Mapping[Pair, str]  # Why each does not fit. A slot of such a variable has "".
    leftovers: Mapping[int, Sequence[str]]  # Node -> the attributes that its object did not take.
    incomplete: bool  # Some live value may get nothing.

    has_loaders: bool = False  # What some object takes is known only once it has run.
    of_another_base: Sequence[Pair] = ()  # They were left out as frozen, with other values.

    @property
    def reports(self) -> list[Report]:
        return [step.report for step in self.steps if step.report]

    def settled(self) -> Settled:
        return Settled([*self.restored, *self.conflicts, *self.excluded], self.reports)


def plan_restore(
    catalog: Catalog,
    match: Match,
    exclusion: Exclusion | None = None,
    verify_all: bool = False,
    skip_misfits: bool = False,
) -> RestorePlan:
    """Change no live object and read no tensor. `verify_all` also checks what nothing takes."""
    excluded = dict.fromkeys(filter(exclusion.covers, match.pairs)) if exclusion else {}
    same, different = _compare_frozen(catalog, (p for p in match.pairs if p not in excluded))
    excluded |= dict.fromkeys(same)
    pairs = [pair for pair in match.pairs if pair not in excluded] if excluded else match.pairs
    draft = _Draft(catalog, match)
    if catalog.expect:
        draft.settle_recipe(pairs, catalog.expect)
    loaders = subtrees.loaded_by_others(match.pairs) if match.negotiated else {}
    for loader, beneath in loaders.items():
        draft.add_loader(loader, beneath, excluded, skip_misfits)
    draft.add_all(pairs)
    source = catalog.source
    # What a saver does cannot be undone, so savers go after the hooks that can be.
    savers = [hooks.saver_step(source, *item) for item in draft.savers.items()]
    checked = []
    if verify_all:
        read = {each.key for each in draft.direct} | {k for s in draft.steps for k, _ in s.reads}
        checked = [key for key in source.tensors if key not in read and key != keys.GRAPH_KEY]
    elif savers:  # We cannot know which keys a saver reads, so check all that no node names.
        named = {key for each in catalog.graph.attributes.values() for key in each.values()}
        checked = [key for key in source.tensors if key not in named]
    return RestorePlan(
        direct=draft.direct,
        filled=draft.filled,
        views=draft.views,
        steps=draft.steps + savers,
        checked=[Read(key, None) for key in checked],
        restored=draft.restored,
        excluded=list(excluded),
        conflicts=draft.conflicts,
        leftovers=draft.leftovers,
        incomplete=match.incomplete or draft.incomplete or exclusion is not None,
        has_loaders=bool(loaders),
        of_another_base=different,
    )


def _compare_frozen(catalog: Catalog, pairs: Iterable[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Of those that `trainable_only` left out, return which have the values that they had then."""
    saved = {node: form.frozen for node, form in catalog.graph.forms.items() if form.frozen}
    if not saved:
        return [], []
    from checkpoint.graph.live.frozen import frozen_digests

    pairs = [pair for pair in pairs if pair.node in saved]
    live = frozen_digests(((pair.path, pair.obj, pair.adapter) for pair in pairs), Workers())
    same = {pair for pair, digest in zip(pairs, live, strict=True) if digest == saved[pair.node]}
    return [pair for pair in pairs if pair in same], [pair for pair in pairs if pair not in same]


class _Draft:
    """A plan while it grows."""

    def __init__(self, catalog: Catalog, match: Match) -> None:
        self._catalog, self._match = catalog, match
        self._source, self._graph = catalog.source, catalog.graph
        self.direct: list[Read] = []
        self.filled: list[Pair] = []
        self.views: list[Read] = []
        self.steps: list[Step] = []
        self.restored: list[Pair] = []
        self.conflicts: dict[Pair, str] = {}
        self.leftovers: dict[int, list[str]] = {}
        self.savers: dict[str, dict[str, Pair]] = {}  # Saver -> saved object name -> pair.
        self.incomplete = False
        self._states: dict[Pair, StateRestorer] = {}
        self._loaded: set[Pair] = set()  # Those that get their values from a loader's step.

    def settle_recipe(self, pairs: Sequence[Pair], expect: Expect) -> None:
        """Give a recipe all the live shapes first, since it may need them all to settle any one."""
        for pair in pairs:
            key = self._graph.attributes.get(pair.node, {}).get(keys.VARIABLE_VALUE)
            try:
                if key and isinstance(pair.adapter, TensorAdapter):
                    dtype, shape = pair.adapter.layout(pair.obj)
                    expect(key, dtypes.find_dtype(dtype), shape)
                elif key and pair.adapter is builtin.PLAIN_VALUE and pair.obj is not None:
                    expect(key, None, ())
            except (MismatchError, TypeError) as error:
                self.conflicts[pair] = str(error)

    def add_loader(
        self, loader: Pair, beneath: Sequence[Pair], excluded: Container[Pair], skip_misfits: bool
    ) -> None:
        """The loader judges what fits, since it may resize a tensor or convert an old layout."""
        own = [pair for pair in beneath if not subtrees.restores_itself(pair)]
        values = [pair for pair in own if pair.adapter.value_kind is not Kind.NONE]
        for pair in values if skip_misfits else ():
            key = self._graph.attributes.get(pair.node, {}).get(keys.VARIABLE_VALUE)
            try:
                if key and isinstance(pair.adapter, TensorAdapter) and pair not in excluded:
                    steps.expect(self._source, key, None, pair.adapter.layout(pair.obj)[1])
            except Conflict as conflict:
                self.conflicts[pair] = str(conflict)
        kept = [pair for pair in values if pair in excluded or pair in self.conflicts]
        self._loaded.update(own)
        self.incomplete = True
        try:
            if step := subtrees.loader_step(self._catalog, loader, beneath, kept):
                self.steps.append(step)
                left = set(kept)
                given = [p for p in values if p not in left and self._graph.has_values[p.node]]
                self.restored += [pair for pair in given if pair.node != NOWHERE] or [loader]
        except (Conflict, MismatchError) as conflict:
            self.conflicts[loader] = str(conflict)

    def add_all(self, pairs: Sequence[Pair]) -> None:
        attributes, find = self._graph.attributes, self._source.tensors.get
        has_savers, as_is, new = self._graph.savers or SAVERS, dtypes.stored_as_is, tuple.__new__
        done = self._loaded.union(self.conflicts)
        for pair in [p for p in pairs if p not in done] if done else pairs:
            saved = attributes.get(pair.node)
            if saved is None and not has_savers and pair.adapter.value_kind is Kind.NONE:
                continue
            if pair.adapter is builtin.VARIABLE and saved and len(saved) == 1 and not pair.variable:
                # Most pairs are variables that fit. This does what `_add` would, in less time.
                key, array = saved.get(keys.VARIABLE_VALUE, ""), memory_of(pair.obj)
                info = find(key)
                if info and info.shape == array.shape and info.dtype is as_is(array.dtype):
                    self.direct.append(new(Read, (key, array, None)))
                    self.restored.append(pair)
                    continue
            if self._states and is_bare_tensor(pair.adapter):
                holder = state_holding(pair.parent)
                if holder and holder in self._states:
                    self._states[holder].add_array(pair)
                    continue
            try:
                if self._add(pair, saved or {}):
                    self.restored.append(pair)
                else:
                    self._add_without_value(pair)
            except (Conflict, MismatchError) as conflict:
                self.conflicts[pair] = str(conflict)
            except (CheckpointError, MemoryError):
                raise
            except Exception as error:
                self.conflicts[pair] = f"asking what it holds raised {error!r}"

    def _add_without_value(self, pair: Pair) -> None:
        self.incomplete = True
        graph = self._graph
        is_leaf = pair.adapter.value_kind is Kind.TENSOR or pair.adapter is builtin.PLAIN_VALUE
        # Among names, a group such as a/b may have nothing to do with a variable called a.
        is_object = graph.has_objects and pair.node != NOWHERE and pair.node not in graph.attributes
        if is_leaf and is_object and graph.has_values[pair.node]:
            self.conflicts[pair] = "expected a value, found an object with children"

    def _add(self, pair: Pair, saved: Attributes) -> bool:
        """Return whether the object gets a value."""
        source = self._source
        if pair.variable in self.conflicts:
            raise Conflict("")  # A slot is skipped along with its variable.
        if pair.node in self._graph.savers:
            return self._add_registered(pair)
        if not saved:
            if takes := subtrees.takes_data(pair) and self._graph.is_data(pair.node):
                self.steps.append(subtrees.data_step(self._catalog, pair, self._live_tensors))
            return takes
        if pair in self._match.new_slots:
            self._make_slot(pair, steps.key_of(saved, keys.VARIABLE_VALUE))
        adapter, form = pair.adapter, self._graph.forms.get(pair.node)
        if adapter.value_kind is Kind.HOOKS:
            return self._add_hooks(pair, saved)
        if adapter.value_kind is Kind.PYTHON_STATE:
            key = steps.key_of(saved, keys.PYTHON_STATE)
            self._states[pair] = StateRestorer(source, self._graph, pair, key)
            self.steps.append(self._states[pair].step())
        elif isinstance(adapter, TensorAdapter):
            key = steps.key_of(saved, keys.VARIABLE_VALUE)
            step = steps.tensor_step(source, pair, adapter, key, form)
            if isinstance(step, Read):
                self.direct.append(step)
                self.views.append(step)
                self.filled.append(pair)
            else:
                self.steps.append(step)
        elif isinstance(adapter, StateAdapter):
            self.steps.append(steps.state_step(source, pair, adapter, saved, form))
        elif adapter.keeps_plain_values and document.ATTRIBUTE in saved:
            raise Conflict(
                "expected tensors or objects, found plain Python data; None would take that"
            )
        elif SAVERS and (name := registered_saver_of(pair.obj)):
            found = steps.describe_saved(saved)
            raise Conflict(f"expected a value from saver {name}, found {found}")
        else:
            return False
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
        info = steps.info_of(self._source, key)
        self._source.check_readable(key, None)
        pair.obj = optimizer.adapter.new_slot(
            optimizer.obj, variable.obj, pair.name, info.dtype.dtype, info.shape
        )
        pair.adapter = self._match.lister.slot_adapter(pair.obj)

    def _add_hooks(self, pair: Pair, saved: Attributes) -> bool:
        step = hooks.hook_step(self._source, pair, saved)
        if step is None:
            return False
        self.steps.append(step)
        if names := hooks.attributes_not_read(self._source, step, saved):
            self.leftovers[pair.node] = names
        return True

    def _add_registered(self, pair: Pair) -> bool:
        name, object_name = self._graph.savers[pair.node]
        saver = SAVERS.get(name)
        if saver is None:
            raise Conflict(f"it was saved by the saver {name!r}, which is not registered")
        if saver.predicate(pair.obj):
            self.savers.setdefault(name, {})[object_name] = pair
            return True
        if saver.strict_predicate_restore:
            raise Conflict(f"it was saved by the saver {name!r}, which does not accept it")
        has_hooks = pair.adapter.value_kind is Kind.HOOKS
        return has_hooks and self._add_hooks(pair, {"": object_name + keys.ATTRIBUTES})
