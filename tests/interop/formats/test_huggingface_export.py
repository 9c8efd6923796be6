"""`format="huggingface"`, against what `save_pretrained` writes and `from_pretrained` loads."""

import json
import os
import shutil
import subprocess
import sys

import attrs
import fsspec
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import checkpoint
from checkpoint import Checkpoint, CheckpointOptions
from checkpoint.adapters.pytorch.rearrangements import Rearrangements
from checkpoint.formats.huggingface.note import Terms
from checkpoint.integrations.transformers import CheckpointMixin
from checkpoint.storage import LocalStorage

SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 16}
DECODER = SIZES | {"num_key_value_heads": 2}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOKENS = torch.arange(3, 19).reshape(4, 4)
SHARDED = CheckpointOptions(max_shard_size=900)


def llama(**changes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | changes))


MODELS = {
    "llama": llama,
    "tied llama": lambda: llama(tie_word_embeddings=True),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=3)),
    "llava": lambda: hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(**VISION, image_size=8, patch_size=4),
            text_config=hf.LlamaConfig(**DECODER),
        )
    ),
}

# It cannot import our library, and saves what each folder's model gives.
LOADER = """
import json, sys
sys.modules["checkpoint"] = sys.modules["trackable"] = None
import peft, torch, transformers
tokens, outputs = torch.arange(3, 19).reshape(4, 4), []
for name, folder, adapter in json.loads(sys.argv[1]):
    model, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), (folder, info)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    outputs.append(model.eval()(input_ids=tokens, **more).logits.detach())
torch.save(outputs, sys.argv[2])
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outputs(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=TOKENS, **more).logits.detach()


def trained(model):
    """Return a run with an optimizer that has made one step."""
    opt = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.05)
    sum((p - 1).square().sum() for p in opt.param_groups[0]["params"]).backward()
    opt.step()
    return Checkpoint(model=model, opt=opt, epoch=3)


def export(source, folder, **keywords):
    checkpoint.convert(source, folder, "huggingface", **keywords)
    return folder


def contents(folder):
    found = {}
    for path in (p for p in folder.rglob("*") if p.is_file() and p.name != "README.md"):
        if path.suffix == ".safetensors":
            held = {k: (t.dtype, t.shape, t.tolist()) for k, t in load_file(path).items()}
        else:
            held = json.loads(path.read_text()) if path.suffix == ".json" else path.read_bytes()
        if path.name == "adapter_config.json" and held.get("target_modules"):
            held["target_modules"].sort()  # It is a set.
        found[str(path.relative_to(folder))] = held
    return found


def assert_like_theirs(folder, model, **keywords):
    theirs = folder.with_name("theirs")
    shutil.rmtree(theirs, ignore_errors=True)
    model.save_pretrained(theirs, **keywords)
    assert contents(folder) == contents(theirs)


@pytest.mark.parametrize("name", MODELS)
def test_a_run_gives_the_folder_of_save_pretrained(tmp_path, name):
    model = MODELS[name]()
    checkpoint.CheckpointManager(trained(model), tmp_path / "run", 1).save()
    assert_like_theirs(export(tmp_path / "run", tmp_path / "out"), model)
    export(tmp_path / "run", tmp_path / "out", options=SHARDED)
    assert_like_theirs(tmp_path / "out", model, max_shard_size=900)
    checkpoint.save(model, tmp_path / "out", format="huggingface")
    assert_like_theirs(tmp_path / "out", model)


def test_a_model_that_was_loaded_and_changed_since_its_last_save(tmp_path):
    MODELS["mixtral"]().save_pretrained(tmp_path / "base")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
    run = Checkpoint(model=model)
    run.write(tmp_path / "run")
    model.generation_config.max_length = 7
    model.resize_token_embeddings(40)
    assert_like_theirs(export(run.write(tmp_path / "run"), tmp_path / "out"), model)


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | changes)


def with_added(model, config):
    model.add_adapter(config)
    return model


def with_two(model):
    model = peft.get_peft_model(model, lora())
    model.add_adapter("other", lora(r=1))
    return model.requires_grad_()


ADAPTERS = {
    "lora": lambda m: peft.get_peft_model(m, lora()),
    "dora with a head": lambda m: peft.get_peft_model(
        m, lora(use_dora=True, modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    ),
    "ia3": lambda m: peft.get_peft_model(m, peft.IA3Config(task_type="CAUSAL_LM")),
    "prompt": lambda m: peft.get_peft_model(
        m, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "two": with_two,
    "added": lambda m: with_added(m, lora()),
    "added with a head": lambda m: with_added(m, lora(modules_to_save=["lm_head"])),
}


@pytest.fixture
def base(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    return lambda: hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_the_folder_of_save_pretrained(tmp_path, base, name, trainable_only):
    model = ADAPTERS[name](base())
    path = trained(model).write(tmp_path / "run", CheckpointOptions(trainable_only=trainable_only))
    assert_like_theirs(export(path, tmp_path / "out"), model)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_takes_resized_embeddings_along(tmp_path, base):
    model = base()
    model.resize_token_embeddings(40)
    run = trained(model := peft.get_peft_model(model, lora()))
    assert_like_theirs(export(run.write(tmp_path / "run"), tmp_path / "out"), model)
    run.write(tmp_path / "run", CheckpointOptions(trainable_only=True))
    with pytest.raises(checkpoint.MismatchError, match="trainable_only.*embed_tokens"):
        export(tmp_path / "run", tmp_path / "out")


def test_a_fresh_process_without_our_library_loads_the_folders(tmp_path, base):
    jobs, expected = [], []
    for name, make in MODELS.items():
        path = trained(model := make()).write(tmp_path / "run")
        jobs += [(type(model).__name__, str(export(path, tmp_path / name, options=SHARDED)), None)]
        expected.append(outputs(model))
    for name, adapt in ADAPTERS.items():
        if name != "two":
            path = trained(model := adapt(base())).write(tmp_path / "run")
            folder = str(export(path, tmp_path / name))
            where = (folder, None) if name == "added" else (str(tmp_path / "base"), folder)
            jobs.append(("LlamaForCausalLM", *where))
            expected.append(outputs(model))
    command = [sys.executable, "-c", LOADER, json.dumps(jobs), tmp_path / "outputs.pt"]
    subprocess.run(command, check=True, cwd=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "outputs.pt"), expected)


@pytest.mark.parametrize("name", ["tied llama", "bert", "t5", "gpt2"])
def test_a_bare_state_dict_has_the_keys_of_save_pretrained(tmp_path, name):
    (model := MODELS[name]()).save_pretrained(tmp_path / "theirs")
    expected = {"model.safetensors": contents(tmp_path / "theirs")["model.safetensors"]}
    checkpoint.save(model.state_dict(), tmp_path / "saved", format="huggingface")
    assert contents(tmp_path / "saved") == expected
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert contents(export(tmp_path / "weights.pt", tmp_path / "converted")) == expected


@pytest.mark.parametrize("as_saved", [lambda config: config, lambda config: config.to_dict()])
@pytest.mark.parametrize("name", ["tied llama", "llava", "mixtral"])
def test_a_configuration_beside_a_state_dict_counts(tmp_path, name, as_saved):
    model = MODELS[name]()
    state = {"model": model.state_dict(), "config": as_saved(model.config), "epoch": 2}
    checkpoint.save(state, tmp_path / "saved", format="huggingface")
    export(Checkpoint(**state).write(tmp_path / "run"), tmp_path / "converted")
    for folder in tmp_path / "saved", tmp_path / "converted":
        assert type(hf.AutoConfig.from_pretrained(folder)) is type(model.config)
        torch.testing.assert_close(outputs(type(model).from_pretrained(folder)), outputs(model))


def test_the_state_dict_of_an_adapter_needs_its_configuration(tmp_path, base):
    trained(model := ADAPTERS["dora with a head"](base()))
    with pytest.raises(checkpoint.UnsavableError, match="Put its adapter_config.json beside it"):
        checkpoint.save(model.state_dict(), tmp_path / "out", format="huggingface")
    state = {"model": model.state_dict(), "config": model.peft_config["default"]}
    checkpoint.save(state, tmp_path / "out", format="huggingface")
    assert_like_theirs(tmp_path / "out", model)


def test_another_folder_brings_its_small_files_and_follows_a_cast(tmp_path):
    (model := MODELS["tied llama"]()).save_pretrained(old := tmp_path / "old")
    (old / "model.safetensors").unlink()
    torch.save(model.state_dict(), old / "pytorch_model.bin")
    for name in "vocab.txt", "diary.txt":
        (old / name).write_text("words")
    out = export(old, tmp_path / "out", dtype="bfloat16")
    assert (out / "vocab.txt").read_text() == "words"
    (out / "vocab.txt").unlink()
    export(old, old, dtype="bfloat16")
    assert contents(old) == contents(out) | dict.fromkeys(["vocab.txt", "diary.txt"], b"words")
    assert_like_theirs(out, model.bfloat16())


def test_an_average_and_the_command(tmp_path):
    first, second = llama(), llama()
    paths = [trained(m).write(tmp_path / str(i)) for i, m in enumerate([first, second])]
    command = [sys.executable, "-m", "checkpoint.cli", "average", *paths, "--format", "huggingface"]
    (out := tmp_path / "out").mkdir()
    subprocess.run([*command, "-o", out], check=True)
    assert "--force" in subprocess.run([*command, "-o", out], capture_output=True, text=True).stderr
    mean = {k: (t + second.state_dict()[k]) / 2 for k, t in first.state_dict().items()}
    torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained(out).state_dict(), mean)


def test_a_renamed_weight_of_an_adapter_is_not_dropped(tmp_path, base):
    path = Checkpoint(model=ADAPTERS["lora"](base())).write(tmp_path / "run")
    layers = "model/base_model/model/model/layers"
    with pytest.raises(checkpoint.MismatchError, match="layers.1.self_attn.*renamed"):
        export(path, tmp_path / "out", rename={f"{layers}/1": f"{layers}/2"})


def test_frozen_weights_of_a_whole_model_are_missed(tmp_path):
    (model := llama()).lm_head.requires_grad_(False)
    path = trained(model).write(tmp_path / "run", CheckpointOptions(trainable_only=True))
    with pytest.raises(checkpoint.MismatchError, match="trainable_only.*lm_head.weight"):
        export(path, tmp_path / "out")


def test_terms_give_what_torch_computes():
    def rearranged(a, b):
        joined = torch.cat([a.transpose(0, 2).reshape(4, 6), b], dim=-1)
        return [joined, *joined.chunk(2), torch.stack([b, b], 1).permute(2, 0, 1).contiguous()[1]]

    real = {"a": torch.randn(2, 3, 4), "b": torch.randn(4, 2)}
    empty = {name: tensor.to("meta") for name, tensor in real.items()}
    with Rearrangements(empty) as followed:
        results, doubled = rearranged(**empty), empty["b"] * 2
    assert followed.term_of(doubled) is None
    terms = Terms({name: tensor.numpy() for name, tensor in real.items()}, "path")
    found = [terms.lazy(followed.term_of(each)).load().tolist() for each in results]
    assert found == [each.tolist() for each in rearranged(**real)]


def test_two_models_need_a_choice(tmp_path):
    path = Checkpoint(model=llama(), ema=(ema := llama())).write(tmp_path / "run")
    with pytest.raises(checkpoint.UsageError, match="expected one model"):
        export(path, tmp_path / "out")
    assert_like_theirs(export(path, tmp_path / "out", include="ema"), ema)


def test_a_save_outlasts_a_note_that_cannot_be_made(tmp_path, base):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    path = Checkpoint(model=peft.get_peft_model(base(), config)).write(tmp_path / "run")
    with pytest.raises(checkpoint.UnsavableError, match="PEFT computes.*save_pretrained"):
        export(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("name", ["lora", "added", None])
def test_the_folders_of_the_trainer(tmp_path, base, name):
    class Trainer(CheckpointMixin, hf.Trainer):
        pass

    model = ADAPTERS[name](base()) if name else base()
    arguments = hf.TrainingArguments(tmp_path / "run", max_steps=1, report_to=[], use_cpu=True)
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    Trainer(model, arguments, train_dataset=rows).train()
    out = export(tmp_path / "run", tmp_path / "out")
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = contents(out), contents(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    assert all(ours[name] == theirs[name] for name in ours if name.endswith(".safetensors"))
    torch.testing.assert_close(
        outputs(hf.AutoModelForCausalLM.from_pretrained(out)), outputs(model)
    )


def old_folder(model, layout, folder):
    model.save_pretrained(folder, max_shard_size=4000 if layout == "shards" else 10**9)
    if layout == "bin":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")


@pytest.mark.parametrize("changes", [{}, {"hidden_act": "relu"}])
@pytest.mark.parametrize("limit", [4000, 10**9])
@pytest.mark.parametrize("layout", ["single", "shards", "bin"])
def test_each_moment_of_an_overwrite_has_the_old_or_the_new_model(
    tmp_path, monkeypatch, layout, limit, changes
):
    old, new, out = (
        llama(initializer_range=1.0),
        llama(initializer_range=1.0, **changes),
        tmp_path / "out",
    )
    old_folder(old, layout, out)
    (out / "model-best.safetensors").write_bytes(mine := (b"\2" + bytes(7) + b"{}"))
    path, moments = Checkpoint(model=new).write(tmp_path / "run"), []

    def watched(method):
        def call(*arguments):
            method(*arguments)
            moments.append(tmp_path / f"moment{len(moments)}")
            shutil.copytree(out, moments[-1], ignore=shutil.ignore_patterns(".*"))

        return call

    options = CheckpointOptions(max_shard_size=limit)
    with monkeypatch.context() as patch:
        for name in "remove", "copy", "rename":
            patch.setattr(LocalStorage, name, watched(getattr(LocalStorage, name)))
        export(path, out, options=options)
    is_new, weights = [], [old.state_dict(), new.state_dict()]
    for moment in moments:
        found = outputs(hf.AutoModelForCausalLM.from_pretrained(moment))
        is_new.append(torch.allclose(found, outputs(new), atol=1e-4))
        assert is_new[-1] or torch.allclose(found, outputs(old), atol=1e-4)
        ours = checkpoint.load(moment, framework="torch")
        assert any(all(map(torch.equal, map(ours.get, w), w.values())) for w in weights)
    assert is_new == sorted(is_new) and is_new[-1]
    for folder in out, export(path, moments[len(moments) // 2], options=options):
        assert (folder / "model-best.safetensors").read_bytes() == mine
        (folder / "model-best.safetensors").unlink()
        assert_like_theirs(folder, new, max_shard_size=limit)


def test_a_model_and_an_adapter_replace_each_other(tmp_path, base):
    adapted = ADAPTERS["lora"](base())
    for model in llama(), adapted, peft.get_peft_model(base(), lora(r=1)), llama():
        checkpoint.save(model, tmp_path / "out", format="huggingface")
        assert_like_theirs(tmp_path / "out", model)
    with pytest.raises(checkpoint.UsageError, match="is the adapter's base model"):
        checkpoint.save(adapted, tmp_path / "base", format="huggingface")


def test_a_save_takes_nothing_from_beside_its_destination(tmp_path):
    llama().save_pretrained(tmp_path)
    checkpoint.save({"w": torch.ones(2)}, tmp_path / "out", format="huggingface")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


def test_to_a_bucket_and_back(tmp_path, s3):
    url, options = "s3://bucket/exports/model", attrs.evolve(s3.options, max_shard_size=4000)
    for model in llama(), llama(hidden_act="relu"):
        checkpoint.save(model, url, options, format="huggingface")
    files = fsspec.filesystem("s3", **options.storage_options)
    files.invalidate_cache()
    files.get(url, str(tmp_path / "out"), recursive=True)
    assert_like_theirs(tmp_path / "out", model, max_shard_size=4000)
    assert_like_theirs(export(url, tmp_path / "back", options=s3.options), model)
