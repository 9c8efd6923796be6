"""Run the docs' examples with the oldest torch, each page as far as its imports allow."""

import importlib.util
import itertools
import re
import tempfile

from tests.docs import PAGES, blocks
from tests.helpers import python

THE_ONLY_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
THE_ONLY_RANK["GLOO_SOCKET_IFNAME"] = "lo"


def can_run(block):
    packages = re.findall(r"^(?:import|from) (\w+)", block, re.MULTILINE)
    return all(map(importlib.util.find_spec, packages))


ran = []
for page in PAGES:
    code = "\n".join(itertools.takewhile(can_run, blocks(page)))
    if "import torch" in code:
        with tempfile.TemporaryDirectory() as folder:
            python("-c", code, cwd=folder, env=THE_ONLY_RANK)
        ran.append(page.name)
assert {"README.md", "frameworks.md", "other-formats.md"} <= set(ran), ran
print("ran the examples of", *ran)
