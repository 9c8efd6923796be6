"""The mixin under the real Trainer of transformers, beside the stock one."""

import concurrent.futures
import contextlib
import errno
import functools
import importlib.machinery
import json
import os
import pathlib
import threading
import types

import peft
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.torch import load_file, save_file

import checkpoint
from checkpoint import CheckpointOptions, CheckpointWarning
from checkpoint.integrations.listeners import listens
from checkpoint.integrations.transformers import CheckpointMixin
from tests.helpers import VALUE, damage, damage_file
from tests.interop.integrations.test_lightning import members
from tests.interop.launching import launch, start_torch
from tests.saving.test_incremental import largest

STOCK = transformers.Trainer


class Blocking(CheckpointMixin, STOCK):
    pass


class Background(Blocking):
    checkpoint_options = CheckpointOptions(enable_async=True)


class Sharing(Blocking):
    checkpoint_options = CheckpointOptions(enable_async=True, incremental=True)


each_mode = pytest.mark.parametrize("kind", [Blocking, Background, Sharing])
ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(48).reshape(8, 6) * 7 % 20]


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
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


def small_llama(kind="Llama", **more):
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, **more)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def with_added_adapter():
    (model := small_llama()).add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return model


def with_two_adapters():
    (model := tiny(lora=True)).add_adapter("second", peft.LoraConfig(r=1, fan_in_fan_out=True))
    return model


def in_shards():
    model = small_llama()
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=1000)
    return model


def with_changed_experts():
    class Scaled(transformers.MixtralForCausalLM):
        def __init__(self, config, scale):
            super().__init__(config)
            self.register_buffer("scale", torch.tensor(scale))

    model = Scaled(small_llama("Mixtral", num_local_experts=2, tie_word_embeddings=True).config, 2)
    model.value_head = torch.nn.Linear(8, 1)
    return model


def with_a_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(tiny(), config)


class Bare(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(20, 2)

    def forward(self, input_ids, labels):
        return {"loss": self.table(input_ids).square().mean()}


MODELS = {
    "tied": tiny,
    "untied": small_llama,
    "shards": in_shards,
    "lora": functools.partial(tiny, lora=True),
    "two adapters": with_two_adapters,
    "bare module": Bare,
    "experts": functools.partial(small_llama, "Mixtral", num_local_experts=2),
    "changed experts": with_changed_experts,
    "prompt": with_a_prompt,
    "add_adapter": with_added_adapter,
}
# The stock Trainer resumes a model without its experts, and cannot resume the last.
ONLY_WE_RESUME = ("experts", "changed experts", "add_adapter")


def train(kind, folder, resume=None, stop=None, model=None, callbacks=(), **settings):
    defaults = {
        "max_steps": 6,
        "save_steps": 1,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.1,
    }
    quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **defaults | quiet | settings)
    trainer = kind(
        model or tiny(),
        arguments,
        train_dataset=ROWS,
        eval_dataset=ROWS,
        callbacks=[StopAt(stop), *callbacks],
    )
    # A run that went past its stop would leave the resume nothing to do.
    with pytest.raises(InterruptedError) if stop else contextlib.nullcontext():
        trainer.train(resume)
    return trainer


def weights(trainer):
    model = trainer.model if isinstance(trainer, STOCK) else trainer
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def content(folder):
    found = {}
    for path in (path for path in folder.rglob("*") if path.is_file()):
        if path.suffix == ".safetensors":
            held = {key: (t.dtype, t.tolist()) for key, t in load_file(path).items()}
        elif path.suffix in (".pt", ".pth", ".bin"):
            held = members(path)
        else:
            held = path.read_text()
        found[str(path.relative_to(folder))] = held
    return found


@pytest.mark.parametrize("name", MODELS)
def test_the_files_are_the_stock_trainers_and_each_resumes_from_the_other(name, tmp_path):
    make, run, found = MODELS[name], tmp_path / "run", {}
    for kind in STOCK, Blocking, Background:
        train(kind, run, stop=3, model=make(), save_total_limit=2)
        found[kind] = content(run)
        run.rename(tmp_path / kind.__name__)
    assert found[Blocking] == found[Background] == found[STOCK]
    assert "checkpoint-3/optimizer.pt" in found[STOCK]
    expected = weights(train(STOCK, tmp_path / "whole", model=make(), save_strategy="no"))
    for first, second in (STOCK, Background), (Background, STOCK), (Blocking, Blocking):
        if second is not STOCK or name not in ONLY_WE_RESUME:
            resumed = train(
                second, tmp_path / first.__name__, True, model=make(), save_total_limit=2
            )
            assert weights(resumed) == expected
            assert sorted(os.listdir(tmp_path / first.__name__)) == ["checkpoint-5", "checkpoint-6"]


