"""`Request`: what the caller of a restore asked for besides the path."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal, TypedDict

import attrs

from checkpoint.errors import UsageError
from checkpoint.graph.saved.selection import Patterns
from checkpoint.options import CheckpointOptions
from checkpoint.storage import PathArg

if TYPE_CHECKING:
    from checkpoint.analysis import Recipe


class Keywords(TypedDict, total=False):
    rename: Mapping[str, str] | None
    include: Patterns
    exclude: Patterns
    recipe: Recipe | PathArg | None
    on_mismatch: Literal["raise", "skip"]
    on_missing: Literal["warn", "raise", "ignore"]
    on_unused: Literal["warn", "raise", "ignore"]


def _reusable(patterns: Patterns) -> Patterns:
    """A resume may try several saves, and each needs the patterns again."""
    return list(patterns) if isinstance(patterns, Iterator) else patterns


@attrs.frozen
class Request:
    options: CheckpointOptions
    dry_run: bool = False
    verify_all: bool = False  # Also the values that nothing takes yet.
    rename: Mapping[str, str] | None = None
    include: Patterns = attrs.field(default=None, converter=_reusable)
    exclude: Patterns = attrs.field(default=None, converter=_reusable)
    recipe: Recipe | PathArg | None = None
    on_mismatch: str = "raise"
    on_missing: str = "warn"
    on_unused: str = "warn"

    def __attrs_post_init__(self) -> None:
        choices: dict[str, tuple[str, ...]] = {"on_mismatch": ("raise", "skip")}
        choices |= dict.fromkeys(["on_missing", "on_unused"], ("warn", "raise", "ignore"))
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise UsageError(
                    f"{name}: expected one of {allowed}, found {getattr(self, name)!r}"
                )


# The keywords that people bring from other libraries.
_ADVICE = {
    "strict": (
        "by default, what is missing or unused gives a warning. For strict=False, give "
        'on_missing="ignore" and on_unused="ignore"; for strict=True, give "raise" for both'
    ),
    "map_location": "each value goes to the device of the live one, so leave it out",
    "weights_only": "no code of a file is ever run, so leave it out",
}


def request_for(
    options: CheckpointOptions, how: Keywords, dry_run: bool = False, verify_all: bool = False
) -> Request:
    for name in _ADVICE.keys() & how.keys():
        raise UsageError(f"a restore takes no {name}: {_ADVICE[name]}")
    return Request(options, dry_run=dry_run, verify_all=verify_all, **how)
