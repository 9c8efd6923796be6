"""The mixin under the real Trainer of transformers, beside the stock one."""

import contextlib
import functools
import json
import os

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import checkpoint
from checkpoint import CheckpointOptions, CheckpointWarning
from checkpoint.integrations.transformers import CheckpointMixin
from tests.helpers import VALUE, damage
from tests.interop.launching import launch, start_torch

STOCK = transformers.Trainer


class Blocking(CheckpointMixin, STOCK):
    pass


class Background(Blocking):
    checkpoint_options = CheckpointOptions(enable_async=True)


both_modes = pytest.mark.parametrize("kind", [Blocking, Background])
ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(48).reshape(8, 6) * 7 % 20]


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_save(self, args, state, control, **_):
        if state.global_step == self.step:
            raise InterruptedError


def tiny(lora=False):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 20, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, modules_to_save=["ln_f"])
    return peft.get_peft_model(model, config) if lora else model


def train(kind, folder, resume=None, stop=None, model=None, **settings):
    defaults = {
        "max_steps": 6,
        "save_steps": 1,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.1,
    }
    quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **defaults | quiet | settings)
    trainer = kind(
        model or tiny(), arguments, train_dataset=ROWS, eval_dataset=ROWS, callbacks=[StopAt(stop)]
    )
    # A run that went past its stop would leave the resume nothing to do.
    with pytest.raises(InterruptedError) if stop else contextlib.nullcontext():
        trainer.train(resume)
    return trainer


def weights(trainer):
    model = trainer.model if isinstance(trainer, STOCK) else trainer
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize(
    ("first", "second"), [(Blocking,) * 2, (Background,) * 2, (STOCK, Background)]
)
def test_a_resume_gives_the_weights_of_an_uninterrupted_run(first, second, lora, tmp_path):
    train(first, tmp_path / "run", stop=3, model=tiny(lora), save_total_limit=2)
    resumed = train(second, tmp_path / "run", True, model=tiny(lora), save_total_limit=2)
    assert weights(resumed) == weights(train(STOCK, tmp_path / "whole", model=tiny(lora)))
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint-5", "checkpoint-6"]
    names = os.listdir(tmp_path / "run" / "checkpoint-6")
    assert not [
        name for name in names if name.endswith((".pt", ".pth", ".bin", "tensors", "unfinished"))
    ]


@both_modes
@pytest.mark.parametrize(("limit", "lora"), [(1, False), (2, False), (3, True)])
def test_the_best_model_is_kept_and_loaded(kind, limit, lora, tmp_path):
    best = {
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "greater_is_better": True,
    }
    trainers = [
        train(each, tmp_path / name, model=tiny(lora), save_total_limit=limit, **best)
        for name, each in (("theirs", STOCK), ("ours", kind))
    ]
    assert trainers[0].state.best_global_step < 6 and weights(trainers[1]) == weights(trainers[0])
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "theirs"))


def test_damaged_and_half_written_checkpoints_are_passed_over(tmp_path):
    run = tmp_path / "run"
    train(Blocking, run, stop=2)
    damage(run / "checkpoint-2", "model/lm_head/weight" + VALUE)
    (run / "checkpoint-1" / "trainer_state.json").write_text("{")
    for step, name in (3, "unfinished"), (40, "model.safetensors"):
        (run / f"checkpoint-{step}").mkdir()
        (run / f"checkpoint-{step}" / name).touch()
    with pytest.raises(checkpoint.CorruptCheckpointError, match="lm_head/weight"):
        train(Blocking, run, run / "checkpoint-2")
    with pytest.warns(
        CheckpointWarning, match="(?s)checkpoint-1, because.*-40 is half.*-3 is half.*lm_head"
    ):
        resumed = train(Blocking, run, True, save_total_limit=2)
    assert weights(resumed) == weights(train(STOCK, tmp_path / "whole"))
    assert sorted(os.listdir(run)) == ["checkpoint-5", "checkpoint-6"]
    for step in 5, 6:
        damage(run / f"checkpoint-{step}", "trainer_state" + VALUE)
    with pytest.raises(checkpoint.CorruptCheckpointError, match="no checkpoint in .* is whole"):
        train(Blocking, run, True)


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_exports_are_ordinary_folders(lora, tmp_path, ckpt):
    trainer = train(Background, tmp_path / "run", model=tiny(lora), max_steps=2)
    folder, name = tmp_path / "run" / "checkpoint-2", "adapter_" * lora + "model.safetensors"
    assert ("lora_A.weight  float32" if lora else "c_attn") in ckpt("tree", folder)
    ckpt("convert", folder, folder / name, "--weights-only")
    trainer.save_model(tmp_path / "final")
    assert load_file(folder / name).keys() == load_file(tmp_path / "final" / name).keys()
    for each in folder, tmp_path / "final":
        build = (
            functools.partial(peft.PeftModel.from_pretrained, tiny())
            if lora
            else type(trainer.model).from_pretrained
        )
        assert weights(build(each)) == weights(trainer)


