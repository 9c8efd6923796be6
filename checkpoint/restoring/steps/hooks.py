"""Steps for objects that restore themselves: through TensorFlow's hooks or a registered saver."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from checkpoint.catalog.stored_values import Attributes, expect
from checkpoint.errors import Misfit
from checkpoint.formats.source import Source
from checkpoint.graph import keys
from checkpoint.graph.live.hooks import Hooks, hooks_of
from checkpoint.graph.live.registered_savers import SAVERS
from checkpoint.graph.matching.pairs import Pair
from checkpoint.opening.opener import OpenPrefix
from checkpoint.restoring.steps.step import Stage, Step, remembering
from checkpoint.tensor import dtypes, regions, tensors
from checkpoint.tensor.regions import Box
from checkpoint.tensor.tensors import Array
from trackable import SaveSpec, Variable
from trackable.saveables import given_tensor


def hook_step(source: Source, pair: Pair, saved: Attributes) -> Step | None:
    """Return None if the checkpoint has none of the values that the object asks for."""
    # Ask the object for its values as if it were saved where this node was. Its keys are then the
    # ones in the file, even after a rename.
    obj = pair.obj
    hooks = hooks_of(obj, next(iter(saved.values())).partition(keys.ATTRIBUTES)[0])
    moved = {key: saved[name] for name, key in hooks.attributes if name in saved}
    stored = {k: moved[k] if source.find(moved.get(k, "")) else k for k in hooks.values}
    absent = [k for k in stored if not source.find(stored[k])]
    if len(absent) == len(stored):
        return None
    if lacking := [k for k in absent if not _is_lazy(hooks.values[k])]:
        names = [key.rpartition(keys.ATTRIBUTES)[2] for key in lacking]
        raise Misfit(f"expected the values {names} as well, found only {list(saved)}")
    wanted: list[tuple[str, Any]] = []  # Key, and slice spec if it goes into a dict of slices.
    reads = []
    for key in (key for key in stored if key not in absent):
        value = hooks.values[key]
        for spec, part in value.items() if isinstance(value, Mapping) else [(None, value)]:
            wanted.append((key, spec))
            reads.append((stored[key], _checked_box(source, stored[key], spec, part)))

    def apply(arrays: list[Array]) -> Any:
        values: dict[str, Any] = {}
        for (key, spec), array in zip(wanted, arrays, strict=True):
            if spec is None:
                values[key] = array
            else:
                values.setdefault(key, {})[spec] = array
        hooks.restore(values)
        return obj

    remember = remembering(functools.partial(_copied_values, hooks), hooks.restore)
    return Step(pair, Stage.UNDOABLE, reads, apply, remember)


def attributes_not_read(source: Source, step: Step, saved: Attributes) -> list[str]:
    taken = {key for key, _ in step.reads}
    return [
        name
        for name, key in saved.items()  # A legacy key is only the start of the real ones.
        if key not in taken and (source.find(key) or not any(k.startswith(key) for k in taken))
    ]


def saver_step(source: Source, saver: str, pairs: Mapping[str, Pair]) -> Step:
    """Return the one step that restores all of a saver's objects, given by their saved names."""
    prefix = OpenPrefix(source.path)
    prefix.source = source
    objects = {name: pair.obj for name, pair in pairs.items()}

    def apply(_: list[Array]) -> Any:
        SAVERS[saver].restore_fn(trackables=objects, merged_prefix=prefix)
        return next(iter(objects.values()))

    return Step(
        next(iter(pairs.values())), Stage.UNDOABLE, [], apply, others=list(objects.values())
    )


def _checked_box(source: Source, key: str, spec: Any, value: Any) -> Box | None:
    """Check one value of a hook. Only a variable or a slice fixes a shape: a table may grow."""
    label = key.rpartition(keys.ATTRIBUTES)[2] + ": "
    spec = spec or (value.slice_spec if isinstance(value, SaveSpec) else "")
    live = given_tensor(value) if isinstance(value, SaveSpec) else value
    if isinstance(live, tensors.Lazy):
        dtype = live.dtype
    elif isinstance(value, SaveSpec) and (callable(live) or value.dtype is not live.dtype):
        dtype = dtypes.find_dtype(value.dtype)
    else:
        array = tensors.as_array(live, key)
        dtype = tensors.dtype_of(array) if array.size or isinstance(live, Variable) else None
    if not spec:
        expect(source, key, dtype, live.shape if isinstance(live, Variable) else None, label)
        return None
    shape, extents = tensors.slice_extents(spec, key)
    expect(source, key, dtype, shape, label)
    return regions.box_of(extents, shape)


def _is_lazy(value: Any) -> bool:
    return isinstance(value, SaveSpec) and callable(given_tensor(value))


def _copied_values(hooks: Hooks) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {spec: copied(part) for spec, part in value.items()}
        if isinstance(value, tensors.Lazy):
            value = value.load()
        return tensors.as_array(value.tensor if isinstance(value, SaveSpec) else value, "").copy()

    return {key: copied(value) for key, value in hooks.values.items()}
