"""`CheckpointMaker`: saving and restoring a fixed set of variables by name."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from checkpoint.api.named_tensors import (
    Format,
    Wanted,
    check_requests,
    save_tensors,
    verify_by_name,
)
from checkpoint.errors import UsageError
from checkpoint.opening.opener import opened
from checkpoint.options import CheckpointOptions
from checkpoint.storage import PathArg, path_text
from checkpoint.tensor import tensors
from checkpoint.tensor.tensors import Array
from trackable import SaveableObject, SaveSpec, Variable

Saved = Variable | SaveableObject


class CheckpointMaker:
    """The counterpart of `tf.compat.v1.train.Saver`: each reads the other's files.

    `variables` is a list of named `Variable`s and `SaveableObject`s, or a dict from names to
    those or to arrays.
    """

    def __init__(self, variables: Iterable[Saved] | Mapping[str, Saved | Array]) -> None:
        if isinstance(variables, Mapping):
            named = list(variables.items())
        else:
            named = [(getattr(variable, "name", ""), variable) for variable in variables]
        self._variables: dict[str, Saved | Array] = {}
        for name, variable in named:
            if not isinstance(variable, Variable | SaveableObject | np.ndarray) or not name:
                raise UsageError(
                    f"expected named Variables or saveables, or a dict of those or of arrays; "
                    f"found a {type(variable).__name__}"
                )
            if name in self._variables:
                raise UsageError(f"two variables are both named {name!r}; names must be unique")
            self._variables[name] = variable

    @functools.cached_property
    def _plan(self) -> dict[str, Array | SaveableObject]:
        """The live memory of each variable, and the saveables, in Saver's order."""
        return {
            name: each if isinstance(each, SaveableObject) else tensors.as_array(each, name)
            for name, each in sorted(self._variables.items())
        }

    def save(
        self,
        prefix: PathArg,
        format: Format = "v2",
        options: CheckpointOptions | None = None,
        *,
        global_step: Any = None,
    ) -> str:
        """Write `prefix`, or `prefix-<global_step>`, and return that."""
        named: dict[str, Any] = {}
        for name, each in self._plan.items():
            specs = each.specs if isinstance(each, SaveableObject) else [SaveSpec(each, "", name)]
            for spec in specs:
                if spec.name in named and not (spec.slice_spec and named[spec.name][0].slice_spec):
                    raise UsageError(f"two tensors are both named {spec.name!r}")
                named.setdefault(spec.name, []).append(spec)
        suffix = "" if global_step is None else f"-{int(global_step)}"
        return save_tensors(path_text(prefix) + suffix, named, format, options=options)

    def restore(self, prefix: PathArg, options: CheckpointOptions | None = None) -> None:
        """Fill every variable from the tensor of its name, or none of them."""
        arrays = [(n, a) for n, a in self._plan.items() if not isinstance(a, SaveableObject)]
        saveables = [each for each in self._plan.values() if isinstance(each, SaveableObject)]
        requests = [Wanted(s.name, s.dtype, s.slice_spec) for each in saveables for s in each.specs]
        with opened(prefix, options) as source:
            check_requests(source, requests)
            fill = verify_by_name(source, arrays, options)
            values = iter(
                source.read_many([(r.name, r.box) for r in requests], source.workers(options))
            )
            for saveable in saveables:  # They may refuse, so they come before the variables.
                saveable.restore([next(values) for _ in saveable.specs], None)
            fill()
