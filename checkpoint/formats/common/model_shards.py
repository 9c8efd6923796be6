"""One shard of a model stands for the whole model, as one file of a prefix does."""

from __future__ import annotations

import re

from checkpoint.errors import CheckpointNotFoundError
from checkpoint.formats.common.weight_map import (
    INDEX_SUFFIX,
    KERAS_INDEX_SUFFIX,
    is_index,
    read_group_map,
    read_weight_map,
)
from checkpoint.storage import Storage, pathnames

# Hugging Face numbers a shard, and may put a variant such as "fp16" before or after the numbers.
_NUMBERED = re.compile(
    r"(.+?)(?:-new)?-[0-9]{5,6}-of-([0-9]{5,6})(?:\.[\w-]+)?(\.safetensors|\.bin)"
)
# torch.distributed.checkpoint gives each rank such files of its own slices.
RANK_SHARD = re.compile(r"shard-[0-9]+-model-[0-9]+-of-[0-9]+\.safetensors")
_OF_KERAS = re.compile(r"(.+)_([0-9]{5})\.weights\.h5")


def whole_of(storage: Storage, path: str) -> str:
    """Return the index that lists the file `path` if that is a shard, and else `path`."""
    folder, name = pathnames.split(path)
    if keras := _OF_KERAS.fullmatch(name):
        index = pathnames.join(folder, keras[1] + KERAS_INDEX_SUFFIX)
        groups = read_group_map(storage, index) if storage.is_file(index) else {}
        return index if any(name in shards for shards in groups.values()) else path
    if not (shard := _NUMBERED.fullmatch(name)):
        return path
    # Where folders cannot be listed, only the usual name of the index can be tried.
    usual = shard[1].removesuffix(shard[3]) + shard[3] + INDEX_SUFFIX
    others = (each for each in storage.names_in(folder) if shard[3] in each and is_index(each))
    for each in dict.fromkeys([usual, *sorted(others)]):
        index = pathnames.join(folder, each)
        if storage.is_file(index) and name in read_weight_map(storage, index).values():
            return index
    if int(shard[2]) == 1:
        return path
    raise CheckpointNotFoundError(
        f"{path} is one of {int(shard[2])} shards, and no index such as {usual} lists it. To read "
        "only this part, give the file a name without the numbers"
    )
