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

    def put(self, variable: object, name: str, slot: Variable) -> None:
        self.setdefault(name, {})[id(variable)] = (variable, slot)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        rows = [(var, name, slot) for name, pairs in self.items() for var, slot in pairs.values()]
        return SlotTable, (), rows

    def __setstate__(self, rows: Iterable[tuple[Any, str, Variable]]) -> None:
        for row in rows:
            self.put(*row)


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
        if id(var) not in table.get(name, ()):
            fill = initializer
            if isinstance(fill, str) and (fill := {"zeros": 0, "ones": 1}.get(fill)) is None:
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
