"""`Recipe`: steps that turn saved tensors into the ones that are wanted."""

from __future__ import annotations

import inspect
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from checkpoint.analysis import ops
from checkpoint.errors import UsageError, positive
from checkpoint.graph.saved.patterns import Pattern, steps_of
from checkpoint.support.phrases import did_you_mean, some_of

MAX_STEPS = 10_000
_VERSION = 1
# Finds very long dotted keys, for which tomllib takes quadratic time and memory.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){50}""")


class Step(NamedTuple):
    name: str
    match: tuple[str, ...]
    to: tuple[str, ...]
    op: ops.Op | None = None
    arguments: tuple[Any, ...] = ()  # The arguments that are neither paths nor part of `op`.


class Recipe:
    """Steps that edit a checkpoint as it is read. docs/surgery.md describes them.

    Each method returns a new recipe with one more step. `match` is a pattern for the paths as the
    earlier steps left them, and `to` may use its wildcards.
    """

    def __init__(self, steps: Sequence[Step] = ()) -> None:
        self.steps = tuple(steps)

    def _then(
        self, name: str, match: Any, to: Any = (), op: ops.Op | None = None, *arguments: Any
    ) -> Recipe:
        patterns, targets = ((x,) if isinstance(x, str) else tuple(x) for x in (match, to))
        for text in (*patterns, *targets):
            Pattern("/".join(steps_of(text)))
        if (name == "split" and not targets) or (name != "constant" and not patterns):
            raise UsageError(f"{name}: expected at least one path in each list")
        if len(self.steps) == MAX_STEPS:
            raise UsageError(f"a recipe has at most {MAX_STEPS:,} steps; wildcards need fewer")
        return Recipe([*self.steps, Step(name, patterns, targets, op, arguments)])

    def rename(self, match: str, to: str) -> Recipe:
        """Move each subtree that matches to the path `to`."""
        return self._then("rename", [match], [to])

    def drop(self, match: str) -> Recipe:
        """Remove each subtree that matches."""
        return self._then("drop", [match])

    def cast(self, match: str, dtype: Any = None) -> Recipe:
        """Convert the matched tensors to `dtype`, by default that of the live value."""
        return self._then("cast", [match], op=ops.Cast(dtype))

    def transpose(self, match: str, axes: Sequence[int] | None = None) -> Recipe:
        """Permute the axes of the matched tensors. Without `axes`, reverse them."""
        return self._then("transpose", [match], op=ops.Transpose(axes))

    def reshape(self, match: str, shape: Sequence[int] | None = None) -> Recipe:
        """Reshape the matched tensors. Sizes of -1, or an omitted `shape`, are inferred."""
        return self._then("reshape", [match], op=ops.Reshape(shape))

    def squeeze(self, match: str, axis: int | None = None) -> Recipe:
        """Remove an axis of size 1 from the matched tensors. Without `axis`, remove all such."""
        return self._then("squeeze", [match], op=ops.Squeeze(axis))

    def slice(
        self, match: str, axis: int = 0, start: int | None = None, stop: int | None = None
    ) -> Recipe:
        """Keep `start:stop` along an axis of the matched tensors."""
        return self._then("slice", [match], op=ops.Slice(axis, start, stop))

    def pad(self, match: str, axis: int = 0, size: int | None = None, value: Any = 0) -> Recipe:
        """Append `value` along an axis up to `size`, by default that of the live value."""
        return self._then("pad", [match], op=ops.Pad(axis, size, value))

    def split(
        self,
        match: str,
        to: Sequence[str],
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        even: bool = False,
    ) -> Recipe:
        """Cut each matched tensor along an axis, into one part for each path in `to`.

        Sizes that are -1 or left out are inferred. `even` makes all parts the same size.
        """
        return self._then("split", [match], to, ops.Split(axis, sizes, even))

    def concat(self, match: Sequence[str], to: str, axis: int = 0) -> Recipe:
        """Replace the matches that give the same `to` by their concatenation along `axis`."""
        return self._then("concat", match, [to], ops.Concat(axis))

    def stack(self, match: Sequence[str], to: str, axis: int = 0) -> Recipe:
        """Replace the matches that give the same `to` by their stack along a new `axis`."""
        return self._then("stack", match, [to], ops.Stack(axis))

    def mean(self, match: Sequence[str], to: str, weights: Sequence[float] | None = None) -> Recipe:
        """Replace the matches that give the same `to` by their mean, weighted by `weights`."""
        return self._then("mean", match, [to], ops.Mean(weights))

    def constant(
        self, to: str, value: Any, dtype: Any = None, shape: Sequence[int] | None = None
    ) -> Recipe:
        """Add a tensor at `to`. A scalar `value` fills it; `dtype` and `shape` may be inferred."""
        return self._then("constant", [], [to], ops.Constant(value, dtype, shape))

    def rename_slot(self, match: str, name: str, to: str) -> Recipe:
        """Rename the slot `name` to `to` in the optimizers that match."""
        return self._then("rename_slot", [match], (), None, str(name), str(to))

    def add_slot(
        self,
        match: str,
        name: str,
        value: Any = 0,
        dtype: Any = "float32",
        shape: Sequence[int] | None = None,
        source: str | None = None,
    ) -> Recipe:
        """Add the slot `name` for each variable that already has a slot in a matched optimizer.

        The slot is filled with `value` and has `shape`, by default the variable's. With `source`,
        the path of a tensor, it is a copy of that tensor instead.
        """
        op = ops.Cast(dtype) if source else ops.Constant(value, dtype, shape)
        return self._then("add_slot", [match], (), op, str(name), source)

    @classmethod
    def from_keras(
        cls,
        layers: Mapping[str, str] | None = None,
        *,
        flattened: Mapping[str, int] | None = None,
        ignore_settings: str | Sequence[str] = (),
    ) -> Recipe:
        """Convert Keras layers, by name or object path, for the torch modules at live paths.

        Without `layers`, the restore fails with a proposal. `flattened` has the number of channels
        for each Dense that follows a Flatten. `ignore_settings` names the layers whose modules are
        meant to have another epsilon, stride or the like. docs/leaving-tensorflow.md has the rest.
        """
        pairs = layers.items() if isinstance(layers, Mapping) else [(layers, None)]
        if layers is not None and not all(isinstance(x, str) for pair in pairs for x in pair):
            raise UsageError(
                f"expected a dict from layer names to live paths, found {layers!r:.80}"
            )
        channels = {name: positive("flattened", n) for name, n in dict(flattened or {}).items()}
        ignored = {ignore_settings} if isinstance(ignore_settings, str) else set(ignore_settings)
        for keyword, names in ("flattened", set(channels)), ("ignore_settings", ignored):
            if layers is not None and (stray := sorted(names - layers.keys())):
                raise UsageError(f"{keyword} has {some_of(stray)}, which is not among the layers")
        arguments = None if layers is None else dict(layers), channels, frozenset(ignored)
        return cls([Step("from_keras", (), (), None, arguments)])

    @classmethod
    def from_toml(cls, text: str, source: str = "the recipe") -> Recipe:
        """Read `[[step]]` tables, each with `op`, the name of a method, and its arguments."""
        if _LONG_KEY.search(text):
            raise UsageError(f"{source} has a key of over 50 dotted parts; a recipe's have one")
        try:
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{source} is not valid TOML: {error}") from None
        if (version := document.pop("version", _VERSION)) != _VERSION:
            raise UsageError(f"{source}: expected version = {_VERSION}, found {version!r:.20}")
        steps = document.pop("step", None)
        if document or not isinstance(steps, list) or not all(isinstance(s, dict) for s in steps):
            found = list(document) or steps or "nothing"
            raise UsageError(f"{source}: expected only [[step]] tables, found {found!s:.80}")
        recipe = cls()
        for number, arguments in enumerate(steps, 1):
            try:
                recipe = _with_table(recipe, arguments)
            except (ValueError, TypeError) as error:
                raise UsageError(f"{source}, step {number}: {error}") from None
        return recipe


def _with_table(recipe: Recipe, table: dict[str, Any]) -> Recipe:
    """Return `recipe` followed by the step that a TOML table describes."""
    arguments = {key.strip().lower(): value for key, value in table.items()}
    name = str(arguments.pop("op", "")).strip().lower()
    if name not in _OPS:
        raise UsageError(f"expected op to be one of {', '.join(_OPS)}, found {name!r}")
    method: Callable[..., Recipe] = getattr(recipe, name)
    signature = inspect.signature(method)
    for key, value in arguments.items():
        if key not in signature.parameters:
            raise UsageError(
                f"{name} has no argument {key!r}.{did_you_mean(key, signature.parameters)}"
            )
        if key in ("axis", "start", "stop", "size") and type(value) is not int:
            raise UsageError(f"{key}: expected an integer, found {value!r}")
    if isinstance(arguments.get("dtype"), str):
        arguments["dtype"] = arguments["dtype"].strip().lower()
    signature.bind(**arguments)
    return method(**arguments)


_OPS = [
    name for name, member in vars(Recipe).items() if inspect.isfunction(member) and name[0] != "_"
]
