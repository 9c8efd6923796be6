"""Coverage-guided fuzzing: `python -m tests.fuzz TARGET [SECONDS]`, or no argument to list them."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["checkpoint"]):
    import checkpoint

    for name in checkpoint.__all__:
        getattr(checkpoint, name)
    from checkpoint.formats import registry
    from checkpoint.formats.common import unread_formats  # noqa: F401
    from checkpoint.formats.pytorch import (
        export_source,  # noqa: F401
        torch_source,  # noqa: F401
    )
    from tests.fuzz import foreign_targets, jax_targets, rank_targets, wrapper_targets  # noqa: F401
    from tests.fuzz.targets import TARGETS

    list(registry.formats())

if len(sys.argv) < 2:
    print(*TARGETS)
    sys.exit()

run, seeds = TARGETS[sys.argv[1]].run, TARGETS[sys.argv[1]].seeds
work = Path(tempfile.mkdtemp(prefix="fuzz-"))
for folder in "corpus", "files":
    (work / folder).mkdir()
for number, seed in enumerate(seeds()):
    (work / "corpus" / str(number)).write_bytes(seed)
run(seeds()[0], work / "files")  # Libraries reserve their address space before it is limited.
flags = {
    "max_total_time": sys.argv[2] if len(sys.argv) > 2 else 600,
    "rss_limit_mb": 1024,
    "malloc_limit_mb": 1024,
    "timeout": 20,
    "artifact_prefix": f"{work}/",
}
arguments = [sys.argv[0], str(work / "corpus"), *(f"-{k}={v}" for k, v in flags.items())]
if sys.platform == "linux":  # Memory that is allocated but never touched counts too.
    import resource

    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**30, size + 2**30))
atheris.Setup(arguments, lambda data: run(data, work / "files"))
atheris.Fuzz()
