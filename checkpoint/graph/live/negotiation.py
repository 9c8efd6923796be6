"""What adapters add when their framework has rules of its own for loading a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from checkpoint.graph.form import Form, simple_text
from checkpoint.protocol.adapter import Adapter


class Saved(NamedTuple):
    """What a checkpoint has in the place of a live object."""

    form: Form | None
    is_plain_data: bool  # One value, or containers with tensors in them.
    predates_forms: bool  # It is an object graph that does not say how it was made.


class Negotiator(Adapter):
    """For objects that are restored in different ways, by what they are and what was saved."""

    def form(self, obj: Any) -> str:
        """Return the text of the `Form` to save with the object."""
        return simple_text("object")

    def for_saved(self, obj: Any, saved: Saved) -> Adapter:
        """Return the adapter that restores `obj` from this node."""
        return self

    def vacancy(self, obj: Any, name: str, saved: Form | None) -> Adapter | None:
        """Return an adapter if the child `name` is None but can take a saved value."""
        return None

    def left_without_data(self, obj: Any) -> Iterable[str]:
        """Return the paths of tensors that have no data, and that no checkpoint holds."""
        return ()


class Composite(Adapter):
    """For tensors that are made of several, and are saved as those inside plain data."""

    def parts(self, obj: Any) -> tuple[str, dict[str, Any]] | None:
        """Return a tag and the parts, or None if `obj` is an ordinary tensor."""
        raise NotImplementedError

    def from_parts(self, tag: str, parts: dict[str, Any], like: Any) -> Any:
        """Called on the adapter of the tag's family. `like` is the live value there, or None."""
        raise NotImplementedError


class Guarded(Adapter):
    """For tensors that a saved value may not fit although dtype and shape agree."""

    def objection(self, obj: Any, saved_tag: str | None) -> str | None:
        raise NotImplementedError


class Viewing(Adapter):
    """For tensors of which two objects can be views of the very same elements."""

    def view_identity(self, obj: Any) -> object:
        """Return what is equal for two such objects, and for no others."""
        raise NotImplementedError


class Given(NamedTuple):
    """What a `Loader` gets. Every path is from the object, with dots between its steps."""

    values: Mapping[str, Callable[[Any], Any]]  # Each makes its value from the live one or None.
    forms: Mapping[str, Form]  # Those of the objects and containers above the values.
    kept: Sequence[str]  # The live values that must stay as they are.


class Loader(Adapter):
    """For an object that takes all the values beneath it in one call, by rules of its own.

    Its children are still matched, so that slots find their variables.
    """

    def load(self, obj: Any, given: Given) -> tuple[Sequence[str], Sequence[str]] | None:
        """Return the paths that it lacked and those that it left, or None if it does not say."""
        raise NotImplementedError

    def snapshot(self, obj: Any) -> Callable[[], object]:
        """Return the function that brings the object back to its present state."""
        raise NotImplementedError


class Substitute(Adapter):
    """For a tensor that a `Loader` has saved in the place of `variable`, whose slots it takes."""

    has_identity = False
    variable: Any


class Wrapper(Adapter):
    """For an object that is saved and restored as another one."""

    def inner(self, obj: Any) -> Any:
        raise NotImplementedError


class Adapted:
    """A child that brings its own adapter."""

    def __init__(self, obj: Any, adapter: Adapter) -> None:
        self.obj, self.adapter = obj, adapter
