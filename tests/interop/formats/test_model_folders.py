"""Sharded Keras weights, and the folders of Hugging Face and PEFT, as their libraries load them."""

import json
import os

import keras
import numpy as np
import peft
import pytest
import torch
import transformers

import checkpoint
from checkpoint import Checkpoint, CheckpointWarning, MismatchError


def compiled(seed):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    inner = keras.Sequential([layers.Dense(32), layers.Dropout(0.1), layers.BatchNormalization()])
    model = keras.Sequential([keras.Input([32]), layers.Dense(32), layers.ReLU(), inner])
    model.compile("adam", "mse")
    model.train_on_batch(np.random.rand(4, 32), np.ones((4, 32)))
    return model


def values_of(model):
    return [v.numpy().tobytes() for v in (*model.weights, *model.optimizer.variables)]


@pytest.fixture
def shards(tmp_path):
    compiled(0).save_weights(tmp_path / "m.weights.json", max_shard_size=4200 / 2**30)
    groups = json.loads((tmp_path / "m.weights.json").read_text())["weight_map"]
    assert any(len(set(each)) > 1 for each in groups.values() if type(each) is list)
    return tmp_path


def test_kerass_shards_restore_as_with_load_weights(shards):
    (theirs := compiled(1)).load_weights(shards / "m.weights.json")
    for name in "m.weights.json", "m_00001.weights.h5", "":
        Checkpoint(ours := compiled(2)).read(shards / name).assert_consumed()
        assert values_of(ours) == values_of(theirs)


def test_a_shard_of_kerass_that_is_lost_or_another_is_named(shards):
    os.replace(shards / "m_00000.weights.h5", shards / "m_00002.weights.h5")
    with pytest.raises(checkpoint.CheckpointNotFoundError, match="m_00000.weights.h5"):
        checkpoint.load(shards / "m.weights.json")
    os.link(shards / "m_00002.weights.h5", shards / "m_00000.weights.h5")
    with pytest.raises(
        checkpoint.CorruptCheckpointError, match="in m_00002.weights.h5, which does"
    ):
        checkpoint.load(shards / "m.weights.json")


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))


def bytes_of(model):
    return {name: t.numpy().tobytes() for name, t in model.state_dict().items()}


def save_variant(model, folder, variant, kind):
    if kind.startswith("safetensors"):
        size = 600 if "shards" in kind else "1GB"
        return model.save_pretrained(folder, variant=variant, max_shard_size=size)
    model.config.save_pretrained(
        folder
    )  # transformers still reads these, and no longer writes them.
    state = model.state_dict()
    if "shards" not in kind:
        return torch.save(state, folder / f"pytorch_model.{variant}.bin")
    names = {
        k: f"pytorch_model.{variant}-0000{i % 2 + 1}-of-00002.bin" for i, k in enumerate(state)
    }
    for name in set(names.values()):
        torch.save({key: state[key] for key in state if names[key] == name}, folder / name)
    index = {"metadata": {}, "weight_map": names}
    (folder / f"pytorch_model.bin.index.{variant}.json").write_text(json.dumps(index))


@pytest.mark.parametrize("kind", ["safetensors", "safetensors in shards", "bin", "bin in shards"])
def test_the_only_variant_stands_for_the_folder(kind, tmp_path):
    save_variant(llama(), tmp_path, "fp16", kind)
    torch.save({"lr": 1}, tmp_path / "optimizer.pt")
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path, variant="fp16")
    for path in tmp_path, max(tmp_path.glob("*model*fp16*")):
        Checkpoint(ours := llama(1)).read(path).assert_consumed()
        assert bytes_of(ours) == bytes_of(theirs)
    save_variant(llama(2), tmp_path, "non_ema", "bin")
    with pytest.raises(checkpoint.CheckpointNotFoundError, match="name the file to read"):
        checkpoint.load(tmp_path)


QUERY = {"target_modules": ["q_proj"]}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(r=2, **QUERY),
    "dora and a head": lambda: peft.LoraConfig(use_dora=True, modules_to_save=["lm_head"], **QUERY),
    "embeddings": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
    "ia3": lambda: peft.IA3Config(feedforward_modules=[], **QUERY),
    "vera": lambda: peft.VeraConfig(r=2, **QUERY),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
}


