"""The JSON index of a sharded model, which says which file in its folder holds each weight."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from checkpoint.errors import CorruptCheckpointError, over_limit, storage_errors
from checkpoint.storage import Storage, pathnames

INDEX_SUFFIX = ".index.json"
# The index of a variant of the weights is named like model.safetensors.index.fp16.json.
_INDEX = re.compile(r"\.(index|(safetensors|bin)\.index\.[\w-]+)\.json$", re.IGNORECASE)
KERAS_INDEX_SUFFIX = ".weights.json"
_MAX_SIZE = 100_000_000

T = TypeVar("T")


def is_index(path: str) -> bool:
    return _INDEX.search(path) is not None


def plain_file_name(name: Any) -> str:
    """Return `name` if it is a bare file name, so that an index cannot point out of its folder."""
    if not isinstance(name, str) or name in ("", ".", "..") or set(name) & set("/\\\0"):
        raise ValueError(f"the shard {name!r:.80} is not a file name")
    os.fsencode(name)
    return name


def beside(path: str, name: str) -> str:
    return pathnames.join(pathnames.dirname(path), name)


def read_weight_map(storage: Storage, path: str) -> dict[str, str]:
    return _read(storage, path, plain_file_name)


def read_group_map(storage: Storage, path: str) -> dict[str, list[str]]:
    """Keras lists groups of weights, and one group may go on in the next shard."""
    return _read(storage, path, lambda x: [*map(plain_file_name, x if type(x) is list else [x])])


def _read(storage: Storage, path: str, parse: Callable[[Any], T]) -> dict[str, T]:
    with storage_errors(f"read {path}"):
        data = storage.read_bytes(path, _MAX_SIZE)
    try:
        return {key: parse(name) for key, name in json.loads(data)["weight_map"].items()}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CorruptCheckpointError(f"{path} is not an index of shards: {error!r:.200}") from None


def check_index_size(data: bytes, path: str) -> None:
    if len(data) > _MAX_SIZE:
        raise over_limit("it", len(data), _MAX_SIZE, "bytes").unsavable(path)


def joined_shards(
    storage: Storage, path: str, read: Callable[[str], Mapping[str, T]]
) -> dict[str, T]:
    """Return the weights of all shards. `read` gives those of one, from its path."""
    weight_map = read_weight_map(storage, path)
    weights: dict[str, T] = {}
    for shard in sorted(set(weight_map.values())):
        for name, weight in read(beside(path, shard)).items():
            # The index assigns this weight to another shard.
            if weight_map.get(name, shard) != shard:
                continue
            if weights.setdefault(name, weight) is not weight:
                raise CorruptCheckpointError(f"{path} does not say which shard's {name!r} counts")
    if absent := [name for name in weight_map if name not in weights]:
        raise CorruptCheckpointError(
            f"{path} lists {absent[0]!r}, which is not in the shard that it names"
        )
    return weights