@pytest.mark.parametrize("name", ["tied", "lora", "add_adapter"])
@pytest.mark.parametrize(
    ("first", "second"), [(Sharing,) * 2, (Sharing, Background), (Blocking, Sharing)]
)
def test_incremental_folders_resume_too(first, second, name, tmp_path):
    train(first, tmp_path / "run", stop=3, model=MODELS[name](), save_total_limit=2)
    resumed = train(second, tmp_path / "run", True, model=MODELS[name](), save_total_limit=2)
    assert weights(resumed) == weights(train(STOCK, tmp_path / "whole", model=MODELS[name]()))
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint-5", "checkpoint-6"]
    names = os.listdir(tmp_path / "run" / "checkpoint-6")
    assert ("state.index" in names) != ("optimizer.pt" in names) == (second is not Sharing)


@each_mode
def test_a_folder_holds_nothing_of_an_earlier_run_and_all_of_this_one(kind, tmp_path):
    class Early(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            (folder := tmp_path / f"checkpoint-{state.global_step}").mkdir(exist_ok=True)
            (folder / "samples.txt").write_text("early")

    train(STOCK, tmp_path, model=in_shards(), max_steps=2)
    (tmp_path / "checkpoint-2" / "old.txt").touch()
    os.utime(tmp_path / "checkpoint-2" / "old.txt", (1, 1))
    train(kind, tmp_path, max_steps=2, callbacks=[Early()])
    names = os.listdir(tmp_path / "checkpoint-2")
    assert "samples.txt" in names and "old.txt" not in names
    assert not [name for name in names if name.startswith("model-") or name.endswith("index.json")]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-1", "checkpoint-2"]


def failing_in_the_background():
    main = threading.current_thread()

    def progress(*_):
        if threading.current_thread() is not main:
            raise OSError(errno.ENOSPC, "the disk is full")

    return CheckpointOptions(enable_async=True, progress=progress)


def test_training_goes_on_where_nobody_listens_and_a_failure_leaves_no_folder(tmp_path):
    class Failing(Blocking):
        checkpoint_options = failing_in_the_background()

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)

    steps = []
    with pytest.raises(checkpoint.StorageError, match="the disk is full"):
        train(Failing, tmp_path, callbacks=[Counting()])
    assert steps == [1, 2] and os.listdir(tmp_path) == []


@pytest.mark.parametrize("listener", ["on_save", "subclass", "base class", "push"])
def test_whoever_is_told_of_a_save_finds_it_whole(listener, tmp_path, monkeypatch):
    found = []

    def look(folder):
        found.append(torch.load(f"{folder}/optimizer.pt")["state"][0]["step"].item())
        assert load_file(f"{folder}/model.safetensors")

    class Uploading(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            look(tmp_path / f"checkpoint-{state.global_step}")

    class Copying(STOCK):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            look(tmp_path / f"checkpoint-{self.state.global_step}")

    class Pushing(STOCK):
        def init_hf_repo(self, token=None):
            self.hub_model_id, self.push_in_progress = "nobody/nothing", None

    def upload_folder(folder_path, ignore_patterns=None, **_):
        if ignore_patterns is None:
            look(folder_path)
        (done := concurrent.futures.Future()).set_result(None)
        return done

    api = types.SimpleNamespace(upload_folder=upload_folder)
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: api)
    bases = {
        "on_save": (CheckpointMixin, STOCK),
        "subclass": (Copying, Blocking),
        "base class": (CheckpointMixin, Copying),
        "push": (CheckpointMixin, Pushing),
    }[listener]
    kind = type("Kind", bases, {"checkpoint_options": failing_in_the_background()})
    pushing = {"push_to_hub": True, "hub_strategy": "checkpoint"} if listener == "push" else {}
    train(kind, tmp_path, max_steps=2, callbacks=[Uploading()] * (listener == "on_save"), **pushing)
    assert found == [1, 2] and not [name for name in os.listdir(tmp_path) if name[0] in "._"]


