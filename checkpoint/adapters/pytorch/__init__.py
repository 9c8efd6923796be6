"""PyTorch's tensors, modules and optimizers. Importing this registers their adapters."""

import torch

from checkpoint.adapters.methods import MethodPair
from checkpoint.adapters.pytorch import composites, loaders, modules, optimizers, torch_tensors
from checkpoint.protocol.registry import register_builtin

# Of two tests that a class passes, the later one wins.
register_builtin(lambda cls: issubclass(cls, torch.Tensor), torch_tensors.TorchTensorAdapter())
register_builtin(composites.is_wrapper_subclass, composites.SubclassAdapter())
register_builtin(torch.nn.Module, modules.ModuleAdapter())
register_builtin(torch.Generator, MethodPair("get_state", "set_state"))
register_builtin(optimizers.is_ordinary_optimizer, optimizers.TorchOptimizerAdapter())
register_builtin(optimizers.is_custom_optimizer, optimizers.CustomOptimizerAdapter())
register_builtin(optimizers.is_accelerated, optimizers.AcceleratedAdapter())
register_builtin(loaders.is_stateful_loader, loaders.StatefulLoaderAdapter())
register_builtin(loaders.is_prepared_loader, loaders.PreparedLoaderAdapter())
