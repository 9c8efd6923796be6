"""A heading and a small table, as an object displays itself in a terminal and in a notebook."""

from __future__ import annotations

from typing import NamedTuple

from checkpoint.support.phrases import redacted


class Summary(NamedTuple):
    heading: str
    rows: list[tuple[str, str]]  # A label and its text.

    def as_text(self) -> str:
        width = max([8, *(len(label) for label, _ in self.rows)])
        lines = (f"  {label:{width}} {text}" for label, text in self.rows)
        return redacted("\n".join([self.heading, *lines]))

    def as_html(self) -> str:
        from html import escape

        cell = '<td style="text-align:left">'
        body = (
            f"<tr>{cell}{escape(label)}{cell}<code>{escape(redacted(text))}</code>"
            for label, text in self.rows
        )
        return f"<b>{escape(redacted(self.heading))}</b><table>{''.join(body)}</table>"
