"""Saves that meet open files and other processes, which is where Windows differs."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from checkpoint.storage import LocalStorage, system
from tests.helpers import ROOT, VALUE, python
from trackable import Variable

only_windows = pytest.mark.skipif(sys.platform != "win32", reason="tests Windows' own calls")
SIZE = 1 << 18


def weights(fill):
    return {"w": np.full(SIZE, fill, np.float64), "b": np.full(3, fill)}


def bundle(name):
    return [f"{name}.data-00000-of-00001", f"{name}.index"]


@contextlib.contextmanager
def other_process(program, *arguments):
    """Run a program up to its first line of output, and kill it at the end."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    with subprocess.Popen(command, stdin=-1, stdout=-1, cwd=ROOT) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize("format", ["objects", "safetensors", "torch", "npz"])
def test_an_open_reader_keeps_its_save_and_holds_up_no_other(format, tmp_path, prefix):
    checkpoint.save(weights(1), prefix, format=format)
    names = sorted(os.listdir(tmp_path))
    with checkpoint.load_checkpoint(prefix) as reader:
        key = next(k for k in reader.get_variable_to_shape_map() if k.startswith("w"))
        for fill in 2, 3:
            checkpoint.save(weights(fill), prefix, format=format)
            assert checkpoint.load(prefix)["w"][-1] == fill
        assert sorted(LocalStorage().names_in(tmp_path)) == names
        assert (reader.get_tensor(key) == 1).all()
    assert sorted(os.listdir(tmp_path)) == names


def test_values_that_wait_after_a_partial_read_outlast_an_overwrite(prefix):
    Checkpoint(w=Variable(np.ones(SIZE)), b=np.ones(3, int)).write(prefix)
    root = Checkpoint(b=np.zeros(3, int))
    root.read(prefix).expect_partial()
    Checkpoint(**weights(2)).write(prefix)
    root.w = Variable(np.zeros(SIZE))
    assert (root.w.numpy() == 1).all() and checkpoint.load(prefix)["w"][0] == 2


@pytest.mark.parametrize("incremental", [False, True])
def test_rotation_a_mirror_and_prune_delete_what_is_open_or_mapped(incremental, tmp_path, ckpt):
    run, mirror, live = tmp_path / "run", tmp_path / "mirror", weights(1)
    options = CheckpointOptions(incremental=incremental)
    manager = CheckpointManager(Checkpoint(**live), run, 2, options=options, mirror=mirror)
    with contextlib.ExitStack() as held:
        readers, mapped = [], []
        for number in 1, 2, 3:
            live["b"][:] = number
            manager.save()
            manager.sync()
            for path in run / f"ckpt-{number}", mirror / f"ckpt-{number}":
                readers.append(held.enter_context(checkpoint.load_checkpoint(path)))
                mapped.append(checkpoint.load(path, mmap=True))
        ckpt("prune", run, "--keep", 1)
        left = [{p.name[:6] for p in folder.glob("ckpt-*")} for folder in (run, mirror)]
        assert left == [{"ckpt-3"}, {"ckpt-2", "ckpt-3"}]
        assert [r.get_tensor("b" + VALUE)[0] for r in readers] == [1, 1, 2, 2, 3, 3]
        assert [each["b"][0] for each in mapped] == [1, 1, 2, 2, 3, 3]
    assert list(tmp_path.glob("*/.ckpt-*")) == []


def test_a_read_only_save_is_overwritten(tmp_path, prefix):
    Checkpoint(**weights(1)).write(prefix)
    for path in tmp_path.iterdir():
        path.chmod(0o444)
    Checkpoint(**weights(2)).write(prefix)
    assert checkpoint.load(prefix)["w"][0] == 2 and sorted(os.listdir(tmp_path)) == bundle("ckpt")


WRITER = """
import sys
from checkpoint.formats.bundle.commit import scratch_folder
from checkpoint.storage import LocalStorage
with scratch_folder(LocalStorage(), sys.argv[1]):
    print(flush=True)
    input()
"""


def test_a_staging_folder_stays_until_its_writer_is_dead(tmp_path, prefix):
    with other_process(WRITER, tmp_path / "other"):
        Checkpoint(n=1).write(prefix)
        assert len(list(tmp_path.glob(".ckpt-staging-*"))) == 1
    Checkpoint(n=2).write(prefix)
    assert sorted(os.listdir(tmp_path)) == bundle("ckpt")


COUNTER = """
import pathlib, sys, time
from checkpoint.storage import LocalStorage
print(flush=True)
input()
count = pathlib.Path(sys.argv[1], "count")
for _ in range(50):
    with LocalStorage().lock(sys.argv[1]):
        seen = int(count.read_text())
        time.sleep(0.002)
        count.write_text(str(seen + 1))
"""
HOLDER = """
import sys
from checkpoint.storage import LocalStorage
with LocalStorage().lock(sys.argv[1]):
    print(flush=True)
    input()
"""


