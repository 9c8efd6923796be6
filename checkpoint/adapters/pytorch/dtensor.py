"""Where the values that one rank holds of a DTensor lie in the whole tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from checkpoint.adapters.pytorch import internals
from checkpoint.tensor import regions
from checkpoint.tensor.regions import Box

# A range of an axis of the whole tensor, and the range of the local tensor that holds it.
Run = tuple[tuple[int, int], tuple[int, int]]


def local(tensor: Any) -> Any:
    """Return the part of a DTensor that this process holds, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def pieces(tensor: Any) -> list[tuple[Box, torch.Tensor]]:
    """Return views of the local tensor, each with its place. A strided shard can have several."""
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as locate

    mesh, placements, own = tensor.device_mesh, tensor.placements, local(tensor).detach()
    if tensor.is_meta or any(placement.is_partial() for placement in placements):
        raise ValueError("a DTensor that is on the meta device or not yet reduced has no values")
    sizes, starts = locate(tensor.shape, mesh, placements)
    if tuple(sizes) != own.shape or mesh.get_coordinate() is None:
        raise ValueError(f"this rank's part is not the one that {placements} describe")
    axes = [[((start, start + size), (0, size))] for start, size in zip(starts, sizes, strict=True)]
    for axis in {p.dim for p in placements if not p.is_replicate() and type(p) is not Shard}:
        axes[axis] = _runs(_held_positions(tensor, axis)) or axes[axis]
    return [
        (tuple(whole for whole, _ in runs), own[regions.index_of(tuple(at for _, at in runs))])
        for runs in itertools.product(*axes)
    ]


def share_of(whole: torch.Tensor, like: Any) -> Any:
    """Return a DTensor that is placed as `like` is, with this rank's part of `whole`."""
    if whole.shape != like.shape or local(whole) is not whole:
        return whole
    tensor = torch.empty_like(like)
    for box, piece in pieces(tensor):
        piece.copy_(whole[regions.index_of(box)])
    return tensor


def replica(tensor: Any) -> tuple[int, int]:
    """Return which of the mesh's copies of its part this rank has, and how many there are."""
    number, count = 0, 1
    for placement, size, place in _by_mesh_axis(tensor):
        if placement.is_replicate():
            number, count = number * size + place, count * size
    return number, count


def _by_mesh_axis(tensor: Any) -> list[tuple[Any, int, int]]:
    mesh = tensor.device_mesh
    return list(zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True))


def _held_positions(tensor: Any, axis: int) -> Sequence[int]:
    """Have torch shard the positions along an axis as it did the values."""
    positions = torch.arange(tensor.shape[axis], device="cpu").reshape(*[1] * axis, -1)
    for placement, size, place in _by_mesh_axis(tensor):
        if not placement.is_replicate() and placement.dim == axis:
            positions = internals.split_method(placement)(positions, size, with_padding=False)[0][
                place
            ]
    return list(positions.flatten().tolist())


def _runs(positions: Sequence[int]) -> list[Run]:
    cuts = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]
    return [
        ((positions[a], positions[b - 1] + 1), (a, b)) for a, b in itertools.pairwise(cuts) if b
    ]
