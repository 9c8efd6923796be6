"""Checkpoints in TensorFlow's format, without TensorFlow. docs/api.md describes each name."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from checkpoint import analysis, data, save_util
    from checkpoint.adapters.generators import GlobalRandomState
    from checkpoint.api.checkpoint import Checkpoint
    from checkpoint.api.checkpoint_maker import CheckpointMaker
    from checkpoint.api.checkpoint_reader import (
        CheckpointReader,
        get_checkpoint_state,
        latest_checkpoint,
        list_variables,
        load_checkpoint,
        load_variable,
        object_metadata,
    )
    from checkpoint.api.named_tensors import merge_checkpoints, restore_tensors, save_tensors
    from checkpoint.api.rank_state import PerRank
    from checkpoint.errors import (
        CheckpointError,
        CheckpointNotFoundError,
        CheckpointWarning,
        CorruptCheckpointError,
        MismatchError,
        StorageError,
        UnsavableError,
    )
    from checkpoint.graph.live.adapter import (
        Adapter,
        OptimizerAdapter,
        StateAdapter,
        TensorAdapter,
        register_adapter,
    )
    from checkpoint.graph.live.registered_savers import register_checkpoint_saver
    from checkpoint.manager import CheckpointManager, SaveOnSignal, checkpoints_iterator
    from checkpoint.options import CheckpointOptions
    from checkpoint.restoring.status import RestoreStatus
    from checkpoint.save_util import ObjectGraphView, SaveableCompatibilityConverter
    from checkpoint.tools import average, convert, diff

__all__ = [
    "Adapter",
    "Checkpoint",
    "CheckpointError",
    "CheckpointMaker",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CheckpointOptions",
    "CheckpointReader",
    "CheckpointWarning",
    "CorruptCheckpointError",
    "GlobalRandomState",
    "MismatchError",
    "ObjectGraphView",
    "OptimizerAdapter",
    "PerRank",
    "RestoreStatus",
    "SaveOnSignal",
    "SaveableCompatibilityConverter",
    "StateAdapter",
    "StorageError",
    "TensorAdapter",
    "UnsavableError",
    "analysis",
    "average",
    "checkpoints_iterator",
    "convert",
    "data",
    "diff",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_checkpoint",
    "load_variable",
    "merge_checkpoints",
    "object_metadata",
    "register_adapter",
    "register_checkpoint_saver",
    "restore_tensors",
    "save_tensors",
    "save_util",
]

# Each module is imported on first use, so that reading one tensor starts quickly.
_NAMES_BY_MODULE = {
    "adapters.generators": ("GlobalRandomState",),
    "api.checkpoint": ("Checkpoint",),
    "errors": (
        "CheckpointError",
        "CheckpointNotFoundError",
        "CheckpointWarning",
        "CorruptCheckpointError",
        "MismatchError",
        "StorageError",
        "UnsavableError",
    ),
    "graph.live.adapter": (
        "Adapter",
        "OptimizerAdapter",
        "StateAdapter",
        "TensorAdapter",
        "register_adapter",
    ),
    "graph.live.registered_savers": ("register_checkpoint_saver",),
    "api.checkpoint_maker": ("CheckpointMaker",),
    "manager": ("CheckpointManager", "SaveOnSignal", "checkpoints_iterator"),
    "api.named_tensors": ("merge_checkpoints", "restore_tensors", "save_tensors"),
    "options": ("CheckpointOptions",),
    "api.rank_state": ("PerRank",),
    "api.checkpoint_reader": (
        "CheckpointReader",
        "get_checkpoint_state",
        "latest_checkpoint",
        "list_variables",
        "load_checkpoint",
        "load_variable",
        "object_metadata",
    ),
    "restoring.status": ("RestoreStatus",),
    "save_util": ("ObjectGraphView", "SaveableCompatibilityConverter"),
    "tools": ("average", "convert", "diff"),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals().setdefault(name, value)
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__():
        return __all__
