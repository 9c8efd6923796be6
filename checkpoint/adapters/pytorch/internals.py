"""Every private attribute of torch that the adapters use, because it has no public counterpart.

When a release of torch breaks an adapter, look here first.
"""

import re
from operator import attrgetter

import torch

# A module's own members by name. The public iterators leave out those that are None, and the
# second name of a submodule that has two.
parameters = attrgetter("_parameters")
buffers = attrgetter("_buffers")
submodules = attrgetter("_modules")
non_persistent_buffers = attrgetter("_non_persistent_buffers_set")

# What a module adds to torch's own way of making a state dict, and of loading one.
SAVE_METHODS = ("state_dict", "_save_to_state_dict")
SAVE_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks")
LOAD_METHODS = ("load_state_dict", "_load_from_state_dict")
LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
module_version = attrgetter("_version")
METADATA = "_metadata"  # The attribute of a state dict that has its modules' versions.

OPTIMIZER_HOOKS = tuple(
    f"_optimizer_{call}_{when}_hooks"
    for call in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
)
# The attributes that torch, its schedulers and its gradient scaler keep on an optimizer.
OPTIMIZER_BOOKKEEPING = re.compile(
    r"defaults|state|param_groups|grad_scale|found_inf|_optimizer_\w+_hooks|_opt_called|_params"
    r"|_numel_cache|_zero_grad_profile_name|_warned_\w+|_step_supports_\w+|_need_device_dtype_\w+"
    r"|_\w*accelerate_\w+"
)
FSDP1_MARK = "_fsdp_flattened"  # On the parameters of `FullyShardedDataParallel`.
HAS_ADAPTER = "_hf_peft_config_loaded"  # On a model of transformers, after `add_adapter`.
NEW_SLOT_METHOD = "_new_buffer"  # How torchao's optimizers make a quantized moment.
ITERATOR_METHOD = "_get_iterator"  # Where a data loader draws the seed of an epoch.

# Exchanges the data of two tensors, and leaves each Python object what it is. The public
# `swap_tensors` changes classes too, and refuses the weights of an RNN.
swap_data = attrgetter("_C._swap_tensor_impl")(torch)

# In this context, no `__torch_function__` of a subclass runs.
without_overrides = attrgetter("_C.DisableTorchFunctionSubclass")(torch)

# A view whose elements are negated when they are read, as the imaginary part of a conjugate is.
negated_view = attrgetter("_neg_view")(torch)

# The public methods refuse a sparse tensor that is not coalesced.
sparse_indices, sparse_values = attrgetter("_indices", "_values")(torch.Tensor)

# These make a quantized tensor from its integers.
per_tensor_quantized = attrgetter("_make_per_tensor_quantized_tensor")(torch)
per_channel_quantized = attrgetter("_make_per_channel_quantized_tensor")(torch)

# The method with which a DTensor's placement cuts a tensor into shards.
split_method = attrgetter("_split_tensor")

# A pickled tensor refers to its storage through a typed wrapper, whose public methods all warn.
# The number is the same for all wrappers of one storage.
untyped_storage = attrgetter("_untyped_storage")
storage_number = attrgetter("_cdata")
