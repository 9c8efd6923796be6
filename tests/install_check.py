"""Install from a built wheel and from a git URL, and run the README's numpy example elsewhere."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.docs import ROOT, blocks


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(list(map(str, command)), check=True, cwd=cwd, env=env, stdout=subprocess.DEVNULL)


with tempfile.TemporaryDirectory() as temporary:
    work = Path(temporary)
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT, cwd=work)
    [wheel] = work.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {n.split("/")[0] for n in names if ".dist-info" not in n} == {"checkpoint", "trackable"}
    assert {"checkpoint/py.typed", "trackable/py.typed"} <= set(names)
    for label, source in {"wheel": wheel, "git": f"git+{ROOT.resolve().as_uri()}"}.items():
        python = work / label / "bin" / "python"
        run(sys.executable, "-m", "venv", label, cwd=work)
        run(python, "-m", "pip", "install", "-q", source, cwd=work)
        run(python, "-c", blocks(ROOT / "README.md")[1], cwd=work / label)
        for arguments in ["--version"], ["graph", "run", "--format", "html"]:
            run(python.with_name("ckpt"), *arguments, cwd=work / label)
        print(f"installed from {label}: the README's numpy example runs")
