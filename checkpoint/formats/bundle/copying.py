"""Copying a bundle to another place, as bytes of its own."""

from __future__ import annotations

from checkpoint.formats.bundle.commit import committing_bundle
from checkpoint.formats.bundle.reader import Bundle
from checkpoint.formats.bundle.writer import publish
from checkpoint.storage import Storage
from checkpoint.support.cleanup import guarded


@guarded
def copy_bundle(bundle: Bundle, storage: Storage, prefix: str) -> None:
    """A link would be cheaper, but then one damaged file would be damaged in both places."""
    index = bundle.index
    keys = {entry.shard: key for key, entry in index.tensors.items() if not entry.slices}
    keys |= {entry.shard: key for (key, _), entry in index.pieces.items()}
    with committing_bundle(storage, prefix, index.shard_count) as commit:
        for shard, path in enumerate(commit.data_paths):
            if shard in keys:
                storage.write_copy(path, bundle.shard_file(shard, keys[shard]))
            else:
                storage.write_bytes(path, b"")
        publish(commit, index)
