"""Sharded models under the three trainers, on CPU ranks.

One launch trains and is killed, and a second resumes. Each has several checks, as starting is slow.
"""

import json
import os
import pathlib
import shutil
import signal
import types
from unittest import mock

import accelerate
import lightning.pytorch as pl
import pytest
import torch
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, GlobalRandomState, PerRank
from checkpoint.integrations.lightning import CheckpointIO
from tests.helpers import damage_file
from tests.interop.integrations.test_lightning import ASYNC, DATA, FOLDERS, QUIET, members
from tests.interop.integrations.test_trainer import (
    STOCK,
    Background,
    Blocking,
    Sharing,
    content,
    small_llama,
    tiny,
    train,
    with_a_prompt,
)
from tests.interop.launching import launch, start_torch


def start(rank, size, port):
    start_torch(rank, size, port)
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    # Accelerate has two lists of the devices on which it shards. All that we lift is that the CPU
    # is on neither: it takes the place of Neuron in the first, and the second is always met.
    kinds = accelerate.DistributedType.__members__
    lifted = types.SimpleNamespace(**kinds | {"MULTI_NEURON": kinds["MULTI_CPU"]})
    stock = accelerate.state.AcceleratorState.__init__

    def init(*arguments, **keywords):
        with mock.patch("accelerate.state.DistributedType", lifted):
            stock(*arguments, **keywords)

    accelerate.state.AcceleratorState.__init__ = init
    accelerate.Accelerator.multi_device = True


def forget_accelerates_settings():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.PartialState(cpu=True)
    os.environ.pop("ACCELERATE_USE_FSDP", None)


def own_part(model):
    torch.distributed.barrier()
    state = model.state_dict()
    assert any(isinstance(tensor, DTensor) for tensor in state.values())
    return {n: (t.to_local() if isinstance(t, DTensor) else t).tolist() for n, t in state.items()}


def on_rank_0(action, *arguments):
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        action(*arguments)
    torch.distributed.barrier()


def lora_and_a_free_weight():
    model = tiny(lora=True)
    model.transformer.h[0].ln_1.weight.requires_grad = True
    return model


def fsdp(kind, **more):
    return {"fsdp": True, "fsdp_config": {"state_dict_type": f"{kind}_STATE_DICT", **more}}


SET_UPS = {
    "full": (tiny, fsdp("FULL")),
    "sharded": (tiny, fsdp("SHARDED")),
    "full lora": (lora_and_a_free_weight, fsdp("FULL")),
    "sharded lora": (lora_and_a_free_weight, fsdp("SHARDED", activation_checkpointing=True)),
}
CROSSINGS = [(STOCK, Background), (Background, STOCK), (Blocking, Blocking), (Sharing, Sharing)]
# With a sharded state dict, the stock Trainer loses a base weight that trains beside an adapter.
TRAINER_RUNS = [
    *((name, *pair) for name in ("full", "sharded") for pair in CROSSINGS),
    ("full lora", Background, STOCK),
    *(("sharded lora", *pair) for pair in CROSSINGS[2:]),
]
BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
BEST |= {"greater_is_better": True, "save_total_limit": 1}  # The first save has the highest loss.


def with_trainer(name, kind, folder, resume=None, stop=None, **more):
    make, settings = SET_UPS[name]
    settings = {"max_steps": 4, "save_total_limit": 2, "ddp_backend": "gloo"} | settings | more
    forget_accelerates_settings()
    return own_part(train(kind, folder, resume, stop, make(), **settings).model)


