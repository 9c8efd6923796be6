"""Names and lists as they appear in messages."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

MAX_MESSAGE = 2000  # Characters. A restore's status has the lists in full.
_MAX_NAME = 160
_UNSPELLABLE = 10**4300  # Python refuses to write an integer from here on in digits.
_PASSWORD = re.compile(r"(://[^/:\s]{0,200}:)[^/\s]{1,2000}(?=@)")
_SIGNATURE = re.compile(r"([?&][\w-]{0,40}(?:signature|sig|token)=)[^&\s'\"):,]+", re.IGNORECASE)


class Lines(str):
    """Message text whose line breaks are intended. In any other message they are escaped."""


def is_text(text: str) -> bool:
    """Tell whether a string can be encoded as UTF-8, which fails if it has lone surrogates."""
    return text.encode(errors="replace").decode() == text


def is_spellable_integer(key: object) -> bool:
    """Tell whether a dict's key is an integer whose digits can be a name."""
    return type(key) is int and abs(key) < _UNSPELLABLE


def spelled(key: object, spell: Callable[[object], str] = str) -> str:
    """Return a key as text, even if it is or holds an integer that is too long for that."""
    try:
        return spell(key)
    except ValueError:
        return f"<{type(key).__name__} of too many digits>"


def redacted(text: str) -> str:
    """Hide the passwords and signatures of URLs, since messages end up in logs."""
    return _SIGNATURE.sub(r"\1***", _PASSWORD.sub(r"\1***", text)) if "://" in text else text


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive a terminal."""
    text = redacted(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def clipped(text: str, limit: int = _MAX_NAME) -> str:
    """Shorten a text in the middle, since a path's or message's end says as much as its start."""
    text = redacted(text)  # What is left of a URL might not be known for one.
    if len(text) <= limit:
        return text
    return f"{text[: limit * 2 // 3 - 3]} … {text[-(limit // 3) :]}"


def as_message(text: object) -> Lines:
    """Return the text of an error or warning, escaped and shortened for display."""
    return Lines(clipped(text if isinstance(text, Lines) else printable(str(text)), MAX_MESSAGE))


def some_of(items: Sequence[str], limit: int = 5) -> str:
    """Join the first few items and count the rest."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(clipped, items[:limit])) + rest


def bullets(heading: str, lines: Sequence[str], where_all_are: str = "") -> Lines:
    """List as many lines as a message has room for, and count the rest."""
    shown = [clipped(printable(heading), 400)] if heading else []
    room = MAX_MESSAGE - sum(map(len, shown)) - len(where_all_are) - 30
    for position, line in enumerate(lines):
        text = clipped(printable(line), 600)
        room -= len(text) + 3
        if room < 0:
            shown.append(f"and {len(lines) - position:,} more{where_all_are}")
            break
        shown.append(text)
    return Lines(("\n  " if heading else "\n").join(shown))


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
