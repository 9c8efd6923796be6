"""Lightning's strategies that shard a model. Each goes round a plugin for some of its work."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from checkpoint.errors import UsageError
from checkpoint.integrations import patches
from checkpoint.integrations.listeners import is_stock
from checkpoint.options import CheckpointOptions

_WHOLE_FILES = "ModelParallelStrategy(save_distributed_checkpoint=False)"


def about_to_get_the_plugin(frame: FrameType | None) -> Any:
    """Return the strategy, if `frame` is the one in which Lightning gives it its plugins."""
    if frame and frame.f_code.co_name == "_lazy_init_strategy":
        return frame.f_locals["self"].strategy
    return None


def check(strategy: Any, options: CheckpointOptions) -> None:
    for name in "FSDPStrategy", "DeepSpeedStrategy":
        if _is_a(strategy, name):
            raise UsageError(
                f"CheckpointIO does not support {name}, which reads its checkpoints without the "
                f"plugin. Leave the plugin out, or use fully_shard with {_WHOLE_FILES}"
            )
    if not is_model_parallel(strategy):
        return
    if getattr(strategy, "_save_distributed_checkpoint", True):
        raise UsageError(
            "CheckpointIO does not support save_distributed_checkpoint=True, with which Lightning "
            f"writes and reads without the plugin. Leave the plugin out, or use {_WHOLE_FILES}"
        )
    if options.incremental:
        raise UsageError(
            "CheckpointIO does not support incremental=True with ModelParallelStrategy, which "
            "takes no folder for a whole checkpoint. Leave the option out"
        )


def is_model_parallel(strategy: Any) -> bool:
    return _is_a(strategy, "ModelParallelStrategy")


def _is_a(strategy: Any, name: str) -> bool:
    """Both of Lightning's packages have a class of that name."""
    return any(cls.__name__ == name and is_stock(cls.__module__) for cls in type(strategy).__mro__)


def connect(strategy: Any, plugin: Any, load: Callable[[str], Any]) -> None:
    """Have a model-parallel strategy read through the plugin and tear it down, as others do."""
    strategy.load_checkpoint = functools.partial(_load_checkpoint, strategy, plugin, load)
    strategy.teardown = functools.partial(_teardown, strategy, plugin)


def _load_checkpoint(
    strategy: Any, plugin: Any, load: Callable[[str], Any], *arguments: Any, **keywords: Any
) -> Any:
    def our_load(stock: Any, f: Any, *more: Any, **named: Any) -> Any:
        return load(os.fspath(f)) if isinstance(f, os.PathLike) else stock(f, *more, **named)

    plugin.wait()  # The other ranks wait in turn, for rank 0 to tell them the path.
    with patches.in_this_thread(torch, "load", our_load):
        return type(strategy).load_checkpoint(strategy, *arguments, **keywords)


def _teardown(strategy: Any, plugin: Any) -> None:
    try:
        type(strategy).teardown(strategy)
    finally:
        plugin.teardown()
