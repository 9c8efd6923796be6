"""Runs under Lightning and transformers. Each resumes if it can, and returns the trained module."""

import contextlib

import lightning
import torch
import transformers

from checkpoint.integrations.lightning import CheckpointIO
from checkpoint.integrations.transformers import CheckpointMixin

SAVED_STEP, LAST_STEP = 2, 4
ROWS = torch.arange(8.0).reshape(4, 2).sin()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(2, 1)
        self.steps_run = 0

    def forward(self, rows):
        self.steps_run += 1
        return {"loss": self.net(rows).square().mean()}

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def with_lightning(folder, steps):
    # Lightning's own callback would note the absolute paths of its saves in the fixture.
    class Saver(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(folder / "last.ckpt")

    module, last = Module(), folder / "last.ckpt"
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        plugins=[CheckpointIO()], callbacks=[Saver()], max_epochs=steps, accelerator="cpu", **quiet
    )
    data = torch.utils.data.DataLoader(ROWS, batch_size=4)
    trainer.fit(module, data, ckpt_path=last if last.exists() else None)
    return module


def with_transformers(folder, steps):
    class Trainer(CheckpointMixin, transformers.Trainer):
        pass

    module, resumes = Module(), folder.exists()
    folder.mkdir(exist_ok=True)
    arguments = transformers.TrainingArguments(
        ".",
        max_steps=steps,
        save_steps=SAVED_STEP,
        learning_rate=0.1,
        lr_scheduler_type="constant",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    with contextlib.chdir(folder):
        Trainer(module, arguments, train_dataset=[{"rows": row} for row in ROWS]).train(resumes)
    return module


RUNS = {"lightning": with_lightning, "transformers": with_transformers}
