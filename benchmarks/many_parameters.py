"""A torch model of 5,120 small parameters with AdamW, beside `torch.save` and `torch.load`."""

import collections
import tempfile

from benchmarks import measure
from checkpoint import Checkpoint, CheckpointOptions


def many_parameters(results, rounds):
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(2560)))
    opt = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    opt.step()
    run, samples = Checkpoint(model=model, opt=opt, step=0), collections.defaultdict(list)

    def torch_restore():
        state = torch.load(f"{folder}/run.pt")
        model.load_state_dict(state["model"])
        opt.load_state_dict(state["opt"])

    def save(in_background):
        run.step += 1
        run.write(f"{folder}/c", CheckpointOptions(durable=False, enable_async=in_background))

    steps = {
        "torch.save": lambda: torch.save(
            {"model": model.state_dict(), "opt": opt.state_dict()}, f"{folder}/run.pt"
        ),
        "save": lambda: save(False),
        "pause": lambda: save(True),
        "torch.load": torch_restore,
        "restore": lambda: run.read(f"{folder}/c"),
    }
    with tempfile.TemporaryDirectory() as folder:
        for counts, name in measure.in_rotation(steps, rounds // 2 + 1):
            samples[name] += [measure.timed(steps[name])][:counts]
            run.sync()
    times, label = measure.medians(samples), "5,120 parameters with AdamW: "
    pause, save_time = (times[name] / times["torch.save"] for name in ("pause", "save"))
    results.at_most(label + "a repeated background save's pause / `torch.save`", pause, 0.2, True)
    results.note(label + "a repeated save / `torch.save`", save_time, shown=True)
    restore = times["restore"] / times["torch.load"]
    results.note(label + "a restore / `torch.load` and `load_state_dict`", restore, shown=True)
