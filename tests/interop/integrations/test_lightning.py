"""The plugin under real Lightning, beside Lightning's own checkpoints."""

import collections
import contextlib
import dataclasses
import enum
import errno
import importlib
import os
import pathlib
import pickle
import shutil
import threading
import zipfile

import attrs
import numpy as np
import omegaconf
import pytest
import torch
from torch import nn

import checkpoint
from checkpoint import CheckpointOptions, CheckpointWarning
from checkpoint.integrations.lightning import CheckpointIO, load_from_checkpoint
from checkpoint.integrations.listeners import listens
from checkpoint.saving.background import SaveQueue
from tests.helpers import QUICK, damage_file, python
from tests.interop.launching import launch, start_torch
from tests.saving.test_incremental import largest

ASYNC = CheckpointOptions(enable_async=True)
FOLDERS = CheckpointOptions(enable_async=True, incremental=True)
both_modes = pytest.mark.parametrize("options", [None, ASYNC], ids=["blocking", "background"])
each_mode = pytest.mark.parametrize(
    "options", [None, ASYNC, FOLDERS], ids=["blocking", "background", "folders"]
)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(pytorch_)?lightning")


def module_class(pl):
    class Module(pl.LightningModule):
        def __init__(self, width=3, config=None):
            super().__init__()
            self.save_hyperparameters()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))

        def training_step(self, batch):
            self.log("score", float((self.current_epoch - 1.2) ** 2), on_epoch=True, on_step=False)
            return (self.net(batch) - batch[:, :1]).square().mean()

        def test_step(self, batch):
            pass

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]

    return Module


DATA = torch.utils.data.DataLoader(torch.arange(16.0).reshape(8, 2).sin(), batch_size=4)


def fit(
    folder, plugin, epochs=4, ckpt_path=None, package="lightning.pytorch", given=None, **saving
):
    pl = importlib.import_module(package)
    callback = pl.callbacks.ModelCheckpoint(folder, **saving)
    settings = {"accelerator": "cpu", "max_epochs": epochs, **QUIET, **(given or {})}
    trainer = pl.Trainer(plugins=plugin and [plugin], callbacks=[callback], **settings)
    trainer.fit(module_class(pl)(), DATA, ckpt_path=ckpt_path)
    return trainer


def weights(module):
    module = getattr(module, "lightning_module", module)
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


@each_mode
@pytest.mark.parametrize(
    ("package", "saving"),
    [
        ("lightning.pytorch", {"monitor": "score", "save_top_k": 2, "save_last": True}),
        ("pytorch_lightning", {"monitor": "score", "save_top_k": 2, "save_last": True}),
        ("lightning.pytorch", {"save_last": "link"}),
        ("lightning.pytorch", {"monitor": "score", "save_top_k": 3, "filename": "same"}),
        ("lightning.pytorch", {"save_weights_only": True, "save_top_k": -1}),
    ],
    ids=["top", "pytorch_lightning", "link", "one-name", "weights"],
)
def test_it_keeps_what_lightning_keeps(package, saving, options, tmp_path):
    theirs = fit(tmp_path / "theirs", None, package=package, **saving)
    ours = fit(tmp_path / "ours", CheckpointIO(options), package=package, **saving)
    names = sorted(os.listdir(tmp_path / "theirs"))
    assert sorted(os.listdir(tmp_path / "ours")) == names
    for name in names:  # The callback's state has the folders' paths.
        pair = tmp_path / "theirs" / name, tmp_path / "ours" / name
        assert (
            checkpoint.diff(*pair, exclude=[] if "save_weights_only" in saving else "callbacks")
            == []
        )
    for trainer in theirs, ours:
        trainer.test(dataloaders=DATA, ckpt_path="best", verbose=False)
    assert weights(ours) == weights(theirs)


def members(path):
    with zipfile.ZipFile(path) as archive:
        named = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {name: data for name, data in named.items() if not name.startswith(".")}


