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
    # If the name was taken as several steps: those that the pattern matched, and the others.
    steps: str = ""
    rest: str = ""

    def trail(self) -> Iterator[Found]:
        """Yield this edge and those before it, up to the root."""
        at: Found | None = self
        while at is not None:
            yield at
            at = at.parent

    @property
    def path(self) -> str:
        return "/".join(reversed([at.name for at in self.trail() if at.parent]))

    @property
    def matched_path(self) -> str:
        return "/".join(reversed([at.steps or at.name for at in self.trail() if at.parent]))


def steps_of(path: str) -> list[str]:
    if not isinstance(path, str):
        raise UsageError(f"expected a path such as 'model/dense', found {path!r}")
    return [step for step in path.strip().split("/") if step]


class Pattern:
    """`*` and `{name}` match within one step of a path, and `**` matches any number of steps.

    A pattern stands for all that lies beneath what it matches, so a final `**` adds nothing.
    Dots separate steps too, as in a state dict, unless a name that has them is matched whole.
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
        found = self._find(graph)
        if not found and "." in self.text:
            return self._with_slashes.find(graph)
        # A restore takes "a.b" beside "a" for a/b, and its messages call it so.
        return found or (self._find(graph, beside_heads=True) if graph.has_compound_names else [])

    @functools.cached_property
    def _with_slashes(self) -> Pattern:
        return Pattern(self.text.replace(".", "/"))

    def _find(self, graph: SavedGraph, beside_heads: bool = False) -> list[Found]:
        queue = [(Found(None, "", graph.root), 0)]
        seen = {(graph.root, 0)}
        found: dict[object, Found] = {}
        for at, position in queue:
            if position == len(self._steps):
                found.setdefault((at.parent and at.parent.node, at.name), at)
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
                if "." in name and (beside_heads or name.partition(".")[0] not in children):
                    for edge, after in self._through_dots(
                        Found(at, name, children[name]), position
                    ):
                        if after == len(self._steps) or (edge.node, after) not in seen:
                            seen.add((edge.node, after))
                            queue.append((edge, after))
        return list(found.values())

    def _through_dots(self, edge: Found, position: int) -> Iterator[tuple[Found, int]]:
        """Yield where the pattern stands after a dotted name. It may also end inside the name."""
        parts, positions = edge.name.split("."), {position}
        for count, part in enumerate(parts, 1):
            positions = {after for p in positions for after in self._after(p, part)}
            edge = edge._replace(steps="/".join(parts[:count]), rest=".".join(parts[count:]))
            if len(self._steps) in positions:
                positions = {len(self._steps)}
                break
        return ((edge, after) for after in positions)

    def _candidates(self, graph: SavedGraph, children: dict[str, int], position: int) -> list[str]:
        step = self._steps[position]
        if graph.has_compound_names or _WILDCARD.search(step):
            return list(children)
        return [step] if step in children else []

    def _after(self, position: int, step: str) -> Iterator[int]:
        while position < len(self._steps) and self._steps[position] == "**":
            yield position
            position += 1
        if position < len(self._steps) and self._tests[position].fullmatch(step):
            yield position + 1

    def fill(self, template: str, found: Found) -> list[str]:
        """Return the path to which `template` moves an edge that this pattern found."""
        path = found.matched_path
        match = self._whole.fullmatch(path + "/" if path else "")
        if match is None:
            return self._with_slashes.fill(template.replace(".", "/"), found)
        steps = self._substituted(template, match)
        if not found.steps:
            return steps
        # What stays in its state dict is one key again.
        holder = steps_of(found.parent.matched_path if found.parent else "")
        size = len(holder) if steps[: len(holder)] == holder else len(steps)
        key = ".".join(filter(None, [*steps[size:], found.rest]))
        return [*steps[:size], key] if key else steps

    def _substituted(self, template: str, match: re.Match[str]) -> list[str]:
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
