"""PyTorch's tensors, modules and optimizers. Importing this registers their adapters."""

import torch

from checkpoint.adapters.methods import MethodPair
from checkpoint.adapters.pytorch import modules, optimizers, torch_tensors
from checkpoint.graph.live.adapter_registry import register_builtin
from checkpoint.graph.live.builtin import Refusal

register_builtin(torch.Tensor, torch_tensors.TorchTensorAdapter())
register_builtin(torch.nn.Module, modules.ModuleAdapter())
register_builtin(torch.Generator, MethodPair("get_state", "set_state"))
register_builtin(optimizers.is_ordinary_optimizer, optimizers.TorchOptimizerAdapter())
register_builtin(
    modules.OwnFormat, Refusal("it is no parameter, buffer or extra state of its module")
)
