"""The weights in the Trainer's own files that the Trainer itself would not bring back."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable
from typing import Any

from checkpoint.adapters.pytorch import dtensor
from checkpoint.adapters.pytorch.module_rules import is_fully_sharded
from checkpoint.api.save_and_load import load
from checkpoint.errors import MismatchError
from checkpoint.formats.format import library
from checkpoint.integrations import patches, peft_state
from checkpoint.integrations.trainer_files import ADAPTER, BESIDE_ADAPTERS, INDEX, WHOLE
from checkpoint.integrations.trainer_ranks import from_all_ranks
from checkpoint.opening.opener import opened
from checkpoint.support.phrases import some_of


def unwrapped(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def is_sharded(model: Any) -> bool:
    # Between a forward pass and its backward pass, FSDP's parameters look whole.
    is_fsdp = is_fully_sharded(model.__class__)
    return is_fsdp or any(dtensor.local(each) is not each for each in model.parameters())


def outside_adapters(trainer: Any) -> dict[str, Any]:
    """Every rank must call this. Those that save get the tensors, whole."""
    model, should_save = unwrapped(trainer), trainer.args.should_save
    if not is_sharded(model):
        return peft_state.outside_adapters(model) if should_save else {}
    if not (peft_state.is_peft_model(model) or peft_state.has_added_adapter(model)):
        return {}
    # Tensors are told apart by their memory, and only rank 0 is sure to have a part of each.
    names = from_all_ranks(list(peft_state.outside_adapters(model, active_only=True)))[0]
    state, outside = model.state_dict(), {}
    for name in names:
        if dtensor.local(tensor := state[name]) is not tensor:
            tensor = tensor.to(trainer.args.device).full_tensor()
        if should_save:
            outside[name] = tensor.cpu()
    return outside


def load_weights(trainer: Any, folder: str, load_as_stock: Callable[[], None]) -> None:
    model = unwrapped(trainer)

    def found(name: str) -> str | None:
        return path if os.path.isfile(path := os.path.join(folder, name)) else None

    whole = found(WHOLE) or found(INDEX)
    if trainer.is_fsdp_enabled:  # Its own files have the weights under the model's names.
        with _taking_whole_tensors(model):
            load_as_stock()
    elif (path := found(ADAPTER)) and peft_state.has_added_adapter(model):
        # The Trainer cannot load it.
        peft_state.set_added_adapter(model, load(path, framework="torch"), folder)
    elif whole and _needs_converting(model, whole):
        outcome = model.load_state_dict(_converted(model, whole), strict=False)
        trainer._issue_warnings_after_load(outcome)  # noqa: SLF001
    else:
        load_as_stock()
    if path := found(BESIDE_ADAPTERS):
        peft_state.set_outside(model, load(path, framework="torch"), folder)


def _taking_whole_tensors(model: Any) -> contextlib.AbstractContextManager[None]:
    """PEFT gathers an adapter to save it, and does not shard it again in a checkpointed layer."""
    if not peft_state.is_peft_model(model):
        return contextlib.nullcontext()
    stock = model.load_state_dict

    def load_state_dict(state_dict: Any, *more: Any, **keywords: Any) -> Any:
        return stock(peft_state.as_sharded(model, state_dict), *more, **keywords)

    return patches.on_instance(model, "load_state_dict", load_state_dict)


def _module(name: str) -> Any:
    return library(f"transformers.{name}", "transformers", "CheckpointMixin")


def _conversions(model: Any) -> list[Any]:
    """Return what `save_pretrained` undoes. They are copies, because using one changes it."""
    used = getattr(model, "_weight_conversions", None)  # `from_pretrained` leaves these.
    known = used or _module("conversion_mapping").get_model_conversion_mapping(model)
    return copy.deepcopy(list(known))


def _needs_converting(model: Any, path: str) -> bool:
    """`save_pretrained` renames or splits some weights, and the Trainer's resume skips those."""
    if not isinstance(model, _module("modeling_utils").PreTrainedModel):
        return False
    with opened(path) as source:
        names = list(source.tensors)
    patterns = (each.rename_source_key(name)[1] for each in _conversions(model) for name in names)
    return any(pattern is not None for pattern in patterns)


def _converted(model: Any, path: str) -> dict[str, Any]:
    """Return the saved weights as this model has them, with all that the program added to it."""
    # The loader replaces parameters, and the optimizer may already hold the model's own.
    twin = _twin(model)
    settings = _module("modeling_utils").LoadStateDictConfig(weight_mapping=_conversions(model))
    report, _ = _module("core_model_loading").convert_and_load_state_dict_in_model(
        twin, dict(load(path, framework="torch")), settings
    )
    if misfits := sorted([*report.conversion_errors, *(key[0] for key in report.mismatched_keys)]):
        raise MismatchError(f"{path} does not fit this model in the shapes of {some_of(misfits)}")
    live = model.state_dict(keep_vars=True)
    # The file has a tied weight under one of its names.
    loaded = {id(live[name]) for name in live.keys() - report.missing_keys}
    lacking = sorted(name for name in report.missing_keys if id(live[name]) not in loaded)
    if lacking and report.unexpected_keys:  # They may be the same weights under other names.
        raise MismatchError(
            f"{path} does not fit this model: it lacks {some_of(lacking)}, and has "
            f"{some_of(sorted(report.unexpected_keys))}. Build the model as the saved one was built"
        )
    state = {name: t for name, t in twin.state_dict().items() if name not in report.missing_keys}
    return state | dict.fromkeys(report.unexpected_keys)  # The Trainer warns of these.


def _twin(module: Any) -> Any:
    """Return a tree of new modules that hold the same tensors. No `__init__` runs."""
    twin = object.__new__(type(module))
    children = {n: None if m is None else _twin(m) for n, m in vars(module)["_modules"].items()}
    tensors = {name: dict(vars(module)[name]) for name in ("_parameters", "_buffers")}
    vars(twin).update(vars(module), **tensors, _modules=children)
    return twin