@both_modes
def test_the_file_has_the_very_bytes_of_lightnings_pickle_and_storages(options, tmp_path):
    found = []
    for plugin in None, CheckpointIO(options):
        shutil.rmtree(tmp_path)
        fit(tmp_path, plugin, 2, save_top_k=-1)
        found.append({path.name: members(path) for path in tmp_path.iterdir()})
    assert found[0] == found[1] and len(found[0]) == 2


PLUGINS = {
    "lightning's": lambda: None,
    "blocking": CheckpointIO,
    "background": lambda: CheckpointIO(ASYNC),
    "folders": lambda: CheckpointIO(FOLDERS),
}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *[("blocking", "lightning's"), ("background", "lightning's"), ("background",) * 2],
        *[("lightning's", "background"), ("lightning's", "folders"), ("folders", "background")],
        ("folders",) * 2,
    ],
)
def test_a_resume_from_last(first, second, tmp_path):
    fit(tmp_path / "run", PLUGINS[first](), 2, save_last=True)
    resumed = fit(tmp_path / "run", PLUGINS[second](), ckpt_path="last", save_last=True)
    assert weights(resumed) == weights(fit(tmp_path / "whole", None))
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=3-step=8.ckpt", "last.ckpt"]
    assert (tmp_path / "run" / "last.ckpt").is_dir() == (second == "folders")
    assert checkpoint.load_variable(tmp_path / "run", "global_step") == 8


