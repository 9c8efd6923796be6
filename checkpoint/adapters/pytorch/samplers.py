"""What decides the order of a data loader's samples, besides the loader's own state."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import data

from checkpoint.protocol.registry import by_class_name

# These draw an epoch's order as it begins, and keep nothing from which to draw it again.
_DRAWING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def _is_a(obj: Any, name: str) -> bool:
    return bool(by_class_name({name: True}, type(obj)))


def _samplers(loader: Any) -> list[Any]:
    """Return the loader's own sampler, and those inside it."""
    found = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for each in found:  # The list grows as we go.
        inner = getattr(each, "batch_sampler", getattr(each, "sampler", None))
        if inner is not None and not any(inner is outer for outer in found):
            found.append(inner)
    return found


def forgets_its_order(loader: Any) -> str | None:
    """Return the name of the sampler with which a resumed epoch would repeat and skip samples."""
    *outer, sampler = _samplers(loader)
    if getattr(sampler, "replacement", False) or any(hasattr(x, "state_dict") for x in outer):
        return None
    if _is_a(sampler, "torchdata.RandomSampler"):  # Only its own batch sampler asks for its state.
        forgets = not all(_is_a(each, "torchdata.BatchSampler") for each in outer)
    else:
        forgets = _draws(sampler) and not hasattr(sampler, "state_dict")
    return type(sampler).__name__ if forgets else None


def _draws(sampler: Any) -> bool:
    return any(getattr(type(sampler), "__iter__", None) is cls.__iter__ for cls in _DRAWING)


def own_generator(loader: Any) -> torch.Generator | None:
    """Return the sampler's generator, unless the loader's state has that already."""
    sampler = _samplers(loader)[-1]
    if (_draws(sampler) or forgets_its_order(loader)) and sampler.generator is not loader.generator:
        return sampler.generator
    return None


def seedable(loader: Any) -> Any:
    """Return Accelerate's sampler, whose seed is that of the process unless one was given."""
    sampler = _samplers(loader)[-1]
    return sampler if _is_a(sampler, "accelerate.SeedableRandomSampler") else None


def has_begun(sampler: Any, epoch: int) -> bool:
    """Tell whether a seedable sampler has drawn the order of this epoch."""
    generator, size = sampler.generator, len(sampler.data_source)
    if sampler.epoch != epoch:  # It has given its last sample, and counted on.
        return True
    if generator is None or generator.initial_seed() != sampler.initial_seed + epoch:
        return False
    if epoch or sampler.replacement or sampler.num_samples > size:
        return True
    # The user may have given it a generator with the same seed, so the first draw is repeated.
    twin = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    torch.randperm(size, generator=twin, device=generator.device)
    return bool(torch.equal(twin.get_state(), generator.get_state()))
