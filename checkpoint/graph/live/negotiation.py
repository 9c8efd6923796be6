"""What adapters add when their framework has rules of its own for loading a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from checkpoint.graph.form import Form, simple_text
from checkpoint.graph.live.adapter import Adapter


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

    def vacancies(self, obj: Any) -> Mapping[str, Adapter]:
        """Return the children that are None but can take a saved value, and the adapter of each."""
        return {}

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
