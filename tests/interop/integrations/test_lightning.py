"""The plugin under real Lightning, beside Lightning's own checkpoints."""

import contextlib
import dataclasses
import enum
import importlib
import os
import pickle
import threading

import attrs
import omegaconf
import pytest
import torch
from torch import nn

import checkpoint
from checkpoint import CheckpointOptions, CheckpointWarning
from checkpoint.integrations.lightning import CheckpointIO, load_from_checkpoint
from checkpoint.saving import save_plan
from tests.helpers import QUICK, damage, python
from tests.interop.launching import launch, start_torch

ASYNC = CheckpointOptions(enable_async=True)
both_modes = pytest.mark.parametrize("options", [None, ASYNC], ids=["blocking", "background"])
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


@both_modes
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


@both_modes
@pytest.mark.parametrize("first", ["ours", "lightning's"])
def test_a_resume_from_last(first, options, tmp_path):
    fit(tmp_path / "run", CheckpointIO(options) if first == "ours" else None, 2, save_last=True)
    resumed = fit(tmp_path / "run", CheckpointIO(options), ckpt_path="last", save_last=True)
    assert weights(resumed) == weights(fit(tmp_path / "whole", None))
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=3-step=8.ckpt", "last.ckpt"]
    assert checkpoint.load_variable(tmp_path / "run" / "last.ckpt", "global_step") == 8


def test_nothing_is_removed_before_its_replacement_is_committed(tmp_path, monkeypatch):
    plugin, data = CheckpointIO(ASYNC), {"pytorch-lightning_version": "2", "optimizer_states": []}
    plugin.save_checkpoint({**data, "n": 1}, tmp_path / "a.ckpt")
    gate, write = threading.Event(), save_plan.write_bundle
    monkeypatch.setattr(save_plan, "write_bundle", lambda *a: gate.wait(60) and write(*a))
    plugin.save_checkpoint({**data, "n": 2}, tmp_path / "b.ckpt")
    plugin.remove_checkpoint(tmp_path / "a.ckpt")
    assert (tmp_path / "b.ckpt").exists()
    with pytest.warns(CheckpointWarning, match="b.ckpt did not finish; using .*a.ckpt"):
        assert CheckpointIO().load_checkpoint(tmp_path / "b.ckpt")["n"] == 1
    gate.set()
    plugin.wait()
    assert os.listdir(tmp_path) == ["b.ckpt"]

    def fail(*_):
        raise checkpoint.StorageError("the disk is full")

    monkeypatch.setattr(save_plan, "write_bundle", fail)
    plugin.save_checkpoint({**data, "n": 3}, tmp_path / "c.ckpt")
    with pytest.raises(checkpoint.StorageError, match="the disk is full"):
        plugin.remove_checkpoint(tmp_path / "b.ckpt")
        plugin.teardown()
    assert plugin.load_checkpoint(tmp_path / "b.ckpt")["n"] == 2
    monkeypatch.undo()
    CheckpointIO().save_checkpoint({**data, "n": 4}, tmp_path / "d.ckpt")
    assert sorted(os.listdir(tmp_path)) == ["b.ckpt", "d.ckpt"]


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
    damage(last, "state_dict/net..0..weight/.ATTRIBUTES/VARIABLE_VALUE")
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


@pytest.mark.parametrize("plugin", [CheckpointIO, lambda: None], ids=["ours", "lightning's"])
def test_load_from_checkpoint(plugin, tmp_path):
    import lightning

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
        if plugin()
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

    for name, make in ("theirs", lambda: None), ("ours", lambda: CheckpointIO(ASYNC)):
        run(name, make(), 2)
    assert run("ours", CheckpointIO(ASYNC), 4) == run("theirs", None, 4)
    dist.barrier()


def test_ddp(tmp_path):
    launch(two_ranks, 2, tmp_path)
    assert checkpoint.load_variable(tmp_path / "ours" / "last.ckpt", "epoch") == 3


def test_the_plugin_can_be_sent_to_another_process(tmp_path):
    plugin = CheckpointIO(ASYNC)
    fit(tmp_path / "first", plugin, 1)
    fit(tmp_path / "second", pickle.loads(pickle.dumps(plugin)), 2)
    assert os.listdir(tmp_path / "second") == ["epoch=1-step=4.ckpt"]


def test_a_store(s3):
    plugin = CheckpointIO(attrs.evolve(s3.options, enable_async=True))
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