def told_of(tmp_path, logger=False, callback=None, hold=None, fail=False, **saving):
    """Train for four epochs, and return the saves that were there when each epoch began.

    With `hold`, a write in the background lasts until the next epoch has begun.
    """
    import lightning

    seen, gate, main = [], threading.Semaphore(0), threading.current_thread()

    def progress(*_):
        if threading.current_thread() is not main:
            if hold and not getattr(local, "has_waited", False):
                local.has_waited = gate.acquire(timeout=60)
            if fail:
                raise OSError(errno.ENOSPC, "the disk is full")

    class Look(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            seen.append(sorted(path.name[:7] for path in tmp_path.glob("*.ckpt")))
            if trainer.current_epoch > 1:
                gate.release()

    local, options = threading.local(), attrs.evolve(ASYNC, progress=progress)
    saver = (callback or lightning.pytorch.callbacks.ModelCheckpoint)(tmp_path, **saving)
    settings = {**QUIET, "logger": logger, "max_epochs": 4, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        plugins=[CheckpointIO(options)], callbacks=[Look(), saver], **settings
    )
    trainer.fit(module_class(lightning.pytorch)(), DATA)
    return seen[1:]


WHOLE_AT_ONCE = [["epoch=0"], ["epoch=1"], ["epoch=2"]]


def test_training_goes_on_where_nobody_listens_and_nothing_is_removed_early(tmp_path):
    from lightning.pytorch.loggers import CSVLogger

    seen = told_of(tmp_path, CSVLogger(tmp_path / "logs"), hold=True)
    # The first save is waited for, to see that its scheduler's Counter would come back.
    assert seen[:2] == [["epoch=0"], ["epoch=0"]] and "epoch=2" not in seen[2]
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["epoch=3-step=8.ckpt"]


def test_a_failed_background_save_is_raised_and_removes_nothing(tmp_path):
    with pytest.raises(checkpoint.StorageError, match="the disk is full"):
        told_of(tmp_path, fail=True)
    assert os.listdir(tmp_path) == ["epoch=0-step=2.ckpt"]


def test_whoever_is_told_of_a_save_finds_it_whole(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    epochs = []

    class Uploading(CSVLogger):
        def after_save_checkpoint(self, callback):
            epochs.append(torch.load(callback.best_model_path)["epoch"])

    class Copying(ModelCheckpoint):
        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            epochs.append(torch.load(self.best_model_path)["epoch"])

    assert told_of(tmp_path / "a", Uploading(tmp_path / "logs"), fail=True) == WHOLE_AT_ONCE
    assert told_of(tmp_path / "b", callback=Copying, fail=True) == WHOLE_AT_ONCE
    assert epochs == [0, 1, 2, 3] * 2
    linked = told_of(tmp_path / "c", fail=True, save_last="link")
    assert linked == [[*names, "last.ck"] for names in WHOLE_AT_ONCE]


@pytest.mark.parametrize("setting", [False, True, "all"])
def test_lightnings_own_loggers_listen_only_if_they_log_the_model(setting):
    from lightning.pytorch import loggers

    for kind in loggers.WandbLogger, loggers.MLFlowLogger:
        (logger := object.__new__(kind))._log_model = setting
        assert listens(logger, "after_save_checkpoint") == bool(setting)
    assert not listens(object.__new__(loggers.TensorBoardLogger), "after_save_checkpoint")


def test_what_a_killed_run_of_the_last_release_had_begun_is_passed_over_and_replaced(tmp_path):
    plugin, data = CheckpointIO(), {"pytorch-lightning_version": "2", "optimizer_states": []}
    CheckpointIO(FOLDERS).save_checkpoint({**data, "n": 1}, tmp_path / "a.ckpt")
    (tmp_path / "b.ckpt").mkdir()
    (tmp_path / "b.ckpt" / "unfinished").touch()
    with pytest.warns(CheckpointWarning, match="b.ckpt did not finish; using .*a.ckpt"):
        assert plugin.load_checkpoint(tmp_path / "b.ckpt")["n"] == 1
    plugin.save_checkpoint({**data, "n": 4}, tmp_path / "b.ckpt")
    assert torch.load(tmp_path / "b.ckpt")["n"] == 4


@each_mode
@pytest.mark.parametrize("has_a_prefix", [False, True])
def test_a_save_replaces_no_folder_but_a_checkpoint(has_a_prefix, options, tmp_path):
    if has_a_prefix:
        CheckpointIO(FOLDERS).save_checkpoint({"n": 1}, tmp_path / "run")
    CheckpointIO().save_checkpoint({"n": 2}, tmp_path / "run" / "best.ckpt")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(checkpoint.UsageError, match="run is a folder with best.ckpt.*run/a.ckpt"):
        CheckpointIO(options).save_checkpoint({"n": 3}, f"{tmp_path}/run/")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("options", [ASYNC, FOLDERS], ids=["files", "folders"])
def test_the_hooks_that_end_training_find_an_earlier_best_save(options, tmp_path, monkeypatch):
    import lightning

    found, gate, main = [], threading.Event(), threading.current_thread()
    wait = SaveQueue.wait

    def progress(*_):  # A write in the background lasts until someone waits for it.
        assert threading.current_thread() is main or gate.wait(60)

    def opening_the_gate(queue):
        if found:
            gate.set()
        wait(queue)

    class Look(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                self.on_train_end(trainer, module)

        def on_train_end(self, trainer, module):
            found.append(os.path.exists(saver.best_model_path))

    monkeypatch.setattr(SaveQueue, "wait", opening_the_gate)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, monitor="score")
    plugins = [CheckpointIO(attrs.evolve(options, progress=progress))]
    trainer = lightning.Trainer(
        plugins=plugins, callbacks=[Look(), saver], max_epochs=3, accelerator="cpu", **QUIET
    )
    trainer.fit(module_class(lightning.pytorch)(), DATA)
    assert found == [False, True] and "on_run_end" not in vars(trainer.fit_loop)


@each_mode
def test_a_root_folder_that_is_a_url(options, tmp_path, monkeypatch):
    import lightning

    monkeypatch.chdir(tmp_path)
    for name, plugins in ("theirs", None), ("ours", [CheckpointIO(options)]):
        settings = {"default_root_dir": f"file://{tmp_path}/{name}", "accelerator": "cpu", **QUIET}
        path = None
        for epochs in 3, 4:
            trainer = lightning.Trainer(plugins=plugins, max_epochs=epochs, **settings)
            trainer.fit(module_class(lightning.pytorch)(), DATA, ckpt_path=path)
            path = trainer.checkpoint_callback.best_model_path
    theirs = sorted(os.listdir(tmp_path / "theirs" / "checkpoints"))
    assert sorted(os.listdir(tmp_path / "ours" / "checkpoints")) == theirs
    assert "epoch=3-step=8.ckpt" in theirs


class Tally:
    def __init__(self, count):
        self.count = count


def test_state_that_needs_code_is_refused_at_the_first_save_unless_torch_allows_it(tmp_path):
    def state(value):
        return {"pytorch-lightning_version": "2", "callbacks": {"mine": value}}

    for value, options in (Tally(3), None), (weights, None), (Config(), FOLDERS):
        with pytest.raises(checkpoint.UnsavableError, match="callbacks/mine.*add_safe_globals"):
            CheckpointIO(options).save_checkpoint(state(value), tmp_path / "a.ckpt")
    with torch.serialization.safe_globals([Tally]):
        (plugin := CheckpointIO()).save_checkpoint(state(Tally(3)), tmp_path / "a.ckpt")
        assert plugin.load_checkpoint(tmp_path / "a.ckpt")["callbacks"]["mine"].count == 3
    with pytest.raises(checkpoint.MismatchError, match="callbacks/mine.*runs no code"):
        plugin.load_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    known = [Kind.B, pathlib.Path("a"), collections.deque([np.float32(1)])]
    plugin.save_checkpoint(state(known) | {"hyper_parameters": {"t": Tally(1)}}, tmp_path / "b")
    assert plugin.load_checkpoint(tmp_path / "b")["callbacks"]["mine"] == known
    assert torch.load(tmp_path / "b", weights_only=False)["hyper_parameters"]["t"].count == 1


@dataclasses.dataclass
class Progress:
    place: object


@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    count: int


class Sides(enum.Flag):
    LEFT, RIGHT = 1, 2


class Halved(Tally):
    def __getstate__(self):
        return {"half": self.count / 2}

    def __setstate__(self, state):
        self.count = state["half"] * 2


def resumed_state(value, path, options=None, **hyperparameters):
    data = {"pytorch-lightning_version": "2", "callbacks": {"mine": value}}
    plugin = CheckpointIO(options)
    plugin.save_checkpoint(data | {"hyper_parameters": hyperparameters}, path)
    return plugin.load_checkpoint(path)["callbacks"]["mine"]


@pytest.mark.parametrize("options", [None, FOLDERS], ids=["file", "folder"])
def test_enums_allowed_classes_and_data_come_back_side_by_side(options, tmp_path):
    counts = collections.defaultdict(int, a=1)
    state = [Progress([pathlib.Path("a"), Config(Kind.B)]), Kind.B, np.float64(2), counts]
    state.append(Sides.LEFT | Sides.RIGHT)
    with torch.serialization.safe_globals([Progress, Config]):
        found = resumed_state([*state, np.arange(3)], tmp_path / "a", options, to=pathlib.Path("b"))
    assert found[:5] == state and list(map(type, found)) == [*map(type, state), np.ndarray]
    assert found[3].default_factory is int
    with torch.serialization.safe_globals([Sealed]):
        assert resumed_state(Sealed(2), tmp_path / "b", options) == Sealed(2)


def test_a_folder_does_not_guess_between_enums_of_one_name(tmp_path):
    one, other = (enum.Enum("Twin", "A B", module=name) for name in ("one", "other"))
    with pytest.raises(checkpoint.UnsavableError, match="callbacks/mine.*enum.*add_safe_globals"):
        resumed_state(one.B, tmp_path / "a", FOLDERS)
    with torch.serialization.safe_globals([other]):
        assert resumed_state(other.B, tmp_path / "a", FOLDERS) is other.B


def test_a_class_that_pickles_itself_comes_back_or_the_obstacle_is_named(tmp_path):
    with torch.serialization.safe_globals([Halved, Sealed]):
        assert vars(resumed_state(Halved(6), tmp_path / "a", other=Tally(1))) == {"count": 6}
        with pytest.raises(checkpoint.UnsavableError, match=r"It says: .*test_lightning\.Tally"):
            resumed_state(Sealed(2), tmp_path / "a", other=Tally(1))
        with torch.serialization.safe_globals([Tally]):
            assert resumed_state(Sealed(2), tmp_path / "a", other=Tally(1)) == Sealed(2)


def test_tensors_without_data_do_not_stop_a_resume(tmp_path):
    meta, table = torch.empty(2, device="meta"), torch.full((9,), 1.5)
    assert resumed_state([meta, table], tmp_path / "a")[0].is_meta
    stored = (tmp_path / "a").read_bytes()
    (tmp_path / "a").write_bytes(stored.replace(table.numpy().tobytes(), bytes(36)))
    with pytest.raises(checkpoint.CorruptCheckpointError, match="data/0 is damaged"):
        CheckpointIO().load_checkpoint(tmp_path / "a")
    assert resumed_state(1, tmp_path / "b", like=meta, other=Tally(1)) == 1
    with pytest.warns(CheckpointWarning, match="like.*mixed are objects"):
        mixed = np.array([1, "a"], object)
        assert resumed_state(1, tmp_path / "c", FOLDERS, like=meta, mixed=mixed) == 1


def test_a_link_never_leads_to_what_was_removed(tmp_path):
    plugin = CheckpointIO()
    plugin.save_checkpoint({"n": 1}, tmp_path / "a.ckpt")
    os.symlink("a.ckpt", tmp_path / "last.ckpt")
    plugin.save_checkpoint({"n": 2}, tmp_path / "b.ckpt")
    plugin.remove_checkpoint(tmp_path / "a.ckpt")
    assert plugin.load_checkpoint(tmp_path / "last.ckpt") == {"n": 2}


def test_damage_is_named_and_weights_are_shown_and_exported(tmp_path, ckpt):
    trainer = fit(tmp_path / "run", CheckpointIO(), 1, save_last=True)
    last, fresh = tmp_path / "run" / "last.ckpt", type(trainer.lightning_module)()
    assert "net.0.weight  float32[3, 2]" in ckpt("tree", last)
    ckpt("convert", last, tmp_path / "w.pt", "--weights-only", "--format", "torch")
    fresh.load_state_dict(torch.load(tmp_path / "w.pt"))
    assert weights(fresh) == weights(trainer)
    damage_file(last, "state_dict/net.0.weight")
    with pytest.raises(checkpoint.CorruptCheckpointError, match=r"state_dict/net\.+0\.+weight"):
        fit(tmp_path / "run", CheckpointIO(), ckpt_path="last", save_last=True)


class Kind(enum.Enum):
    A, B = 1, 2


@dataclasses.dataclass(frozen=True)
class Config:
    kind: Kind = Kind.A


def saved_module(module, plugin, path):
    import lightning

    trainer = lightning.Trainer(plugins=plugin and [plugin], accelerator="cpu", **QUIET)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(path)
    return path


@pytest.mark.parametrize("name", ["lightning's", "blocking", "folders"])
def test_load_from_checkpoint(name, tmp_path):
    import lightning

    plugin = PLUGINS[name]

    class Typed(lightning.LightningModule):
        def __init__(self, width, config: Config | None = None, layer=None):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Linear(width, 1)

    class Configured(lightning.LightningModule):
        def __init__(self, cfg):
            super().__init__()
            self.save_hyperparameters(cfg)
            self.net = nn.Linear(cfg.sizes.wide, 1)

    for number, module in enumerate(
        [Typed(5, Config(Kind.B)), Configured(omegaconf.OmegaConf.create({"sizes": {"wide": 4}}))]
    ):
        built = load_from_checkpoint(
            type(module), saved_module(module, plugin(), tmp_path / str(number))
        )
        assert built.hparams == module.hparams and weights(built) == weights(module)
    with (
        pytest.warns(CheckpointWarning, match="layer are objects")
        if name == "folders"
        else contextlib.nullcontext()
    ):
        path = saved_module(Typed(2, layer=nn.ReLU()), plugin(), tmp_path / "objects.ckpt")
    with pytest.raises(checkpoint.MismatchError, match="layer are objects.*as keywords"):
        load_from_checkpoint(Typed, path)
    assert load_from_checkpoint(Typed, path, layer=nn.Tanh).hparams.layer is nn.Tanh


def two_ranks(rank, size, port, folder):
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    dist = start_torch(rank, size, port)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))

    def run(name, plugin, epochs):
        ddp = {"devices": size, "strategy": DDPStrategy(cluster_environment=LightningEnvironment())}
        return weights(fit(f"{folder}/{name}", plugin, epochs, "last", given=ddp, save_last=True))

    expected = run("whole", None, 4)
    for name, first, second in (
        ("ours", CheckpointIO(ASYNC), None),
        ("its", None, CheckpointIO(ASYNC)),
    ):
        run(name, first, 2)
        dist.barrier()
        assert run(name, second, 4) == expected
        dist.barrier()


