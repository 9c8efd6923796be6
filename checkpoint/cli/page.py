"""A web page in one file, which fetches nothing."""

from __future__ import annotations

import html
import json
from importlib import resources
from typing import Any

from checkpoint.support.phrases import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def render(name: str, title: str, data: Any) -> str:
    """Join `name.html`, `name.css` and `name.js` with the style and script that pages share.

    The script finds `data` as `DATA`. JSON has no NaN or infinity, so `data` must hold none.
    """
    title = html.escape(printable(title))
    # Without a "<", no string can end the element that holds it.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{title}</title>
<style>
{_part("page.css")}{_part(f"{name}.css")}</style>
<h1>{title}</h1>
{_part(f"{name}.html")}<script type="application/json" id="data">{text}</script>
<script>
{_part("page.js")}{_part(f"{name}.js")}</script>
</html>
"""


def _part(name: str) -> str:
    return resources.files("checkpoint.cli").joinpath(name).read_text("utf-8")
