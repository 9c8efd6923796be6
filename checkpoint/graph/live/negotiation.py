"""What adapters add when their framework has rules of its own for loading a checkpoint."""

from __future__ import annotations

from typing import Any

from checkpoint.graph.live.adapter import Adapter


class Composite(Adapter):
    """For tensors that are made of several, and are saved as those inside plain data."""

    def parts(self, obj: Any) -> tuple[str, dict[str, Any]] | None:
        """Return a tag and the parts, or None if `obj` is an ordinary tensor."""
        raise NotImplementedError

    def from_parts(self, tag: str, parts: dict[str, Any], like: Any) -> Any:
        """Called on the adapter of the tag's family. `like` is the live value there, or None."""
        raise NotImplementedError
