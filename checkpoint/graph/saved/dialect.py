"""`Dialect`: how a kind of file names its values, which decides how it is matched."""

from __future__ import annotations

from typing import NamedTuple


class Dialect(NamedTuple):
    # False if the nodes are only a grouping of the tensors' names. A variable then takes the tensor
    # of its own name, wherever it is, and two variables that take one tensor are an error.
    has_objects: bool
    has_forms: bool = False  # Whether the nodes say what type their objects had.
    may_have_save_counter: bool = False  # False if `Checkpoint.save` cannot have written it.
    may_have_spare_values: bool = False  # Whether `assert_consumed` accepts unused values.
    goes_by_order: bool = False  # Whether the root's children are a tree's leaves, by number.

    @property
    def is_foreign(self) -> bool:
        """Tell whether a library other than ours and TensorFlow writes such files."""
        return not (self.may_have_save_counter or self.may_have_spare_values)

    @property
    def is_untyped(self) -> bool:
        """Tell whether it has objects but does not say what they were, as TensorFlow's do not."""
        return self.has_objects and not self.has_forms


# TensorFlow's object graphs, ours that it could have written, and all those of version 0.1.
OBJECTS = Dialect(has_objects=True, may_have_save_counter=True)
# Our other object graphs.
TYPED_OBJECTS = Dialect(has_objects=True, has_forms=True, may_have_save_counter=True)
# The files of other libraries that hold nested containers.
NESTED_DATA = Dialect(has_objects=True, has_forms=True)
# Those that hold only the leaves of a tree, and perhaps a header that says how to build the tree.
LEAVES = Dialect(has_objects=True, has_forms=True, goes_by_order=True)
HEADER = "header"
# The files of other libraries that hold only named tensors.
NAMES = Dialect(has_objects=False)
# TensorFlow's name-based files, which it allows to have more tensors than a model needs.
SAVER_NAMES = Dialect(has_objects=False, may_have_spare_values=True)
