"""`CheckpointMaker`: saving and restoring a fixed set of variables by name."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from checkpoint.api.named_tensors import Format, Wanted, check_requests, save_tensors
from checkpoint.errors import UsageError
from checkpoint.formats.opener import opened
from checkpoint.options import DEFAULTS, CheckpointOptions
from checkpoint.storage import PathArg
from checkpoint.tensor import tensors
from checkpoint.tensor.tensors import Array, Read
from trackable import Variable


class CheckpointMaker:
    """The counterpart of `tf.compat.v1.train.Saver`: each reads the other's files.

    `variables` is a list of named `Variable`s, or a dict from names to variables or arrays.
    """

    def __init__(self, variables: Iterable[Variable] | Mapping[str, Variable | Array]) -> None:
        if isinstance(variables, Mapping):
            named = list(variables.items())
        else:
            named = [(getattr(variable, "name", ""), variable) for variable in variables]
        self._variables: dict[str, Variable | Array] = {}
        for name, variable in named:
            if not isinstance(variable, Variable | np.ndarray) or not name:
                raise UsageError(
                    f"expected named Variables, or a dict of Variables or arrays; "
                    f"found a {type(variable).__name__}"
                )
            if name in self._variables:
                raise UsageError(f"two variables are both named {name!r}; names must be unique")
            self._variables[name] = variable

    @functools.cached_property
    def _plan(self) -> dict[str, Array]:
        """The live memory of each variable, in Saver's order."""
        return {n: tensors.as_array(self._variables[n], n) for n in sorted(self._variables)}

    def save(
        self, prefix: PathArg, format: Format = "v2", options: CheckpointOptions | None = None
    ) -> str:
        return save_tensors(prefix, self._plan, format, options=options)

    def restore(self, prefix: PathArg, options: CheckpointOptions | None = None) -> None:
        """Fill every variable from the tensor of its name, or none of them."""
        for name, array in self._plan.items():
            if not array.flags.writeable or array.dtype.kind in "SUT":
                raise UsageError(f"{name}: cannot restore into a read-only or fixed-width array")
        reads = [Read(name, array) for name, array in self._plan.items()]
        with opened(prefix, options) as source:
            requests = [
                Wanted(n, tensors.dtype_of(a), None, a.shape) for n, a in self._plan.items()
            ]
            check_requests(source, requests)
            if (options or DEFAULTS).verify_first:
                source.verify(reads, source.workers(options))()
            else:
                source.fill(reads, source.workers(options))
