"""Working out, from the index alone, what each matched object needs and whether it fits."""

from __future__ import annotations

import copy
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checkpoint.errors import CheckpointError, CorruptCheckpointError, MismatchError
from checkpoint.formats.opener import OpenPrefix
from checkpoint.formats.source import Source, TensorInfo
from checkpoint.graph import keys
from checkpoint.graph.live import builtin, plain_state
from checkpoint.graph.live.adapter import Kind, OptimizerAdapter, StateAdapter, TensorAdapter
from checkpoint.graph.live.hooks import Hooks, hooks_of
from checkpoint.graph.live.registered_savers import SAVERS
from checkpoint.graph.matcher import Match, Matcher, Pair
from checkpoint.graph.serialization import registered_saver_of
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.dtypes import DType
from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array, Read, describe
from trackable import SaveSpec, Variable

Undo = Callable[[], object]


class Stage(enum.Enum):
    """When a step runs, which follows from whether it can fail and whether it changes anything."""

    BUILD = enum.auto()  # Makes a new object and changes nothing.
    HOOK = enum.auto()  # Runs user code that may fail, so it goes first and is undone if need be.
    COPY = enum.auto()  # Cannot fail, so its values are checked early and read only when due.


class Step(NamedTuple):
    position: int
    stage: Stage
    reads: Sequence[tuple[str, Box | None]]
    apply: Callable[[list[Array]], Any]  # Returns the object, or what takes its place.
    remember: Callable[[], Undo] | None = None


class Conflict(Exception):
    """The saved value does not fit the live object."""


