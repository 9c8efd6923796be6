"""Benchmark results as tables and a chart."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
COLUMNS = ["save", "save with fsync", "restore", "restore, cold disk"]
PACKAGES = ["numpy", "tensorflow-cpu", "safetensors", "torch", "orbax-checkpoint"]


class Results:
    def __init__(self):
        self.large, self.many, self._ratios, self._shown = {}, {}, [], []

    def at_most(self, label, value, limit, shown=False):
        self.note(label, value, f"at most {limit}" + ": **missed**" * bool(value > limit), shown)

    def at_least(self, label, value, limit):
        self.note(label, value, f"at least {limit}" + ": **missed**" * bool(value < limit))

    def note(self, label, value, target="", shown=False):
        """The figures that are `shown` go into the docs."""
        self._ratios.append([label, f"{value:.2f}" if value < 10 else f"{value:.0f}", target])
        self._shown += [self._ratios[-1][:2]] * shown
        print(*self._ratios[-1], sep="  ", flush=True)

    def markdown(self):
        parts = []
        for title, times in ("Large, ms", self.large), ("Many, ms", self.many):
            columns = [column for column in COLUMNS if ("ours", column) in times]
            rows = [[name, *(cell(times, name, c) for c in columns)] for name in names(times)]
            parts += [table([title, *columns], rows)] if times else []
        return "\n\n".join(
            [*parts, table(["Measure", "Result", "Target"], self._ratios), machine()]
        )

    def write_docs(self):
        page = DOCS / "performance.md"
        before, _, after = re.split(r"<!-- (?:end of )?results -->", page.read_text())
        results = f"{table(['Measure', 'Result'], self._shown)}\n\n{machine()}"
        page.write_text(f"{before}<!-- results -->\n{results}\n<!-- end of results -->{after}")
        self._chart(DOCS / "images" / "performance.png")

    def _chart(self, path):
        from matplotlib.figure import Figure

        figure = Figure(figsize=(12, 5), layout="constrained")
        workloads = {"498 MB": self.large, "10,000 variables": self.many}
        for row, (title, times) in zip(
            figure.subplots(2, len(COLUMNS), sharey="row"), workloads.items(), strict=True
        ):
            for axes, column in zip(row, COLUMNS, strict=True):
                if ("ours", column) not in times:
                    axes.set_visible(False)
                    continue
                labels = names(times)[::-1]
                colors = ["#1f6feb" if name == "ours" else "#b6bdc6" for name in labels]
                bars = axes.barh(labels, [times[name, column] for name in labels], color=colors)
                axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
                axes.set_title(f"{title}\n{column} (ms)", fontsize=10, loc="left")
                axes.set_xticks([])
                axes.margins(x=0.2)
                axes.spines[["top", "right", "bottom"]].set_visible(False)
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, dpi=100)


def names(times):
    return sorted({name for name, _ in times}, key=lambda name: (name != "ours", name.lower()))


def cell(times, name, column):
    return f"{times[name, column]:,.0f}"


def table(header, rows):
    return "\n".join(
        "| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} cores, "
        f"{memory:.0f} GiB, Linux {platform.release().split('-')[0]}, "
        f"Python {platform.python_version()}.\n"
        + ", ".join(f"{name} {version(name)}" for name in PACKAGES)
        + "."
    )
