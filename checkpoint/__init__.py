"""Checkpoints in TensorFlow's format, without TensorFlow. docs/api.md describes each name."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from checkpoint import analysis, data, save_util
    from checkpoint.adapters.generators import GlobalRandomState
    from checkpoint.core import Checkpoint
    from checkpoint.errors import (
        CheckpointError,
        CheckpointNotFoundError,
        CheckpointWarning,
        CorruptCheckpointError,
        MismatchError,
        StorageError,
        UnsavableError,
    )
    from checkpoint.graph.adapter import (
        Adapter,
        OptimizerAdapter,
        StateAdapter,
        TensorAdapter,
        register_adapter,
    )
    from checkpoint.graph.savers import register_checkpoint_saver
    from checkpoint.maker import CheckpointMaker
    from checkpoint.manager import CheckpointManager, SaveOnSignal, checkpoints_iterator
    from checkpoint.named import merge_checkpoints, restore_tensors, save_tensors
    from checkpoint.options import CheckpointOptions
    from checkpoint.per_rank import PerRank
    from checkpoint.reading import (
        CheckpointReader,
        get_checkpoint_state,
        latest_checkpoint,
        list_variables,
        load_checkpoint,
        load_variable,
        object_metadata,
    )
    from checkpoint.restoring.status import RestoreStatus
    from checkpoint.save_util import ObjectGraphView, SaveableCompatibilityConverter
    from checkpoint.surgery import average, convert, diff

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
    "core": ("Checkpoint",),
    "errors": (
        "CheckpointError",
        "CheckpointNotFoundError",
        "CheckpointWarning",
        "CorruptCheckpointError",
        "MismatchError",
        "StorageError",
        "UnsavableError",
    ),
    "graph.adapter": (
        "Adapter",
        "OptimizerAdapter",
        "StateAdapter",
        "TensorAdapter",
        "register_adapter",
    ),
    "graph.savers": ("register_checkpoint_saver",),
    "maker": ("CheckpointMaker",),
    "manager": ("CheckpointManager", "SaveOnSignal", "checkpoints_iterator"),
    "named": ("merge_checkpoints", "restore_tensors", "save_tensors"),
    "options": ("CheckpointOptions",),
    "per_rank": ("PerRank",),
    "reading": (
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
    "surgery": ("average", "convert", "diff"),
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
