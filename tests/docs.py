"""Finding the examples in the docs. The Python blocks of one page make one program."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PEERS = re.compile(
    r"^(import|from) (torch|jax|keras|tensorflow|safetensors|fsspec)\b", re.MULTILINE
)


def blocks(page, language="python"):
    text = page.read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def programs(need_peers):
    found = {page.name: "\n".join(blocks(page)) for page in PAGES if blocks(page)}
    return {name: code for name, code in found.items() if bool(PEERS.search(code)) == need_peers}
