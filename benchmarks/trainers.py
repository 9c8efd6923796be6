"""How long a save holds up Lightning's and the Trainer's loops, with GPT-2 small and AdamW."""

import statistics
import tempfile
import time

import torch

from checkpoint import CheckpointOptions

ASYNC = CheckpointOptions(enable_async=True)
STEPS = 5
TOKENS = torch.arange(8)


def gpt2():
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def timing(base, times, settle):
    """`settle` stands for the training between two saves, which outlasts a background write."""

    class Timed(base):
        def _save_checkpoint(self, *arguments):
            start = time.perf_counter()
            super()._save_checkpoint(*arguments)
            times.append(time.perf_counter() - start)
            settle()

    return Timed


def lightning_pauses(folder, is_ours):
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

    times, plugin = [], CheckpointIO(ASYNC)
    saving = timing(lightning.pytorch.callbacks.ModelCheckpoint, times, plugin.wait)
    lightning.Trainer(
        plugins=[plugin] if is_ours else [],
        callbacks=[saving(folder, every_n_train_steps=1)],
        max_steps=STEPS,
        logger=False,
        enable_progress_bar=False,
    ).fit(Module(), torch.utils.data.DataLoader([TOKENS] * STEPS))
    return times


def trainer_pauses(folder, is_ours):
    import transformers

    from checkpoint.integrations.transformers import CheckpointMixin

    class Ours(CheckpointMixin, transformers.Trainer):
        checkpoint_options = ASYNC

    times = []
    kind = timing(Ours if is_ours else transformers.Trainer, times, lambda: time.sleep(4))
    settings = {"max_steps": STEPS, "save_steps": 1, "save_total_limit": 1, "report_to": []}
    rows = [{"input_ids": TOKENS, "labels": TOKENS}]
    kind(gpt2(), transformers.TrainingArguments(folder, **settings), train_dataset=rows).train()
    return times


def trainers(results, rounds):
    for name, pauses in ("Lightning", lightning_pauses), ("the Trainer", trainer_pauses):
        medians = []
        for is_ours in True, False:
            with tempfile.TemporaryDirectory() as folder:
                medians.append(statistics.median(pauses(folder, is_ours)[1:]) * 1000)
        label = f"The pause for a background save in {name} / for its own save"
        results.at_most(label, medians[0] / medians[1], 0.35, shown=True)
        results.note("The same in ms", medians[0])
