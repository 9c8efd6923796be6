"""What `save_pretrained` would write for a model of transformers or PEFT, noted with each save.

The libraries' own functions are run on tensors without data, so an export needs neither them nor
a guess. docs/formats.md specifies the note.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import json
import pickle
import sys
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from checkpoint.adapters.pytorch.module_rules import respelled
from checkpoint.adapters.pytorch.rearrangements import Rearrangements

_IGNORED = "_keys_to_ignore_on_save"
# Each model's last note, with all that it depends on.
_NOTES: weakref.WeakKeyDictionary[Any, tuple[Any, str]] = weakref.WeakKeyDictionary()


def note_of(model: Any) -> str:
    """A save must not fail over a note, so one that cannot be made says why."""
    try:
        state = model.state_dict(keep_vars=True)
        basis = _basis(model, state)
        if basis is None or model not in _NOTES or _NOTES[model][0] != basis:
            with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
                warnings.simplefilter("ignore")  # They are about a save that nobody asked for.
                _NOTES[model] = basis, _text(parts=_parts(model, state))
        return _NOTES[model][1]
    except Exception as error:
        return _text(problem=f"{type(error).__name__}: {error!s:.300}")


def _text(**fields: Any) -> str:
    return json.dumps({"version": 1, **fields}, separators=(",", ":"))


def _basis(model: Any, state: Mapping[str, Any]) -> Any:
    names = "config", "generation_config", "peft_config", _IGNORED
    settings = [getattr(model, name, None) for name in names]
    settings += [model.active_adapters()] if _has_added_adapter(model) else []
    first: dict[int, str] = {}
    layout = [
        (key, first.setdefault(id(t), key), getattr(t, "shape", None), getattr(t, "dtype", None))
        for key, t in state.items()
    ]
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        return pickle.dumps(settings), layout  # These bytes are only compared.
    return None


def _has_added_adapter(model: Any) -> bool:
    return bool(vars(model).get("_hf_peft_config_loaded"))


def _parts(model: Any, state: Mapping[str, Any]) -> list[dict[str, Any]]:
    tensors = {key: each for key, each in state.items() if isinstance(each, torch.Tensor)}
    empty = {id(t): torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors.values()}
    stand_ins = {key: empty[id(each)] for key, each in tensors.items()}
    paths = {key: respelled(model, key, as_key=False) for key in tensors}
    # PEFT takes some tensors from the model itself.
    by_id = {id(t[key]): paths[key] for t in (tensors, stand_ins) for key in reversed(paths)}
    if _has_added_adapter(model):
        [name] = model.active_adapters()
        part = _adapter(model, name, stand_ins, by_id, "base_model.model.")
        part["files"] = _generation_file(model) | _adapter_file(model.peft_config[name])
        return [part]
    if (peft := sys.modules.get("peft")) and isinstance(model, peft.PeftModel):
        return [
            _adapter(model, name, stand_ins, by_id, "")
            | {"folder": "" if name == "default" else name, "files": _peft_file(model, config)}
            for name, config in model.peft_config.items()
        ]
    return [_whole_model(model, stand_ins, paths)]


def _whole_model(model: Any, state: dict[str, Any], paths: Mapping[str, str]) -> dict[str, Any]:
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
        base = importlib.import_module("transformers.quantizers").HfQuantizer
        has_own_layout = (
            type(quantizer).get_state_dict_and_metadata is not base.get_state_dict_and_metadata
        )
        if has_own_layout or not quantizer.is_serializable():
            raise ValueError(f"only {type(quantizer).__name__} knows how to store these weights")
    utils = sys.modules["transformers.modeling_utils"]
    ignored = state.keys() & set(getattr(model, _IGNORED, None) or ())
    kept = {key: tensor for key, tensor in state.items() if key not in ignored}
    with contextlib.suppress(RuntimeError):  # It has ties that its class does not declare.
        kept = utils.remove_tied_weights_from_state_dict(dict(kept), model)
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    return {
        "kind": "model",
        "files": {"config.json": config.to_json_string()} | _generation_file(model),
        "tensors": _as_on_disk(model, {paths[key]: tensor for key, tensor in kept.items()}),
        "ignored": sorted(paths[key] for key in ignored),
        "tied": sorted(paths[key] for key in state.keys() - kept.keys() - ignored),
        "parameters": sum(each.numel() for each in model.parameters()),
    }


def _as_on_disk(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Return nothing where the names in memory will do. `from_pretrained` takes those too."""
    apart = {path: torch.empty_like(tensor) for path, tensor in state.items()}
    with Rearrangements(apart) as followed:
        utils = sys.modules["transformers.modeling_utils"]
        converted = utils.revert_weight_conversion(model, dict(apart))
    terms = {name: followed.term_of(tensor) for name, tensor in converted.items()}
    return terms if all(terms.values()) and [*terms.items()] != [(p, p) for p in state] else {}


def _generation_file(model: Any) -> dict[str, str]:
    if not model.can_generate():
        return {}
    config = copy.copy(model.generation_config)
    config.compile_config = None  # It is about this machine.
    return {"generation_config.json": config.to_json_string()}


class _Offline:
    """A model whose adapter names no base. PEFT would ask the Hub about that at each save."""

    def __init__(self, model: Any, name: str) -> None:
        config = copy.copy(model.peft_config[name])
        config.base_model_name_or_path = None
        config.inference_mode = True  # PEFT then takes a prompt from its table, and runs nothing.
        self._model, self.peft_config = model, {**model.peft_config, name: config}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)


def _adapter(
    model: Any, name: str, state: dict[str, Any], paths: Mapping[int, str], prefix: str
) -> dict[str, Any]:
    config = model.peft_config[name]

    def saved(embeddings: bool | str) -> dict[str, Any]:
        found = sys.modules["peft"].get_peft_model_state_dict(
            _Offline(model, name), dict(state), name, save_embedding_layers=embeddings
        )
        return {prefix + key: paths.get(id(tensor)) for key, tensor in found.items()}

    is_resized = _is_resized(model, config.base_model_name_or_path)
    tensors = saved(True if is_resized else "auto")
    has_encoder = config.peft_type == "P_TUNING" or getattr(config, "prefix_projection", False)
    if has_encoder or not all(tensors.values()):
        raise ValueError(f"PEFT computes what it saves of the adapter {name!r}")
    of_base = [] if is_resized else sorted(tensors.keys() - saved(False).keys())
    return {"kind": "adapter", "tensors": tensors, "of_base": of_base}


def _is_resized(model: Any, base: str | None) -> bool:
    config = getattr(model, "config", None)
    if not base or not (size := getattr(config, "vocab_size", None)):
        return False
    with contextlib.suppress(OSError, ValueError):  # The base is not on this machine.
        fields, _ = config.get_config_dict(base, local_files_only=True)  # type: ignore[union-attr]
        return bool(fields.get("vocab_size", size) != size)
    return False


def _peft_file(model: Any, config: Any) -> dict[str, str]:
    base = model.get_base_model()
    changes: dict[str, Any] = {"inference_mode": True}
    if config.base_model_name_or_path is None:
        changes["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if config.task_type is None:
        names = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        changes["auto_mapping"] = names
    return _adapter_file(config, **changes)


def _adapter_file(config: Any, **changes: Any) -> dict[str, str]:
    text = json.dumps(config.to_dict() | changes, indent=2, sort_keys=True, default=sorted)
    return {"adapter_config.json": text}
