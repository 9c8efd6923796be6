from . import analysis, data, experimental, save_util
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
from .api.save_and_load import load, save, sync
from .errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    MismatchError,
    StorageError,
    TooLargeError,
    UnsavableError,
    UsageError,
)
from .formats.bundle.sharding_callbacks import (
    MaxShardSizePolicy,
    ShardableTensor,
    ShardByTaskPolicy,
    ShardingCallback,
)
from .graph.live.registered_savers import register_checkpoint_saver
from .graph.saved.saved_node import SavedNode
from .manager import CheckpointManager, SaveOnSignal, checkpoints_iterator
from .options import CheckpointOptions
from .protocol.adapter import (
    Adapted,
    Adapter,
    OptimizerAdapter,
    SavedValues,
    StateAdapter,
    TensorAdapter,
    Translation,
)
from .protocol.registry import register_adapter
from .restoring.status import RestoreStatus
from .save_util import ObjectGraphView, SaveableCompatibilityConverter
from .tf_train.by_name import NewCheckpointReader, init_from_checkpoint, warm_start
from .tf_train.graph_views import CheckpointView, TrackableView
from .tf_train.state_helpers import (
    checkpoint_exists,
    generate_checkpoint_state_proto,
    get_checkpoint_mtimes,
    remove_checkpoint,
    update_checkpoint_state,
)
from .tools.comparison import diff
from .tools.conversion import convert
from .tools.mean import average

__all__ = [
    "Adapted",
    "Adapter",
    "Checkpoint",
    "CheckpointError",
    "CheckpointMaker",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CheckpointOptions",
    "CheckpointReader",
    "CheckpointView",
    "CheckpointWarning",
    "CorruptCheckpointError",
    "GlobalRandomState",
    "MaxShardSizePolicy",
    "MismatchError",
    "NewCheckpointReader",
    "ObjectGraphView",
    "OptimizerAdapter",
    "PerRank",
    "RestoreStatus",
    "SaveOnSignal",
    "SaveableCompatibilityConverter",
    "SavedNode",
    "SavedValues",
    "ShardByTaskPolicy",
    "ShardableTensor",
    "ShardingCallback",
    "StateAdapter",
    "StorageError",
    "TensorAdapter",
    "TooLargeError",
    "TrackableView",
    "Translation",
    "UnsavableError",
    "UsageError",
    "analysis",
    "average",
    "checkpoint_exists",
    "checkpoints_iterator",
    "convert",
    "data",
    "diff",
    "experimental",
    "generate_checkpoint_state_proto",
    "get_checkpoint_mtimes",
    "get_checkpoint_state",
    "init_from_checkpoint",
    "latest_checkpoint",
    "list_variables",
    "load",
    "load_checkpoint",
    "load_variable",
    "merge_checkpoints",
    "object_metadata",
    "register_adapter",
    "register_checkpoint_saver",
    "remove_checkpoint",
    "restore_tensors",
    "save",
    "save_tensors",
    "save_util",
    "sync",
    "update_checkpoint_state",
    "warm_start",
]
