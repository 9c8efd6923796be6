"""`Tag`: the type that a saved tensor had. docs/formats.md specifies its text."""

from __future__ import annotations

import functools
from typing import NamedTuple


class Tag(NamedTuple):
    """As text it is the family, and then any details, as in `family:parameter,device=cuda:0`."""

    family: str  # Picks the adapter that rebuilds the tensor.
    details: tuple[str, ...] = ()

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> Tag:
        family, colon, details = text.partition(":")
        return Tag(family, tuple(details.split(",")) if colon else ())

    def __str__(self) -> str:
        return f"{self.family}:{','.join(self.details)}" if self.details else self.family

    def adding(
        self,
        *,
        is_parameter: bool = False,
        needs_grad: bool = False,
        device: str | None = None,
        bit_type: str | None = None,
    ) -> Tag:
        """Return a tag that has these details too."""
        details = (
            is_parameter and "parameter",
            needs_grad and "grad",
            device and f"device={device}",
            bit_type and f"dtype={bit_type}",
            *self.details,
        )
        return Tag(self.family, tuple(dict.fromkeys(each for each in details if each)))

    def detached(self) -> Tag:
        """Return the tag that a parameter has in a state dict."""
        return Tag(self.family, tuple(d for d in self.details if d not in ("parameter", "grad")))

    def without_device(self) -> Tag:
        return Tag(self.family, tuple(d for d in self.details if not d.startswith("device=")))

    @property
    def is_parameter(self) -> bool:
        return "parameter" in self.details

    @property
    def needs_grad(self) -> bool:
        return "grad" in self.details

    @property
    def device(self) -> str | None:
        """Where the tensor was, unless that was the CPU."""
        return self._setting("device=")

    @property
    def bit_type(self) -> str | None:
        """The dtype whose bits are stored as unsigned integers, because TensorFlow lacks it."""
        return self._setting("dtype=")

    def _setting(self, start: str) -> str | None:
        return next((each[len(start) :] for each in self.details if each.startswith(start)), None)


# The families of numpy's own values. Every other family belongs to an adapter.
ARRAY, SCALAR, TEXT = Tag("array"), Tag("scalar"), Tag("text")
TEXT_OBJECTS = Tag("text", ("objects",))  # An array of `str` objects, which have no fixed width.
BYTES = Tag("array", ("bytes",))  # The memory of an array whose dtype no tensor has.
TEXT_SCALAR, BYTES_SCALAR = Tag("scalar", ("text",)), Tag("scalar", ("bytes",))
