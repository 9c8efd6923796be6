"""Keeping a folder of numbered checkpoints."""

from checkpoint.manager.manager import CheckpointManager
from checkpoint.manager.preemption import SaveOnSignal
from checkpoint.manager.watching import checkpoints_iterator

__all__ = ["CheckpointManager", "SaveOnSignal", "checkpoints_iterator"]
