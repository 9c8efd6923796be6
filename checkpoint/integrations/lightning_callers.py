"""Who has asked Lightning for a save, and so whether it may go on in the background.

Lightning gives a plugin only the data and the path, so this looks at the calls that led to it.
"""

from __future__ import annotations

import inspect
from typing import Any

from checkpoint.integrations.listeners import is_stock, listens


def unwatched_callback() -> Any:
    """Return the `ModelCheckpoint` that is saving, or None if anyone will hear of the save."""
    frame, callback, trainer = inspect.currentframe(), None, None
    while frame and not (module := frame.f_globals.get("__name__", "")).endswith(".trainer.call"):
        # The caller's own code goes on as soon as we return, and an exception ends the program.
        is_ours = module.startswith("checkpoint.")
        if not (is_ours or is_stock(module)) or frame.f_code.co_name == "on_exception":
            return None
        if module.endswith(".model_checkpoint") and "trainer" in frame.f_locals:
            callback, trainer = frame.f_locals.get("self", callback), frame.f_locals["trainer"]
        frame = frame.f_back
    # A link would lead nowhere until the commit.
    if callback is None or trainer is None or callback.save_last == "link" or _is_ending(trainer):
        return None
    has_listener = any(listens(logger, "after_save_checkpoint") for logger in trainer.loggers)
    return None if has_listener else callback


def _is_ending(trainer: Any) -> bool:
    """The hooks that end training often read the checkpoints, and `fit` would wait anyway."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs and trainer.is_last_batch
    return bool(
        trainer.should_stop or is_last_epoch or 0 <= trainer.max_steps <= trainer.global_step
    )
