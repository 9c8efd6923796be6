"""Have DeepSpeed write tests/fixtures/deepspeed again. Version 0.20.4 made the present files.

`python -m tests.interop.make_deepspeed_fixtures [NAME...]` needs DeepSpeed on the path, and no GPU.
Beside each run is an .npz of what DeepSpeed's converter writes for it, and one of the live
model's weights, which also has those that the converter leaves out.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

FOLDER = Path(__file__).parents[1] / "fixtures" / "deepspeed"
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 1}}
# The ranks, the stage and further settings. The names of some also choose a model.
RUNS = {
    "zero0": (1, 0, {"gradient_clipping": 0}),
    "zero1": (3, 1, BF16),
    "zero1-float32-gradients": (2, 1, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero2": (3, 2, FP16),
    "zero3": (11, 3, BF16),
    "zero3-one-rank": (1, 3, {}),
    "zero3-without-frozen": (2, 3, {}),
    "zero3-unoptimized": (2, 3, {}),
    "experts": (1, 2, {}),
    "pipeline": (2, 1, {}),
}


class Model(nn.Module):
    """Every kind of weight, in sizes that the ranks do not divide."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 7)
        self.mix = nn.Conv1d(7, 7, 3, padding=1)
        self.again = self.mix  # The converter leaves out a module's second name.
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.frozen = nn.Parameter(torch.rand(2, 7) + 0.5, requires_grad=False)
        self.register_buffer("shift", torch.rand(7, 2).T)
        self.register_buffer("count", torch.tensor(2**40 + 1))
        self.head = nn.Linear(7, 13, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.mix(self.embed(tokens).mT).mT.tanh() * self.scale
        return self.head(hidden * self.frozen[0] + self.shift[0].to(hidden.dtype))


def model_and_groups(deepspeed, name):
    if name == "pipeline":
        model = deepspeed.PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], num_stages=2)
        return model, list(model.parameters())
    if name == "experts":
        from deepspeed.moe.layer import MoE
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        model = nn.Sequential(MoE(2, nn.Linear(2, 2), num_experts=2))
        group = {"params": list(model.parameters()), "name": "all"}
        return model, split_params_into_different_moe_groups_for_optimizer(group)
    model = Model()
    # The last group has one element, so most ranks have nothing of it.
    groups = [[model.mix.weight, model.embed.weight, model.mix.bias], [model.scale]]
    return model, [{"params": each} for each in groups[: 1 if "unoptimized" in name else 2]]


def train(rank, name, meeting):
    import deepspeed

    ranks, stage, settings = RUNS[name]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(LOCAL_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would need a compiler.
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    torch.manual_seed(0)
    model, groups = model_and_groups(deepspeed, name)
    zero = {"stage": stage, "reduce_bucket_size": 1000, "parameter_alignment": name == "zero1"}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "sub_group_size": 10}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(groups, lr=0.1),
        config=config | settings | {"zero_optimization": zero},
    )
    if isinstance(model, Model):
        torch.manual_seed(1 + rank)
        engine.backward(engine(torch.randint(13, (4, 5))).square().mean())
        engine.step()
    engine.save_checkpoint(FOLDER / name, exclude_frozen_parameters="without-frozen" in name)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        if isinstance(model, Model) and not rank:
            write_arrays(f"{name}.live.npz", model.state_dict())
    torch.distributed.barrier()


def write_arrays(name, state):
    widened = {key: t.float() if t.is_floating_point() else t for key, t in state.items()}
    np.savez(FOLDER / name, **{key: t.detach().numpy() for key, t in widened.items()})


def main(names):
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    FOLDER.mkdir(exist_ok=True)
    for name in names or RUNS:
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            arguments = name, f"{scratch}/meeting"
            torch.multiprocessing.start_processes(
                train, arguments, RUNS[name][0], start_method="fork"
            )
            for script in (FOLDER / name).glob("*.py"):  # DeepSpeed copies its converters there.
                script.unlink()
            if name.startswith("zero") and name not in ("zero0", "zero1-float32-gradients"):
                convert_zero_checkpoint_to_fp32_state_dict(FOLDER / name, scratch)
                write_arrays(f"{name}.npz", torch.load(f"{scratch}/pytorch_model.bin"))


if __name__ == "__main__":
    main(sys.argv[1:])
