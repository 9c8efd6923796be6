"""Names and lists as they appear in messages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence


def is_text(text: str) -> bool:
    """Tell whether UTF-8 can hold a string, which it cannot if that has lone surrogates."""
    return text.encode(errors="replace").decode() == text


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def some_of(items: Sequence[str], limit: int = 5) -> str:
    """Join the first few items and count the rest."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def bullets(heading: str, lines: Iterable[str]) -> str:
    return "\n  ".join([heading, *lines])


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """Return a sentence that suggests near names, with a leading space, or ""."""
    import difflib

    lowered = name.lower()
    # Comparing is quadratic in the length of a name, and a hint is not worth seconds.
    candidates = [n for n in names if len(n) < 500][:100_000]
    near = [n for n in candidates if lowered and lowered in n.lower()][:3]
    near = near or difflib.get_close_matches(name[:500], candidates[:5000], n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def natural(text: str) -> list[tuple[int, str]]:
    """A sort key that puts layer_2 before layer_10."""
    parts = re.split("([0-9]+)", text)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else (0, p) for i, p in enumerate(parts)]
