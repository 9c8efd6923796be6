"""Registered savers: functions that write the files for a whole group of objects themselves."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from checkpoint.errors import UsageError
from trackable import Trackable


class RegisteredSaver(NamedTuple):
    predicate: Callable[[Any], bool]
    save_fn: Callable[..., Any]
    restore_fn: Callable[..., Any]
    strict_predicate_restore: bool


SAVERS: dict[str, RegisteredSaver] = {}


def register_checkpoint_saver(
    package: str = "Custom",
    name: str | None = None,
    predicate: Callable[[Any], bool] | None = None,
    save_fn: Callable[..., Any] | None = None,
    restore_fn: Callable[..., Any] | None = None,
    strict_predicate_restore: bool = True,
) -> None:
    """Save every `Trackable` that passes `predicate` through a pair of functions.

    `save_fn(trackables=, file_prefix=)` gets the objects by name, writes checkpoints whose
    prefixes begin with `file_prefix`, and returns those prefixes. They become the first shards.
    `restore_fn(trackables=, merged_prefix=)` reads its tensors from `merged_prefix`.
    """
    full_name = f"{package}.{name}"
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9._-]+", full_name):
        raise UsageError(f"a saver's name has letters, digits, '.', '_' and '-'; found {name!r}")
    if not (callable(predicate) and callable(save_fn) and callable(restore_fn)):
        raise UsageError(f"saver {full_name}: predicate, save_fn and restore_fn must be functions")
    if full_name in SAVERS:
        raise UsageError(f"a saver named {full_name} is already registered")
    SAVERS[full_name] = RegisteredSaver(predicate, save_fn, restore_fn, strict_predicate_restore)


def registered_saver_of(obj: Any) -> str | None:
    """Return the name of the saver registered last that accepts `obj`."""
    if not isinstance(obj, Trackable):
        return None
    return next((name for name in reversed(SAVERS) if SAVERS[name].predicate(obj)), None)
