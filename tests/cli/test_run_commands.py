"""`ckpt history` and `ckpt prune`, as people run them."""

import json
import math
import os
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager
from checkpoint.cli import run_commands
from checkpoint.runs.notes import NOTES_FILE, Note, Notes, encode_notes
from checkpoint.runs.retention import Rules
from checkpoint.runs.saves import Save
from checkpoint.runs.state_file import write_state
from checkpoint.storage import LocalStorage
from tests.cli.test_commands import HOSTILE, in_a_terminal
from tests.helpers import FIXTURES, VALUE, Node, adam_for, damage, dense


def diverging_run(folder, saves=6, turn=5, keep=None, **rules):
    """The head grows tenfold in the save before `turn`, and is NaN from then on."""
    model = Node(body=dense(1), head=dense(2))
    root = Checkpoint(model=model, opt=adam_for(model.head.kernel, fill=100))
    manager = CheckpointManager(root, folder, keep, **rules)
    for step in range(1, saves + 1):
        scale = 1 if step < turn - 1 else 10 if step < turn else math.nan
        model.head.kernel.assign(np.full((3, 2), 2 * scale, "f4"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* turned NaN or infinite")
            manager.save(metric=abs(step - 2) * scale, notes={"lr": np.float32(step / 8)})
    return manager


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    diverging_run("run", keep_best=1)
    return "run"


def page_data(file):
    return json.loads(re.search('id="data">(.*?)</script>', file.read_text("utf-8"))[1])


@pytest.fixture
def plotted(ckpt, tmp_path):
    def data_of_page(*arguments):
        ckpt("history", *arguments, "-o", tmp_path / "page.html", "--force")
        return page_data(tmp_path / "page.html")

    return data_of_page


def table(text):
    """Return the cells, without the time and the size."""
    rows = [re.split("  +", line) for line in text.splitlines()]
    return [[row[0], *row[3:]] for row in rows]


def numbers_in(folder):
    return sorted(int(path.stem[5:]) for path in Path(folder).glob("*.index"))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_the_table(ckpt, tmp_path):
    diverging_run(tmp_path, keep=1, keep_best=1, keep_every=3)
    size = sum(path.stat().st_size for path in tmp_path.glob("ckpt-*"))
    assert table(ckpt("history", tmp_path)) == [
        ["save", "metric", "finite", "kept as", "notes"],
        ["ckpt-2", "0", "yes", "best", "lr=0.25"],
        ["ckpt-3", "1", "yes", "milestone", "lr=0.375"],
        ["ckpt-4", "20", "yes", "last finite", "lr=0.5"],
        ["ckpt-6", "nan", "no: model/head/kernel", "latest, milestone", "lr=0.75"],
        [f"4 saves, {size / 1000:.1f} kB"],
    ]


def test_json(ckpt, run):
    *_, last = ckpt("history", run, "--json")["saves"]
    assert last.pop("time") == pytest.approx(os.path.getmtime("run/ckpt-6.index"), abs=60)
    assert last == {
        "path": "run/ckpt-6",
        "size": sum(path.stat().st_size for path in Path(run).glob("ckpt-6.*")),
        "metric": "nan",
        "notes": {"lr": 0.75},
        "finite": False,
        "turned": ["model/head/kernel"],
        "nonfinite": 1,
        "kept": ["in rotation"],
    }


@pytest.mark.parametrize("command", [["history"], ["prune", "--keep", 1]])
def test_what_is_no_run(ckpt, run, command):
    os.mkdir("empty")
    assert "found no save in it" in ckpt(*command, "empty", status=2)
    assert "found no such folder" in ckpt(*command, "absent", status=2)
    assert "expected the folder of a run" in ckpt(*command, "run/ckpt-1.index", status=2)
    assert not os.path.exists("absent") and not os.listdir("empty")


def test_damaged_notes_are_reported_and_nothing_is_pruned(ckpt, run):
    Path(run, NOTES_FILE).write_text("{")
    shown = ckpt("history", run)
    assert "6 saves" in shown and f"warning: run/{NOTES_FILE} is damaged" in shown
    assert "is damaged" in ckpt("prune", run, "--keep", 1, status=1)
    assert numbers_in(run) == [1, 2, 3, 4, 5, 6]


@pytest.mark.skipif(os.name == "nt", reason="no file's name has a control character there")
def test_notes_and_names_stay_text(ckpt, tmp_path):
    root = Checkpoint(m={HOSTILE: np.zeros(1)})
    manager = CheckpointManager(root, tmp_path, None, checkpoint_name="a\x1b[2J")
    manager.save(notes={HOSTILE: "two\nlines"})
    root.m[HOSTILE][0] = math.inf
    with pytest.warns(checkpoint.CheckpointWarning, match="turned NaN or infinite"):
        manager.save(notes=HOSTILE)
    for command in ["history"], ["prune", "--keep", 1, "--dry-run"]:
        shown = ckpt(*command, tmp_path)
        assert "\x1b" not in shown and shown.count("\n") == 4
        assert r"a\x1b[2J-1" in shown and r"two\nlines" in shown and r"[red]x[/red]\x1b" in shown
    assert "\x1b[2J" not in in_a_terminal("history", str(tmp_path))
    assert ckpt("history", tmp_path, "--json")["saves"][1]["notes"] == HOSTILE


def test_prune_and_its_dry_run(ckpt, run):
    before = contents(run)
    *rows, summary = table(ckpt("prune", run, "--keep", 1, "--dry-run"))
    fates = ["(to delete)", "best", "(to delete)", "last finite", "(to delete)", "latest"]
    assert [row[3] for row in rows[1:]] == fates
    assert re.fullmatch("Would delete 3 saves, .*B, and keep 3 saves, .*B", summary[0])
    assert contents(run) == before
    done = ckpt("prune", run, "--keep", 1, "--json")
    assert done["deleted"] == ["run/ckpt-1", "run/ckpt-3", "run/ckpt-5"] and not done["dry_run"]
    assert numbers_in(run) == [2, 4, 6] and len(contents(run)) == len(before) - 6
    assert "Deleted 0 saves, 0 B, and kept 3 saves" in ckpt("prune", run, "--keep", 1)


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        ("--keep 2 --keep-best 0", [4, 5, 6]),
        ("--keep 1 --keep-best 2 --best-mode max", [1, 4, 6]),
        ("--keep 1 --keep-every 3", [2, 3, 4, 6]),
    ],
)
def test_the_rules_of_prune(ckpt, run, rules, left):
    ckpt("prune", run, *rules.split())
    assert numbers_in(run) == left


