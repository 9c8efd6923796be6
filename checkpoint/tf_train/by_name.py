"""TensorFlow 1's ways to read tensors by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from checkpoint.api.checkpoint_reader import CheckpointReader, load_checkpoint
from checkpoint.api.named_tensors import verify_by_name
from checkpoint.errors import MismatchError, UsageError
from checkpoint.opening.opener import opened
from checkpoint.options import CheckpointOptions
from checkpoint.storage import PathArg
from checkpoint.support.phrases import some_of
from checkpoint.tensor.tensors import Array
from trackable import Variable


def NewCheckpointReader(
    filepattern: PathArg, options: CheckpointOptions | None = None
) -> CheckpointReader:
    """TensorFlow 1's name for `load_checkpoint`."""
    return load_checkpoint(filepattern, options)


def init_from_checkpoint(
    ckpt_dir_or_file: PathArg,
    assignment_map: Mapping[str, Any] | Iterable[tuple[str, Any]],
    options: CheckpointOptions | None = None,
) -> None:
    """Fill variables or arrays from the tensors that they are listed under, or none of them."""
    pairs = assignment_map.items() if isinstance(assignment_map, Mapping) else assignment_map
    targets = [(name, _memory(variable)) for name, variable in pairs]
    with opened(ckpt_dir_or_file, options) as source:
        verify_by_name(source, targets, options)()


def warm_start(
    ckpt_to_initialize_from: PathArg,
    vars_to_warm_start: Iterable[Variable],
    *,
    var_name_to_prev_var_name: Mapping[str, str] | None = None,
    options: CheckpointOptions | None = None,
) -> None:
    """Fill variables from the tensors of their names, or of the names that they had."""
    variables, former = list(vars_to_warm_start), var_name_to_prev_var_name or {}
    arrays = list(map(_memory, variables))
    if stray := sorted(former.keys() - {variable.name for variable in variables}):
        raise UsageError(f"var_name_to_prev_var_name has {some_of(stray)}, but no variable does")
    with opened(ckpt_to_initialize_from, options) as source:
        keys_by_name: dict[str, list[str]] = {}
        for node in proto.nodes if (proto := source.graph_proto()) else ():
            for attribute in node.attributes:
                keys_by_name.setdefault(attribute.full_name, []).append(attribute.checkpoint_key)
        targets = []
        for variable, array in zip(variables, arrays, strict=True):
            name = former.get(variable.name, variable.name)
            key, *others = keys_by_name.get(name, [name])
            if others:
                raise MismatchError(
                    f"{source.path} has several variables named {name!r}; give the key of one in "
                    f"var_name_to_prev_var_name: {some_of([key, *others])}"
                )
            targets.append((key, array))
        verify_by_name(source, targets, options)()


def _memory(variable: Any) -> Array:
    if isinstance(variable, list | tuple) and len(variable) == 1:
        [variable] = variable
    if not isinstance(variable, Variable | np.ndarray):
        raise UsageError(
            f"expected a Variable or an array, found a {type(variable).__name__}. Names, scopes "
            "and partitioned variables need TensorFlow's graph; give the variables themselves"
        )
    return np.asarray(variable)