def test_processes_take_turns_in_a_folder_and_a_dead_one_gives_up_its_turn(tmp_path):
    (tmp_path / "count").write_text("0")
    with other_process(COUNTER, tmp_path) as one, other_process(COUNTER, tmp_path) as two:
        with other_process(HOLDER, tmp_path):
            for child in one, two:
                os.write(child.stdin.fileno(), b"\n")
        assert (one.wait(), two.wait()) == (0, 0)
    assert (tmp_path / "count").read_text() == "100"


@only_windows
def test_a_save_that_another_program_holds_goes_in_a_later_rotation(tmp_path):
    manager = CheckpointManager(Checkpoint(n=1), tmp_path, 1)
    first = manager.save()
    with open(first + ".index", "rb"):  # Python's own `open` allows no deletion.
        second = manager.save()
        assert manager.checkpoints == [first, second]
    assert [manager.save()] == manager.checkpoints
    assert sorted(path.name for path in tmp_path.glob("ckpt-*")) == bundle("ckpt-3")


@only_windows
def test_a_file_that_another_program_holds_is_left_whole(tmp_path):
    checkpoint.save(weights(1), path := tmp_path / "m.safetensors")
    with open(path, "rb"), pytest.raises(checkpoint.StorageError, match="m.safetensors.*close it"):
        checkpoint.save(weights(2), path)
    assert checkpoint.load(path)["w"][0] == 1 and os.listdir(tmp_path) == [path.name]


@only_windows
def test_a_program_that_holds_a_file_for_a_moment_is_waited_for(tmp_path, monkeypatch):
    checkpoint.save(weights(1), path := tmp_path / "m.safetensors")
    with open(path, "rb") as scanner:
        monkeypatch.setattr("time.sleep", lambda _: scanner.close())
        checkpoint.save(weights(2), path)
    assert checkpoint.load(path)["w"][0] == 2


KILLED_BETWEEN = """
import os, sys, checkpoint
from checkpoint.storage import system, windows
windows._rename_as_posix = lambda *_: False
replace, held = os.replace, system.File(sys.argv[1] + ".index")
def replace_and_die(source, target):
    replace(source, target)
    if target.endswith("-replaced"):
        os._exit(9)
os.replace = replace_and_die
checkpoint.Checkpoint(n=2).write(sys.argv[1])
"""


@only_windows
def test_an_open_file_that_made_way_for_a_killed_save_comes_back(tmp_path, prefix):
    Checkpoint(n=1).write(prefix)
    assert python("-c", KILLED_BETWEEN, prefix, check=False).returncode == 9
    Checkpoint(n=3).write(tmp_path / "next")
    assert checkpoint.load(prefix) == {"n": 1}
    assert sorted(os.listdir(tmp_path)) == [*bundle("ckpt"), *bundle("next")]


@only_windows
def test_the_record_of_a_rename_by_handle(tmp_path):
    """Wine 8 has no POSIX rename, but the older request takes the same record."""
    from checkpoint.storage import windows

    source, target = tmp_path / "new", tmp_path / "größe 重み"
    source.write_text("new")
    target.write_text("old")
    assert windows._rename_by_handle(str(source), str(target), request=3, flags=1)
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "new"


def test_a_shared_file_is_synced(tmp_path, monkeypatch):
    synced, sync = [], system.sync
    monkeypatch.setattr(system, "sync", lambda file: synced.append(sync(file)))
    (tmp_path / "old").write_text("data")
    assert LocalStorage().share(str(tmp_path / "old"), str(tmp_path / "new")) and len(synced) == 1


def test_a_file_url_as_pathlib_writes_it(tmp_path):
    assert Path(Checkpoint(n=1).write((tmp_path / "c").as_uri())) == tmp_path / "c"


def test_an_entry_with_backslashes_deletes_nothing_outside_the_folder(tmp_path):
    checkpoint.save_tensors(other := tmp_path / "other" / "x-1", {"n": 1})
    (own := tmp_path / "own").mkdir()
    entry = json.dumps("..\\other\\x-1")
    listed = f"all_model_checkpoint_paths: {entry} all_model_checkpoint_timestamps: 5"
    (own / "checkpoint").write_text(f"model_checkpoint_path: {entry} {listed}")
    manager = CheckpointManager(Checkpoint(n=1), own, 1)
    manager.save()
    assert [manager.save()] == manager.checkpoints and checkpoint.load_variable(other, "n") == 1


def test_a_state_file_may_name_a_save_in_another_folder(tmp_path):
    other = Checkpoint(n=1).write(tmp_path / "other" / "x-1")
    (own := tmp_path / "own").mkdir()
    (own / "checkpoint").write_text(f"model_checkpoint_path: {json.dumps(other)}")
    assert checkpoint.latest_checkpoint(own) == other
