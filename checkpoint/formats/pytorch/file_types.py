"""The types that saved values get in a torch file that we write."""

from __future__ import annotations

import contextlib
from typing import Any

from checkpoint.errors import Misfit, UnsavableError
from checkpoint.tensor.tag import Tag
from checkpoint.tensor.tensors import Array
from checkpoint.values.config_types import Atom
from checkpoint.values.decoder import Types
from checkpoint.values.loaded_types import SimplestTypes
from checkpoint.values.tensor_tags import rebuilt


class TorchFileTypes(SimplestTypes):
    """What `torch.load` takes with `weights_only=True`."""

    def __init__(self) -> None:
        self.pickled_classes: set[str] = set()  # Those whose instances became dicts.

    def record(self, name: str, fields: dict[Any, Any]) -> Any:
        self.pickled_classes.update([name] if "." in name else [])
        return fields

    def tensor(self, tag: Tag, array: Array, like: Any) -> Any:
        value = super().tensor(tag, array, like)
        if value is not array:
            return value
        try:
            return rebuilt(tag.without_device() if tag.family == "torch" else Tag("torch"), array)
        except (TypeError, KeyError):
            kind = "an input pipeline's or a rank's state" if array.dtype.hasobject else array.dtype
            raise UnsavableError(
                f"torch has no type for {kind}; exclude it or take only weights"
            ) from None

    def composite(self, tag: Tag, parts: dict[str, Any], like: Any) -> Any:
        with contextlib.suppress(Misfit):
            return Types.composite(self, tag, parts, like)
        return parts

    def atom(self, atom: Atom, data: Any, like: Any) -> Any:
        return atom.from_data(data, like) if atom.framework == "torch" else data
