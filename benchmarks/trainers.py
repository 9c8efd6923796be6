"""How long a save holds up Lightning's and the Trainer's loops, for a checkpoint of 500 MB."""

import os
import statistics
import tempfile
import time

import torch

from benchmarks import measure
from checkpoint import CheckpointOptions

MODES = {
    "stock": None,
    "unsynced": CheckpointOptions(durable=False),
    "synced": CheckpointOptions(),
    "background": CheckpointOptions(enable_async=True),
}
STEPS = 6
TOKENS = torch.arange(8)


def gpt2():
    """With AdamW's moments it has 498 MB."""
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=5, vocab_size=7000))


class Clock:
    """Times what the trainer does between one step's end and the next step's start."""

    def __init__(self, folder):
        self.times, self._folder, self._start = [], folder, None

    def start(self):
        measure.warm(self._folder, 500_000_000)
        os.sync()
        self._start = time.perf_counter()

    def stop(self):
        if self._start:
            self.times.append((time.perf_counter() - self._start) * 1000)
            time.sleep(1.5)  # This stands for the training between two saves.


def lightning_pauses(folder, options):
    import lightning

    from checkpoint.integrations.lightning import CheckpointIO

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = gpt2()

        def training_step(self, batch):
            return self.net(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    class Timing(lightning.Callback):
        def on_train_batch_end(self, *_):
            clock.start()

        def on_train_batch_start(self, *_):
            clock.stop()

    clock, saving = Clock(folder), lightning.pytorch.callbacks.ModelCheckpoint
    lightning.Trainer(
        plugins=[CheckpointIO(options)] if options else [],
        callbacks=[Timing(), saving(folder, every_n_train_steps=1)],
        max_steps=STEPS,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader([TOKENS] * STEPS))
    return clock.times


def trainer_pauses(folder, options):
    import transformers

    from checkpoint.integrations.transformers import CheckpointMixin

    class Ours(CheckpointMixin, transformers.Trainer):
        checkpoint_options = options

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.start()

        def on_step_begin(self, *_, **__):
            clock.stop()

    clock, kind = Clock(folder), Ours if options else transformers.Trainer
    settings = {"max_steps": STEPS, "save_steps": 1, "save_total_limit": 1, "report_to": []}
    rows = [{"input_ids": TOKENS, "labels": TOKENS}] * 8 * STEPS
    arguments = transformers.TrainingArguments(folder, **settings)
    kind(gpt2(), arguments, train_dataset=rows, callbacks=[Timing()]).train()
    return clock.times


def trainers(results, rounds):
    for name, pauses in ("Lightning", lightning_pauses), ("the Trainer", trainer_pauses):
        times = {}
        for mode, options in MODES.items():
            with tempfile.TemporaryDirectory() as folder:
                times[mode] = statistics.median(pauses(folder, options)[1:])
        print(name, {mode: round(duration) for mode, duration in times.items()})
        ratios = {mode: duration / times["stock"] for mode, duration in times.items()}
        results.at_most(f"A blocking save in {name} / its own save", ratios["unsynced"], 1, True)
        results.note("The same with fsync, which its own lacks", ratios["synced"], shown=True)
        label = "The pause for a background save / its own save"
        results.at_most(label, ratios["background"], 0.15, shown=True)
