"""Writing to the terminal. Names from a file pass through `printable` and are never markup."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click
import numpy as np

from checkpoint.support.phrases import printable

_PROGRESS_AFTER = 0.3  # Seconds. Quick work shows no bar.


def styled(text: str, **style: Any) -> str:
    plain = printable(text)
    return click.style(plain, **style) if text and not os.environ.get("NO_COLOR") else plain


def echo(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))


def echo_json(document: object) -> None:
    click.echo(json.dumps(for_json(document), indent=1))


def for_json(value: Any) -> Any:
    """Turn records into dicts, and what JSON lacks (NaN, infinity, bytes, complex) into strings."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): for_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return for_json(value.tolist())
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list | tuple | set):
        return list(map(for_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    is_plain = value is None or isinstance(value, int | str)
    return value if is_plain or (isinstance(value, float) and math.isfinite(value)) else str(value)


def columns(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Align all columns but the last, which is free to be long."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    return [
        "  ".join(
            [
                *(
                    (c.rjust if i in right else c.ljust)(w)
                    for i, (c, w) in enumerate(zip(row, widths, strict=False))
                ),
                row[-1],
            ]
        ).rstrip()
        for row in rows
    ]


def size_text(size: float) -> str:
    for unit in "B", "kB", "MB", "GB", "TB":
        if size < 999.95:
            break
        size /= 1000 if unit != "TB" else 1
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a `progress` callback if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    parts = (
        "{task.description}",
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*parts, console=Console(stderr=True), transient=True)
    task, start = bar.add_task(label), time.monotonic()

    def report(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if time.monotonic() - start > _PROGRESS_AFTER:
            bar.start()

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
