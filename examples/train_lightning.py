"""Lightning with one line added. Stop it at any moment and run it again: it goes on."""

import argparse
import hashlib

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from checkpoint import CheckpointOptions
from checkpoint.integrations.lightning import CheckpointIO


class Regression(lightning.LightningModule):
    def __init__(self, width: int = 1024):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(8, width), torch.nn.Linear(width, width), torch.nn.Linear(width, 1)
        self.net = torch.nn.Sequential(layers[0], torch.nn.Tanh(), *layers[1:])

    def training_step(self, batch):
        return (self.net(batch)[:, 0] - batch.sum(1)).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-4)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--stock", action="store_true", help="use Lightning's own checkpoints")
    arguments = parser.parse_args(arguments)
    torch.manual_seed(0)
    model, data = Regression(), torch.utils.data.DataLoader(torch.rand(16, 8), batch_size=8)
    trainer = lightning.Trainer(
        plugins=[] if arguments.stock else [CheckpointIO(CheckpointOptions(enable_async=True))],
        callbacks=[ModelCheckpoint(arguments.folder, save_last=True)],
        max_epochs=10,
        logger=False,
    )
    trainer.fit(model, data, ckpt_path="last")
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print("weights", hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    main()
