"""Whether anyone is told of a save. Such a save is whole before the trainer goes on."""

from __future__ import annotations

import inspect
from typing import Any

# The attributes by which the trainers' own loggers decide whether to upload a checkpoint.
_SWITCHES = ("_log_model", "_log_artifacts", "_should_upload_checkpoint", "sync_checkpoints")
_OFF = (None, False, "false", "end")
_STOCK_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning", "peft", "transformers")


def is_stock(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _STOCK_PACKAGES


def listens(owner: Any, hook_name: str) -> bool:
    """Tell whether a logger's or a callback's hook may use the save. In doubt, it does."""
    hook = getattr(owner, hook_name, None)
    function = inspect.unwrap(getattr(hook, "__func__", hook)) if hook else None
    if not inspect.isfunction(function):
        return hook is not None
    code = function.__code__
    if not (code.co_names or code.co_freevars):  # It names nothing, so it can do nothing.
        return False
    switches = [name for name in _SWITCHES if name in code.co_names]
    is_off = bool(switches) and all(getattr(owner, name, True) in _OFF for name in switches)
    return not (is_off and is_stock(function.__module__))
