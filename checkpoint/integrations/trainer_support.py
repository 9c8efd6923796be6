"""Whether the mixin fits this version of transformers, and this Trainer's set-up."""

from __future__ import annotations

from types import CodeType
from typing import Any

from checkpoint.errors import UsageError
from checkpoint.formats.format import library
from checkpoint.options import CheckpointOptions

# The private methods that the mixin calls or overrides, each with the beginning of its parameters.
_HOOKS = {
    "_save_checkpoint": ["model", "trial"],
    "_get_output_dir": ["trial"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_finalize_training": [],
    "_load_from_checkpoint": ["resume_from_checkpoint"],
    "_load_best_model": [],
    "_issue_warnings_after_load": ["load_result"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
}
_WITHIN_A_SAVE = ("_get_output_dir", "_push_from_checkpoint")


def stock_trainer() -> Any:
    return library("transformers", "transformers", "CheckpointMixin").Trainer


def _installed_methods() -> dict[str, CodeType]:
    """Read them from the module's own code, because a program may have wrapped any of them."""

    def defined_in(code: CodeType) -> dict[str, CodeType]:
        return {each.co_name: each for each in code.co_consts if isinstance(each, CodeType)}

    module = library("transformers.trainer", "transformers", "CheckpointMixin")
    trainer = defined_in(module.__loader__.get_code(module.__name__)).get("Trainer")
    return defined_in(trainer) if trainer else {}


def check_version() -> None:
    """A method that is gone, or that nothing calls any more, would lose state without a word."""
    methods = _installed_methods()
    used = {name for method in methods.values() for name in method.co_names}
    saving = methods["_save_checkpoint"].co_names if "_save_checkpoint" in methods else ()
    used -= set(_WITHIN_A_SAVE) - set(saving)
    for name, parameters in _HOOKS.items():
        code = methods.get(name)
        found = list(code.co_varnames[1 : code.co_argcount]) if code else None
        if found is None or found[: len(parameters)] != parameters or name not in used:
            version = library("transformers", "transformers", "CheckpointMixin").__version__
            raise UsageError(
                f"CheckpointMixin does not fit transformers {version}, whose Trainer no longer "
                f"calls {name}({', '.join(parameters)}). Upgrade trackable-checkpoint, or install "
                "another version of transformers"
            )


def check_set_up(trainer: Any, options: CheckpointOptions, resumes: bool) -> None:
    utils = library("transformers.utils", "transformers", "CheckpointMixin")
    arguments = trainer.args
    strategy = getattr(arguments.hub_strategy, "value", arguments.hub_strategy)
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    unsupported = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1; set fsdp_version to 2": trainer.is_fsdp_enabled
        and getattr(plugin, "fsdp_version", 1) != 2,
        "XLA": utils.is_torch_xla_available(),
        "SageMaker's model parallelism": utils.is_sagemaker_mp_enabled(),
        'pushing incremental saves to the Hub; set hub_strategy="end"': arguments.push_to_hub
        and options.incremental
        and strategy != "end",
        **_unsupported_layouts(trainer, options, resumes),
    }
    for what, applies in unsupported.items():
        if applies:
            raise UsageError(f"CheckpointMixin does not support {what}")


def _unsupported_layouts(trainer: Any, options: CheckpointOptions, resumes: bool) -> dict[str, Any]:
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    is_presharded = getattr(trainer.model, "is_distributed_loading_by_transformers", False)
    config = trainer.model.config.distributed_config if is_presharded else None
    never_run = {
        "tensor parallelism other than from_pretrained's": not is_presharded
        and getattr(layout, "tp_enabled", False),
        "context parallelism": getattr(layout, "cp_enabled", False),
        "sequence parallelism": getattr(layout, "sp_enabled", False),
        "pipeline parallelism": (getattr(config, "pp_size", None) or 1) > 1,
        "expert parallelism": (getattr(config, "ep_size", None) or 1) > 1,
        "fsdp=True for a model that from_pretrained has sharded": is_presharded
        and trainer.is_fsdp_enabled,
        "Megatron-LM": trainer.accelerator.distributed_type == "MEGATRON_LM",
    }
    way_out = "with which it has never been run; use the Trainer without the mixin"
    reads = resumes or trainer.args.load_best_model_at_end
    adapters = getattr(trainer.model, "peft_config", None) or {}
    has_prompt = any(adapter.is_prompt_learning for adapter in adapters.values())
    return {f"{what}, {way_out}": applies for what, applies in never_run.items()} | {
        "prompt learning in a sharded model, which PEFT cannot save; use DDP": has_prompt
        and (trainer.is_fsdp_enabled or is_presharded),
        "a resume or load_best_model_at_end for a model that from_pretrained has sharded, since "
        "the Trainer cannot load its own files into one; save with incremental=True, or shard "
        "with fsdp=True": is_presharded and reads and not options.incremental,
    }