def with_accelerate(folder, until, options=None, is_killed=False):
    forget_accelerates_settings()
    loading = accelerate.DataLoaderConfiguration(
        use_stateful_dataloader=True, use_seedable_sampler=True
    )
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin, dataloader_config=loading)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 1))
    opt = torch.optim.AdamW(net.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    data = torch.utils.data.DataLoader(torch.rand(48, 2), 3, shuffle=True)
    net, opt, schedule, data = accelerator.prepare(net, opt, schedule, data)
    data.load_state_dict({})
    torch.manual_seed(accelerator.process_index)
    random = PerRank(GlobalRandomState())
    run = Checkpoint(model=net, opt=opt, schedule=schedule, data=data, random=random, step=0)
    options = CheckpointOptions(process_group=True, **options or {})
    manager = CheckpointManager(run, folder, max_to_keep=2, options=options)
    resumed = manager.restore_or_initialize()
    while run.step < until:
        for batch in data:
            opt.zero_grad()
            accelerator.backward(net(batch).square().mean())
            opt.step()
            schedule.step()
            run.step += 1
            manager.save()
            if run.step == until:
                break
    if is_killed:
        os.kill(os.getpid(), signal.SIGKILL)
    manager.sync()
    return bool(resumed), own_part(net)


class Parallel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 3))

    def configure_model(self):
        if (mesh := self.device_mesh["tensor_parallel"]).size() > 1:
            parallelize_module(self.net, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if (mesh := self.device_mesh["data_parallel"]).size() > 1:
            fully_shard(self.net, mesh=mesh)

    def training_step(self, batch):
        return (self.net(batch) - batch[:, :1]).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


PLUGINS = {"stock": list, "blocking": lambda: [CheckpointIO()]}
PLUGINS["background"] = lambda: [CheckpointIO(ASYNC)]
LIGHTNING_RUNS = [
    (1, "stock", "background"),
    (1, "background", "stock"),
    (1, "blocking", "blocking"),
    (2, "background", "background"),
]


def with_lightning(tensor_ranks, plugin, folder, epochs, resume=None):
    size = torch.distributed.get_world_size()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=size,
        strategy=pl.strategies.ModelParallelStrategy(size // tensor_ranks, tensor_ranks, False),
        plugins=[LightningEnvironment(), *PLUGINS[plugin]()],
        callbacks=[pl.callbacks.ModelCheckpoint(folder, save_last=True)],
        max_epochs=epochs,
        **QUIET,
    )
    trainer.fit(model := Parallel(), DATA, ckpt_path=resume and folder / "last.ckpt")
    return own_part(model)


def same_files(ours, theirs):
    def files(folder):
        for path in folder.rglob(".metadata"):  # It has the time and the path of the save.
            path.write_text("")
        for path in folder.rglob("*.distcp"):
            path.write_text(str(path.stat().st_size))
        return content(folder)

    assert files(ours) == files(theirs)


def first_launch(rank, size, port, folder):
    start(rank, size, port)
    top, expected = pathlib.Path(folder), {}
    for name in SET_UPS:
        expected[name] = with_trainer(name, STOCK, top / "unsaved", save_strategy="no")
    expected["best"] = with_trainer("full", STOCK, top / "best", max_steps=2, **BEST)
    assert os.listdir(top / "best") == ["checkpoint-1"]
    for name, first, _ in TRAINER_RUNS:  # The files have the folder's name in them.
        with_trainer(name, first, top / "run", stop=2)
        on_rank_0(os.rename, top / "run", top / f"{name} {first.__name__}")
    for tensor_ranks in 1, 2:
        expected[f"lightning {tensor_ranks}"] = with_lightning(
            tensor_ranks, "stock", top / f"whole {tensor_ranks}", 4
        )
    for tensor_ranks, first, _ in LIGHTNING_RUNS:
        with_lightning(tensor_ranks, first, top / "run", 2)
        on_rank_0(os.rename, top / "run", top / f"lightning {tensor_ranks} {first}")
    _, expected["accelerate"] = with_accelerate(top / "whole", 10)
    (top / f"{rank}.json").write_text(json.dumps(expected))
    with_accelerate(top / "stopped", 3, {"incremental": True})
    with_accelerate(top / "killed", 6, {"enable_async": True}, is_killed=True)


def second_launch(rank, size, port, folder):
    start(rank, size, port)
    top = pathlib.Path(folder)
    expected = json.loads((top / f"{rank}.json").read_text())
    for name, first, second in TRAINER_RUNS:
        found = with_trainer(name, second, top / f"{name} {first.__name__}", True)
        assert found == expected[name], (name, first, second)
    for name in "full", "sharded":
        assert with_trainer(name, Blocking, top / f"{name} damaged", True) == expected[name]
    best = [
        with_trainer(name, kind, top / f"best {name} {kind.__name__}", max_steps=2, **BEST)
        for name, kind in [("full", Background), ("sharded", Background), ("sharded", Sharing)]
    ]
    assert best == [expected["best"]] * 3
    for tensor_ranks, first, second in LIGHTNING_RUNS:
        run = top / f"lightning {tensor_ranks} {first}"
        found = with_lightning(tensor_ranks, second, run, 4, resume=True)
        assert found == expected[f"lightning {tensor_ranks}"], (tensor_ranks, first, second)
    with pytest.raises(checkpoint.CorruptCheckpointError, match="net.0.weight"):
        with_lightning(1, "blocking", top / "lightning damaged", 4, resume=True)
    for name in "stopped", "killed":
        assert with_accelerate(top / name, 10) == (True, expected["accelerate"]), name
    sharded_by_from_pretrained(top)
    refused_layouts(top)


def sharded_by_from_pretrained(top, layouts=({"tp_size": 2}, {"fsdp_size": 2})):
    """The Trainer saves only the weights of such a model."""

    def load(layout):
        forget_accelerates_settings()
        config = DistributedConfig(**layout)
        return transformers.LlamaForCausalLM.from_pretrained(
            top / "base", distributed_config=config
        )

    def run(kind, layout, name, resume=None, **more):
        settings = {"max_steps": 1, "save_only_model": True, "ddp_backend": "gloo"} | more
        return own_part(train(kind, top / name, resume, model=load(layout), **settings).model)

    for n, layout in enumerate(layouts):
        expected = run(STOCK, layout, f"theirs {n}")
        run(Background, layout, f"ours {n}")
        ours, theirs = (content(top / f"{whose} {n}") for whose in ("ours", "theirs"))
        assert ours.keys() == theirs.keys()
        assert ours[name := "checkpoint-1/model.safetensors"] == theirs[name]
        run(Sharing, layout, f"sharing {n}")
        assert run(Sharing, layout, f"sharing {n}", True, learning_rate=0) == expected
    for more in {"resume": True}, BEST:
        with pytest.raises(checkpoint.UsageError, match="has sharded, since.*incremental=True"):
            run(Blocking, layout, "refused", **more)
    for name, cause in ("pp_size", "pipeline"), ("ep_size", "expert"):
        setattr((model := load(layout)).config.distributed_config, name, 2)
        with pytest.raises(checkpoint.UsageError, match=f"{cause} parallelism, with"):
            train(Blocking, top / "refused", model=model, save_only_model=True)


def refused_layouts(top):
    for layout, cause in ({"cp_size": 2}, "context"), ({"tp_size": 2}, "tensor"):
        forget_accelerates_settings()
        settings = {"parallelism_config": accelerate.ParallelismConfig(**layout)}
        settings |= fsdp("FULL") if cause == "context" else {}
        with pytest.raises(checkpoint.UsageError, match=f"{cause} parallelism.*without the mixin"):
            train(Blocking, top / "refused", ddp_backend="gloo", **settings)
    forget_accelerates_settings()
    with pytest.raises(checkpoint.UsageError, match="prompt learning.*use DDP"):
        train(Blocking, top / "refused", model=with_a_prompt(), ddp_backend="gloo", **fsdp("FULL"))
    assert not list(top.glob("refused/*"))


def test_sharded_runs_resume_bit_for_bit_and_have_the_stock_files(tmp_path):
    small_llama().save_pretrained(tmp_path / "base")
    launch(first_launch, 2, tmp_path, codes=[-signal.SIGKILL] * 2)

    def copy(name, to):
        return shutil.copytree(tmp_path / name, tmp_path / to)

    for name in "full", "sharded":
        for kind in "Blocking", "Background":
            same_files(*(copy(f"{name} {k}", f"{name} {kind} {k}") for k in (kind, "Trainer")))
        names = os.listdir(tmp_path / f"{name} Sharing" / "checkpoint-2")
        assert "state.index" in names and not [n for n in names if "fsdp" in n or "optimizer" in n]
    beside = tmp_path / "full lora Background/checkpoint-2/outside_the_adapters.safetensors"
    assert list(load_file(beside)) == ["base_model.model.transformer.h.0.ln_1.weight"]
    for name in "blocking", "background":
        ours, theirs = (tmp_path / f"lightning 1 {each}/last.ckpt" for each in (name, "stock"))
        assert members(ours) == members(theirs)

    full, sharded = (copy(f"{n} Background", f"{n} damaged") for n in ("full", "sharded"))
    damage_file(full / "checkpoint-2/pytorch_model_fsdp.bin", "transformer.wpe.weight")
    (sharded / "checkpoint-2/optimizer_0/__1_0.distcp").unlink()
    damaged = copy("lightning 1 blocking", "lightning damaged") / "last.ckpt"
    damage_file(damaged, "state_dict/net.0.weight")
    output = launch(second_launch, 2, tmp_path)[0]
    for name in "full", "sharded":
        assert f"resuming from {tmp_path}/{name} damaged/checkpoint-1" in output


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_strategies_that_go_round_the_plugin_are_refused_when_the_trainer_is_made(package):
    pl = pytest.importorskip(package)
    strategies = pl.strategies

    class Fsdp(strategies.FSDPStrategy):  # Lightning asks only the class itself for a GPU.
        pass

    class DeepSpeed(strategies.DeepSpeedStrategy):  # Its own constructor needs the package.
        def __init__(self):
            strategies.DDPStrategy.__init__(self)

    whole = strategies.ModelParallelStrategy(save_distributed_checkpoint=False)
    for strategy, plugins, cause in [
        (Fsdp(), [CheckpointIO()], "FSDPStrategy.*Leave the plugin out"),
        (Fsdp(checkpoint_io=CheckpointIO()), None, "FSDPStrategy"),
        (DeepSpeed(), [CheckpointIO()], "DeepSpeedStrategy"),
        (strategies.ModelParallelStrategy(), [CheckpointIO()], "save_distributed_checkpoint=True"),
        (whole, [CheckpointIO(FOLDERS)], "incremental=True"),
    ]:
        with pytest.raises(checkpoint.UsageError, match=f"does not support {cause}"):
            pl.Trainer(accelerator="cpu", strategy=strategy, plugins=plugins, **QUIET)
