"""torchdata's `StatefulDataLoader`, made to resume without disturbing the random generators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from checkpoint.adapters.pytorch import internals, samplers
from checkpoint.errors import warn
from checkpoint.protocol.adapter import StateAdapter
from checkpoint.protocol.registry import by_class_name

# Our keys beside the loader's own.
_GENERATOR = "checkpoint.generator"
_SAMPLER_GENERATOR = "checkpoint.sampler_generator"
_SAMPLER_SEED = "checkpoint.sampler_seed"
_EPOCH = "checkpoint.epoch"  # Accelerate counts epochs, and gives the number to the sampler.
_OUR_KEYS = (_GENERATOR, _SAMPLER_GENERATOR, _SAMPLER_SEED, _EPOCH)


def is_stateful_loader(cls: type) -> bool:
    return bool(by_class_name({"torchdata.StatefulDataLoader": True}, cls))


def _generators(loader: Any) -> dict[str, Any]:
    found = {_GENERATOR: loader.generator, _SAMPLER_GENERATOR: samplers.own_generator(loader)}
    return {key: generator for key, generator in found.items() if generator is not None}


def _without_our_keys(state: Any) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in _OUR_KEYS}


def _is_in_an_epoch(state: Any) -> bool:
    with_workers = state.get("_snapshot", {}).get("_snapshot_step")
    has_begun = state.get("_num_yielded") or with_workers or state.get("_steps_since_snapshot")
    return bool(has_begun) and not state.get("_iterator_finished")


class StatefulLoaderAdapter(StateAdapter):
    _way_out = "Use shuffle=True, or a sampler that has a state_dict"

    def state(self, obj: Any) -> Any:
        state = dict(obj.state_dict())
        if _is_in_an_epoch(state) and (name := samplers.forgets_its_order(obj)):
            raise ValueError(
                f"this loader's {name} cannot repeat its order, so a resumed epoch would give "
                f"some samples twice and skip others. {self._way_out}; or save between epochs"
            )
        if (sampler := samplers.seedable(obj)) is not None:
            state[_SAMPLER_SEED] = sampler.initial_seed
        return state | {key: each.get_state() for key, each in _generators(obj).items()}

    def with_state(self, obj: Any, state: Any) -> Any:
        # Only a save by something else, or by an earlier version, gets this far.
        if _is_in_an_epoch(state) and (name := samplers.forgets_its_order(obj)):
            warn(
                f"this loader will finish its epoch in a new order, which its {name} did not "
                f"save, so some samples come twice. {self._way_out}"
            )
        obj.load_state_dict(_without_our_keys(state))
        if (sampler := samplers.seedable(obj)) is not None:
            sampler.initial_seed = state.get(_SAMPLER_SEED, sampler.initial_seed)
        restored = {key: each for key, each in _generators(obj).items() if key in state}
        for key, generator in restored.items():
            generator.set_state(state[key])
        setattr(obj, internals.ITERATOR_METHOD, _Resumption(obj, list(restored.values())))
        return obj

    def snapshot(self, obj: Any) -> Callable[[], object]:
        """Asking a loader for its state would start an epoch. Loading one only sets attributes."""
        holders = [obj, vars(obj).get("base_dataloader"), samplers.seedable(obj)]
        attributes = [(vars(each), dict(vars(each))) for each in holders if each is not None]
        generators = [torch.default_generator, *_generators(obj).values()]
        states = [generator.get_state() for generator in generators]

        def undo() -> None:
            for held, old in attributes:
                held.clear()
                held.update(old)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

        return undo


def is_prepared_loader(cls: type) -> bool:
    return bool(by_class_name({"accelerate.DataLoaderAdapter": True}, cls))


class PreparedLoaderAdapter(StatefulLoaderAdapter):
    """Accelerate's loaders have `state_dict` even when there is no state behind it."""

    _way_out = (
        "Prepare a stock DataLoader with shuffle=True, and give the Accelerator "
        "DataLoaderConfiguration(use_seedable_sampler=True)"
    )

    def with_state(self, obj: Any, state: Any) -> Any:
        self._check(obj)
        super().with_state(obj.base_dataloader, state)
        # It answers `state_dict` from this copy until it has given another batch.
        obj.dl_state_dict = _without_our_keys(state)
        obj.iteration = state.get(_EPOCH, obj.iteration)
        return obj

    def state(self, obj: Any) -> Any:
        self._check(obj)
        self._check_first_epoch(obj)
        # The count goes up only when the loop asks for a batch after the last.
        has_ended = obj.end_of_dataloader and obj.gradient_state.active_dataloader is obj
        return {**super().state(obj), _EPOCH: obj.iteration + has_ended}

    def _check_first_epoch(self, obj: Any) -> None:
        """Accelerate makes the first iterator before it puts its seedable sampler in place.

        Workers begin to fetch at once, and so that epoch has the order of the old sampler.
        """
        sampler, is_just_restored = samplers.seedable(obj), obj.next_iter_state is not None
        if sampler is None or is_just_restored or not _is_in_an_epoch(obj.state_dict()):
            return
        if not samplers.has_begun(sampler, obj.iteration):
            raise ValueError(
                "Accelerate drew the order of this loader's first epoch without the seed, so a "
                "resumed epoch would give some samples twice and skip others. Call "
                "loader.load_state_dict({}) right after prepare; or save between epochs"
            )

    def _check(self, obj: Any) -> None:
        if not obj.use_stateful_dataloader:
            raise TypeError(
                "this loader does not know its position; give the Accelerator "
                "dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)"
            )


class _Resumption:
    """Makes a restored loader's first iterator, and takes back the random numbers that this draws.

    The run that was saved made that iterator before the save. Making it during the restore instead
    would come before the caller's `sampler.set_epoch`.
    """

    def __init__(self, loader: Any, generators: list[Any]) -> None:
        self._loader = loader
        self._generators = generators

    def __call__(self) -> Any:
        loader = self._loader
        vars(loader).pop(internals.ITERATOR_METHOD, None)
        generators = [torch.default_generator, *self._generators]
        states = [generator.get_state() for generator in generators]
        iterator = getattr(loader, internals.ITERATOR_METHOD)()
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        return iterator
