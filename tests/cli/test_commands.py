import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager
from checkpoint.cli.commands import ckpt as group
from checkpoint.formats.bundle.index import read_index
from checkpoint.storage import LocalStorage
from tests.docs import ROOT, blocks
from tests.helpers import (
    FIXTURES,
    VALUE,
    Node,
    adam_for,
    corpus,
    damage,
    dense,
    expected_of,
    flip,
    python,
)
from tests.restoring.test_partial_restores import keras_3
from trackable import Variable

HOSTILE = '[red]x[/red]\x1b[2J"\\</script><img src=x onerror=document.title=1>'


def example_run(folder):
    model = Node(layers=[dense(1, 64, 32), dense(2, 32, 10)], empty=[])
    model.head, model.layers[0].owner = model.layers[1], model
    opt = adam_for(*(layer.kernel for layer in model.layers))
    manager = CheckpointManager(Checkpoint(model=model, opt=opt), folder, 2, keep_best=1)
    for loss in 0.25, 0.5, 0.75:
        model.head.bias += 1
        manager.save(metric=loss)
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return example_run("run")


def test_the_commands_in_the_docs_print_what_the_docs_say(run, ckpt):
    sessions = blocks(ROOT / "README.md", "console") + blocks(ROOT / "docs" / "cli.md", "console")
    shown = re.findall(r"^\$ ckpt (.*)\n((?:[^$].*\n|\n)*)", "".join(sessions), re.MULTILINE)
    assert len(shown) > 4
    for command, output in shown:
        assert ckpt(*shlex.split(command), status=int("diff" in command)) == output


def test_ls(run, ckpt):
    listed = ckpt("ls", run, "*/head/k*l", "--json")
    assert [(s["latest"], s["best"]) for s in listed["saves"]] == [
        (False, True),
        (False, False),
        (True, False),
    ]
    assert listed["tensors"] == [
        {"key": "model/head/kernel" + VALUE, "dtype": "float32", "shape": [32, 10], "bytes": 1280}
    ]


def test_ls_and_tree_read_no_tensor_but_the_graph(run, ckpt):
    listed = checkpoint.list_variables(run)[1:]
    assert len(listed) == 9
    for key, _ in listed:
        damage(run, key)
    assert ckpt("tree", run, "--depth", "1", "--json")["nodes"][0]["parameters"] == 7147
    assert "10 tensors" in ckpt("ls", run)


def test_tree_puts_weights_in_the_model_and_groups_names(ckpt, prefix):
    nodes = {n["path"]: n for n in ckpt("tree", keras_3(1).write(prefix), "--json")["nodes"]}
    assert nodes["opt"]["parameters"] == 1 and "model/layers/0/head/kernel" in nodes
    checkpoint.save_tensors(prefix, {"a/b": [1], "a/c": [1, 2]})
    assert "3  12 B  └─ a" in ckpt("tree", prefix)


def test_tree_shows_each_owner_of_a_tied_weight(ckpt, prefix):
    weight = Variable([1.0, 2.0])
    head = Node(weight=weight, trainable_variables=[weight])
    Checkpoint(embed=Node(weight=weight), head=head, listed=[weight]).write(prefix)
    nodes = {n["path"]: n for n in ckpt("tree", prefix, "--json")["nodes"]}
    assert nodes.keys() == {"", "embed", "embed/weight", "head", "listed"}
    assert nodes[""]["parameters"] == 2
    assert ckpt("tree", prefix).count("→ embed/weight (shared)") == 2


def test_tree_puts_a_tie_of_safetensors_at_its_stored_name(ckpt, tmp_path):
    header = {
        "__metadata__": {"head": "body.embed"},
        "body.embed": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
    }
    text = json.dumps(header).encode()
    (tmp_path / "w.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + b"1")
    assert "head → body/embed (shared)" in ckpt("tree", tmp_path / "w.safetensors")


def test_show(ckpt, prefix):
    Checkpoint(m=Node(w=Variable([[0, 1, np.nan], [3, -np.inf, 4]]))).write(prefix)
    statistics = ckpt("show", prefix, "m/w", "--json")["statistics"]
    assert [statistics[name] for name in ("nan", "inf", "zeros", "max", "mean")] == [1, 1, 1, 4, 2]
    assert sum(statistics["histogram"]["counts"]) == 4
    assert ckpt("show", prefix, "m", "--slice", "[-1, ::2]", "--json")["values"] == [3, 4]
    assert re.search(
        r"::Range\n +next +8\n", ckpt("show", FIXTURES / "tensorflow" / "iterator", "data")
    )


def test_verify_lists_all_damage_and_salvages_the_rest(run, ckpt):
    lost = ["model/head/bias" + VALUE, "model/layers/0/kernel" + VALUE]
    for key in lost:
        damage(run, key)
    found = ckpt("verify", run, "--salvage", "rescued", "--json", status=1)
    assert [each["key"] for each in found["damage"]] == lost and "whole" in ckpt(
        "verify", "rescued"
    )
    layer = dense(0, 32, 10)
    status = Checkpoint(model=Node(head=layer)).read("rescued", on_missing="ignore")
    assert status.missing == ["model/head/bias"] and layer.kernel[0, 0] == 2
    flip("run/ckpt-1.index", 20)
    assert "unreadable" in ckpt("verify", "run/ckpt-1", status=1)
    tensors = checkpoint.restore_tensors("run/ckpt-2")
    del tensors[lost[0]]
    assert "the index does not have it" in ckpt(
        "verify", checkpoint.save_tensors("holed", tensors), status=1
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ls nowhere/c", "does not exist"),
        ("show run model/hed/bias", "Did you mean 'model/head/bias'"),
        ("show run model", "holds several tensors"),
        ("show run model/head/bias --slice x", "expected an index"),
        ("convert run run/ckpt-1", "--force"),
        ("convert run run", "is a folder"),
        ("convert run out --rename model", "OLD=NEW"),
        ("convert run out --dtype float33", "no dtype 'float33'"),
        ("convert run out --recipe absent.toml", "absent.toml: No such file"),
        ("average run run --weight 1 -o out", "expected 2 weights"),
        ("graph run -o run/checkpoint", "--force"),
    ],
)
def test_an_error_is_one_line(command, message, run, ckpt):
    [line] = ckpt(*command.split(), status=2).splitlines()
    assert line.startswith("ckpt: error: ") and message in line