def test_the_trainers_own_callbacks_listen_only_if_they_upload():
    from transformers.integrations import integration_utils as known

    for kind, name, off, on in [
        (
            known.WandbCallback,
            "_log_model",
            known.WandbLogModel.END,
            known.WandbLogModel.CHECKPOINT,
        ),
        (known.MLflowCallback, "_log_artifacts", False, True),
    ]:
        for value in off, on:
            setattr(callback := object.__new__(kind), name, value)
            callback._auto_end_run = False
            assert listens(callback, "on_save") == (value is on)


@each_mode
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
    train(Blocking, run, stop=4)
    damage_file(run / "checkpoint-4" / "model.safetensors", "transformer.wte.weight")
    damage_file(run / "checkpoint-3" / "optimizer.pt", "state/0/exp_avg")
    (run / "checkpoint-2" / "optimizer.pt").unlink()
    for step, name in (5, "unfinished"), (40, "model.safetensors"):
        (run / f"checkpoint-{step}").mkdir()
        (run / f"checkpoint-{step}" / name).touch()
    with pytest.raises(checkpoint.CorruptCheckpointError, match="transformer.wte.weight"):
        train(Blocking, run, run / "checkpoint-4")
    causes = "-40 is half.*-5 is half.*wte.weight.*state/0/exp_avg.*optimizer.pt is missing"
    with pytest.warns(CheckpointWarning, match=f"(?s)checkpoint-1, because.*{causes}"):
        resumed = train(Blocking, run, True, save_total_limit=2)
    assert weights(resumed) == weights(train(STOCK, tmp_path / "whole"))
    assert sorted(os.listdir(run)) == ["checkpoint-5", "checkpoint-6"]
    for step in 5, 6:
        (run / f"checkpoint-{step}" / "trainer_state.json").write_text("{")
    with pytest.raises(checkpoint.CorruptCheckpointError, match="no checkpoint in .* is whole"):
        train(Blocking, run, True)


def test_a_damaged_incremental_folder_is_passed_over(tmp_path):
    train(Sharing, tmp_path, stop=2)
    damage(tmp_path / "checkpoint-2", "model/lm_head/weight" + VALUE)
    (tmp_path / "checkpoint-1" / "trainer_state.json").write_text("{")
    with pytest.warns(CheckpointWarning, match="(?s)checkpoint-1, because.*lm_head"):
        assert weights(train(Sharing, tmp_path, True)) == weights(train(STOCK, tmp_path / "whole"))


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_the_folders_open_in_the_framework_and_in_our_calls(lora, tmp_path, ckpt):
    trainer = train(Background, tmp_path, model=tiny(lora), max_steps=2)
    assert ("lora_A" if lora else "c_attn") in ckpt("tree", tmp_path)
    assert checkpoint.diff(tmp_path, folder := tmp_path / "checkpoint-2") == []
    build = functools.partial(peft.PeftModel.from_pretrained, tiny())
    assert weights((build if lora else type(tiny()).from_pretrained)(folder)) == weights(trainer)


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


@each_mode
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_a_subclasss_own_tensor_files_are_kept(kind, lora, tmp_path):
    class Theirs(STOCK):
        def _save_checkpoint(self, model, trial):
            folder = f"{self.args.output_dir}/checkpoint-{self.state.global_step}"
            tiny(lora).save_pretrained(f"{folder}/before")
            save_file({"w": torch.ones(2)}, f"{folder}/projector.safetensors")
            torch.save(1, f"{folder}/state.pt")
            super()._save_checkpoint(model, trial)

        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            tiny(lora).save_pretrained(f"{output_dir}/ema")
            safetensors.torch.save_file({"w": torch.ones(3)}, f"{output_dir}/head.safetensors")
            torch.save(2, f"{output_dir}/ema/optimizer.pt")

    def extras(folder):
        names = "before", "ema", "projector.safetensors", "head.safetensors", "state.pt"
        for name in "state.index", *(path.name for path in folder.glob("state.data-*")):
            (folder / name).unlink(missing_ok=True)
        return {name: held for name, held in content(folder).items() if name.startswith(names)}

    ours = type("Ours", (kind, Theirs), {})
    expected = weights(train(Theirs, tmp_path / "theirs", model=tiny(lora), max_steps=2))
    train(ours, tmp_path / "ours", model=tiny(lora), max_steps=2)  # The next run replaces this one.
    resumed = train(
        ours, tmp_path / "ours", tmp_path / "ours/checkpoint-1", model=tiny(lora), max_steps=2
    )
    # The Trainer takes the adapters in the subfolders for more of this model's.
    assert {name: weights(resumed)[name] for name in expected} == expected
    found = extras(tmp_path / "ours" / "checkpoint-2")
    assert found == extras(tmp_path / "theirs" / "checkpoint-2") and len(found) == 10


