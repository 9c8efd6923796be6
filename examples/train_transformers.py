"""LoRA on distilgpt2 with transformers' Trainer. Stop it at any moment and run it again."""

import argparse
import hashlib
import pathlib

import peft
import torch
import transformers

from checkpoint import CheckpointOptions
from checkpoint.integrations.transformers import CheckpointMixin


class SafeTrainer(CheckpointMixin, transformers.Trainer):
    checkpoint_options = CheckpointOptions(enable_async=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--stock", action="store_true", help="use the Trainer's own checkpoints")
    arguments = parser.parse_args(arguments)
    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=64, lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(base, lora)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (4, 4))]
    settings = transformers.TrainingArguments(
        arguments.folder,
        max_steps=6,
        per_device_train_batch_size=1,
        save_steps=1,
        save_total_limit=2,
        report_to=[],
    )
    trainer = (transformers.Trainer if arguments.stock else SafeTrainer)(
        model, settings, train_dataset=rows
    )
    trainer.train(resume_from_checkpoint=any(arguments.folder.glob("checkpoint-*")))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = torch.nn.utils.parameters_to_vector(trained).detach().cpu().numpy()
    print("weights", hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    main()
