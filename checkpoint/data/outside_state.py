"""Finding the generators and iterators that a mapped function uses and a save would lack."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from checkpoint.adapters.generators import GlobalRandomState
from checkpoint.graph.live.current_save import objects_being_saved

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
# `random.random` and `np.random.rand` are methods of these two.
_GLOBAL = [getattr(each, "__self__", None) for each in (random.getstate, np.random.get_state)]
_TORCH_DRAWS = ("rand", "bernoulli", "multinomial", "normal", "poisson", "dropout")


def unsaved_state(function: Any) -> str | None:
    """Say what the save in progress lacks for `function`, if its code shows anything."""
    suspects = [each for each in _used(function, set()) if _has_state(each)]
    saved = objects_being_saved() if suspects else {}
    for each in suspects:
        if each is GlobalRandomState or any(each is generator for generator in _GLOBAL):
            if not any(isinstance(obj, GlobalRandomState) for obj in saved.values()):
                return "a global random generator. Add GlobalRandomState() to the Checkpoint"
        elif not {id(each), id(getattr(each, "bit_generator", each))} & saved.keys():
            return f"a {type(each).__name__} that is not in the Checkpoint. Add it if it has state"
    return None


def _has_state(value: Any) -> bool:
    if isinstance(value, random.SystemRandom):
        return False
    is_known = value is GlobalRandomState or isinstance(value, (Iterator, *_GENERATORS))
    return is_known or hasattr(type(value), "manual_seed")


def _used(function: Any, seen: set[Any]) -> Iterator[Any]:
    """Yield the objects that a function uses, also through the functions of its own module."""
    if isinstance(function, functools.partial):
        yield from (*function.args, *function.keywords.values(), *_used(function.func, seen))
        return
    owner = getattr(function, "__self__", function)
    if not inspect.ismodule(owner):
        yield from (owner, *getattr(owner, "__dict__", {}).values())
    if _draws_in_torch(function):
        yield GlobalRandomState
    plain = getattr(function, "__func__", function)
    plain = plain if inspect.isroutine(plain) else type(plain).__call__
    if not inspect.isfunction(plain) or plain in seen:
        return
    seen.add(plain)
    yield from (*(plain.__defaults__ or ()), *(plain.__kwdefaults__ or {}).values())
    cells = {}
    for name, cell in zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cells[name] = cell.cell_contents
    for value, code in _loaded(plain.__code__, plain.__globals__, cells):
        if _draws_in_torch(value):
            yield None if _passes_a_generator(code) else GlobalRandomState
        elif inspect.isfunction(value) and value.__globals__ is plain.__globals__:
            yield from _used(value, seen)
        else:
            yield getattr(value, "__self__", None) if inspect.isroutine(value) else value


def _loaded(
    code: types.CodeType, names: dict[str, Any], cells: dict[str, Any]
) -> Iterator[tuple[Any, types.CodeType]]:
    """Yield each outer variable that `code` reads. For a module, it is the member that it reads."""
    value = None
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and inspect.ismodule(value):
            value = getattr(value, step.argval, None)
        elif step.opname != "EXTENDED_ARG":
            if value is not None:
                yield value, code
            scope = {"LOAD_GLOBAL": names, "LOAD_DEREF": cells}.get(step.opname)
            value = scope.get(step.argval) if scope else None
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _loaded(constant, names, cells)


def _draws_in_torch(value: Any) -> bool:
    module = inspect.isroutine(value) and getattr(value, "__module__", None)
    return str(module).partition(".")[0] == "torch" and value.__name__.startswith(_TORCH_DRAWS)


def _passes_a_generator(code: types.CodeType) -> bool:
    """The names of a call's keywords are one constant."""
    return any(isinstance(each, tuple) and "generator" in each for each in code.co_consts)
