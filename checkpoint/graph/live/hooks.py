"""Objects that save through hooks, old or new, brought to one form."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from checkpoint.errors import MismatchError, UnsavableError
from checkpoint.graph import keys
from trackable import SaveableObject, SaveSpec, Trackable, Variable
from trackable.saveables import LEGACY_NAME, given_tensor


class SaveableCompatibilityConverter(Trackable):
    """Gives the legacy `saveables` of `obj` the `_serialize_to_tensors` interface."""

    def __init__(self, obj: Any, saveables: Sequence[SaveableObject]) -> None:
        self._converted = (obj, saveables)

    @property
    def obj(self) -> Any:
        """The object whose saveables these are."""
        return self._converted[0]

    @property
    def saveables(self) -> Sequence[SaveableObject]:
        """The saveables that were given."""
        return self._converted[1]

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return {}

    def _serialize_to_tensors(self) -> dict[str, Any]:
        """Return each spec's tensor under its full name; slices are a dict by slice spec."""
        tensors: dict[str, Any] = {}
        for spec in (spec for saveable in self.saveables for spec in saveable.specs):
            value = spec if callable(given_tensor(spec)) else spec.tensor
            slices = tensors.get(spec.name, {})
            if not isinstance(slices, dict) or spec.slice_spec in slices:
                raise UnsavableError(f"two SaveSpecs are both named {spec.name!r}")
            if spec.slice_spec or slices:
                tensors.setdefault(spec.name, slices)[spec.slice_spec] = value
            else:
                tensors[spec.name] = value
        return tensors

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> None:
        """Take tensors under their full names, or under the part after ".ATTRIBUTES/"."""

        def find(spec: SaveSpec) -> Any:
            for name in (spec.name, spec.name.rpartition(keys.ATTRIBUTES)[2]):
                if name in restored_tensors:
                    value = restored_tensors[name]
                    return value[spec.slice_spec] if isinstance(value, Mapping) else value
            raise MismatchError(f"expected tensor {spec.name!r}, found {list(restored_tensors)}")

        values = [[find(spec) for spec in saveable.specs] for saveable in self.saveables]
        for saveable, restored in zip(self.saveables, values, strict=True):
            saveable.restore(restored, None)


class Hooks(NamedTuple):
    attributes: list[tuple[str, str]]  # (name, key). A legacy key is only a prefix of real ones.
    values: dict[str, Any]  # By key, as the object gave them.
    restore: Callable[[Mapping[str, Any]], object]  # Takes the same keys.


def hooks_of(obj: Trackable, object_name: str) -> Hooks:
    """Ask `obj` for its values, and name them as if it were saved at `object_name`."""
    legacy_name = getattr(obj, LEGACY_NAME, None)
    if _prefers_saveables(obj):
        factories = dict(obj._gather_saveables_for_checkpoint())
    elif legacy_name:
        factories = {legacy_name: lambda name: _HookSaveable(obj, name)}
    else:
        given = obj._serialize_to_tensors()
        # TensorFlow escapes these names once for the attribute and twice for the key.
        names = {keys.attribute_key(object_name, keys.escape(name)): name for name in given}
        return Hooks(
            [(keys.escape(name), key) for key, name in names.items()],
            {key: given[name] for key, name in names.items()},
            lambda values: obj._restore_from_tensors({names[k]: v for k, v in values.items()}),
        )
    attributes, saveables = [], []
    for name, factory in factories.items():
        key = keys.attribute_key(object_name, legacy_name or name)
        saveable = factory(name=key) if callable(factory) else factory
        if isinstance(saveable, Variable):
            saveable = _VariableSaveable(saveable, [SaveSpec(saveable, "", key)], key)
        if key not in saveable.name:
            raise UnsavableError(
                f"{keys.shown(object_name)}: expected a saveable whose name contains {key!r}, "
                f"found {saveable.name!r}"
            )
        attributes.append((legacy_name or name, key))
        saveables.append(saveable)
    converter = SaveableCompatibilityConverter(obj, saveables)
    return Hooks(attributes, converter._serialize_to_tensors(), converter._restore_from_tensors)


def _prefers_saveables(obj: Trackable) -> bool:
    """The hook that is defined nearest to the object wins."""
    for owner in (obj, *type(obj).__mro__):
        if "_serialize_to_tensors" in vars(owner):
            return False
        if "_gather_saveables_for_checkpoint" in vars(owner):
            return True
    return False


class _VariableSaveable(SaveableObject):
    def restore(self, restored_tensors: Sequence[Any], restored_shapes: Any) -> None:
        self.op.assign(restored_tensors[0])


class _HookSaveable(SaveableObject):
    """The saveable that an object with a `legacy_saveable_name` used to have."""

    def __init__(self, obj: Trackable, name: str) -> None:
        self._places: list[tuple[str, str | None]] = []
        specs = []
        for local_name, given in obj._serialize_to_tensors().items():
            sliced = isinstance(given, Mapping)
            for slice_spec, value in given.items() if sliced else [("", given)]:
                spec = value if isinstance(value, SaveSpec) else SaveSpec(value)
                key = name + keys.escape(local_name)
                specs.append(
                    SaveSpec(given_tensor(spec), slice_spec or spec.slice_spec, key, spec.dtype)
                )
                self._places.append((local_name, slice_spec if sliced else None))
        super().__init__(obj, specs, name)

    def restore(self, restored_tensors: Sequence[Any], restored_shapes: Any) -> None:
        restored: dict[str, Any] = {}
        for (name, slice_spec), value in zip(self._places, restored_tensors, strict=True):
            if slice_spec is None:
                restored[name] = value
            else:
                restored.setdefault(name, {})[slice_spec] = value
        self.op._restore_from_tensors(restored)
