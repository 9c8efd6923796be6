"""The row of `torch.save`'s files in the registry. Lightning's checkpoints are such files too."""

from __future__ import annotations

from checkpoint.formats.common.diagnosis import is_tar
from checkpoint.formats.common.weight_map import INDEX_SUFFIX, beside, is_index, read_weight_map
from checkpoint.formats.format import (
    Candidate,
    Export,
    Format,
    Graph,
    Writer,
    refuse_shards,
)
from checkpoint.formats.source import Source


def _is_torch_file(candidate: Candidate) -> bool:
    head = candidate.head
    if head[:1] == b"\x80":  # A pickle begins with its protocol.
        return head[1:2] in (b"\2", b"\3", b"\4", b"\5")
    if not (head.startswith(b"PK") or is_tar(head)):
        return False
    from checkpoint.formats.pytorch import layouts

    if layouts.pickle_member(candidate.members) is not None:
        return True
    return is_tar(head) and layouts.is_old_tar(candidate.storage, candidate.path)


def _is_index(candidate: Candidate) -> bool:
    return is_index(candidate.path) and b"{" in candidate.head[:20]


def _recognizes(candidate: Candidate) -> bool:
    if not _is_index(candidate):
        return _is_torch_file(candidate)
    first = min(read_weight_map(candidate.storage, candidate.path).values(), default=None)
    return first is not None and _is_torch_file(
        Candidate(candidate.storage, beside(candidate.path, first))
    )


def _open(candidate: Candidate) -> Source:
    from checkpoint.formats.pytorch.torch_source import TorchSource

    return TorchSource(candidate.storage, candidate.path, _is_index(candidate))


def _check(export: Export) -> None:
    refuse_shards(export.options, "torch")


def _write(export: Export) -> None:
    from checkpoint.formats.pytorch import torch_writer

    torch_writer.write(export)


FORMAT = Format(
    _recognizes,
    _open,
    writers=(
        Writer(
            "torch",
            _check,
            _write,
            separator=".",
            graph=Graph.IF_THERE_IS_ONE,
            takes_nested_data=True,
            suffixes=(".pt", ".pth", ".pth.tar", ".bin"),
            package="torch",
        ),
    ),
    usual_names=tuple(
        f"{stem}.bin{ending}"
        for stem in ("pytorch_model", "diffusion_pytorch_model", "adapter_model")
        for ending in ("", INDEX_SUFFIX)
    ),
    usual_suffixes=(".pt", ".pth", ".pth.tar", ".ckpt", ".bin" + INDEX_SUFFIX),
)
