"""Telling a value that only holds a place for a saved one from a value that means something."""

from __future__ import annotations

from typing import Any

from checkpoint.graph.live.contents import CONTAINERS, Contents


def is_placeholder(value: Any, contents: Contents) -> bool:
    """Only None and empty containers are, and containers of those."""
    return not contents.holds(value, _means_something)


def _means_something(_: Contents, value: Any) -> bool:
    return value is not None and not isinstance(value, CONTAINERS)
