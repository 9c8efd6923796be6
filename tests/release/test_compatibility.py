"""Programs written against a release keep working, and the files that it wrote still open."""

import json
import os
import shlex
import shutil

import pytest

from checkpoint.cli.commands import main
from tests.cli.test_commands import example_run
from tests.docs import PEERS
from tests.helpers import python
from tests.release import runs
from tests.release.make_fixtures import FOLDERS
from tests.release.surface import surface

EXAMPLES = {v: json.loads((folder / "examples.json").read_text()) for v, folder in FOLDERS.items()}
# Each of these has its upgrade step in the changelog: (parameter, old default) -> new default.
CHANGED_DEFAULTS = {("external_state", "'warn'"): "'fail'"}
each_release = pytest.mark.parametrize("version", FOLDERS)


def released(version):
    return json.loads((FOLDERS[version] / "surface.json").read_text())


def pages(need_peers):
    return [
        (version, page)
        for version, examples in EXAMPLES.items()
        for page, code in examples["pages"].items()
        if bool(PEERS.search(code)) == need_peers
    ]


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


@each_release
def test_names_and_signatures(version):
    now = surface()
    assert (
        len(released(version)["names"]) > 200
        and not released(version)["names"].keys() - now["names"].keys()
    )
    for name, old in released(version)["names"].items():
        new = now["names"][name]
        old = old and [[n, kind, CHANGED_DEFAULTS.get((n, was), was)] for n, kind, was in old]
        assert new is None if old is None else accepts_the_same_calls(old, new), name
    for name, bases in released(version)["error bases"].items():
        assert set(bases) <= set(now["error bases"][name])


@each_release
def test_commands_and_flags(version):
    now = surface()["commands"]
    for command, old in released(version)["commands"].items():
        new = now[command]
        assert [n for n in new if n[0] != "-"] == [n for n in old if n[0] != "-"]
        assert not any(new[flag]["required"] for flag in new.keys() - old.keys())
        for flag, was in old.items():
            assert set(was["choices"]) <= set(new[flag]["choices"])
            assert new[flag] | {"choices": was["choices"]} == was


@pytest.mark.parametrize(("version", "page"), pages(need_peers=False))
def test_the_examples_in_its_docs(version, page, tmp_path):
    python("-c", EXAMPLES[version]["pages"][page], cwd=tmp_path)


@each_release
def test_its_demo(version, tmp_path):
    (tmp_path / "demo.py").write_text(EXAMPLES[version]["scripts"]["train_digits.py"])
    assert "bit-identical" in python("demo.py", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    "command", sorted({c for each in EXAMPLES.values() for c in each["commands"]})
)
def test_the_commands_in_its_docs(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example_run("run")
    with pytest.raises(SystemExit, match="^1$" if command.startswith("diff") else "^0$"):
        main(shlex.split(command))


@pytest.mark.parametrize("name", runs.RUNS)
@each_release
def test_its_files(version, name):
    runs.check(runs.RUNS[name], FOLDERS[version] / name)


@each_release
def test_its_run_folder_goes_on(version, tmp_path):
    folder = shutil.copytree(FOLDERS[version] / "manager", tmp_path / "run")
    manager = runs.train_with_a_manager(folder, [2])
    assert (manager.checkpoint.step, manager.checkpoint.w.tolist()) == (5, [15, 15])
    assert manager.checkpoints == [os.path.join(folder, f"ckpt-{n}") for n in (2, 4, 5)]
    assert manager.best_checkpoint == str(folder / "ckpt-2")
    assert [(each.metric, each.finite) for each in manager.history] == [
        (1, None),
        (4, None),
        (2, True),
    ]
