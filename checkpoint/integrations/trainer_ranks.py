"""What the Trainer's ranks tell each other."""

from __future__ import annotations

from typing import Any

import torch


def from_all_ranks(value: Any) -> list[Any]:
    """Every rank must call this, so it also makes them wait for each other."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
