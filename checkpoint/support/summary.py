"""Objects that display as a heading and a small table, in a terminal and in a notebook."""

from __future__ import annotations

import abc


class Summarized(abc.ABC):
    @abc.abstractmethod
    def _summary(self) -> tuple[str, list[tuple[str, str]]]: ...

    def __repr__(self) -> str:
        heading, rows = self._summary()
        width = max([8, *(len(label) for label, _ in rows)])
        return "\n".join([heading, *(f"  {label:{width}} {text}" for label, text in rows)])

    def _repr_html_(self) -> str:
        from html import escape

        heading, rows = self._summary()
        cell = '<td style="text-align:left">'
        body = (
            f"<tr>{cell}{escape(label)}{cell}<code>{escape(text)}</code>" for label, text in rows
        )
        return f"<b>{escape(heading)}</b><table>{''.join(body)}</table>"
