"""Whatever the naming scheme, everything that reads a folder chooses the same save."""

import os

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, latest_checkpoint
from checkpoint.runs.rotation import Rotation
from checkpoint.storage.local import LocalStorage
from tests.helpers import symlink


def save(path, n):
    return Checkpoint(n=n).write(path)


def saved_model(folder, n):
    save(folder / "variables" / "variables", n)
    (folder / "saved_model.pb").touch()


def numbered(folder):
    newest = save(folder / "ckpt-10", 10)
    save(folder / "ckpt-9", 9)
    return newest


def with_a_state_file(folder):
    save(folder / "ckpt-20", 20)
    return Checkpoint(n=10).save(folder / "ckpt")


def beside_an_export(folder):
    saved_model(folder, 1)
    return with_a_state_file(folder)


def step_folders(folder):
    (folder / "checkpoint-11").mkdir()
    (folder / "checkpoint-11" / "unfinished").touch()
    newest = save(folder / "checkpoint-10" / "state", 10)
    save(folder / "checkpoint-9" / "state", 9)
    return newest


def beside_a_loose_file(folder):
    np.savez(folder / "statistics.npz", n=0)
    return step_folders(folder)


def beside_the_final_model(folder):
    step_folders(folder)
    checkpoint.convert(folder / "checkpoint-10", folder / "model.safetensors")
    return str(folder / "model.safetensors")


def named_folders(folder):
    os.utime(save(folder / "loss=0.9.ckpt" / "state", 9) + ".index", (0, 0))
    symlink(folder / "last.ckpt", "loss=0.9.ckpt")
    return save(folder / "loss=0.1.ckpt" / "state", 10)


def a_trainers_files(folder):
    named_folders(folder)
    for name in "loss=0.1.ckpt/state.index", checkpoint.save({"n": 8}, folder / "epoch=8.ckpt"):
        os.utime(folder / name, (1, 1))
    return checkpoint.save({"n": 10}, folder / "epoch=10.ckpt")


def a_trainers_folders(folder):
    for step in 9, 10, 11:
        path = folder / f"checkpoint-{step}" / "model.safetensors"
        checkpoint.save({"n": step}, path)
        if step < 11:
            path.with_name("trainer_state.json").write_text("{}")
    return str(folder / "checkpoint-10" / "model.safetensors")


@pytest.mark.parametrize(
    "fill",
    [
        *(a_trainers_files, a_trainers_folders),
        *(numbered, with_a_state_file, beside_an_export, step_folders),
        *(beside_a_loose_file, beside_the_final_model, named_folders),
    ],
)
def test_the_latest_checkpoint_is_what_reading_the_folder_gives(fill, tmp_path, ckpt):
    newest = fill(tmp_path)
    assert latest_checkpoint(tmp_path) == newest == ckpt("ls", tmp_path, "--json")["path"]
    assert checkpoint.load(tmp_path)["n"] == 10


def test_ls_lists_the_folders_of_a_run(tmp_path, ckpt):
    step_folders(tmp_path)
    saves = [(each["name"], each["latest"]) for each in ckpt("ls", tmp_path, "--json")["saves"]]
    assert saves == [("checkpoint-9", False), ("checkpoint-10", True)]


def test_an_export_beside_a_run_is_read_by_its_own_file(tmp_path):
    beside_an_export(tmp_path)
    assert checkpoint.load(tmp_path / "saved_model.pb")["n"] == 1


@pytest.mark.parametrize("fill", [saved_model, lambda folder, n: np.savez(folder / "a.npz", n=n)])
def test_a_folder_that_holds_no_run_has_no_latest_save(fill, tmp_path):
    fill(tmp_path, 1)
    assert latest_checkpoint(tmp_path) is None and checkpoint.load(tmp_path)["n"] == 1


def test_other_programs_models_are_not_ranked(tmp_path):
    for name in "v1-5.ckpt", "v2-1.ckpt":
        checkpoint.save({"n": 1}, tmp_path / name)
    assert latest_checkpoint(tmp_path) is None


def test_a_save_whose_writer_died_after_the_commit_is_everyones_latest(tmp_path, monkeypatch):
    manager = CheckpointManager(root := Checkpoint(n=1), tmp_path, 2)
    manager.save()
    monkeypatch.setattr(Rotation, "rotate", lambda *_: None)
    root.n = 2
    newest = manager.save()
    assert checkpoint.get_checkpoint_state(tmp_path).model_checkpoint_path.endswith("ckpt-1")
    assert latest_checkpoint(tmp_path) == manager.latest_checkpoint == newest
    assert checkpoint.load(tmp_path)["n"] == 2


@pytest.mark.parametrize("notes", ["{", '{"version": 2}'])
def test_a_reader_does_without_notes_that_it_cannot_read(notes, tmp_path):
    newest = CheckpointManager(Checkpoint(n=1), tmp_path, 2).save(metric=1)
    (tmp_path / "checkpoint.notes.json").write_text(notes)
    assert latest_checkpoint(tmp_path) == newest


def test_a_manager_refuses_the_notes_of_a_later_release(tmp_path):
    (tmp_path / "checkpoint.notes.json").write_text('{"version": 3}')
    with pytest.raises(checkpoint.CorruptCheckpointError, match="expected version 2, found 3"):
        CheckpointManager(Checkpoint(n=1), tmp_path, 2).save()
    assert os.listdir(tmp_path) == ["checkpoint.notes.json"]


def test_a_link_that_leads_nowhere_is_passed_over_with_a_warning(tmp_path):
    newest = step_folders(tmp_path)
    symlink(tmp_path / "checkpoint-12", "unmounted")
    with pytest.warns(checkpoint.CheckpointWarning, match="checkpoint-12 is a link that leads"):
        assert latest_checkpoint(tmp_path) == newest


def test_a_link_to_a_deleted_save_does_not_hide_a_file(tmp_path):
    np.savez(tmp_path / "a.npz", n=1)
    symlink(tmp_path / "last.ckpt", "deleted.ckpt")
    assert latest_checkpoint(tmp_path) is None and checkpoint.load(tmp_path)["n"] == 1


def test_a_long_state_file_from_another_machine_costs_few_requests(tmp_path, monkeypatch):
    newest = save(tmp_path / "ckpt-500", 1)
    lines = [f'all_model_checkpoint_paths: "/other/ckpt-{n}"' for n in range(1, 501)]
    (tmp_path / "checkpoint").write_text("\n".join(['model_checkpoint_path: "ckpt-500"', *lines]))
    asked, is_file = [], LocalStorage.is_file
    monkeypatch.setattr(LocalStorage, "is_file", lambda *a: asked.append(a) or is_file(*a))
    assert latest_checkpoint(tmp_path) == newest and 0 < len(asked) < 10


def test_a_file_that_its_trainer_deletes_during_the_listing_is_passed_over(tmp_path, monkeypatch):
    def deleting(self, path, real=LocalStorage.modified):
        if path.endswith("epoch=1.ckpt"):
            os.remove(path)
        return real(self, path)

    for epoch in 1, 2:
        newest = checkpoint.save({"n": epoch}, tmp_path / f"epoch={epoch}.ckpt")
    monkeypatch.setattr(LocalStorage, "modified", deleting)
    assert latest_checkpoint(tmp_path) == newest
