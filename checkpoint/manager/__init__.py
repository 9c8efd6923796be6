"""Keeping a folder of numbered checkpoints."""

from checkpoint.manager.manager import CheckpointManager
from checkpoint.manager.poller import checkpoints_iterator
from checkpoint.manager.preemption import SaveOnSignal

__all__ = ["CheckpointManager", "SaveOnSignal", "checkpoints_iterator"]