def test_trainers_in_two_threads_whose_saves_overlap(tmp_path):
    def functions():
        return torch.save, safetensors.torch.save_file, STOCK._save_checkpoint

    first_is_saving, second_is_saving, first_is_done = (threading.Event() for _ in range(3))
    before = functions()

    def run(name, began, awaited):
        class Waiting(Blocking):
            def save_model(self, *arguments, **keywords):
                began.set()
                assert awaited.wait(60)
                super().save_model(*arguments, **keywords)

        return train(Waiting, tmp_path / name, model=Bare(), max_steps=2)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, "a", first_is_saving, second_is_saving)
        first.add_done_callback(lambda _: first_is_done.set())
        assert first_is_saving.wait(60)
        second = pool.submit(run, "b", second_is_saving, first_is_done)
    for name, trainer in ("a", first.result()), ("b", second.result()):
        assert sorted(os.listdir(tmp_path / name)) == ["checkpoint-1", "checkpoint-2"]
        saved = load_file(path := tmp_path / name / "checkpoint-2" / "model.safetensors")
        assert saved["table.weight"].tolist() == weights(trainer)["table.weight"]
        damage_file(path, "table.weight")
        with pytest.raises(checkpoint.CorruptCheckpointError, match="table.weight"):
            checkpoint.load(path)
    assert functions() == before


