"""Paths and state files as people really have them."""

import os
import shutil

import pytest

import checkpoint
from checkpoint import CheckpointWarning, latest_checkpoint, load_variable, save_tensors


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / ("lr[0.1] é" if os.name == "nt" else "lr[0.1] é*")
    for number in 10, 9:
        save_tensors(folder / f"m.ckpt-{number}", {"n": number})
    return folder


def state(run, *paths):
    lines = [f'model_checkpoint_path: "{paths[-1]}"']
    lines += [f'all_model_checkpoint_paths: "{path}"' for path in paths]
    (run / "checkpoint").write_text("\n".join(lines), "utf-8")


@pytest.mark.parametrize("suffix", ["", ".index", ".data-00000-of-00001", ".meta"])
def test_any_file_of_a_checkpoint(suffix, run, monkeypatch):
    (run / "m.ckpt-9.meta").touch()
    assert load_variable(run / f"m.ckpt-9{suffix}", "n") == 9
    monkeypatch.chdir(run)
    assert load_variable(f"m.ckpt-9{suffix}", "n") == 9


def test_a_bare_name_is_written_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert checkpoint.Checkpoint(n=1).save("c") == "c-1"
    assert latest_checkpoint(".") == "./c-1"


def test_a_folder_without_a_state_file_is_scanned_by_number(run):
    assert load_variable(run, "n") == load_variable(f"{run}/", "n") == 10


def test_a_saved_model(tmp_path):
    save_tensors(tmp_path / "variables" / "variables", {"n": 1})
    (tmp_path / "saved_model.pb").touch()
    for path in tmp_path, tmp_path / "variables", tmp_path / "saved_model.pb":
        assert load_variable(path, "n") == 1


@pytest.mark.parametrize(
    "listed",
    [
        *("m.ckpt-9", "./m.ckpt-9", "logs/run/m.ckpt-9", "/home/other/m.ckpt-9", "../x/m.ckpt-9"),
        *(r"C:\\Users\\x\\m.ckpt-9", r"\\\\host\\share\\m.ckpt-9", "s3://bucket/m.ckpt-9"),
    ],
)
def test_another_machines_path_means_the_file_here(listed, run):
    state(run, listed)
    assert latest_checkpoint(run) == str(run / "m.ckpt-9")
    assert checkpoint.get_checkpoint_state(run).model_checkpoint_path == str(run / "m.ckpt-9")
    assert load_variable(run / "checkpoint", "n") == 9


def test_a_copied_run_never_reads_its_original(run, tmp_path):
    state(run, (run / "m.ckpt-9").as_posix())
    copy = shutil.copytree(run, tmp_path / "copy")
    assert latest_checkpoint(copy) == str(copy / "m.ckpt-9")


@pytest.mark.parametrize("gone", ["m.ckpt-11", "https://127.0.0.1:1/m.ckpt-11", "m.*", "a\\0b"])
def test_a_checkpoint_that_is_not_there_warns_of_the_one_used(gone, run):
    state(run, "m.ckpt-9", gone)
    with pytest.warns(CheckpointWarning, match="not in the folder; using .*m.ckpt-9"):
        assert load_variable(run, "n") == 9


def test_line_ends_marks_comments_and_escapes(run):
    save_tensors(run / "é", {"n": 1})
    (run / "checkpoint").write_bytes(
        b'\xef\xbb\xbf# a\r\n\r\n model_checkpoint_path : "\\303\\251" \r\n'
    )
    assert load_variable(run, "n") == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no model_checkpoint_path"),
        (b"junk: 1", "junk"),
        ('model_checkpoint_path: "a"'.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_damaged_state_file_warns_and_the_folder_is_scanned(content, cause, run):
    (run / "checkpoint").write_bytes(content)
    with pytest.warns(CheckpointWarning, match="checkpoint is .*; using .*m.ckpt-10"):
        assert load_variable(run, "n") == 10
    with pytest.raises(checkpoint.CorruptCheckpointError, match=f"checkpoint is .*{cause}"):
        checkpoint.get_checkpoint_state(run)


def test_what_is_missing_is_named(run, tmp_path):
    os.remove(run / "m.ckpt-9.index")
    for path, message in {
        run / "m.ckpt-9": "m.ckpt-9.index is missing",
        run / "m.ckpt-9.data-00000-of-00001": "m.ckpt-9.index is missing",
        run / "nowhere" / "c": "folder .*nowhere does not exist",
        tmp_path: "no checkpoint in the folder .*: it holds lr",
    }.items():
        with pytest.raises(checkpoint.CheckpointNotFoundError, match=message):
            checkpoint.load_checkpoint(path)


@pytest.mark.parametrize("path", ["", None, 3, "a\0b", "folder/"])
def test_what_is_no_prefix_is_refused(path):
    with pytest.raises(checkpoint.UsageError, match="expected a (path|file prefix)"):
        save_tensors(path, {"n": 1})
