"""`Optimizer`: per-variable state that is saved beside the variable it belongs to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from trackable.base import Trackable
from trackable.variable import DEFAULT_NAME, Variable

_SLOTS = "_trackable:slots"


class SlotTable(dict[str, dict[int, tuple[Any, Variable]]]):
    """Slot name -> id of the variable -> (variable, slot). Copies are keyed by the new ids."""

    def __init__(self) -> None:
        super().__init__()
        # By slot name and id of the variable, the one number that a new slot would be filled with.
        self.initial: dict[tuple[str, int], Any] = {}

    def is_unused(self, variable: object, name: str) -> bool:
        """Tell whether a slot is known to be as `add_slot` would make it."""
        fill, value = self.initial.get((name, id(variable))), self[name][id(variable)][1].numpy()
        return fill is not None and bool((value == np.full((), fill, value.dtype)).all())

    def clear_slot(self, variable: object, name: str) -> None:
        """Fill a slot anew, since its optimizer may count on having it. Else remove it."""
        fill, slot = self.initial.get((name, id(variable))), self[name][id(variable)][1]
        if fill is None:
            del self[name][id(variable)]
        else:
            slot.assign(np.full(slot.shape, fill, slot.dtype))

    def put(self, variable: object, name: str, slot: Variable) -> None:
        self.setdefault(name, {})[id(variable)] = (variable, slot)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        rows = [(var, name, slot) for name, pairs in self.items() for var, slot in pairs.values()]
        return SlotTable, (), [(*row, self.initial.get((row[1], id(row[0])))) for row in rows]

    def __setstate__(self, rows: Iterable[tuple[Any, str, Variable, Any]]) -> None:
        for variable, name, slot, fill in rows:
            self.put(variable, name, slot)
            if fill is not None:
                self.initial[name, id(variable)] = fill


class Optimizer(Trackable):
    """Base class for optimizers. It keeps the slots, and a subclass supplies the update rule."""

    def add_slot(
        self, var: Any, name: str, initializer: Any = 0, shape: tuple[int, ...] | None = None
    ) -> Variable:
        """Return the slot `name` of `var`, creating it unless it exists or has been restored.

        A new slot has the dtype of `var` and, by default, its shape. It is filled with
        `initializer`, a number, an array, "zeros" or "ones".
        """
        table = slot_table(self)
        fill = (
            {"zeros": 0, "ones": 1}.get(initializer)
            if isinstance(initializer, str)
            else initializer
        )
        if isinstance(fill, int | float | complex | np.number):
            table.initial.setdefault((name, id(var)), fill)
        if id(var) not in table.get(name, ()):
            if fill is None and initializer is not None:
                raise ValueError(f'initializer: expected "zeros" or "ones", found {initializer!r}')
            value = np.full(var.shape if shape is None else shape, fill, var.dtype)
            table.put(var, name, Variable(value, name=slot_name(var, name), trainable=False))
        return table[name][id(var)][1]

    def get_slot(self, var: Any, name: str) -> Variable:
        """Return the slot `name` of `var`, or raise `KeyError` if there is none."""
        try:
            return slot_table(self)[name][id(var)][1]
        except KeyError:
            raise KeyError(f"no slot {slot_name(var, name)!r}; add_slot creates it") from None

    def get_slot_names(self) -> list[str]:
        """Return the name of each slot that at least one variable has."""
        return [name for name, pairs in slot_table(self).items() if pairs]


def slot_table(optimizer: Optimizer) -> SlotTable:
    table: SlotTable | None = optimizer.__dict__.get(_SLOTS)
    if table is None:
        table = optimizer.__dict__[_SLOTS] = SlotTable()
    return table


def slot_name(variable: object, name: str) -> str:
    return f"{getattr(variable, 'name', None) or DEFAULT_NAME}/{name}"
