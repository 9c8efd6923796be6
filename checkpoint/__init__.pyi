from . import analysis, data, save_util
from .adapters.generators import GlobalRandomState
from .api.checkpoint import Checkpoint
from .api.checkpoint_maker import CheckpointMaker
from .api.checkpoint_reader import (
    CheckpointReader,
    get_checkpoint_state,
    latest_checkpoint,
    list_variables,
    load_checkpoint,
    load_variable,
    object_metadata,
)
from .api.named_tensors import merge_checkpoints, restore_tensors, save_tensors
from .api.rank_state import PerRank
from .api.save_and_load import load, save
from .errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    MismatchError,
    StorageError,
    UnsavableError,
)
from .graph.live.adapter import Adapter, OptimizerAdapter, StateAdapter, TensorAdapter
from .graph.live.adapter_registry import register_adapter
from .graph.live.registered_savers import register_checkpoint_saver
from .manager import CheckpointManager, SaveOnSignal, checkpoints_iterator
from .options import CheckpointOptions
from .restoring.status import RestoreStatus
from .save_util import ObjectGraphView, SaveableCompatibilityConverter
from .tools.comparison import diff
from .tools.conversion import convert
from .tools.mean import average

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
    "load",
    "load_checkpoint",
    "load_variable",
    "merge_checkpoints",
    "object_metadata",
    "register_adapter",
    "register_checkpoint_saver",
    "restore_tensors",
    "save",
    "save_tensors",
    "save_util",
]