def adapted(kind, seed, name="default", is_added=False):
    model = llama()
    if is_added:
        model.add_adapter(CONFIGS[kind](), name)
    else:
        model = peft.get_peft_model(model, CONFIGS[kind](), name)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    return model


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("kind", "name", "is_added"),
    [*((kind, "default", False) for kind in CONFIGS), ("lora", "mine", False), ("lora", "x", True)],
)
def test_pefts_folder_fills_the_active_adapter(kind, name, is_added, tmp_path):
    adapted(kind, 1).save_pretrained(tmp_path)
    ours, theirs = (adapted(kind, 2, name, is_added) for _ in range(2))
    before = bytes_of(ours)
    saved = peft.load_peft_weights(str(tmp_path))
    peft.set_peft_model_state_dict(theirs, saved, adapter_name=name)
    Checkpoint(ours).read(tmp_path).assert_consumed()
    assert bytes_of(ours) == bytes_of(theirs) != before


def test_an_adapter_that_does_not_fit_changes_nothing_or_is_named(tmp_path):
    def lora(rank, *targets):
        config = peft.LoraConfig(r=2, rank_pattern={"v_proj": rank}, target_modules=list(targets))
        return peft.get_peft_model(llama(), config)

    saved = lora(2, "q_proj", "v_proj")
    torch.nn.init.ones_(saved.model.model.layers[0].self_attn.q_proj.lora_B["default"].weight)
    saved.save_pretrained(tmp_path)
    before = bytes_of(wider := lora(4, "q_proj", "v_proj"))
    with pytest.raises(MismatchError, match="v_proj.lora_A"):
        Checkpoint(wider).read(tmp_path)
    assert bytes_of(wider) == before
    with pytest.warns(CheckpointWarning, match="[kv]_proj"):
        status = Checkpoint(lora(2, "q_proj", "k_proj")).read(tmp_path)
    assert [["k_proj" in p, "v_proj" in p] for p in (*status.missing, *status.unused)] == [
        *[[True, False]] * 2,
        *[[False, True]] * 2,
    ]


@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize("how", ["whole", "trainable_only", "state dict"])
def test_saves_that_are_not_pefts_restore_into_a_model_with_an_adapter(how, is_added, tmp_path):
    saved, path = adapted("dora and a head", 1, is_added=is_added), tmp_path / "saved"
    if how == "state dict":
        torch.save({"model": saved.state_dict()}, path)
    else:
        options = checkpoint.CheckpointOptions(trainable_only=how == "trainable_only")
        Checkpoint(model=saved).write(path, options=options)
    ours = adapted("dora and a head", 2, is_added=is_added)
    Checkpoint(model=ours).read(path).assert_consumed()
    assert bytes_of(ours) == bytes_of(saved)


def changed_by(restore, model):
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    restore(Checkpoint(model))
    return {key for key, tensor in model.state_dict().items() if not tensor.equal(before[key])}


@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize(
    ("pattern", "word"),
    [
        ("**/lm_head", "lm_head"),
        *((f"**/lora_A{end}", "_A") for end in ("", "/default", "/weight")),
    ],
)
def test_a_part_of_pefts_folder_is_excluded(pattern, word, is_added, tmp_path):
    adapted("dora and a head", 1).save_pretrained(tmp_path)
    whole, part = (adapted("dora and a head", 2, is_added=is_added) for _ in range(2))
    every = changed_by(lambda root: root.read(tmp_path), whole)
    some = changed_by(lambda root: root.read(tmp_path, exclude=pattern).assert_consumed(), part)
    assert some == {key for key in every if word not in key} != every


def test_a_head_that_pefts_folder_lacks_is_missing(tmp_path):
    peft.get_peft_model(llama(), peft.LoraConfig(use_dora=True, **QUERY)).save_pretrained(tmp_path)
    with pytest.warns(CheckpointWarning, match="no value for .*lm_head"):
        status = Checkpoint(adapted("dora and a head", 2)).read(tmp_path)
    assert list(status.missing) == ["base_model/model/lm_head/modules_to_save/default/weight"]


def test_pefts_folder_fills_an_adapter_on_the_meta_device(tmp_path):
    (saved := adapted("lora", 1)).save_pretrained(tmp_path)
    ours = peft.get_peft_model(llama(), CONFIGS["lora"](), low_cpu_mem_usage=True)
    Checkpoint(ours).check(tmp_path)
    assert all(tensor.is_meta == ("lora" in key) for key, tensor in ours.state_dict().items())
    Checkpoint(ours).read(tmp_path).assert_consumed()
    assert bytes_of(ours) == bytes_of(saved)