def test_base_weights_that_train_beside_an_adapter_are_saved(tmp_path):
    def model():
        made = tiny(lora=True)
        made.transformer.wpe.weight.requires_grad = True
        return made

    train(Blocking, tmp_path / "run", stop=3, model=model())
    resumed = train(Blocking, tmp_path / "run", True, model=model())
    assert weights(resumed) == weights(train(STOCK, tmp_path / "whole", model=model()))


def test_what_a_subclass_saves_is_still_saved(tmp_path):
    class Theirs(STOCK):
        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            torch.save(self.state.global_step, f"{output_dir}/extra")

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.extra = torch.load(f"{checkpoint}/extra")

    class Ours(CheckpointMixin, Theirs):
        pass

    train(Ours, tmp_path, stop=2)
    assert train(Ours, tmp_path, True).extra == 2


def test_a_scaler_is_saved(tmp_path):
    def with_scaler(scale):
        def make(*arguments, **keywords):
            trainer = Blocking(*arguments, **keywords)
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
            return trainer

        return make

    train(with_scaler(4.0), tmp_path, stop=1)
    assert train(with_scaler(8.0), tmp_path, True, stop=2).accelerator.scaler.get_scale() == 4


def test_what_does_not_fit_is_refused_before_training(tmp_path, monkeypatch):
    with pytest.raises(checkpoint.CheckpointError, match="must come before"):
        type("Wrong", (STOCK, CheckpointMixin), {})
    for flag, cause in ("is_deepspeed_enabled", "DeepSpeed"), ("is_fsdp_enabled", "FSDP1"):
        trainer = Blocking(tiny(), transformers.TrainingArguments(tmp_path), train_dataset=ROWS)
        setattr(trainer, flag, True)
        with pytest.raises(checkpoint.CheckpointError, match=f"does not support {cause}"):
            trainer.train()
    monkeypatch.setattr(STOCK, "_save_checkpoint", lambda self, model, trial: None)
    with pytest.raises(checkpoint.CheckpointError, match="does not fit transformers.*_save_optim"):
        train(Blocking, tmp_path)
    assert not os.listdir(tmp_path)


def two_ranks(rank, size, port, folder):
    dist = start_torch(rank, size, port)
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))

    def run(kind, name, resume=None, stop=None):
        class Apart(transformers.TrainerCallback):  # So that each rank must get its own back.
            def on_train_begin(self, *_, **__):
                torch.manual_seed(rank)

        def make(*arguments, callbacks, **keywords):
            return kind(*arguments, callbacks=[Apart(), *callbacks], **keywords)

        trainer = train(
            make, f"{folder}/{name}", resume, stop, ddp_backend="gloo", save_total_limit=1
        )
        dist.barrier()
        assert trainer.args.world_size == size
        return weights(trainer)

    run(Background, "run", stop=3)
    assert run(Background, "run", True) == (expected := run(STOCK, "whole"))

    class Together(Blocking):
        checkpoint_options = checkpoint.CheckpointOptions(process_group=True)

    run(Together, "together", stop=3)
    assert run(Together, "together", True) == expected


def test_two_ranks(tmp_path):
    launch(two_ranks, 2, tmp_path)
    state = json.loads(checkpoint.load_variable(tmp_path / "run", "trainer_state"))
    assert state["global_step"] == 6


@pytest.mark.parametrize("background", [False, True])
def test_incremental_saves_share_what_is_frozen(background, tmp_path):
    class Sharing(Blocking):
        checkpoint_options = CheckpointOptions(incremental=True, enable_async=background)

    def model():
        made = tiny()
        made.transformer.h.requires_grad_(False)
        made.register_buffer("table", torch.arange(1e4))
        return made

    train(Sharing, tmp_path, stop=3, model=model(), save_total_limit=2)
    resumed = train(Sharing, tmp_path, resume=True, model=model(), save_total_limit=2)
    assert max(each.stat().st_nlink for each in tmp_path.glob("checkpoint-6/*.data-*")) == 2
    assert weights(resumed) == weights(train(STOCK, tmp_path / "stock", model=model()))
