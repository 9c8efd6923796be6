"""Hugging Face model folders: real models, shards, and hf:// against a server on loopback."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import huggingface_hub
import pytest
import torch
import transformers

import checkpoint
from checkpoint import Checkpoint
from tests.helpers import FIXTURES, python

TOKENS = torch.arange(5, 15)[None]
MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", {"input_ids": TOKENS}),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        {"input_ids": TOKENS, "decoder_input_ids": TOKENS},
    ),
    "facebook/wav2vec2-base-960h": (
        "AutoModelForCTC",
        {"input_values": torch.arange(4000.0).sin()[None]},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_restores_from_its_file(name):
    kind, inputs = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    theirs = kind.from_pretrained(name)
    for parameter in theirs.parameters():  # Mapped from the file they are unaligned, and
        parameter.data = parameter.data.clone()  # the matrix kernels then round differently.
    ours = kind.from_config(transformers.AutoConfig.from_pretrained(name)).eval()
    path = huggingface_hub.hf_hub_download(name, "model.safetensors")
    status = Checkpoint(ours).read(path, on_missing="ignore", on_unused="ignore")
    assert set(status.missing) <= {"wav2vec2/masked_spec_embed"}  # The file lacks it.
    assert torch.equal(ours(**inputs).logits, theirs(**inputs).logits)


def tiny():
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=20, n_positions=16)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("layout", ["one", "shards", "torch shards"])
def test_a_model_folder_with_tied_weights(layout, tmp_path):
    model, fresh = tiny(), tiny()
    torch.save({"other": torch.ones(1)}, tmp_path / "training_args.bin")
    if layout == "torch shards":
        huggingface_hub.save_torch_model(
            model, tmp_path, max_shard_size=2000, safe_serialization=False
        )
    else:
        model.save_pretrained(tmp_path, max_shard_size=2000 if layout == "shards" else "1GB")
    assert bool(list(tmp_path.glob("*.index.json"))) == (layout != "one")
    Checkpoint(fresh).read(tmp_path).assert_consumed()
    assert torch.equal(fresh(TOKENS).logits, model(TOKENS).logits)


def test_a_tie_in_the_metadata_fills_untied_weights(tmp_path):
    from safetensors.torch import save_model

    model, fresh = tiny(), tiny()
    fresh.lm_head.weight = torch.nn.Parameter(torch.zeros(20, 8))
    save_model(model, tmp_path / "model.safetensors")
    Checkpoint(fresh).read(tmp_path).assert_consumed()
    assert torch.equal(fresh(TOKENS).logits, model(TOKENS).logits)


def test_a_single_file_beside_shards_is_chosen_as_transformers_does(tmp_path):
    tiny().save_pretrained(tmp_path / "model", max_shard_size=2000)
    tiny().save_pretrained(tmp_path / "new")
    (tmp_path / "new" / "model.safetensors").rename(tmp_path / "model" / "model.safetensors")
    theirs, ours = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "model"), tiny()
    Checkpoint(ours).read(tmp_path / "model").assert_consumed()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["shards", "variant", "torch shards"])
def test_one_shard_stands_for_the_model(layout, tmp_path):
    model = tiny()
    if layout == "torch shards":
        huggingface_hub.save_torch_model(
            model, tmp_path, max_shard_size=2000, safe_serialization=False
        )
    else:
        variant = "fp16" if layout == "variant" else None
        model.save_pretrained(tmp_path, max_shard_size=2000, variant=variant)
    shards = list(tmp_path.glob("*-of-*"))
    assert len(shards) > 1
    listed = json.loads(next(tmp_path.glob("*.index*.json")).read_text())["weight_map"]
    for shard in shards:
        assert checkpoint.load(shard).keys() == listed.keys()
    Checkpoint(fresh := tiny()).read(shards[0]).assert_consumed()
    assert torch.equal(fresh(TOKENS).logits, model(TOKENS).logits)


class Hub(http.server.BaseHTTPRequestHandler):
    """The requests that HfFileSystem makes of the Hub, for the one repository team/model."""

    def log_message(self, *_):
        pass

    def answer(self, data, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data if self.command != "HEAD" else b"")

    def files(self, revision):
        """Each download is followed by a push, which changes what `main` is."""
        history = self.server.history
        return history[
            min(self.server.downloads, len(history) - 1) if revision == "main" else int(revision)
        ]

    def entries(self, files, names):
        oids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        listed = [{"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in names]
        self.answer(json.dumps(listed).encode())

    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        files = self.files(self.path.rpartition("/")[2])
        self.entries(files, [n for n in urllib.parse.parse_qs(form)["paths"] if n in files])

    def do_GET(self):
        path = urllib.parse.urlparse(self.path).path
        asked = re.fullmatch(r"(?:/api/models)?/team/model(?:/(\w+)/(\w+)/?(.*))?", path)
        kind, revision, name = asked.groups() if asked else ("", None, None)
        files = self.files(revision or "main")
        if kind == "resolve" and name in files:
            span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-")
            self.server.downloads += 1
            self.answer(files[name][int(span[1]) : int(span[2] or 2**40) + 1], 206)
        elif kind == "tree" and not name:
            self.entries(files, files)
        elif kind in (None, "revision"):
            commit = f"{self.server.history.index(files):040}"
            self.answer(json.dumps({"id": "team/model", "sha": commit}).encode())
        else:
            self.answer(b"", 404, **{"X-Error-Code": "EntryNotFound" if asked else "RepoNotFound"})

    do_HEAD = do_GET


def test_a_read_of_the_hub_sees_one_commit(tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.history, server.downloads = [], 0
    for commit in range(2):
        torch.nn.init.constant_((model := tiny()).lm_head.weight, commit)
        model.save_pretrained(folder := tmp_path / str(commit), max_shard_size=2000)
        server.history.append({each.name: each.read_bytes() for each in folder.iterdir()})
    server.history[1]["run.pt"] = (FIXTURES / "foreign" / "run.pt").read_bytes()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    program = """
import sys, checkpoint, pytest
print(checkpoint.diff("hf://team/model", sys.argv[1]), checkpoint.load("hf://team/model/run.pt")["epoch"])
for url in "hf://team/model/absent.pt", "hf://team/absent":
    with pytest.raises(checkpoint.CheckpointNotFoundError, match="absent"):
        checkpoint.load(url)
"""
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "dummy"}
    try:
        assert python("-c", program, tmp_path / "0", env=env).stdout == "[] 3\n"
    finally:
        server.shutdown()
