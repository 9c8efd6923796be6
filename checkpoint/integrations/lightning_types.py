"""The types that the values in Lightning's dict come back in."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections.abc import Container, Iterable
from typing import Any

from checkpoint.formats.format import library
from checkpoint.integrations.hyperparameters import as_config, records_in
from checkpoint.tensor.tag import Tag
from checkpoint.values.faithful_types import FaithfulTypes
from checkpoint.values.loaded_types import SavedRecord, saved_record

# With its own version of one of these, a class may need more than the fields of its record.
_MAKING = ("__reduce__", "__reduce_ex__", "__new__", "__getnewargs__", "__getnewargs_ex__")


class LightningTypes(FaithfulTypes):
    """Tensors stay on the CPU, and whatever lost its class is a record, so that it can be found."""

    def __init__(self, tags: list[Tag], pickled_names: Container[str]) -> None:
        super().__init__("torch", False, tags, "cpu")
        self._keeps_numpy = True  # A numpy array was saved as one, even where no tensor was.
        self._pickled_names = pickled_names
        allowed = library("torch", "torch", "CheckpointIO").serialization.get_safe_globals()
        pairs = (each if isinstance(each, tuple) else (each, _full_name(each)) for each in allowed)
        self._allowed = {name: cls for cls, name in pairs if isinstance(cls, type)}

    def member(self, enum_name: str, name: str, value: Any) -> Any:
        for classes in self._allowed.values(), _defined_enums():
            named = (c for c in classes if c.__name__ == enum_name and issubclass(c, enum.Enum))
            fitting = {
                cls: each for cls in named if (each := _member_of(cls, name, value)) is not None
            }
            if cls := _named(enum_name, fitting):
                return fitting[cls]
        return saved_record(enum_name, {"args": (value,)})  # As a pickle has it.

    def record(self, name: str, fields: dict[Any, Any]) -> Any:
        if name == "DictConfig":
            return as_config(fields)
        made = super().record(name, fields)
        if not isinstance(made, SavedRecord):
            return made
        if fields.keys() == {"args"} and (flags := self._class(name, enum.Flag)):
            with contextlib.suppress(ValueError, TypeError):
                return flags(*fields["args"][:1])  # It combines several members.
        # A pickle names a class with its module. A folder does not, and has a dataclass's fields.
        pickled, stored = self._allowed.get(name), _named(name, self._allowed.values())
        if (pickled or stored) and not any(records_in(fields, name, self._pickled_names)):
            with contextlib.suppress(TypeError, AttributeError):  # It has no place for a field.
                if pickled and _is_its_fields(pickled, fields):
                    return _unpickled(pickled, fields)
                if stored and _has_these_fields(stored, fields):
                    return _with_attributes(stored, fields)
        return made


def _is_its_fields(cls: type, fields: dict[Any, Any]) -> bool:
    """Tell whether the record of a pickled object has just the dict that was its state."""
    if any(getattr(cls, name, None) is not getattr(object, name, None) for name in _MAKING):
        return False
    # A state of another type is the field "state". Slots are merged, and a module is rearranged.
    is_changed = "state" in fields or hasattr(cls, "__slots__") or hasattr(cls, "named_modules")
    return not hasattr(cls, "__setstate__") or bool(fields and not is_changed)


def _member_of(cls: Any, name: str, value: Any) -> Any:
    if issubclass(cls, enum.Flag) and type(value) is int:  # It may combine several members.
        with contextlib.suppress(ValueError, TypeError):
            return cls(value) if cls(value).name in (name, None) else None
    member = cls.__members__.get(name)
    fits = member is not None and type(member.value) is type(value) and member.value == value
    return member if fits else None


def _has_these_fields(cls: Any, fields: dict[Any, Any]) -> bool:
    is_dataclass = dataclasses.is_dataclass(cls)
    return is_dataclass and fields.keys() <= {each.name for each in dataclasses.fields(cls)}


def _unpickled(cls: Any, fields: dict[Any, Any]) -> Any:
    if not hasattr(cls, "__setstate__"):
        return _with_attributes(cls, fields)
    (made := object.__new__(cls)).__setstate__(fields)
    return made


def _with_attributes(cls: Any, fields: dict[Any, Any]) -> Any:
    made = object.__new__(cls)
    for name, item in fields.items():  # As unpickling would, without running `__init__`.
        if isinstance(getattr(cls, name, None), property):
            vars(made)[name] = item
        else:
            object.__setattr__(made, name, item)
    return made


def _full_name(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"


def _named(name: str, classes: Iterable[type]) -> Any:
    """A folder has a class's name without its module, so that must fit only one."""
    found = {_full_name(cls): cls for cls in classes if cls.__name__ == name}
    return found.popitem()[1] if len(found) == 1 else None


def _defined_enums() -> list[type]:
    classes: list[type] = [enum.Enum]
    for cls in classes:  # It grows as we go.
        classes += type.__subclasses__(cls)
    return classes
