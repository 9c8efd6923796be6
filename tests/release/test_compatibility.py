"""Programs written against the release keep working, and the files that it wrote still open."""

import json
import shlex
import shutil

import pytest

from checkpoint.cli.commands import main
from tests.cli.test_commands import example_run
from tests.docs import PEERS
from tests.helpers import python
from tests.release import runs
from tests.release.make_fixtures import FOLDER
from tests.release.surface import surface

RELEASED = json.loads((FOLDER / "surface.json").read_text())
EXAMPLES = json.loads((FOLDER / "examples.json").read_text())


def accepts_the_same_calls(old, new):
    def positional(parameters):
        return [name for name, kind, _ in parameters if "POSITIONAL" in kind]

    # Parameters that take the rest may be renamed. New parameters must be optional.
    old, new = ([["*" if "VAR" in p[1] else p[0], *p[1:]] for p in each] for each in (old, new))
    now = {name: (kind, default) for name, kind, default in new if name != "*"}

    def is_kept(name, kind, default):
        """A parameter may gain a default, and one that is a keyword may gain a position."""
        new_kind, new_default = now.get(name, ("", None))
        kinds = (kind, "POSITIONAL_OR_KEYWORD")
        return [name, kind, default] in new or (
            new_kind in kinds and default in (None, new_default)
        )

    added = [each for each in new if each not in old and each[0] not in {p[0] for p in old}]
    return (
        all(is_kept(*each) for each in old)
        and all(default is not None or "VAR" in kind for _, kind, default in added)
        and positional(new)[: len(positional(old))] == positional(old)
    )


def test_the_comparison_of_signatures_can_fail():
    a, b = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert accepts_the_same_calls([a], [a, b])
    for old, new in ([a, b], [a]), ([b], [b, a]), ([a], [b, a]), ([b], [[*b[:2], "2"]]):
        assert not accepts_the_same_calls(old, new)


def test_names_and_signatures():
    now = surface()
    assert len(RELEASED["names"]) > 200 and not RELEASED["names"].keys() - now["names"].keys()
    for name, old in RELEASED["names"].items():
        new = now["names"][name]
        assert new is None if old is None else accepts_the_same_calls(old, new), name
    for name, bases in RELEASED["error bases"].items():
        assert set(bases) <= set(now["error bases"][name])


def test_commands_and_flags():
    now = surface()["commands"]
    for command, old in RELEASED["commands"].items():
        new = now[command]
        assert [n for n in new if n[0] != "-"] == [n for n in old if n[0] != "-"]
        assert not any(new[flag]["required"] for flag in new.keys() - old.keys())
        for flag, was in old.items():
            assert set(was["choices"]) <= set(new[flag]["choices"])
            assert new[flag] | {"choices": was["choices"]} == was


@pytest.mark.parametrize(
    "page", [n for n, code in EXAMPLES["pages"].items() if not PEERS.search(code)]
)
def test_the_examples_in_its_docs(page, tmp_path):
    python("-c", EXAMPLES["pages"][page], cwd=tmp_path)


def test_its_demo(tmp_path):
    (tmp_path / "demo.py").write_text(EXAMPLES["scripts"]["train_digits.py"])
    assert "bit-identical" in python("demo.py", cwd=tmp_path).stdout


@pytest.mark.parametrize("command", EXAMPLES["commands"])
def test_the_commands_in_its_docs(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example_run("run")
    with pytest.raises(SystemExit, match="1" if command.startswith("diff") else "0"):
        main(shlex.split(command))


@pytest.mark.parametrize("name", runs.RUNS)
def test_its_files(name):
    runs.check(runs.RUNS[name], FOLDER / name)


def test_its_run_folder_goes_on(tmp_path):
    folder = shutil.copytree(FOLDER / "manager", tmp_path / "run")
    manager = runs.train_with_a_manager(folder, [2])
    assert (manager.checkpoint.step, manager.checkpoint.w.tolist()) == (5, [15, 15])
    assert manager.checkpoints == [f"{folder}/ckpt-{n}" for n in (2, 4, 5)]
    assert manager.best_checkpoint == f"{folder}/ckpt-2"
