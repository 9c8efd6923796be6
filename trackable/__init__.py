"""Objects whose state a `checkpoint.Checkpoint` saves and restores."""

from trackable.base import Trackable, untracked
from trackable.module import Module
from trackable.optimizer import Optimizer
from trackable.saveables import PythonState, SaveableObject, SaveSpec, legacy_saveable_name
from trackable.variable import Variable

__all__ = [
    "Module",
    "Optimizer",
    "PythonState",
    "SaveSpec",
    "SaveableObject",
    "Trackable",
    "Variable",
    "legacy_saveable_name",
    "untracked",
]
