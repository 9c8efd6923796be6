"""The container of `torch.save`: a zip with a pickle, and a member for each storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from checkpoint.errors import past_the_stack, warn
from checkpoint.formats.bundle.commit import committing_checkpoint_file
from checkpoint.formats.common import notes
from checkpoint.formats.common.zip_writer import Member, write_zip
from checkpoint.formats.format import Export
from checkpoint.formats.pytorch.file_types import TorchFileTypes
from checkpoint.formats.pytorch.layouts import NOTES_NAME, PICKLE_NAME
from checkpoint.formats.pytorch.pickler import pickled
from checkpoint.formats.pytorch.storages import assign_storages
from checkpoint.support.collector import collector_paused
from checkpoint.support.phrases import some_of
from checkpoint.tensor.tensors import Array, Lazy, layout_of

_FOLDER = "archive/"  # torch's own choice for a file object. A reader takes any.


def members_of(pickle: bytes, storages: Sequence[Array | Lazy]) -> list[Member]:
    return [
        Member(_FOLDER + PICKLE_NAME, pickle),
        Member(_FOLDER + "byteorder", b"little"),
        *(Member(f"{_FOLDER}data/{number}", b"", each) for number, each in enumerate(storages)),
        Member(_FOLDER + "version", b"3\n"),
    ]


def _pickle_of(data: Any, path: str) -> bytes:
    try:
        return pickled(data)
    except RecursionError:
        raise past_the_stack().unsavable(path, "A .safetensors file has no such limit") from None


def write(export: Export) -> None:
    assert export.nested_data is not None
    is_live = bool(export.objects and export.objects.is_live)
    with collector_paused():
        data = export.nested_data(types := TorchFileTypes(bool(export.objects), is_live))
    if types.pickled_classes:
        warn(f"{export.path} gets dicts for what {some_of(sorted(types.pickled_classes))} made")
    storages = assign_storages(types.tensors, is_live)
    with collector_paused():
        members = members_of(_pickle_of(data, export.path), storages)
        places = {
            t.key: [t.dtype.name, t.shape, f"data/{t.storage}", t.start, t.strides]
            for t in types.tensors
            if t.key is not None
        }
    named, our_notes = notes.split(export, places.__contains__) if export.objects else ({}, {})
    for name, tensor in named.items():
        if name not in places:
            dtype, shape = layout_of(tensor)
            places[name] = [dtype.name, shape, inner := f"checkpoint.data/{len(members)}", 0, None]
            members.append(Member(_FOLDER + inner, b"", tensor))

    def last(checksums: dict[str, int]) -> Member:
        text = notes.encode(our_notes | {"tensors": places, "members": notes.digest(checksums)})
        return Member(_FOLDER + NOTES_NAME, text.encode())

    with committing_checkpoint_file(export.storage, export.path) as file:
        write_zip(file, members, export.workers(), last if export.objects else None)
