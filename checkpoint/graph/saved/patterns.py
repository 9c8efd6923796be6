"""Patterns of object paths, resolved by following edges and never by parsing keys."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from checkpoint.errors import MismatchError, UsageError
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.support.phrases import did_you_mean

_WILDCARD = re.compile(r"(\*\*|\*|\{[A-Za-z_]\w*\})")


class Found(NamedTuple):
    """An edge at which a pattern ends. For the root, `parent` is None."""

    parent: Found | None
    name: str
    node: int

    def trail(self) -> Iterator[Found]:
        """Yield this edge and those before it, up to the root."""
        at: Found | None = self
        while at is not None:
            yield at
            at = at.parent

    @property
    def path(self) -> str:
        return "/".join(reversed([at.name for at in self.trail() if at.parent]))


def steps_of(path: str) -> list[str]:
    if not isinstance(path, str):
        raise UsageError(f"expected a path such as 'model/dense', found {path!r}")
    return [step for step in path.strip().split("/") if step]


class Pattern:
    """`*` and `{name}` match within one step of a path, and `**` matches any number of steps.

    A pattern stands for all that lies beneath what it matches, so a final `**` adds nothing.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._steps = steps_of(text)
        while self._steps[-1:] == ["**"]:
            self._steps.pop()
        if any("**" in step and step != "**" for step in self._steps):
            raise UsageError(f"{text!r}: ** must be a whole step of the path; within one, use *")
        self._tests = [re.compile(_expression(step)) for step in self._steps]
        self._wildcards = _WILDCARD.findall("/".join(self._steps))

    def find(self, graph: SavedGraph) -> list[Found]:
        """Return each edge at which the pattern ends, by the shortest route to it."""
        queue = [(Found(None, "", graph.root), 0)]
        seen, found = {(graph.root, 0)}, {}
        for at, position in queue:
            if position == len(self._steps):
                found[at.parent and at.parent.node, at.name] = at
                continue
            children = graph.children[at.node]
            for name in self._candidates(graph, children, position):
                positions = {position}
                for step in name.split("/"):  # A name with slashes takes several steps.
                    positions = {after for p in positions for after in self._after(p, step)}
                for after in [len(self._steps)] if len(self._steps) in positions else positions:
                    if after == len(self._steps) or (children[name], after) not in seen:
                        seen.add((children[name], after))
                        queue.append((Found(at, name, children[name]), after))
        return list(found.values())

    def _candidates(self, graph: SavedGraph, children: dict[str, int], position: int) -> list[str]:
        step = self._steps[position]
        if graph.has_slashed_names or _WILDCARD.search(step):
            return list(children)
        return [step] if step in children else []

    def _after(self, position: int, step: str) -> Iterator[int]:
        while position < len(self._steps) and self._steps[position] == "**":
            yield position
            position += 1
        if position < len(self._steps) and self._tests[position].fullmatch(step):
            yield position + 1

    def fill(self, template: str, path: str) -> list[str]:
        """Return the steps of `template`, its wildcards replaced by what ours matched in `path`."""
        if not _WILDCARD.search(template):
            return steps_of(template)
        match = self._whole.fullmatch(path + "/" if path else "")
        assert match is not None
        captured: dict[str, list[str]] = {}
        for wildcard, text in zip(self._wildcards, match.groups(), strict=True):
            captured.setdefault(wildcard, []).append(text)

        def replacement(found: re.Match[str]) -> str:
            texts = captured.get(found[0])
            if texts:
                return texts[0] if found[0][0] == "{" else texts.pop(0)
            if found[0] == "**" and found.end() == len(template):
                return ""
            raise UsageError(f"{template!r} uses {found[0]}, which {self.text!r} does not provide")

        return steps_of(_WILDCARD.sub(replacement, template))

    @functools.cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile(
            "".join("((?:[^/]*/)*?)" if s == "**" else _expression(s) + "/" for s in self._steps)
        )

    def no_match(self, what: str, *graphs: SavedGraph) -> MismatchError:
        paths = (graph.path(node) for graph in graphs for node in list(graph.origins)[1:5000])
        return MismatchError(
            f"{what} {self.text!r} matches nothing.{did_you_mean(self.text, paths)}"
        )


def _expression(step: str) -> str:
    return "([^/]*?)".join(map(re.escape, _WILDCARD.split(step)[::2]))