def test_prune_needs_a_count(ckpt, run):
    assert "give --keep" in ckpt("prune", run, status=2)
    assert "'--keep'" in ckpt("prune", run, "--keep", 0, status=2)
    assert numbers_in(run) == [1, 2, 3, 4, 5, 6]


def test_prune_says_why_it_leaves_a_trainers_saves(ckpt, tmp_path):
    for step in 1, 2:
        checkpoint.save({"w": np.ones(1)}, tmp_path / f"step={step}.ckpt", format="torch")
    assert "are never pruned" in ckpt("prune", tmp_path, "--keep", 1)
    assert len(os.listdir(tmp_path)) == 2


def many_saves(folder, count):
    """Write the records of `count` saves, and empty files that no reader could open."""
    saves = [Save(f"ckpt-{i}", 1e9 + i, 1 / i, nonfinite=0) for i in range(1, count + 1)]
    for save in saves:
        (folder / f"{save.name}.index").touch()
        (folder / f"{save.name}.data-00000-of-00001").touch()
    (folder / NOTES_FILE).write_bytes(encode_notes(Notes(list(map(Note, saves)), Rules())))
    write_state(LocalStorage(), str(folder), [s.name for s in saves], [s.time for s in saves], 0.0)


@pytest.mark.skipif(os.name == "nt", reason="Wine lists the folder for each new file in it")
def test_10000_saves_are_shown_without_opening_one(ckpt, plotted, folder_in_memory, monkeypatch):
    many_saves(folder_in_memory, 10_000)
    opened, real = set(), LocalStorage.open

    def noting(storage, path, *arguments, **keywords):
        opened.add(os.path.basename(path))
        return real(storage, path, *arguments, **keywords)

    monkeypatch.setattr(LocalStorage, "open", noting)
    assert ckpt("history", folder_in_memory).endswith("\n10,000 saves, 0 B\n")
    assert len(plotted(folder_in_memory, "--norms", 0)["plots"][0]["values"]) == 10_000
    assert opened == {"checkpoint", NOTES_FILE}
    plotted(folder_in_memory, "--norms", 2)
    assert {name for name in opened if ".index" in name} == {"ckpt-1.index", "ckpt-10000.index"}


