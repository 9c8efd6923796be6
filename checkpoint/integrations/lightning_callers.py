"""Who has asked Lightning for a save, and so whether it may go on in the background.

Lightning gives a plugin only the data and the path, so this looks at the calls that led to it.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from checkpoint.integrations.listeners import is_stock, listens

_LAST_HOOKS = ("on_exception", "on_train_end")


class Caller(NamedTuple):
    trainer: Any
    callback: Any  # The `ModelCheckpoint` that is saving.


def unwatched_caller() -> Caller | None:
    """Return None if anyone will hear of the save."""
    frame, callback, trainer = inspect.currentframe(), None, None
    while frame and not (module := frame.f_globals.get("__name__", "")).endswith(".trainer.call"):
        # The caller's own code goes on as soon as we return, and these hooks end training.
        is_ours = module.startswith("checkpoint.")
        if not (is_ours or is_stock(module)) or frame.f_code.co_name in _LAST_HOOKS:
            return None
        if module.endswith(".model_checkpoint") and "trainer" in frame.f_locals:
            callback, trainer = frame.f_locals.get("self", callback), frame.f_locals["trainer"]
        frame = frame.f_back
    # A link would lead nowhere until the commit.
    if callback is None or trainer is None or callback.save_last == "link" or _is_ending(trainer):
        return None
    has_listener = any(listens(logger, "after_save_checkpoint") for logger in trainer.loggers)
    return None if has_listener else Caller(trainer, callback)


def _is_ending(trainer: Any) -> bool:
    """Training is about to wait anyway, and the other ranks wait only for a save like this."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs and trainer.is_last_batch
    return bool(
        trainer.should_stop or is_last_epoch or 0 <= trainer.max_steps <= trainer.global_step
    )
