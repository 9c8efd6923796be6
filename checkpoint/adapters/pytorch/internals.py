"""Every private attribute of torch that the adapters use, because it has no public counterpart.

When a release of torch breaks an adapter, look here first.
"""

from operator import attrgetter

# A module's own members by name. The public iterators leave out those that are None, and the
# second name of a submodule that has two.
parameters = attrgetter("_parameters")
buffers = attrgetter("_buffers")
submodules = attrgetter("_modules")
non_persistent_buffers = attrgetter("_non_persistent_buffers_set")

# The method that a module overrides to add entries to its state dict.
save_method = attrgetter("_save_to_state_dict")

# The method with which a DTensor's placement cuts a tensor into shards.
split_method = attrgetter("_split_tensor")
