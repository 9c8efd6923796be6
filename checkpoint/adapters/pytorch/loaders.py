"""torchdata's `StatefulDataLoader`, made to resume without disturbing the random generators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from checkpoint.adapters.pytorch import internals
from checkpoint.errors import warn
from checkpoint.protocol.adapter import StateAdapter
from checkpoint.protocol.registry import by_class_name

_GENERATOR = "checkpoint.generator"  # Our key beside the loader's own.
_EPOCH = "checkpoint.epoch"  # Accelerate counts epochs, and gives the number to the sampler.


def is_stateful_loader(cls: type) -> bool:
    return bool(by_class_name({"torchdata.StatefulDataLoader": True}, cls))


class StatefulLoaderAdapter(StateAdapter):
    def state(self, obj: Any) -> Any:
        state = obj.state_dict()
        return state if obj.generator is None else {**state, _GENERATOR: obj.generator.get_state()}

    def with_state(self, obj: Any, state: Any) -> Any:
        state = dict(state)
        generator_state = state.pop(_GENERATOR, None)
        state.pop(_EPOCH, None)
        obj.load_state_dict(state)
        has_generator = generator_state is not None and obj.generator is not None
        if has_generator:
            obj.generator.set_state(generator_state)
        setattr(obj, internals.ITERATOR_METHOD, _Resumption(obj, has_generator))
        return obj

    def snapshot(self, obj: Any) -> Callable[[], object]:
        """Asking a loader for its state would start an epoch. Loading one only sets attributes."""
        loaders = [obj, vars(obj).get("base_dataloader", obj)]
        attributes = [(vars(each), dict(vars(each))) for each in loaders]
        generators = [torch.default_generator, *filter(None, [obj.generator])]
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

    def with_state(self, obj: Any, state: Any) -> Any:
        self._check(obj)
        super().with_state(obj.base_dataloader, state)
        # It answers `state_dict` from this copy until it has given another batch.
        obj.dl_state_dict = {k: v for k, v in state.items() if k not in (_GENERATOR, _EPOCH)}
        obj.iteration = state.get(_EPOCH, obj.iteration)
        sampler = obj.get_sampler()
        is_in_an_epoch = state.get("_num_yielded") and not state.get("_iterator_finished")
        if is_in_an_epoch and type(sampler) is torch.utils.data.RandomSampler:
            warn(
                "this loader will finish its epoch in a new order, so some samples come twice. "
                "Give the Accelerator DataLoaderConfiguration(use_seedable_sampler=True)"
            )
        return obj

    def state(self, obj: Any) -> Any:
        self._check(obj)
        # The count goes up only when the loop asks for a batch after the last.
        has_ended = obj.end_of_dataloader and obj.gradient_state.active_dataloader is obj
        return {**super().state(obj), _EPOCH: obj.iteration + has_ended}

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

    def __init__(self, loader: Any, has_generator: bool) -> None:
        self._loader = loader
        self._has_generator = has_generator

    def __call__(self) -> Any:
        loader = self._loader
        vars(loader).pop(internals.ITERATOR_METHOD, None)
        generators = [torch.default_generator, *([loader.generator] if self._has_generator else [])]
        states = [generator.get_state() for generator in generators]
        iterator = getattr(loader, internals.ITERATOR_METHOD)()
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        return iterator
