"""The adapter protocol. docs/extending.md describes it, and our own adapters use nothing else."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from checkpoint.tensor.regions import Box, Shape
from checkpoint.tensor.tensors import Array

if TYPE_CHECKING:
    from checkpoint.graph.saved.saved_node import SavedNode


class Kind(enum.Enum):
    """How an object's own value, if it has one, is saved. Saves and restores dispatch on this."""

    NONE = enum.auto()
    TENSOR = enum.auto()
    STATE = enum.auto()
    HOOKS = enum.auto()  # Through `_serialize_to_tensors` or legacy saveables.
    PYTHON_STATE = enum.auto()
    REFUSED = enum.auto()


class Adapted:
    """A child that brings its own adapter. Without one, it is saved even if it is a plain value.

    With `stands_for`, the tensor `obj` is saved in the place of that variable and takes its slots.
    """

    def __init__(self, obj: Any, adapter: Adapter | None = None, *, stands_for: Any = None) -> None:
        self.obj, self.adapter, self.stands_for = obj, adapter, stands_for


class SavedValues(NamedTuple):
    """What `Adapter.load` is given. Each path is from the object, with dots between its steps."""

    #: For each saved value, a function that makes it. It takes the live value there, or None.
    values: Mapping[str, Callable[[Any], Any]]
    #: The saved objects and containers above those values. The object's own path is "".
    holders: Mapping[str, SavedNode]
    #: The metadata of the object and its parts, also if it was saved with a state dict above it.
    metadata: Mapping[str, Mapping[str, Any]]
    #: The live values that were excluded or skipped, and must stay as they are.
    kept: Sequence[str]


class Translation(NamedTuple):
    """How to read an object from a file that has another structure than a save of it would."""

    #: The adapter that restores the object.
    adapter: Adapter
    #: The saved node of each live child that is not under its own name. None: it has no node.
    children: Mapping[str, SavedNode | None] = {}
    #: An optimizer's slots as (variable, name, slot), in the place of those that the file lists.
    slots: Sequence[tuple[SavedNode, str, SavedNode]] | None = None
    #: The saved values that nothing needs. They do not count as unused.
    ignored: Collection[SavedNode] = ()
    #: The live children that such a file need not have. They do not count as missing.
    optional: Collection[str] = ()