def test_help_and_force(run, ckpt):
    assert all("Examples:\n" in ckpt(name, "--help") for name in group.commands)
    assert "Usage" in ckpt("nonsense", status=2)
    ckpt("convert", "run/ckpt-1", "run/ckpt-2", "--force")
    assert ckpt("diff", "run/ckpt-1", "run/ckpt-2") == "No differences\n"


def test_names_from_a_file_stay_text(ckpt, prefix):
    Checkpoint(m={HOSTILE: Variable("\x1b[2J")}).write(prefix)
    for command in ["ls"], ["tree"], ["show", "m"], ["graph"], ["convert", "x", "--dry-run"]:
        output = ckpt(command[0], prefix, *command[1:])
        assert "\x1b" not in output and "[red]x[" in output
    assert "&lt;img" in checkpoint.load_checkpoint(prefix)._repr_html_()
    assert r"[2J\"\\</script>" in ckpt("graph", prefix, "--format", "dot")
    assert ckpt("graph", prefix, "--format", "html").count("</script>") == 2


def in_a_terminal(*arguments, **env):
    if not hasattr(os, "openpty"):
        pytest.skip("needs a pseudo-terminal")
    ours, theirs = os.openpty()
    program = (
        "from checkpoint.cli import commands, output; output._PROGRESS_AFTER = 0; commands.main()"
    )
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {
        "TERM": "xterm",
        "PYTHONPATH": str(ROOT),
        **env,
    }
    subprocess.run(
        [sys.executable, "-c", program, *arguments],
        stdout=theirs,
        stderr=theirs,
        env=environment,
        check=True,
    )
    output = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    return output


def test_a_terminal_gets_colour_and_progress(run):
    assert "\x1b[1m" in in_a_terminal("ls", run) and "\x1b" not in in_a_terminal(
        "ls", run, NO_COLOR="1"
    )
    assert "Verifying" in in_a_terminal("verify", run)
    assert python("-m", "checkpoint.cli", "verify", run).stderr == ""


def test_a_closed_pipe_is_quiet(prefix):
    checkpoint.save_tensors(prefix, {f"t{i}": 1.0 for i in range(9000)})
    command, pipe = [sys.executable, "-m", "checkpoint.cli", "ls", prefix], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, cwd=ROOT) as child:
        assert "named tensors" in child.stdout.readline()
        child.stdout.close()
        assert child.stderr.read() == ""


def test_a_pipe_gets_every_character(prefix):
    checkpoint.save({"größe": {"重み": np.ones(2), "b": np.ones(2)}}, prefix)
    command = [sys.executable, "-m", "checkpoint.cli", "tree"]
    tree = subprocess.run([*command, prefix], capture_output=True, cwd=ROOT).stdout.decode()
    assert "└" in tree and "größe" in tree and "重み" in tree and "?" not in tree
    assert (
        "重み" in subprocess.run([*command, "重み"], capture_output=True, cwd=ROOT).stderr.decode()
    )


@corpus("names", "objects", "v1")
def test_every_command_on_a_real_checkpoint(folder, ckpt, tmp_path):
    keys = [tensor["key"] for tensor in ckpt("ls", folder, "--json")["tensors"]]
    assert sorted(keys) == sorted(expected_of(folder)[1]["tensors"])
    for key in keys:
        assert (
            key in ckpt("show", folder, key) and ckpt("show", folder, key, "--json")["key"] == key
        )
    assert "(root)" in ckpt("tree", folder) and ckpt("verify", folder, "--json")["tensors"] == len(
        keys
    )
    ckpt("graph", folder, status=0 if folder.name.startswith("objects") else 2)
    for format in "dot", "html":
        ckpt("graph", folder, "-o", tmp_path / f"graph.{format}")
    ckpt("average", folder, folder, "-o", tmp_path / "mean")
    assert "No differences" in ckpt("diff", folder, tmp_path / "mean")
    no_weights = folder.name.endswith(("graph-only", "config-json"))
    ckpt("convert", folder, tmp_path / "w.safetensors", "--weights-only", status=2 * no_weights)


@corpus("mishap")
def test_every_command_on_a_real_mishap(folder, ckpt, tmp_path):
    lfs = "lfs" in folder.name
    cause = "Git LFS pointer" if lfs else "is missing"
    [index] = folder.glob("*.index")
    key = max(
        read_index(LocalStorage().open(str(index))).tensors.items(), key=lambda item: item[1].shard
    )[0]
    assert key in ckpt("ls", folder) and cause in ckpt("verify", folder, status=1)
    ckpt("tree", folder, status=int(lfs))
    ckpt("graph", folder, "--format", "dot", status=int(lfs))
    for command in (
        ["show", key],
        ["diff", folder],
        ["convert", tmp_path / "c"],
        ["average", "-o", tmp_path / "c"],
    ):
        assert cause in ckpt(command[0], folder, *command[1:], status=1 if lfs else 2)
