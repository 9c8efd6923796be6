"""The names of `tf.train.experimental`. They are as stable as all the others."""

from checkpoint.formats.bundle.sharding_callbacks import (
    MaxShardSizePolicy,
    ShardableTensor,
    ShardByTaskPolicy,
    ShardingCallback,
)
from trackable import PythonState

__all__ = [
    "MaxShardSizePolicy",
    "PythonState",
    "ShardByTaskPolicy",
    "ShardableTensor",
    "ShardingCallback",
]