def test_ddp(tmp_path):
    launch(two_ranks, 2, tmp_path)
    assert sorted(os.listdir(tmp_path / "its")) == sorted(os.listdir(tmp_path / "whole"))
    pair = (tmp_path / name / "last.ckpt" for name in ("its", "whole"))
    assert checkpoint.diff(*pair, exclude=["callbacks", "loops"]) == []


def test_the_plugin_can_be_sent_to_another_process(tmp_path):
    plugin = CheckpointIO(ASYNC)
    fit(tmp_path / "first", plugin, 1)
    fit(tmp_path / "second", pickle.loads(pickle.dumps(plugin)), 2)
    assert os.listdir(tmp_path / "second") == ["epoch=1-step=4.ckpt"]


@pytest.mark.parametrize("incremental", [False, True])
def test_a_store(s3, incremental):
    plugin = CheckpointIO(attrs.evolve(s3.options, enable_async=True, incremental=incremental))
    data = {"pytorch-lightning_version": "2"}
    for n in 1, 2:
        plugin.save_checkpoint({**data, "n": n}, f"s3://bucket/lightning/{n}.ckpt")
    plugin.remove_checkpoint("s3://bucket/lightning/1.ckpt")
    assert plugin.load_checkpoint("s3://bucket/lightning/2.ckpt")["n"] == 2
    with pytest.raises(checkpoint.CheckpointNotFoundError, match="no checkpoint at .*/1.ckpt"):
        plugin.load_checkpoint("s3://bucket/lightning/1.ckpt")


