"""One shard of a model stands for the whole model, as one file of a prefix does."""

from __future__ import annotations

import re

from checkpoint.errors import CheckpointNotFoundError, UsageError
from checkpoint.formats.common.weight_map import INDEX_SUFFIX, is_index, read_weight_map
from checkpoint.storage import Storage, pathnames

# Hugging Face numbers a shard, and may put a variant such as "fp16" before or after the numbers.
_NUMBERED = re.compile(r"(.+?)(?:-new)?-[0-9]{5,6}-of-([0-9]{5,6})(?:\.\w+)?(\.safetensors|\.bin)")
_OF_KERAS = re.compile(r"(.+)_([0-9]{5})\.weights\.h5")


def whole_of(storage: Storage, path: str) -> str:
    """Return the index that lists the file `path` if that is a shard, and else `path`."""
    folder, name = pathnames.split(path)
    if keras := _OF_KERAS.fullmatch(name):
        index, second = keras[1] + ".weights.json", keras[1] + "_00001.weights.h5"
        if all(storage.is_file(pathnames.join(folder, each)) for each in (index, second)):
            raise UsageError(
                f"{path} is only one of the shards that {index} lists, which cannot be read "
                "together. Load them with Keras, and save the weights as one file"
            )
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