class Adapter:
    """Describes a type that holds other objects. Every method has a default."""

    #: A restore replaces the object in its parent with what the `with_*` methods return.
    immutable = False
    #: Numbers, strings and the like among the children are state, not configuration.
    keeps_plain_values = False
    #: Meeting the object twice means that it is shared. False: it is saved at each place.
    has_identity = True
    #: The object is saved and restored as the one that `inner` returns.
    is_wrapper = False
    #: A restore gives all the values beneath the object to `load`, and fills none of them itself.
    loads_itself = False
    #: The float tensors among the children and slots take saved ones of any float type.
    casts_floats = False
    #: Of several saved values for one tensor beneath the object, the last counts, not the first.
    takes_last_value = False

    # The library sets the remaining attributes, which say how the core treats the object.
    value_kind = Kind.NONE
    is_optimizer = is_trackable = False
    is_container = False  # A list, dict, tuple or record whose items are nodes.
    is_plain = False  # Plain data that is saved in one piece.
    is_mixed = False  # A container that was handed over with `Trackable`s in it.
    # Whether it overrides `for_saved`, `metadata`, `unrestorable` or `load`. A save then records
    # the types of all nodes, and a restore calls those methods.
    has_own_rules = False
    is_leaf = False  # Whether it is a subclass that does not override `children`.
    stands_for: Any = None  # As in `Adapted`.

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.is_leaf = cls.children is Adapter.children
        methods = "for_saved", "metadata", "unrestorable", "load"
        cls.has_own_rules = any(getattr(cls, n) is not getattr(Adapter, n) for n in methods)

    def children(self, obj: Any) -> Mapping[Any, Any]:
        """Return the objects that `obj` holds, by name and in a stable order."""
        return {}

    def with_children(self, obj: Any, replacements: Mapping[str, Any]) -> Any:
        """Put new children in the place of immutable ones, and return the object."""
        for name, child in replacements.items():
            setattr(obj, name, child)
        return obj

    def inner(self, obj: Any) -> Any:
        """Return the object that a wrapper stands for. Needs `is_wrapper`."""
        raise TypeError(f"{type(self).__name__} sets is_wrapper but does not define inner")

    def must_be_saved(self, obj: Any) -> bool:
        """Tell whether a save fails if it finds `obj` hidden inside an ordinary object."""
        return False

    def trained_by(self, obj: Any) -> Iterable[Any]:
        """Return the tensors that `obj` may have trained. `trainable_only` always saves those."""
        return ()

    def type_tag(self, obj: Any) -> str:
        """Return a name for the object's type, which a restore finds in `SavedNode.type_tag`."""
        return ""

    def metadata(self, obj: Any) -> Mapping[str, Mapping[str, Any]]:
        """Return JSON objects to save with `obj`, by the dotted path of the part that each is for.

        A restore finds them in `SavedNode.metadata`. The path of the object itself is "".
        """
        return {}

    def for_saved(self, obj: Any, saved: SavedNode) -> Adapter | Translation:
        """Return the adapter that restores `obj` from this node. Raising refuses the restore."""
        return self

    def unrestorable(self, obj: Any) -> Mapping[str, str]:
        """Return the paths in `obj` that need a value which no save has, each with the reason."""
        return {}

    def load(self, obj: Any, saved: SavedValues) -> tuple[Sequence[str], Sequence[str]] | None:
        """Take all the values beneath `obj` at once. Needs `loads_itself`, and `snapshot`.

        Returns the dotted paths that were missing and those that were unused, or None to have the
        names decide that. Raising undoes the whole restore.
        """
        raise TypeError(f"{type(self).__name__} sets loads_itself but does not define load")

    def snapshot(self, obj: Any) -> Callable[[], object]:
        """Return a function that undoes `load`, by bringing `obj` back to its present state.

        A `StateAdapter` may define it too, if calling `state` and `with_state` would not do that.
        """
        raise TypeError(f"{type(self).__name__} sets loads_itself but does not define snapshot")

    def parts(self, obj: Any) -> tuple[str, dict[str, Any]] | None:
        """Return a tag and the parts of a tensor that is made of several, for use in plain data."""
        return None

    def from_parts(self, tag: str, parts: dict[str, Any], like: Any) -> Any:
        """Undo `parts`, for a tag of our `type_family`. `like` is the live value there, or None."""
        raise ValueError(f"tensors of the type {tag!r:.60} have no parts")