@pytest.mark.parametrize("name", ["lightning", "transformers", "accelerate"])
def test_the_examples_resume_bit_for_bit_after_kills(name):
    kills = 1 if QUICK else 3
    outcomes = python("-m", "tests.interop.integrations.trainer_kills", name, kills).stdout
    assert outcomes == f"{{'identical': {kills}}}\n"


def test_incremental_saves_share_only_within_a_run_and_across_its_resume(tmp_path):
    pl = importlib.import_module("lightning.pytorch")
    plugin = CheckpointIO(CheckpointOptions(incremental=True))

    def fit(name, epochs, resumed=None):
        module = module_class(pl)()
        module.register_buffer("table", torch.arange(1e5))
        keeping = pl.callbacks.ModelCheckpoint(tmp_path, name + "{epoch}", save_top_k=-1)
        pl.Trainer(
            plugins=[plugin], callbacks=[keeping], max_epochs=epochs, accelerator="cpu", **QUIET
        ).fit(module, DATA, ckpt_path=resumed)
        return keeping.best_model_path

    first, other = fit("a", 1), fit("b", 1)
    saves = first, other, fit("a", 2, first)
    assert [largest(f"{save}/state").stat().st_nlink for save in saves] == [2, 1, 2]


@pytest.mark.parametrize("background", [False, True])
def test_incremental_saves_share_what_did_not_change(background, tmp_path):
    pl = importlib.import_module("lightning.pytorch")
    module, plugin = (
        module_class(pl)(),
        CheckpointIO(CheckpointOptions(incremental=True, enable_async=background)),
    )
    module.register_buffer("table", torch.arange(1e4))
    keeping = pl.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1)
    pl.Trainer(plugins=[plugin], callbacks=[keeping], max_epochs=3, accelerator="cpu", **QUIET).fit(
        module, DATA
    )
    assert max(each.stat().st_nlink for each in tmp_path.glob("*/*.data-*")) >= 2
    saved = checkpoint.load(keeping.best_model_path)["state_dict"]
    assert {name: each.tolist() for name, each in saved.items()} == weights(module)
