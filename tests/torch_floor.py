"""Run the docs' examples with the oldest torch, each page as far as its imports allow."""

import importlib.util
import itertools
import re
import tempfile

from tests.docs import PAGES, blocks
from tests.helpers import python
from tests.interop.launching import as_the_only_rank


def can_run(block):
    packages = re.findall(r"^(?:import|from) (\w+)", block, re.MULTILINE)
    return all(map(importlib.util.find_spec, packages))


ran = []
for page in PAGES:
    code = "\n".join(itertools.takewhile(can_run, blocks(page)))
    if "import torch" in code:
        with tempfile.TemporaryDirectory() as folder, as_the_only_rank() as env:
            python("-c", code, cwd=folder, env=env)
        ran.append(page.name)
assert {"README.md", "frameworks.md", "other-formats.md"} <= set(ran), ran
print("ran the examples of", *ran)