class Plan:
    def __init__(
        self,
        source: Source,
        matcher: Matcher,
        match: Match,
        is_excluded: Callable[[int], bool] | None,
    ) -> None:
        self.source = source
        self.matcher = matcher
        self.direct: list[Read] = []  # Straight into live memory.
        self.filled: list[int] = []  # Objects to tell of that.
        self.steps: list[Step] = []
        self.checked: list[Read] = []  # What others will read for themselves.
        self.restored: list[int] = []
        self.new_slots: list[int] = []
        self.conflicts: dict[int, str] = {}
        self.leftovers: dict[int, list[str]] = {}  # Node -> the attributes that nothing took.
        self.incomplete = match.incomplete
        self._savers: dict[str, dict[str, int]] = {}
        self.excluded: list[int] = []
        positions: Sequence[int] = range(match.start, len(matcher.pairs))
        if is_excluded:
            self.excluded, self.incomplete = list(filter(is_excluded, positions)), True
            positions = sorted(set(positions) - set(self.excluded))
        if type(source).expect is not Source.expect:
            self._tell_layouts(positions)
        self._plan_pairs(match, positions)
        self._plan_savers()

    def check_the_rest(self) -> None:
        """Have the tensors that nothing reads now verified along with the others."""
        read = {each[0] for each in self.direct} | {k for s in self.steps for k, _ in s.reads}
        read.add(keys.GRAPH_KEY)
        self.checked = [Read(key, None) for key in self.source.tensors if key not in read]

    def _tell_layouts(self, positions: Sequence[int]) -> None:
        """A recipe may need all the live shapes to settle any one of its own."""
        for position in positions:
            obj, adapter, node, *_ = self.matcher.pairs[position]
            key = self.matcher.graph.attributes.get(node, {}).get(keys.VARIABLE_VALUE)
            try:
                if key and isinstance(adapter, TensorAdapter):
                    dtype, shape = adapter.layout(obj)
                    self.source.expect(key, dtypes.find_dtype(dtype), shape)
                elif key and adapter is builtin.PLAIN_VALUE and obj is not None:
                    self.source.expect(key, None, ())
            except (MismatchError, TypeError) as error:
                self.conflicts[position] = str(error)

    def _plan_pairs(self, match: Match, positions: Sequence[int]) -> None:
        graph, pairs = self.matcher.graph, self.matcher.pairs
        attributes, find, as_is = graph.attributes, self.source.tensors.get, dtypes.stored_as_is
        variable, value_name, new = builtin.VARIABLE, keys.VARIABLE_VALUE, tuple.__new__
        new_slots, valueless = set(match.new_slots), Kind.NONE
        for position in (
            (p for p in positions if p not in self.conflicts) if self.conflicts else positions
        ):
            obj, adapter, node, _, _, slot_of = pairs[position]
            saved = attributes.get(node)
            if saved is None and not (graph.savers or SAVERS):
                if adapter._kind is not valueless:
                    self._plan_without_value(position)
                continue
            if adapter is variable and saved and slot_of < 0 and len(saved) == 1:  # Most pairs.
                key, array = saved.get(value_name, ""), obj._value
                info = find(key)
                if info and info.shape == array.shape and info.dtype is as_is(array.dtype):
                    self.direct.append(new(Read, (key, array, None)))
                    self.restored.append(position)
                    continue
            try:
                if slot_of in self.conflicts:
                    raise Conflict("")  # A slot shares its variable's fate.
                if position in new_slots and saved:
                    self._make_slot(match, position, saved)
                if self._plan_pair(position, saved or {}):
                    self.restored.append(position)
                    if position in new_slots:
                        self.new_slots.append(position)
                else:
                    self._plan_without_value(position)
            except (Conflict, MismatchError) as conflict:
                self.conflicts[position] = str(conflict)
            except (CheckpointError, MemoryError):
                raise
            except Exception as error:
                self.conflicts[position] = f"asking what it holds raised {error!r}"

    def _plan_without_value(self, position: int) -> None:
        graph, (_, adapter, node, *_) = self.matcher.graph, self.matcher.pairs[position]
        self.incomplete = True
        is_leaf = adapter._kind is Kind.TENSOR or adapter is builtin.PLAIN_VALUE
        if (
            is_leaf
            and graph.by_name is None
            and node not in graph.attributes
            and graph.has_values[node]
        ):
            self.conflicts[position] = "expected a value, found an object with children"

    def _plan_pair(self, position: int, saved: dict[str, str]) -> bool:
        """Return whether the object gets a value."""
        pair = self.matcher.pairs[position]
        adapter = pair.adapter
        if pair.node in self.matcher.graph.savers:
            return self._plan_registered(position, pair)
        if not saved:
            return False
        if adapter._kind is Kind.HOOKS:
            return self._plan_hooks(position, pair, saved)
        if adapter._kind is Kind.PYTHON_STATE:
            self._plan_python_state(position, pair.obj, self._key(saved, keys.PYTHON_STATE))
        elif isinstance(adapter, TensorAdapter):
            self._plan_tensor(position, pair.obj, adapter, self._key(saved, keys.VARIABLE_VALUE))
        elif isinstance(adapter, StateAdapter):
            self._plan_state(position, pair.obj, adapter, saved)
        elif adapter.keeps_plain_values and plain_state.ATTRIBUTE in saved:
            raise Conflict("expected tensors or objects, found plain Python data")
        elif SAVERS and (name := registered_saver_of(pair.obj)):
            raise Conflict(f"expected a value from saver {name}, found {self._found(saved)}")
        else:
            return False
        return True

    def _key(self, saved: dict[str, str], attribute: str) -> str:
        if attribute not in saved:
            raise Conflict(f"expected {_WHAT[attribute]}, found {self._found(saved)}")
        return saved[attribute]

    def _found(self, saved: dict[str, str]) -> str:
        return next((_WHAT[name] for name in saved if name in _WHAT), f"the values {list(saved)}")

    def _info(self, key: str) -> TensorInfo:
        info = self.source.find(key)
        if info is None:
            raise CorruptCheckpointError(
                f"{self.source.path} is damaged: its object graph names tensor {key!r}, "
                "which its index lacks"
            )
        return info

    def _expect(self, key: str, dtype: DType | None, shape: Shape | None, what: str = "") -> None:
        info = self._info(key)
        if (dtype is not None and dtype is not info.dtype) or shape not in (None, info.shape):
            found = describe(info.dtype, info.shape)
            raise Conflict(f"{what}expected {describe(dtype or 'any', shape)}, found {found}")

    def _plan_tensor(self, position: int, obj: Any, adapter: TensorAdapter, key: str) -> None:
        given, shape = adapter.layout(obj)
        dtype = dtypes.find_dtype(given)
        if dtype is None and given is not None:
            raise Conflict(f"TensorFlow's format has no dtype for {given}")
        if dtype is dtypes.STRING and self._info(key).dtype is dtypes.VARIANT:
            raise Conflict(f"expected {describe(dtype, shape)}, found a variant tensor")
        self._expect(key, dtype, shape)
        boxes = adapter._boxes(obj)
        memory = None if boxes and len(boxes) > 1 else adapter.memory(obj)
        if memory is not None:
            self.direct.append(Read(key, memory, boxes[0] if boxes else None))
            self.filled.append(position)
            return
        reads = [(key, box) for box in ([None] if boxes is None else boxes)]
        apply = functools.partial(adapter._with_parts, obj)
        if adapter.immutable:
            self.steps.append(Step(position, Stage.BUILD, reads, apply))
        elif dtype is dtypes.STRING:  # The strings may turn out not to fit.
            remember = _remembering(lambda: [np.array(adapter.value(obj), object)], apply)
            self.steps.append(Step(position, Stage.HOOK, reads, apply, remember))
        else:
            self.steps.append(Step(position, Stage.COPY, reads, apply))

    def _make_slot(self, match: Match, position: int, saved: dict[str, str]) -> None:
        pairs = self.matcher.pairs
        pair = pairs[position]
        (optimizer, adapter, *_), variable = pairs[pair.parent], pairs[pair.variable].obj
        assert isinstance(adapter, OptimizerAdapter)
        key = self._key(saved, keys.VARIABLE_VALUE)
        info = self._info(key)
        self.source.check_readable(key, None)
        slot = adapter.new_slot(optimizer, variable, pair.name, info.dtype.dtype, info.shape)
        pairs[position] = pair._replace(obj=slot, adapter=match.lister.slot_adapter(slot))

    def _plan_state(
        self, position: int, obj: Any, adapter: StateAdapter, saved: dict[str, str]
    ) -> None:
        if isinstance(adapter, builtin.PlainAdapter) and keys.VARIABLE_VALUE in saved:
            key = saved[keys.VARIABLE_VALUE]
            if obj is not None:
                self._expect(key, None, ())
            reads: list[tuple[str, Box | None]] = [(key, None)]
            convert = functools.partial(plain_state.from_scalar, like=obj)
            self.steps.append(Step(position, Stage.BUILD, reads, lambda got: convert(got[0])))
            return
        self._expect(self._key(saved, plain_state.ATTRIBUTE), dtypes.STRING, ())
        path = self.source.path

        def apply(arrays: list[Array]) -> Any:
            try:
                state = plain_state.decode(dict(zip(saved, arrays, strict=True)))
            except ValueError as error:
                raise CorruptCheckpointError(
                    f"{path}: {saved[plain_state.ATTRIBUTE]!r}: {error}"
                ) from None
            return adapter.with_state(obj, state)

        reads = [(key, None) for key in saved.values() if self._info(key)]
        remember = _remembering(
            lambda: copy.deepcopy(adapter.state(obj)), functools.partial(adapter.with_state, obj)
        )
        stage = Stage.BUILD if adapter.immutable and not isinstance(obj, tuple) else Stage.HOOK
        self.steps.append(Step(position, stage, reads, apply, remember))

    def _plan_python_state(self, position: int, obj: Any, key: str) -> None:
        self._expect(key, dtypes.STRING, ())

        def give(state: str | bytes) -> Any:
            obj.deserialize(state.encode() if isinstance(state, str) else state)
            return obj

        remember = _remembering(obj.serialize, give)
        step = Step(position, Stage.HOOK, [(key, None)], lambda got: give(got[0].item()), remember)
        self.steps.append(step)

    def _plan_hooks(self, position: int, pair: Pair, saved: dict[str, str]) -> bool:
        # Named as if it were saved where this node was, the object asks for the very keys.
        hooks = hooks_of(pair.obj, next(iter(saved.values())).partition(keys.ATTRIBUTES)[0])
        moved = {key: saved[name] for name, key in hooks.attributes if name in saved}
        stored = {k: moved[k] if self.source.find(moved.get(k, "")) else k for k in hooks.values}
        absent = [k for k in stored if not self.source.find(stored[k])]
        if len(absent) == len(stored):
            return False
        if lacking := [k for k in absent if not _is_lazy(hooks.values[k])]:
            names = [key.rpartition(keys.ATTRIBUTES)[2] for key in lacking]
            raise Conflict(f"expected the values {names} as well, found only {list(saved)}")
        wanted: list[tuple[str, Any]] = []  # Key, and slice spec if it goes into a dict of slices.
        reads = []
        for key in (key for key in stored if key not in absent):
            value = hooks.values[key]
            for spec, part in value.items() if isinstance(value, Mapping) else [(None, value)]:
                wanted.append((key, spec))
                reads.append((stored[key], self._hook_box(stored[key], spec, part)))
        taken = {key for key, _ in reads}
        if unused := [
            name
            for name, key in saved.items()  # A legacy key is only the start of the real ones.
            if key not in taken
            and (self.source.find(key) or not any(k.startswith(key) for k in taken))
        ]:
            self.leftovers[pair.node] = unused

        def apply(arrays: list[Array]) -> Any:
            values: dict[str, Any] = {}
            for (key, spec), array in zip(wanted, arrays, strict=True):
                if spec is None:
                    values[key] = array
                else:
                    values.setdefault(key, {})[spec] = array
            hooks.restore(values)
            return pair.obj

        remember = _remembering(functools.partial(_copied_values, hooks), hooks.restore)
        self.steps.append(Step(position, Stage.HOOK, reads, apply, remember))
        return True

    def _hook_box(self, key: str, spec: Any, value: Any) -> Box | None:
        """Check one value of a hook. Only a variable or a slice fixes a shape: a table may grow."""
        what = key.rpartition(keys.ATTRIBUTES)[2] + ": "
        spec = spec or (value.slice_spec if isinstance(value, SaveSpec) else "")
        live = value._tensor if isinstance(value, SaveSpec) else value
        if isinstance(live, tensors.Lazy):
            dtype = live.dtype
        elif isinstance(value, SaveSpec) and (callable(live) or value.dtype is not live.dtype):
            dtype = dtypes.find_dtype(value.dtype)
        else:
            array = tensors.as_array(live, key)
            dtype = tensors.dtype_of(array) if array.size or isinstance(live, Variable) else None
        if not spec:
            self._expect(key, dtype, live.shape if isinstance(live, Variable) else None, what)
            return None
        shape, extents = tensors.slice_extents(spec, key)
        self._expect(key, dtype, shape, what)
        return regions.box_of(extents, shape)

    def _plan_registered(self, position: int, pair: Pair) -> bool:
        name, object_name = self.matcher.graph.savers[pair.node]
        saver = SAVERS.get(name)
        if saver is None:
            raise Conflict(f"it was saved by the saver {name!r}, which is not registered")
        if not saver.predicate(pair.obj):
            if saver.strict_predicate_restore:
                raise Conflict(f"it was saved by the saver {name!r}, which does not accept it")
            return pair.adapter._kind is Kind.HOOKS and self._plan_hooks(
                position, pair, {"": object_name + keys.ATTRIBUTES}
            )
        self._savers.setdefault(name, {})[object_name] = position
        return True

    def _plan_savers(self) -> None:
        if not self._savers:
            return
        # We cannot know which keys a saver reads, so check all that the graph does not name.
        named = {key for each in self.matcher.graph.attributes.values() for key in each.values()}
        self.checked += [Read(key, None) for key in self.source.tensors if key not in named]
        prefix = OpenPrefix(self.source.path)
        prefix.source = self.source
        steps = []
        for name, positions in self._savers.items():
            objects = {path: self.matcher.pairs[at].obj for path, at in positions.items()}
            apply = functools.partial(_run_saver, name, objects, prefix)
            steps.append(Step(next(iter(positions.values())), Stage.HOOK, [], apply))
        self.steps += steps  # They cannot be undone, so they go after the hooks that can.


_WHAT = {
    keys.VARIABLE_VALUE: "a variable",
    keys.PYTHON_STATE: "a PythonState string",
    plain_state.ATTRIBUTE: "plain Python data",
}


def _run_saver(name: str, objects: dict[str, Any], prefix: str, _: list[Array]) -> Any:
    SAVERS[name].restore_fn(trackables=objects, merged_prefix=prefix)
    return next(iter(objects.values()))


def _remembering(get: Callable[[], Any], put: Callable[[Any], object]) -> Callable[[], Undo]:
    return lambda: functools.partial(put, get())


def _is_lazy(value: Any) -> bool:
    return isinstance(value, SaveSpec) and callable(value._tensor)


def _copied_values(hooks: Hooks) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {spec: copied(part) for spec, part in value.items()}
        if isinstance(value, tensors.Lazy):
            value = value.load()
        return tensors.as_array(value.tensor if isinstance(value, SaveSpec) else value, "").copy()

    return {key: copied(value) for key, value in hooks.values.items()}