def test_the_page_has_the_metric_the_notes_and_the_norms(plotted, run):
    data = plotted(run)
    assert [(each["name"], each["values"]) for each in data["plots"]] == [
        ("metric", [1, 0, 1, 20, "nan", "nan"]),
        ("lr", [0.125, 0.25, 0.375, 0.5, 0.625, 0.75]),
    ]
    body, head = data["layers"]
    assert (body["name"], body["turn"], body["jump"]) == ("model/body", None, None)
    assert body["values"] == pytest.approx([8**0.5] * 6)
    assert head["values"][:4] == pytest.approx([32**0.5] * 3 + [2408**0.5])
    assert head["jump"] == {"at": 3, "factor": pytest.approx((2408 / 32) ** 0.5), "since": 2}
    assert head["turn"] == 4


def test_which_notes_are_plotted(plotted, tmp_path):
    manager = CheckpointManager(Checkpoint(w=np.ones(1)), tmp_path / "run", None)
    others = {"text": "1", "flag": True, "list": [1], "huge": 10**400}
    for notes in {"val": {"loss": math.inf}, **others}, None, {"val": {"loss": np.int8(2)}}, 7:
        manager.save(notes=notes)
    assert plotted(tmp_path / "run")["plots"] == [
        {"name": "val/loss", "at": [0, 2], "values": ["inf", 2]},
        {"name": "notes", "at": [3], "values": [7]},
    ]


def test_the_output_is_replaced_only_by_force(ckpt, run):
    Path("page.html").write_text("mine")
    assert "--force" in ckpt("history", run, "-o", "page.html", status=2)
    assert Path("page.html").read_text() == "mine"
    assert len(ckpt("history", run, "-o", "page.html", "--force", "--json")["saves"]) == 6
    assert Path("page.html").read_text("utf-8").startswith("<!doctype html>")
    assert "give -o FILE" in ckpt("history", run, "--norms", 3, status=2)


def test_saves_that_are_damaged_or_deleted_meanwhile_are_marked(ckpt, plotted, run, monkeypatch):
    damage("run/ckpt-2", "model/body/kernel" + VALUE)
    assert "warning: the page has no norms for 1 save" in ckpt("history", run, "-o", "page.html")
    real = run_commands.history_in

    def then_rotated(*arguments):
        saves = real(*arguments)
        for path in Path(run).glob("ckpt-1.*"):
            path.unlink()
        return saves

    monkeypatch.setattr(run_commands, "history_in", then_rotated)
    data = plotted(run)
    deleted, damaged, *others = (save["unreadable"] for save in data["saves"])
    assert "just deleted" in deleted and "model/body/kernel" in damaged and not any(others)
    assert data["layers"][0]["at"] == [2, 3, 4, 5]


def test_a_terminal_gets_progress(run):
    assert "Reading norms" in in_a_terminal("history", run, "-o", "page.html", "--norms", "1")


@pytest.mark.parametrize(
    ("folder", "saves", "layer"),
    [
        ("0.1.0/manager", ["ckpt-2", "ckpt-3", "ckpt-4"], "w"),
        ("0.2.0/manager", ["ckpt-2", "ckpt-3", "ckpt-4"], "w"),
        ("0.2.0/lightning", ["last.ckpt"], "state_dict/net"),
        ("0.2.0/transformers", ["checkpoint-2"], "model/net"),
    ],
)
def test_runs_that_releases_stored(ckpt, plotted, tmp_path, folder, saves, layer):
    run = shutil.copytree(FIXTURES / "release" / folder, tmp_path / "run")
    shown = ckpt("history", run)
    assert [row[0] for row in table(shown)[1:-1]] == saves
    assert shown.count("not checked") == len(saves)
    data = plotted(run)
    assert [(each["name"], len(each["at"])) for each in data["layers"]] == [(layer, len(saves))]
    assert all(save["finite"] for save in data["saves"])