class TensorAdapter(Adapter, abc.ABC):
    """Describes a type that is saved like a variable."""

    value_kind = Kind.TENSOR

    #: What every `type_tag` of this adapter begins with, if it has any. See `rebuild`.
    type_family: str | None = None

    @abc.abstractmethod
    def value(self, obj: Any) -> Any:
        """Return a numpy array, or a lazy `SaveSpec` if making one takes a copy."""

    @abc.abstractmethod
    def with_value(self, obj: Any, value: Array) -> Any:
        """Give the object a value that has passed every check, and return the object."""

    def values_in_bulk(self, objs: Sequence[Any]) -> Sequence[Array | None] | None:
        """Return what `value` would for each object, if that is a plain array and cheap to make.

        This only saves time. A save asks singly for each None, and for all if this raises.
        """
        return None

    def type_tags_in_bulk(self, objs: Sequence[Any]) -> Sequence[str]:
        """Return `type_tag` for each of the objects to which `values_in_bulk` gave an array."""
        return list(map(self.type_tag, objs))

    def layout(self, obj: Any) -> tuple[Any, Shape | None]:
        """Return the dtype and shape that a saved value must have. None accepts any."""
        return obj.dtype, tuple(obj.shape)

    def memory(self, obj: Any) -> Array | None:
        """Return a writable view of the object's memory, to read into without `with_value`."""
        return None

    def after_fill(self, obj: Any) -> None:
        """Hear that `memory` was written."""

    def variable_name(self, obj: Any) -> str | None:
        """Return the key that the object has in a name-based checkpoint."""
        return None

    def objection(self, obj: Any, saved_tag: str | None) -> str | None:
        """Return why a saved tensor does not fit `obj` although its dtype and shape do, if so."""
        return None

    def is_frozen(self, obj: Any) -> bool:
        """Tell whether `obj` is a weight that is not trained, which `trainable_only` leaves out."""
        return False

    def view_identity(self, obj: Any) -> object:
        """Return what is equal for two views of the very same elements. A dict saves those once."""
        return id(obj)

    def local_regions(self, obj: Any) -> Sequence[Box] | None:
        """Return the regions of a sharded tensor that this process holds, or None if it is whole.

        A region is a (start, stop) pair for each axis. A restore reads only these.
        """
        return None

    def with_parts(self, obj: Any, parts: Sequence[Array]) -> Any:
        """Like `with_value`, with one array for each of `local_regions`."""
        return self.with_value(obj, parts[0])

    def is_spread(self, obj: Any) -> bool:
        """Tell whether other processes hold parts of the tensor, so that all must save together."""
        return False

    def local_parts(self, obj: Any) -> Iterable[tuple[Box, Any, int, int]]:
        """Return what this process can save of a spread tensor, in the place of `value`.

        Each part is its region, its value, which copy of that region it is, and how many copies
        all processes hold together. Only one copy is written.
        """
        raise TypeError(f"{type(self).__name__} defines is_spread but not local_parts")

    def type_tag(self, obj: Any) -> str:
        """Return what `rebuild` needs to know: `type_family`, optionally with ":" and more."""
        return self.type_family or "array"

    def rebuild(self, tag: str, value: Array, like: Any) -> Any:
        """Make a new tensor inside plain data. `like` is the live value there, or None.

        `tag` comes from a file, so it must never be used to import or look up anything.
        """
        return value


class StateAdapter(Adapter, abc.ABC):
    """Describes a type whose state is plain data: numbers, strings, containers and tensors."""

    value_kind = Kind.STATE

    @abc.abstractmethod
    def state(self, obj: Any) -> Any:
        """Return the object's state."""

    @abc.abstractmethod
    def with_state(self, obj: Any, state: Any) -> Any:
        """Take back what `state` gave, and return the object. Raising undoes the whole restore."""


class OptimizerAdapter(Adapter, abc.ABC):
    """Describes a type that keeps named state for each variable it trains."""

    is_optimizer = True

    @abc.abstractmethod
    def slots(self, obj: Any) -> Iterable[tuple[Any, str, Any]]:
        """Return (variable, slot name, slot) for each slot. A slot is a tensor or plain data."""

    @abc.abstractmethod
    def get_slot(self, obj: Any, variable: Any, name: str) -> Any:
        """Return a slot, or None."""

    @abc.abstractmethod
    def new_slot(
        self, obj: Any, variable: Any, name: str, dtype: np.dtype[Any], shape: Shape
    ) -> Any:
        """Return a tensor to restore into, without attaching it."""

    @abc.abstractmethod
    def set_slot(self, obj: Any, variable: Any, name: str, slot: Any) -> None:
        """Attach a restored slot. This comes last in a restore, so it must not fail."""

    def slot_clearer(self, obj: Any, variable: Any, name: str) -> Callable[[], object] | None:
        """Return what makes a slot as if it had never been used. That must not fail.

        A restore calls it last, if the variable was saved without this slot. With None, the slot
        stays as it is and counts as missing.
        """
        return None

    def follows_cast(self, obj: Any, name: str) -> bool:
        """Tell whether a new slot is cast along with its variable. Needs `casts_floats`."""
        return False

    def variables(self, obj: Any) -> Iterable[Any] | None:
        """Return the only variables that may have slots. None: any may."""
        return None

    def groups(self, obj: Any) -> Iterable[Iterable[Any]]:
        """Return the variables as the optimizer's state dict numbers them, if it has one."""
        return ()
