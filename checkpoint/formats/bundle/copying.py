"""Copying a bundle to another place, as bytes of its own."""

from __future__ import annotations

from checkpoint.formats.bundle.commit import committing_bundle
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.formats.bundle.writer import publish
from checkpoint.storage import ReadFile, Storage
from checkpoint.support.cleanup import guarded

_STEP = 1 << 23


@guarded
def copy_bundle(bundle: Bundle, storage: Storage, prefix: str) -> None:
    """A link would be cheaper, but then one damaged file would be damaged in both places."""
    index = bundle.index
    keys = {entry.shard: key for key, entry in index.tensors.items() if not entry.slices}
    keys |= {entry.shard: key for (key, _), entry in index.pieces.items()}
    with committing_bundle(storage, prefix, index.shard_count) as commit:
        for shard, path in enumerate(commit.data_paths):
            if shard in keys:
                _copy_file(bundle.shard_file(shard, keys[shard]), storage, path)
            else:
                storage.write_bytes(path, b"")
        publish(commit, index)


def _copy_file(source: ReadFile, storage: Storage, path: str) -> None:
    with storage.create(path) as target:
        target.reserve(0, source.size)
        for offset in range(0, source.size, _STEP):
            data = source.read(offset, min(_STEP, source.size - offset))
            target.write(offset, data)
            target.written(offset, len(data))
    source.check_unchanged()