def test_the_best_of_a_changed_mixture_of_experts_is_loaded(tmp_path):
    class Noting(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            saved[state.global_step] = weights(model)

    saved, best = {}, {"eval_strategy": "steps", "eval_steps": 1, "greater_is_better": True}
    model = with_changed_experts()
    parameters = list(model.parameters())
    trainer = train(
        Blocking, tmp_path, model=model, callbacks=[Noting()], load_best_model_at_end=True, **best
    )
    assert weights(trainer) == saved[trainer.state.best_global_step] != saved[6]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    with pytest.raises(checkpoint.MismatchError, match="in the shapes of .*experts"):
        train(Blocking, tmp_path, True, model=small_llama("Mixtral", num_local_experts=3))


@pytest.mark.parametrize("name", ["tied", "experts"])
def test_a_weight_that_the_model_no_longer_has_is_passed_over(name, tmp_path):
    (model := MODELS[name]()).register_buffer("dropped", torch.ones(1))
    model.__class__ = type("Own", (type(model),), {"__init__": None})
    train(Blocking, tmp_path / "run", stop=3, model=model)
    (fresh := MODELS[name]()).__class__ = type(model)
    expected = weights(train(STOCK, tmp_path / "whole", model=MODELS[name](), save_strategy="no"))
    assert weights(train(Blocking, tmp_path / "run", True, model=fresh)) == expected


def test_the_way_on_without_the_optimizer_is_the_stock_trainers(tmp_path):
    train(Blocking, tmp_path, stop=2)
    ((folder := tmp_path / "checkpoint-2") / "optimizer.pt").unlink()
    expected = weights(train(STOCK, tmp_path / "theirs", str(folder)))
    with pytest.raises(checkpoint.CheckpointNotFoundError, match="remove scheduler.pt too"):
        train(Blocking, tmp_path, folder)
    (folder / "scheduler.pt").unlink()
    assert weights(train(Blocking, tmp_path, folder)) == expected


@pytest.mark.parametrize("kind", [Background, Sharing])
@pytest.mark.parametrize("calls_it", [True, False])
def test_a_program_may_patch_the_trainers_own_method(calls_it, kind, tmp_path, monkeypatch):
    expected, stock = weights(train(STOCK, tmp_path / "whole")), STOCK._save_checkpoint

    def patched(self, model, trial):
        if calls_it:
            return stock(self, model, trial)
        self.save_model(folder := f"{self.args.output_dir}/checkpoint-{self.state.global_step}")
        self._save_optimizer_and_scheduler(folder)
        self._save_rng_state(folder)
        self.state.save_to_json(f"{folder}/trainer_state.json")

    monkeypatch.setattr(STOCK, "_save_checkpoint", patched)
    train(kind, tmp_path / "run", stop=2)
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint-1", "checkpoint-2"]
    assert weights(train(kind, tmp_path / "run", True)) == expected
    assert STOCK._save_checkpoint is patched


def test_a_scaler_is_saved(tmp_path):
    def with_scaler(scale):
        def make(*arguments, **keywords):
            trainer = Blocking(*arguments, **keywords)
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
            return trainer

        return make

    train(with_scaler(4.0), tmp_path, stop=1)
    assert train(with_scaler(8.0), tmp_path, True, stop=2).accelerator.scaler.get_scale() == 4


def test_what_does_not_fit_is_refused_before_training(tmp_path, tmp_path_factory, monkeypatch):
    with pytest.raises(checkpoint.CheckpointError, match="must come before"):
        type("Wrong", (STOCK, CheckpointMixin), {})
    for flag, cause in ("is_deepspeed_enabled", "DeepSpeed"), ("is_fsdp_enabled", "FSDP1"):
        trainer = Blocking(tiny(), transformers.TrainingArguments(tmp_path), train_dataset=ROWS)
        setattr(trainer, flag, True)
        with pytest.raises(checkpoint.CheckpointError, match=f"does not support {cause}"):
            trainer.train()
    frozen = type(
        "Frozen", (Blocking,), {"checkpoint_options": CheckpointOptions(trainable_only=True)}
    )
    with pytest.raises(
        checkpoint.UsageError, match="cannot follow trainable_only.*incremental=True"
    ):
        train(frozen, tmp_path)
    module, other = transformers.trainer, tmp_path_factory.mktemp("other") / "trainer.py"
    source = pathlib.Path(module.__file__).read_text()
    other.write_text(source.replace("self._get_output_dir(", "self._run_folder("))
    loader = importlib.machinery.SourceFileLoader(module.__name__, str(other))
    monkeypatch.setattr(module, "__loader__", loader)
    with pytest.raises(checkpoint.CheckpointError, match="does not fit transformers.*_get_output"):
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

    expected = run(STOCK, "whole")
    for first, second in (Background, STOCK), (STOCK, Background), (Sharing, Sharing):
        run(first, second.__name__, stop=3)
        assert run(second, second.__name__, True) == expected

    class Together(Blocking):
        checkpoint_options = CheckpointOptions(process_group=True, incremental=True)

    run(Together, "together", stop=3)
    assert run(Together, "together", True) == expected


def test_two_ranks(tmp_path):
    launch(two_ranks, 2, tmp_path)
    state = json.loads(checkpoint.load_variable(tmp_path / "together", "trainer_state"))
    assert state["global_step"] == 6
    ours, theirs = content(tmp_path / "Background"), content(tmp_path / "whole")
    assert ours.keys() == theirs.keys() and "checkpoint-6/rng_state_1.pth" in ours
    assert ours["checkpoint-6/model.safetensors"] == theirs["checkpoint-6/model.safetensors"]


@pytest.mark.parametrize("resume", [None, True])
def test_incremental_saves_share_with_a_folders_saves_only_after_a_resume(resume, tmp_path):
    class Sharing(Blocking):
        checkpoint_options = CheckpointOptions(incremental=True)

    def model():
        made = tiny()
        made.register_buffer("table", torch.arange(1e5))
        return made

    train(Sharing, tmp_path, stop=3, model=model())
    (witness := tmp_path / "witness").hardlink_to(largest(max(tmp_path.glob("*-?")) / "state"))
    train(Sharing, tmp_path, resume=resume, model=model())
    assert largest(tmp_path / "checkpoint-6/state").samefile(witness) == bool(resume)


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
